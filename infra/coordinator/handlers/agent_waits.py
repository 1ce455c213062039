"""Waits for the effects of a stored agent command, and reads their results."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from teamlog.domain.agents import spawning
from teamlog.domain.errors import StateError
from teamlog.domain.events.base import Event
from teamlog.domain.state.agents import Agent
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.workspace import Workspace

EventT = TypeVar("EventT", bound=Event)

NOT_STARTED_STATUSES = ("dead", "starting", "stopped")

_STOP_TIMEOUT_S = 25
_MAX_SCREEN_LINES = 5


async def wait_for_start(
    context: CommandContext, agent_id: str, timeout_s: float, spawn_token: str | None = None
) -> None:
    """Wait until the agent has finished starting, successfully or not, or is unreachable.

    With `spawn_token`, wait until that spawn has completed or has been rolled back.
    """

    def has_finished() -> bool:
        agent = context.team.agents[agent_id]
        if context.team.is_agent_unreachable(agent):
            return True
        if spawn_token:
            return agent.spawn.launch_id != spawn_token or not agent.spawn.is_pending
        return agent.status != "starting"

    await context.wait_until(has_finished, timeout_s)
    await context.team_runtime.save_environments()


def describe_launch_failure(workspace: Workspace, agent: Agent, launch_id: str) -> str:
    """Return an error message with the cause and the last lines of the launch's screen."""
    cause = agent.process.last_exit_reason or "it was not ready in time, or was stopped"
    message = f"{agent.id} did not start: {cause.rstrip('.')}."
    try:
        screen_lines = Path(workspace.get_last_screen_path(launch_id)).read_text().split("\n")
    except OSError:
        return message
    lines = [line.strip() for line in screen_lines if line.strip() and "Pane is dead" not in line]
    if lines:
        message += f" Its screen said: {' / '.join(lines[-_MAX_SCREEN_LINES:])}"
    return message


async def wait_for_removal(writer: EventWriter, agent_id: str) -> None:
    """Wait until a removed agent's resources are released, or a new agent has its id."""

    def is_cleaned_up(agent: Agent) -> bool:
        return not agent.removed or spawning.is_cleaned_up(writer.team, agent)

    await wait_for_stop(writer, agent_id, is_cleaned_up)


async def wait_for_stop(
    writer: EventWriter, agent_id: str, has_stopped: Callable[[Agent], bool]
) -> None:
    """Wait for `has_stopped`. Raises `StateError` on a timeout or an unreachable host."""

    def has_finished() -> bool:
        agent = writer.team.agents[agent_id]
        return has_stopped(agent) or writer.team.is_agent_unreachable(agent)

    await writer.wait_for_stored_effect(has_finished, _STOP_TIMEOUT_S)
    agent = writer.team.agents[agent_id]
    if has_stopped(agent):
        return
    if writer.team.is_agent_unreachable(agent):
        raise StateError(
            reason="host_unreachable",
            message=f"{agent_id} is stopped once its host, {agent.host}, can be reached again.",
            action="teamlog hosts",
        )
    raise StateError(
        reason="stop_incomplete",
        message=f"{agent_id} has not stopped.",
        action=f"teamlog why {agent_id}",
    )


def find_event_since_command(
    context: CommandContext, event_type: type[EventT], agent_id: str
) -> EventT | None:
    """Return the agent's first `event_type` event at or after the command's first event."""
    history = context.history
    query = EventQuery(types=[event_type.wire_name], agents=[agent_id])
    command_position = history.find_command_position(context.request.command_id) or 1
    record = context.runtime.repository.retry_after_rebuild(
        lambda: next(find_records(history, query, None, command_position - 1), None)
    )
    return history.get_event(record.position, event_type) if record else None
