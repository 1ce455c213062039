"""Handoffs, which replace an agent's context with a brief by using its CLI's clear command.

A handoff passes through these stages:

    waiting    until the agent is idle and its last turn result has been read
    briefing   the agent is asked for the brief, unless the caller gave one
    clearing   the clear command is pasted, with the same guard and paste marker as any message
    carrying   the brief is sent as the first prompt of the new conversation
    resuming   each route that is assigned to the agent gets a turn

Each step is a message whose id is derived from the handoff's id, so a crash repeats no step. Other
messages wait until the brief is delivered. No step is retried: if the outcome of one is uncertain,
the handoff fails.
"""

from itertools import takewhile

from teamlog.domain import limits, notes, text
from teamlog.domain.authorization import require_authority_over_agent
from teamlog.domain.errors import StateError, create_argument_error
from teamlog.domain.events.agents import EpisodeArchived, NoticePosted
from teamlog.domain.events.base import Event
from teamlog.domain.events.handoffs import (
    FinalTextWithheld,
    HandoffAdvanced,
    HandoffBriefed,
    HandoffEnded,
    HandoffStage,
    HandoffStarted,
)
from teamlog.domain.events.messages import MessageAccepted, MessageCanceled, MessageDelivered
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_handoff_message_id
from teamlog.domain.observations import PaneObservation
from teamlog.domain.routes import ledger, turn_results
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COMMAND_PROVIDER, COORDINATOR, Agent, Handoff
from teamlog.domain.state.messages import HANDOFF_KINDS, Message
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

CLEAR_COMMAND = "/clear"

_CLEAR_RENDER_DELAY_S = 1  # how long the screen may take to show the effect of the clear command
_MAX_QUOTED_CHARACTERS = 4000
_BRIEF_REQUEST_PROMPT = (
    "Your context is about to be replaced with a brief. Write that brief as your reply, with no "
    "tool calls: the goal, what is done, what you decided and why, and what comes next. Whoever "
    "reads it will know nothing else."
)


def start_handoff(team: Team, agent: Agent, caller: str, brief: str | None) -> list[Event]:
    """Return the events that start a handoff of `agent`.

    `brief` is required if `caller` is the agent itself. Without it, the agent is asked for one.
    """
    is_self_requested = caller == agent.id
    if not is_self_requested:
        require_authority_over_agent(team, caller, agent, "hand off")
    _check_can_hand_off(team, agent)

    brief_text = brief or ""
    is_brief_expected = is_self_requested or brief is not None
    if is_brief_expected and len(brief_text.strip()) < limits.MIN_BRIEF_CHARACTERS:
        raise create_argument_error(
            f"`brief` must have at least {limits.MIN_BRIEF_CHARACTERS} characters"
        )
    limits.check_body_size(len(brief_text.encode()))

    handoff_id = f"h{team.version + 1}"
    interrupted_message_ids = list(agent.turns) if is_self_requested else []
    events: list[Event] = [
        HandoffStarted(
            agent_id=agent.id,
            handoff_id=handoff_id,
            requested_by=caller,
            cut=interrupted_message_ids,
        )
    ]
    if brief:
        events.append(HandoffBriefed(agent_id=agent.id, handoff_id=handoff_id, brief=brief))
    return events


def _check_can_hand_off(team: Team, agent: Agent) -> None:
    """Raise `StateError` if the state or the provider of `agent` rules out a handoff."""
    if agent.context.handoff:
        raise StateError(
            reason="handoff_in_progress",
            message=f"{agent.id} is handing off already ({agent.context.handoff.stage}).",
            action=f"teamlog status {agent.id}",
        )
    if agent.spawn.reserved_by or any(
        route.node_id for route in ledger.iter_assigned_routes(team, agent.id)
    ):
        raise StateError(
            reason="reserved",
            message=f"{agent.id} is running a task for a plan or a schedule.",
            action="Hand off once that task is over.",
        )
    if not agent.is_running or not agent.pane or not agent.session:
        raise StateError(
            reason="agent_not_running",
            message=f"{agent.id} is {agent.status}.",
            action=f"teamlog start-agent {agent.id}",
        )
    # A leader that teamlog did not launch has no hooks, and its process stands in for a launch id.
    leader_pane = agent.pane.leader_pane
    is_launched_externally = leader_pane and leader_pane.birth == leader_pane.cli_process
    if agent.provider == COMMAND_PROVIDER or is_launched_externally:
        raise StateError(
            reason="handoff_unsupported",
            message=f"{agent.id} has no teamlog hooks, so a new conversation cannot be tracked.",
            action="Clear it by hand, or start it anew.",
        )


def advance_handoff(history: TeamHistory, agent: Agent, observation: PaneObservation) -> Events:
    """Advance the handoff of `agent` through every stage that `observation` permits."""
    previous_stage = None
    while agent.context.handoff and agent.context.handoff.stage != previous_stage:
        handoff = agent.context.handoff
        previous_stage = handoff.stage
        if failure_reason := _find_failure_reason(history.team, agent, handoff):
            yield from fail_handoff(history, agent, failure_reason)
        else:
            yield from _STAGE_HANDLERS[handoff.stage](history, agent, handoff, observation)
    yield from _cancel_stale_messages(history.team, agent)


