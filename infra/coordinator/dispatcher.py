"""Validates a command's arguments and calls its handler, for the CLI, the MCP tools and chat."""

from contextlib import suppress

from teamlog.domain import schema
from teamlog.domain.json_types import JsonObject
from teamlog.domain.replies import Reply
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import HANDLERS
from teamlog.infra.coordinator.handlers import (  # noqa: F401 (importing registers the handlers)
    agents,
    approvals,
    chat,
    hosts,
    interrupts,
    jobs,
    leadership,
    log,
    merges,
    messages,
    notes,
    plans,
    results,
    routes,
    schedules,
    spawning,
    teams,
    usage,
)
from teamlog.infra.coordinator.requests import CommandRequest
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.storage_errors import VersionConflictError


async def dispatch_command(
    runtime: WorkspaceRuntime, wire_name: str, arguments: JsonObject, request: CommandRequest
) -> Reply:
    """Run a command, given by its wire name, and return its reply or raise `TeamlogError`.

    After a version conflict the handler runs again, on the updated state.
    """
    command_type, handler = HANDLERS[wire_name]
    command = schema.build_record(command_type, arguments)
    while True:
        with suppress(VersionConflictError):
            return await handler(CommandContext(runtime, request), command)
