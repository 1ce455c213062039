"""Read-only queries, shared by the coordinator and the CLI."""