def expire_handoff(history: TeamHistory, agent: Agent) -> Events:
    """Fail the handoff of `agent`, whose timeout has elapsed.

    The `resuming` stage has no timeout: each of its messages waits for the turns before it.
    """
    if agent.context.handoff and agent.context.handoff.stage != "resuming":
        timeout_s = history.team.config.handoff_timeout_s
        reason = f"it was still {agent.context.handoff.stage} after {timeout_s:g} s"
        yield from fail_handoff(history, agent, reason)


def fail_handoff(history: TeamHistory, agent: Agent, reason: str) -> Events:
    """End the handoff of `agent`, if any, and apply the final texts that it withheld."""
    handoff = agent.context.handoff
    if not handoff:
        return
    yield HandoffEnded(agent_id=agent.id, handoff_id=handoff.id, failure=reason)
    yield from _cancel_stale_messages(history.team, agent)
    for route_id, position in handoff.withheld_positions.items():
        route = history.find_route(route_id)
        if route and route.moved_position < position:
            final_text = history.get_event(position, FinalTextWithheld).text
            yield from turn_results.apply_final_text(history, route, "final", final_text)

    notice = f"The handoff of your context has failed: {reason}."
    brief_message_id = derive_handoff_message_id(handoff.id, "carrying")
    if history.find_accepted_message(brief_message_id):
        notice += f' read_message(message_id="{brief_message_id}") returns its brief.'
    if agent.removed:
        return
    if handoff.requested_by == agent.id:
        # The agent has ended its turn, and needs a prompt to continue.
        yield _create_step_message(agent, handoff, step="failure", content=notice, kind="fyi")
    else:
        yield NoticePosted(readers=[agent.id], text=notice)


def _find_failure_reason(team: Team, agent: Agent, handoff: Handoff) -> str | None:
    clear_message = _find_clear_message(team, agent, handoff)
    is_clear_queued = clear_message and not clear_message.pasted
    is_before_clear = handoff.stage in ("waiting", "briefing") or is_clear_queued
    if is_before_clear and handoff.session_id and _has_new_session(agent, handoff):
        return "its conversation changed before the clear"
    if handoff.has_failed_step:
        return "one of its messages was canceled, or could not be pasted"
    for message in _list_handoff_messages(team, agent):
        if message.status == "uncertain" and message.reason != "canceled":
            return f"nothing shows that its message was taken while {handoff.stage}"
    return None


def _handle_waiting(
    history: TeamHistory, agent: Agent, handoff: Handoff, observation: PaneObservation
) -> Events:
    has_work_in_progress = (
        agent.is_working or history.team.inboxes[agent.id].has_unconfirmed_messages()
    )
    if observation.screen.kind != "box" or observation.is_busy or has_work_in_progress:
        return
    if handoff.brief_position:
        yield from _begin_clearing(history, agent, handoff)
    else:
        yield _create_stage_event(agent, handoff, "briefing")
        yield _create_step_message(agent, handoff, step="briefing", content=_BRIEF_REQUEST_PROMPT)


def _handle_briefing(
    history: TeamHistory, agent: Agent, handoff: Handoff, observation: PaneObservation
) -> Events:
    if not _list_handoff_messages(history.team, agent) and not agent.is_working:
        yield from _begin_clearing(history, agent, handoff)


def _begin_clearing(history: TeamHistory, agent: Agent, handoff: Handoff) -> Events:
    """Queue the clear command, and the brief that follows it."""
    brief = None
    if handoff.brief_position:
        brief = history.get_event(handoff.brief_position, HandoffBriefed).brief
    if not brief:
        yield from fail_handoff(history, agent, "it wrote no brief")
        return

    if handoff.requested_by == agent.id and not _list_routes_to_resume(history.team, agent):
        instruction = "Go on from there."
    else:
        instruction = 'For now, reply only "ready". Any tasks follow.'
    # The system prompt has only the notes that were saved before the agent's launch.
    saved_notes = notes.format_notes_for_prompt(history, agent.id)
    prompt = f"Your context was replaced with this brief:\n\n{brief}{saved_notes}\n\n{instruction}"
    yield _create_stage_event(agent, handoff, "clearing")
    yield _create_step_message(agent, handoff, step="clearing", content=CLEAR_COMMAND, kind="clear")
    yield _create_step_message(agent, handoff, step="carrying", content=prompt)


