"""A minimal MCP client, which calls tools on a stdio server."""

import json
import os
from typing import Any


class McpClient:
    """A synchronous connection to an MCP server that runs as a child process."""

    def __init__(self, argv: list[str], lists_tools: bool = True) -> None:
        """Start the server with `argv`, and perform the initialization handshake."""
        server_stdin, request_descriptor = os.pipe()
        reply_descriptor, server_stdout = os.pipe()
        file_actions = [
            (os.POSIX_SPAWN_DUP2, server_stdin, 0),
            (os.POSIX_SPAWN_DUP2, server_stdout, 1),
        ]
        self.pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=file_actions)
        os.close(server_stdin)
        os.close(server_stdout)
        self._request_pipe = os.fdopen(request_descriptor, "wb")
        self._reply_pipe = os.fdopen(reply_descriptor, "rb")
        self._last_request_id = 0
        self.send_request(
            "initialize",
            protocolVersion="2025-11-25",
            capabilities={},
            clientInfo={"name": "fake", "version": "1"},
        )
        self._send_message({"method": "notifications/initialized"})
        if lists_tools:
            self.send_request("tools/list")

    def _send_message(self, message: dict[str, Any]) -> None:
        self._request_pipe.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self._request_pipe.flush()

    def send_request(self, method: str, **parameters: Any) -> Any:
        """Send a JSON-RPC request, and return the whole response."""
        self._last_request_id += 1
        self._send_message({"id": self._last_request_id, "method": method, "params": parameters})
        return json.loads(self._reply_pipe.readline())

    def call_tool(self, tool: str, **arguments: Any) -> Any:
        """Call `tool` with `arguments`, and return the whole JSON-RPC response."""
        return self.send_request("tools/call", name=tool, arguments=arguments)

    def close(self) -> None:
        """Close the pipes, and wait for the server to exit."""
        self._request_pipe.close()
        self._reply_pipe.close()
        os.waitpid(self.pid, 0)
