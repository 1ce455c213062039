"""Clients for tmux, a team's private tmux server, and operations on panes."""