def _handle_clearing(
    history: TeamHistory, agent: Agent, handoff: Handoff, observation: PaneObservation
) -> Events:
    clear_message = _find_clear_message(history.team, agent, handoff)
    if not clear_message or not clear_message.pasted:
        return
    if observation.screen.kind != "box" or observation.is_busy:
        return
    is_input_consumed = (
        observation.screen.draft is None and observation.waited_s >= _CLEAR_RENDER_DELAY_S
    )
    if _has_new_session(agent, handoff):
        yield MessageDelivered(message_id=clear_message.id, recipient=agent.id, evidence="session")
    elif is_input_consumed and not observation.reports_cleared_session_id:
        # This CLI reports a new session only with its first prompt, so the next stage verifies it.
        yield MessageDelivered(message_id=clear_message.id, recipient=agent.id, evidence="screen")
    else:
        return
    yield _create_stage_event(agent, handoff, "carrying")


def _handle_carrying(
    history: TeamHistory, agent: Agent, handoff: Handoff, observation: PaneObservation
) -> Events:
    if _list_handoff_messages(history.team, agent):
        return
    if not _has_new_session(agent, handoff):
        yield from fail_handoff(history, agent, "the CLI kept its conversation")
        return
    assert handoff.brief_position and agent.session
    yield EpisodeArchived(
        agent_id=agent.id,
        brief_at=handoff.brief_position,
        old_session_id=handoff.session_id,
        new_session_id=agent.session.id,
    )
    yield _create_stage_event(agent, handoff, "resuming")
    for route in _list_routes_to_resume(history.team, agent):
        prompt = _format_resume_prompt(history, route)
        yield create_next_leg(
            route, _create_step_message(agent, handoff, step=route.id, content=prompt)
        )


def _handle_resuming(
    history: TeamHistory, agent: Agent, handoff: Handoff, observation: PaneObservation
) -> Events:
    yield from _cancel_stale_messages(history.team, agent)
    if not _list_handoff_messages(history.team, agent):
        yield HandoffEnded(agent_id=agent.id, handoff_id=handoff.id, failure=None)


_STAGE_HANDLERS = {
    "waiting": _handle_waiting,
    "briefing": _handle_briefing,
    "clearing": _handle_clearing,
    "carrying": _handle_carrying,
    "resuming": _handle_resuming,
}


def _cancel_stale_messages(team: Team, agent: Agent) -> Events:
    """Cancel the messages of an ended handoff, and resume prompts whose route has since changed."""
    for message in _list_handoff_messages(team, agent):
        route = team.ledger.routes.get(message.route_id or "")
        is_stale = not agent.context.handoff or (
            route and route.moved_position > message.accepted_position
        )
        if is_stale and message.status in ("accepted", "uncertain"):
            yield MessageCanceled(message_id=message.id, recipient=agent.id)


def _list_handoff_messages(team: Team, agent: Agent) -> list[Message]:
    """Return the unsettled handoff messages. Those that wait are at the head of the queue."""
    inbox = team.inboxes[agent.id]
    messages = [message for message in inbox.in_flight.values() if message.kind in HANDOFF_KINDS]
    messages.extend(
        takewhile(lambda message: message.kind in HANDOFF_KINDS, inbox.waiting.values())
    )
    return messages


def _find_clear_message(team: Team, agent: Agent, handoff: Handoff) -> Message | None:
    return team.inboxes[agent.id].find_message(derive_handoff_message_id(handoff.id, "clearing"))


def _list_routes_to_resume(team: Team, agent: Agent) -> list[Route]:
    assigned_routes = ledger.iter_assigned_routes(team, agent.id)
    return [route for route in assigned_routes if route.delivered_count and route.status == "open"]


def _has_new_session(agent: Agent, handoff: Handoff) -> bool:
    return agent.session is not None and agent.session.id != handoff.session_id


def _create_stage_event(agent: Agent, handoff: Handoff, stage: HandoffStage) -> HandoffAdvanced:
    assert agent.pane and agent.session
    return HandoffAdvanced(
        agent_id=agent.id,
        handoff_id=handoff.id,
        stage=stage,
        pane_id=agent.pane.id,
        pid=agent.pane.pid,
        session_id=agent.session.id,
    )


def _create_step_message(
    agent: Agent, handoff: Handoff, step: str, content: str, kind: str = "handoff"
) -> MessageAccepted:
    return MessageAccepted(
        message_id=derive_handoff_message_id(handoff.id, step),
        recipient=agent.id,
        sender=COORDINATOR,
        content=content,
        kind=kind,
    )


def _format_resume_prompt(history: TeamHistory, route: Route) -> str:
    request = history.find_sent_message(route.request_id)
    handoff = history.team.get_agent(route.owner).context.handoff
    assert request and handoff
    request_text = text.truncate_text(request.content, _MAX_QUOTED_CHARACTERS)
    paragraphs = [
        f"Go on with {route.id}, which you owe to {route.receiver}. Your final text answers it.",
        f"The request ({request.message_id}):\n{request_text}",
    ]
    if position := handoff.withheld_positions.get(route.id):
        withheld_event = history.get_event(position, FinalTextWithheld)
        final_text = text.truncate_text(withheld_event.text, _MAX_QUOTED_CHARACTERS)
        paragraphs.append(
            f"Your last words before the handoff, which were not passed on:\n{final_text}"
        )
    return "\n\n".join(paragraphs)
