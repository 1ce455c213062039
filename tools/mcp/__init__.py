"""The MCP server that agents reach through their relays."""
