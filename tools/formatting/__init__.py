"""Text for the terminal, shared by the CLI and the dashboard."""
