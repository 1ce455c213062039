"""Serves tool calls with the official MCP SDK."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import orjson
import pydantic
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.message import SessionMessage

from teamlog.domain import names
from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.domain.json_types import JsonObject
from teamlog.infra.coordinator.server import CommandRunner
from teamlog.infra.relay import SERVER_NAME
from teamlog.tools.mcp.catalog import TOOLS, Tool
from teamlog.tools.mcp.session import PROTOCOL_VERSIONS

# The SDK never sees the client's `initialize` request, which was answered earlier, possibly by a
# coordinator that has since been killed.
_SYNTHETIC_INITIALIZE_REQUEST = {
    "jsonrpc": "2.0",
    "id": "teamlog-reopening",
    "method": "initialize",
    "params": {
        "protocolVersion": PROTOCOL_VERSIONS[-1],
        "capabilities": {},
        "clientInfo": {"name": "relay", "version": "1"},
    },
}


async def serve_requests(
    requests: asyncio.Queue[JsonObject],
    run_command: CommandRunner,
    send_response: Callable[[JsonObject], None],
) -> None:
    """Pass `requests` to an SDK server, and its responses to `send_response`, until canceled."""

    async def handle_tool_call(
        context: ServerRequestContext[Any], parameters: types.CallToolRequestParams
    ) -> types.CallToolResult:
        reply = await _call_tool(
            run_command,
            tool_name=parameters.name,
            arguments=parameters.arguments or {},
            command_id=repr(context.request_id),
        )
        content = types.TextContent(type="text", text=orjson.dumps(reply).decode())
        return types.CallToolResult(content=[content], is_error=not reply["ok"])

    server: Server[Any] = Server(SERVER_NAME, on_call_tool=handle_tool_call)
    server.middleware.clear()  # its tracing would slow down each call, and nothing collects it
    request_sender, request_receiver = anyio.create_memory_object_stream[
        SessionMessage | Exception
    ]()
    response_sender, response_receiver = anyio.create_memory_object_stream[SessionMessage]()

    async def forward_requests() -> None:
        request: JsonObject = _SYNTHETIC_INITIALIZE_REQUEST
        while True:
            try:
                message = SessionMessage(types.JSONRPCRequest.model_validate(request))
                await request_sender.send(message)
            except pydantic.ValidationError:
                error = {"code": types.INVALID_REQUEST, "message": "Not a JSON-RPC 2.0 request"}
                send_response({"jsonrpc": "2.0", "id": request["id"], "error": error})
            request = await requests.get()

    async def forward_responses() -> None:
        async for response in response_receiver:
            send_response(
                response.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
            )

    options = server.create_initialization_options()
    try:
        async with request_sender, response_receiver, anyio.create_task_group() as task_group:
            task_group.start_soon(forward_requests)
            task_group.start_soon(forward_responses)
            await server.run(request_receiver, response_sender, options)
    except* anyio.BrokenResourceError:
        pass  # the relay has disconnected, and the streams were closed while a message was sent


async def _call_tool(
    run_command: CommandRunner, tool_name: str, arguments: JsonObject, command_id: str
) -> Mapping[str, object]:
    """Run the tool's command, and return its reply. A `TeamlogError` becomes a failed reply."""
    try:
        tool = _get_tool(tool_name)
        _reject_unknown_arguments(tool_name, tool, arguments)
        command_name, command_arguments = tool.build_command(arguments)
        reply = await run_command(command_name, command_arguments, command_id)
    except TeamlogError as error:
        return error.to_reply()
    return tool.summarize_reply(reply) if reply["ok"] else reply


def _get_tool(tool_name: str) -> Tool:
    if tool_name not in TOOLS:
        raise ValidationError(
            reason="unknown_tool",
            message=(
                f"There is no tool {tool_name[:64]!r}.{names.format_suggestion(tool_name, TOOLS)}"
            ),
            action=f"Use one of: {', '.join(TOOLS)}.",
        )
    return TOOLS[tool_name]


def _reject_unknown_arguments(tool_name: str, tool: Tool, arguments: JsonObject) -> None:
    if unknown_names := arguments.keys() - {*tool.arguments, *tool.ignored_arguments}:
        raise ValidationError(
            reason="bad_arguments",
            message=f"{tool_name} does not take {', '.join(sorted(unknown_names))}.",
            action=f"It takes: {', '.join(tool.arguments) or 'nothing'}.",
        )
