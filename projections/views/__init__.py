"""JSON views of the state, by feature."""
