"""The I/O layer: the event store, tmux, the agent CLIs and the coordinator."""
