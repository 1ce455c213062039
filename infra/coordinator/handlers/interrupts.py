"""Interrupts a turn with a correction, and waits until interrupted turns have ended."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain import names
from teamlog.domain.commands.agents import InterruptAgent
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages.reasons import explain_reason, get_unreachable_reason
from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks import corrections
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler

if TYPE_CHECKING:
    from teamlog.domain.replies import ErrorFields
    from teamlog.projections.replies.agents import InterruptReply

_INTERRUPT_TIMEOUT_S = 15


@register_handler(InterruptAgent)
async def interrupt_agent(context: CommandContext, command: InterruptAgent) -> InterruptReply:
    """Return once the agent's turn has ended. The correction is delivered after that."""
    await context.authorize_leader_or_operator("interrupt an agent")

    def decide_events() -> list[Event]:
        team = context.team
        agent = team.agents[names.resolve_name(team, command.agent_id)]
        message_id = derive_message_id(f"interrupt {context.request.command_id}")
        return corrections.interrupt_task(
            team, agent, command.correction, context.caller, message_id
        )

    message, *_ = await context.execute(decide_events)
    assert isinstance(message, MessageAccepted)

    def has_turn_ended() -> bool:
        turns = context.team.agents[message.recipient].list_open_turns()
        return not any(turn.interrupt for turn in turns)

    await context.wait_until(has_turn_ended, _INTERRUPT_TIMEOUT_S)
    reply: InterruptReply = {
        "ok": True,
        "agent_id": message.recipient,
        "route_id": str(message.route_id),
        "message_id": message.message_id,
        "summary": f"Interrupted {message.recipient}. {message.route_id} continues.",
    }
    if has_turn_ended():
        return reply
    cause, action = _explain_running_turn(context.team, context.team.agents[message.recipient])
    error = f"The correction is queued, but the turn of {message.recipient} continues: {cause}."
    return {
        **reply,
        "ok": False,
        "summary": error,
        "reason": "not_interrupted",
        "error": error,
        "action": action,
    }


async def confirm_interrupts(context: CommandContext, events: list[Event]) -> ErrorFields | None:
    """Return the reply's error fields if a turn continues on a route that `events` canceled."""
    answers = [event for event in events if isinstance(event, RouteAnswered)]
    route_ids = {answer.route_id for answer in answers}
    owner_ids = {answer.owner for answer in answers if answer.owner in context.team.inboxes}
    owner_ids.discard(context.caller)

    def list_working_owners() -> list[str]:
        team = context.team
        return [
            owner_id
            for owner_id in sorted(owner_ids)
            if _is_working_on(team, team.get_agent(owner_id), route_ids)
        ]

    def have_workers_stopped() -> bool:
        return all(owner_id == LEADER for owner_id in list_working_owners())

    await context.wait_until(have_workers_stopped, _INTERRUPT_TIMEOUT_S)
    working_owner_ids = list_working_owners()
    if not working_owner_ids:
        return None
    owner = context.team.get_agent(working_owner_ids[0])
    cause, action = _explain_running_turn(context.team, owner)
    canceled_routes = ", ".join(sorted(route_ids))
    return {
        "ok": False,
        "reason": "not_interrupted",
        "error": f"Canceled {canceled_routes}, but the turn of {owner.id} continues: {cause}.",
        "action": action,
    }


def _is_working_on(team: Team, agent: Agent, route_ids: set[str]) -> bool:
    for message in team.inboxes[agent.id].in_flight.values():
        if message.served_route_id in route_ids and message.reason == "canceled":
            return True
    return any(turn.served_route_id in route_ids for turn in agent.list_open_turns())


def _explain_running_turn(team: Team, agent: Agent) -> tuple[str, str]:
    """Return why the agent's turn was not interrupted, and the action to suggest."""
    if agent is team.leader:
        return "teamlog never interrupts the leader", "Press Esc in the leader's pane."
    reason = get_unreachable_reason(team, agent)
    if not reason and agent.status == "blocked":
        reason = agent.reason
    if reason:
        return explain_reason(team, reason, agent.id)
    cause = "it has not reacted yet, or its pane is scrolled back or holds a draft"
    return cause, f"teamlog attach {agent.id}, or teamlog stop-agent {agent.id}"
