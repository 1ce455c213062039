"""Decisions on interrupting, stopping and removing an agent, and on suspending idle agents.

Suspension keeps the number of a team's panes within `max_panes`.
"""

from collections.abc import Callable

from teamlog.domain.agents import handoffs, spawning
from teamlog.domain.approvals import requests
from teamlog.domain.authorization import require_authority_over_agent
from teamlog.domain.commands.agents import StopAgent
from teamlog.domain.delivery import evidence
from teamlog.domain.errors import StateError
from teamlog.domain.events.agents import (
    AgentRemoved,
    AgentStartRequested,
    AgentStopRequested,
    AgentSuspended,
)
from teamlog.domain.events.base import Event
from teamlog.domain.history import TeamHistory
from teamlog.domain.observations import PaneObservation
from teamlog.domain.routes import ledger, settlement
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COMMAND_PROVIDER, Agent
from teamlog.domain.state.messages import Message
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks import turn_ends


def stop_agent(history: TeamHistory, agent: Agent, command: StopAgent, caller: str) -> Events:
    """Interrupt, stop or remove `agent`, according to `command.mode`.

    The checks run at the call. The returned iterator cancels routes lazily.
    """
    team = history.team
    assigned_routes = list(ledger.iter_assigned_routes(team, agent.id))
    if command.mode != "interrupt" or command.force:
        require_authority_over_agent(team, caller, agent, "stop")

    if command.mode == "interrupt":
        routes = _select_routes_to_interrupt(agent, assigned_routes, caller, force=command.force)
        return _cancel_routes(history, routes, caller, final_events=[])
    if command.mode == "end":
        final_events: list[Event] = []
        if agent.status != "stopped":
            final_events.append(AgentStopRequested(agent_id=agent.id))
        return _cancel_routes(history, assigned_routes, caller, final_events)

    if not command.force:
        require_agent_idle(team, agent, action="Wait for it, or do it again with force.")
    return iter(spawning.remove_agent(team, agent, AgentRemoved(agent_id=agent.id), caller))


def require_agent_idle(team: Team, agent: Agent, action: str) -> None:
    """Raise `StateError` with `action` if `agent` is in a turn or has an assigned route."""
    if agent.id in team.ledger.assigned or agent.status == "busy":
        route_list = ledger.format_routes(ledger.iter_assigned_routes(team, agent.id))
        raise StateError(
            reason="agent_at_work",
            message=f"{agent.id} is {agent.status}. Its assigned routes: {route_list}.",
            action=action,
        )


def _select_routes_to_interrupt(
    agent: Agent, assigned_routes: list[Route], caller: str, force: bool
) -> list[Route]:
    """Return the routes that an interrupt by `caller` cancels.

    If `agent` is working on another caller's route, the queued routes of `caller` are not selected:
    `force` selects that running route alone.
    """
    running_route_id = None
    if agent.turn and agent.is_working:
        running_route_id = agent.turn.served_route_id
    running_route = next((route for route in assigned_routes if route.id == running_route_id), None)

    if running_route and running_route.receiver != caller:
        if force:
            return [running_route]
        raise StateError(
            reason="nothing_to_interrupt",
            message=(
                f"{agent.id} is working on {running_route.id}, "
                f"which {running_route.receiver} gave it."
            ),
            action=(
                f"With force, this cancels {running_route.id}. "
                "For a queued task: teamlog cancel ROUTE"
            ),
        )

    caller_routes = [route for route in assigned_routes if route.receiver == caller]
    if not caller_routes:
        route_list = ledger.format_routes(iter(assigned_routes))
        raise StateError(
            reason="nothing_to_interrupt",
            message=f"{agent.id} has no task of yours. Its assigned routes: {route_list}.",
            action="With force, this cancels the task that it is working on, whoever gave it.",
        )
    return caller_routes


def _cancel_routes(
    history: TeamHistory, routes: list[Route], caller: str, final_events: list[Event]
) -> Events:
    for route in routes:
        if not route.outcome:  # it may have been canceled in the subtree of an earlier route
            yield from settlement.cancel_subtree(history, route, caller)
    yield from final_events


def has_pending_work(team: Team, agent: Agent) -> bool:
    """Return whether `agent` has an unsettled message, an assigned route or a handoff."""
    inbox = team.inboxes[agent.id]
    return bool(
        inbox.waiting
        or inbox.has_unconfirmed_messages()
        or agent.id in team.ledger.assigned
        or agent.context.handoff
    )


