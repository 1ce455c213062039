"""Stops an agent's running turn, and continues its task with a correction."""

from teamlog.domain import limits, text
from teamlog.domain.errors import StateError
from teamlog.domain.events.agents import NoticePosted
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.ids import derive_message_id
from teamlog.domain.routes import ledger
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR, Agent
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

_DEFAULT_CORRECTION = (
    "Stop working. Say what you have done and what is left, and end your turn with NEED:."
)


def interrupt_task(
    team: Team, agent: Agent, correction: str | None, caller: str, message_id: str
) -> list[Event]:
    """Queue `correction` as an urgent follow-up to the running task, and tell its requester.

    Raise `StateError` if the worker `agent` is not working on a task.
    """
    turn = agent.turn
    route = team.ledger.routes.get(turn.served_route_id or "") if turn else None
    is_at_work = turn and route and agent.is_working and not route.outcome
    if not (turn and route and is_at_work and ledger.is_current_turn(route, agent.id, turn)):
        raise StateError(
            reason="nothing_to_interrupt",
            message=f"{agent.id} is {agent.status}, and is not working on a task.",
            action=f'teamlog send {agent.id} "…"',
        )
    correction = (correction or "").strip()
    limits.check_body_size(len(correction.encode()))
    content = correction or _DEFAULT_CORRECTION
    message = MessageAccepted(
        message_id=message_id,
        recipient=agent.id,
        sender=caller,
        content=f"I interrupted your turn on {route.id}, which is still your task.\n\n{content}",
        # Unlike a nudge, a follow-up becomes a new task if the route is answered first.
        kind="task" if correction else "nudge",
        priority="urgent",
    )
    return [create_next_leg(route, message), *_notify_requester(team, route, caller, correction)]


def _notify_requester(team: Team, route: Route, caller: str, correction: str) -> list[Event]:
    if route.receiver == caller or not team.has_participant(route.receiver):
        return []
    content = f"The {caller} interrupted {route.owner} on {route.id} ({route.summary})"
    content += f", with this correction: {text.summarize_text(correction)}" if correction else "."
    if route.receiver not in (LEADER, OPERATOR):  # a worker has nothing to do, so it gets no turn
        return [NoticePosted(readers=[route.receiver], text=content)]
    notice = MessageAccepted(
        message_id=derive_message_id(f"interrupted {team.version}"),
        recipient=route.receiver,
        sender=COORDINATOR,
        content=content,
        kind="fyi",
        chat=route.chat if route.receiver == OPERATOR else None,
    )
    return [notice]
