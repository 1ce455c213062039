"""The CLI's commands, by feature."""