def select_agents_to_suspend(team: Team) -> list[Agent]:
    """Return the agents to suspend so that `team` is within `max_panes`, the longest idle first."""
    max_panes = team.settings.max_panes if team.settings else None
    if not max_panes:
        return []
    excess_count = len(team.list_launched_agents()) - max_panes
    if excess_count <= 0:
        return []
    candidates = [agent for agent in team.list_launched_agents() if _can_suspend(team, agent)]
    candidates.sort(key=lambda agent: agent.changed_position)
    return candidates[:excess_count]


def _can_suspend(team: Team, agent: Agent) -> bool:
    if agent.status != "idle" or agent.is_working or has_pending_work(team, agent):
        return False
    return agent.provider != COMMAND_PROVIDER  # it has no conversation to resume


def suspend_excess_agent(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Suspend `agent` if `max_panes` is exceeded and it is among the longest idle.

    Closing its pane must not discard a user's input, or end a background process of the CLI.
    """
    if not observation.is_input_unused or observation.has_background_work:
        return []
    if any(candidate is agent for candidate in select_agents_to_suspend(team)):
        return [AgentSuspended(agent_id=agent.id)]
    return []


def is_safe_to_restart(agent: Agent, observation: PaneObservation) -> bool:
    """Return whether `agent` is idle, with no turn, handoff or input that a restart would lose."""
    is_active = agent.is_working or agent.context.handoff or observation.is_busy
    return agent.status == "idle" and not is_active and observation.is_input_unused


def restart_if_relay_lost(agent: Agent, observation: PaneObservation) -> list[Event]:
    """Restart `agent` if its relay has exited, as soon as a restart loses no work or input.

    No CLI restarts an MCP server by itself.
    """
    if observation.has_lost_relay and is_safe_to_restart(agent, observation):
        return [AgentStartRequested(agent_id=agent.id, host=agent.host, reason="relay_lost")]
    return []


def restart_for_new_rules(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Restart a CLI that reads its rules only at launch, as soon as that loses no work or input."""
    if not agent.process.has_outdated_rules or not is_safe_to_restart(agent, observation):
        return []
    # The outcome of an open request is yet to be observed.
    if observation.has_background_work or requests.list_agent_approvals(team, agent.id):
        return []
    return [AgentStartRequested(agent_id=agent.id, host=agent.host, reason="rules_changed")]


def select_initially_suspended_ids(
    team: Team, suspendable_by_id: dict[str, bool], max_panes: int | None
) -> list[str]:
    """Return the ids of the agents that start as suspended, to stay within `max_panes`.

    `suspendable_by_id` maps each agent that is to start to whether it may be suspended.
    """
    if not max_panes:
        return []
    existing_agents = [
        team.agents[agent_id] for agent_id in suspendable_by_id if agent_id in team.agents
    ]
    required_ids = {agent.id for agent in existing_agents if has_pending_work(team, agent)}
    required_ids |= {
        agent_id for agent_id, can_suspend in suspendable_by_id.items() if not can_suspend
    }

    # Agents that are already suspended are the last to get a pane.
    suspended_ids = {agent.id for agent in existing_agents if agent.status == "sleeping"}
    optional_ids = [agent_id for agent_id in suspendable_by_id if agent_id not in required_ids]
    optional_ids.sort(key=lambda agent_id: agent_id in suspended_ids)

    other_pane_count = sum(
        1 for agent in team.list_launched_agents() if agent.id not in suspendable_by_id
    )
    free_pane_count = max(0, max_panes - other_pane_count - len(required_ids))
    return optional_ids[free_pane_count:]


def settle_agent_exit(
    history: TeamHistory,
    agent: Agent,
    transcript_lacks: Callable[[Message], bool],
    final_text: str,
    exit_event: Event,
) -> Events:
    """Settle the messages, turns, handoff and approvals of `agent`, then yield `exit_event`.

    `transcript_lacks` returns whether the complete transcript provably lacks a message.
    `final_text` is the last text of the turn that the exit interrupted.
    """
    yield from evidence.settle_messages_after_exit(history.team, agent, transcript_lacks)
    yield from turn_ends.abort_tasks(history, agent, final_text)
    yield from handoffs.fail_handoff(history, agent, "its process ended")
    yield from requests.withdraw_approvals(history.team, agent.id)
    yield exit_event
