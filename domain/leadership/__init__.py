"""Decisions on which pane leads a team."""
