"""The fallback of `shutdown` and `stop-agent` for when the log cannot be written."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.infra.workspace import is_worker_process
from teamlog.tools.cli.context import Context

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.projections.replies.agents import StopAgentReply
    from teamlog.projections.replies.teams import EmergencyShutdownReply, ShutdownReply

_LOG_FAILURE_REASONS = ("storage_failed", "coordinator_unavailable", "log_damaged")


def send_shutdown(context: Context) -> ShutdownReply | EmergencyShutdownReply:
    """Send `shutdown`. If the log is unusable, terminate the processes directly."""
    reply: ShutdownReply = _send_stop_command(context, "shutdown")
    if not _needs_emergency_stop(reply):
        return reply
    from teamlog.infra import emergency_stop

    socket_path = _prepare_emergency_stop(context, log_error=reply["error"])
    return {
        "ok": True,
        "status": "stopped",
        "logged": False,
        "waiting": 0,
        "stopped": emergency_stop.stop_team(context.workspace, socket_path),
        "hosts_unreachable": [],
    }


def send_stop_agent(context: Context, agent_id: str, force: bool) -> StopAgentReply:
    """Send `stop-agent`. If the log is unusable, terminate the agent's processes directly."""
    reply: StopAgentReply = _send_stop_command(
        context, "stop-agent", mode="end", agent_id=agent_id, force=force
    )
    if not _needs_emergency_stop(reply):
        return reply
    from teamlog.infra import emergency_stop

    socket_path = _prepare_emergency_stop(context, log_error=reply["error"])
    return {
        "ok": True,
        "status": "stopped",
        "logged": False,
        "waiting": 0,
        "agent_id": emergency_stop.stop_agent(context.workspace, socket_path, agent_id),
        "routes": [],
        "notes": [],
    }


def _send_stop_command(context: Context, command_name: str, **arguments: object) -> Any:
    """Like `Context.send_command`, but a `TeamlogError` is returned as an error reply."""
    context.allow_changed_workspace()
    try:
        return context.send_command(command_name, **arguments)
    except TeamlogError as error:
        return error.to_reply()


def _needs_emergency_stop(reply: Reply) -> bool:
    return reply.get("reason") in _LOG_FAILURE_REASONS and not is_worker_process()


def _prepare_emergency_stop(context: Context, log_error: str) -> str:
    """Set the warning that the stop is not logged, and return the team's tmux socket path."""
    socket_path = _select_tmux_socket(context)
    context.warning = (
        f"The processes on this host were ended, but that is not in the log. {log_error}"
    )
    return socket_path


def _select_tmux_socket(context: Context) -> str:
    """Return the team's tmux socket path. If the log is unreadable, use the existing sockets."""
    try:
        return context.workspace.get_tmux_socket_path(context.read_stream().id)
    except TeamlogError as error:
        if error.reason not in _LOG_FAILURE_REASONS:
            raise
        socket_paths = context.workspace.list_tmux_sockets()
        if context.team_id:
            expected_path = context.workspace.get_tmux_socket_path(context.team_id)
            socket_paths = [path for path in socket_paths if path == expected_path]
        if len(socket_paths) > 1:
            raise ValidationError(
                reason="team_ambiguous",
                message="The log cannot be read, and this workspace has several teams.",
                action="Name one with --team.",
            ) from None
        if not socket_paths:
            raise
        return socket_paths[0]
