"""One relay's MCP session.

An agent CLI delays its hooks and first prompt until it has the tool list, and the SDK takes a
second to load. This module therefore answers the handshake, and passes other requests to the SDK.
"""

import asyncio
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType

from teamlog.domain.json_types import JsonObject
from teamlog.infra.coordinator.server import CommandRunner
from teamlog.infra.relay import SERVER_NAME
from teamlog.infra.version import VERSION
from teamlog.tools.mcp.catalog import list_tools

PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")

_SDK_LOAD_DELAY_S = 2  # starting agents takes priority
_METHOD_NOT_FOUND_ERROR = {"code": -32601, "message": "Method not found"}

_list_tools_cached = cache(list_tools)


@cache
def _load_sdk() -> "asyncio.Task[ModuleType]":
    """Return the task that imports `tools.mcp.sdk` in a thread. The first call starts it."""
    return asyncio.create_task(asyncio.to_thread(import_module, "teamlog.tools.mcp.sdk"))


class Session:
    """Serves the JSON-RPC requests of one relay. `permissions` determine the listed tools."""

    def __init__(
        self,
        run_command: CommandRunner,
        send_response: Callable[[JsonObject], None],
        permissions: set[str],
    ) -> None:
        self._permissions = frozenset(permissions)
        self._run_command = run_command
        self._send_response = send_response
        self._requests: asyncio.Queue[JsonObject] = asyncio.Queue()
        self._sdk_task: asyncio.Task[None] | None = None

    def handle_request(self, request: JsonObject) -> None:
        """Answer a handshake request immediately. Queue any other request for the SDK."""
        if request["method"] == "tools/list":  # a tool call is likely to follow
            asyncio.get_running_loop().call_later(_SDK_LOAD_DELAY_S, _load_sdk)
        if response := _answer_handshake(request, self._permissions):
            self._send_response({"jsonrpc": "2.0", "id": request["id"], **response})
            return
        if self._sdk_task is None:
            self._sdk_task = asyncio.create_task(self._serve_with_sdk())
        self._requests.put_nowait(request)

    async def _serve_with_sdk(self) -> None:
        sdk = await asyncio.shield(_load_sdk())
        await sdk.serve_requests(self._requests, self._run_command, self._send_response)

    def close(self) -> None:
        if self._sdk_task:
            self._sdk_task.cancel()


def _answer_handshake(request: JsonObject, permissions: frozenset[str]) -> JsonObject | None:
    """Return the `result` or `error` member of the response, or None for any other method."""
    match request["method"]:
        case "server/discover":  # clients then fall back to `initialize`
            return {"error": _METHOD_NOT_FOUND_ERROR}
        case "initialize":
            result = {
                "protocolVersion": _negotiate_protocol_version(request.get("params")),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": SERVER_NAME, "version": VERSION},
            }
            return {"result": result}
        case "tools/list":
            return {"result": {"tools": _list_tools_cached(permissions)}}
    return None


def _negotiate_protocol_version(parameters: object) -> str:
    """Return the version that the client requests if it is supported, else the newest one."""
    if isinstance(parameters, dict) and parameters.get("protocolVersion") in PROTOCOL_VERSIONS:
        return str(parameters["protocolVersion"])
    return PROTOCOL_VERSIONS[-1]
