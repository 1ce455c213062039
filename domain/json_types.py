"""The type of JSON data that has no `TypedDict`."""

from typing import Any

# For example a command's arguments, an MCP message, or an object that is nested in an event.
JsonObject = dict[str, Any]
