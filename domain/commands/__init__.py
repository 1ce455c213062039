"""Command classes, by feature. Their fields are the MCP argument names."""
