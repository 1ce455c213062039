"""The admission check: whether an agent can be given its next message now, and if not, why."""

from datetime import UTC, datetime
from itertools import islice, takewhile

from teamlog.domain import limits
from teamlog.domain.delivery import startup_dialogs
from teamlog.domain.delivery.rendering import MAX_INLINE_CHARACTERS
from teamlog.domain.delivery.task_abandonment import abandon_waiting_tasks
from teamlog.domain.events.agents import AgentBlocked, AgentBusy, AgentIdle, KeyChosen
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import (
    DeliveryBlocked,
    MessageDeferred,
    MessageDeferredAtStartup,
    MessageDeferredBusy,
    MessagePasteStarted,
    TransportName,
)
from teamlog.domain.events.routes import IdleClassified
from teamlog.domain.events.tasks import AgentRateLimited
from teamlog.domain.history import TeamHistory
from teamlog.domain.messages.notices import notify_senders
from teamlog.domain.observations import PaneObservation
from teamlog.domain.routes import ledger, worktree_rules
from teamlog.domain.state.agents import COMMAND_PROVIDER, LEADER, Agent
from teamlog.domain.state.messages import Message
from teamlog.domain.state.teams import Team
from teamlog.domain.times import format_timestamp
from teamlog.domain.usage import budgets

_UNRECOGNIZED_SCREEN_TIMEOUT_S = 3  # a partly drawn screen must not be reported
_UNRECOGNIZED_STARTUP_SCREEN_TIMEOUT_S = 20
_GUARD_BACKOFF_STEP_S = 0.2
_MAX_BACKOFF_S = 60
_MAX_BACKOFF_DOUBLINGS = 6
_KEY_REPEAT_INTERVAL_S = 2  # a CLI gives another meaning to a second Esc or Ctrl-C that is sooner
_MAX_KEY_PRESSES = 6
_MAX_BATCHED_RECEIPTS = 15
_MAX_BATCH_SCAN_LENGTH = 200

_DEFERRAL_TYPES = {
    "recipient_busy": MessageDeferredBusy,
    "actionable_startup_prompt": MessageDeferredAtStartup,
}
# Handoff stage: the only kind of message that it admits. A stage that is not listed admits all.
_ADMITTED_KIND_BY_HANDOFF_STAGE = {
    "waiting": "",
    "briefing": "handoff",
    "clearing": "clear",
    "carrying": "handoff",
}
# These conditions need an intervention, so the senders are notified.
_PERSISTENT_REASONS = ("recipient_dead", "trust_auto_answer_exhausted")


def update_agent_status(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Return the events that change the status of `agent` to what `observation` shows."""
    is_ready = bool(agent.pane and agent.pane.ready)
    screen = observation.screen
    if observation.input_block_reason == "not_in_foreground":
        return _mark_blocked(agent, observation.input_block_reason)
    if screen.kind == "box":
        if not is_ready and (screen.busy or not observation.is_reading_input):
            return []
        return _update_status_at_input_field(agent, observation)
    if screen.kind == "output" and is_ready:
        return _mark_busy(agent)
    if screen.kind == "dialog":
        if is_ready or agent is team.leader:
            return _mark_blocked(agent, "dialog")
        reason = startup_dialogs.find_blocking_reason(agent, observation)
        return _mark_blocked(agent, reason) if reason else []
    timeout_s = (
        _UNRECOGNIZED_SCREEN_TIMEOUT_S if is_ready else _UNRECOGNIZED_STARTUP_SCREEN_TIMEOUT_S
    )
    if observation.screen_age_s >= timeout_s:
        return _mark_blocked(agent, "unrecognised_screen")
    return []


def _update_status_at_input_field(agent: Agent, observation: PaneObservation) -> list[Event]:
    if observation.is_busy:
        return _mark_busy(agent)
    if limit_end := _find_rate_limit_end(agent, observation):
        if agent.status == "rate_limited" and agent.rate_limited_until == limit_end:
            return []
        return [AgentRateLimited(agent_id=agent.id, until=limit_end)]
    if agent.turn and agent.turn.phase in ("background", "retrying"):
        return _mark_busy(agent)
    if agent.status == "idle":
        return []
    return [AgentIdle(agent_id=agent.id)]


def _mark_busy(agent: Agent) -> list[Event]:
    if agent.status == "busy":
        return []
    return [AgentBusy(agent_id=agent.id)]


def _mark_blocked(agent: Agent, reason: str) -> list[Event]:
    if reason == agent.reason:
        return []
    events: list[Event] = [AgentBlocked(agent_id=agent.id, reason=reason)]
    if reason == "unrecognised_screen":
        events.append(
            IdleClassified(
                agent_id=agent.id, provider=agent.provider, state="unknown", reason=reason
            )
        )
    return events


def _find_rate_limit_end(agent: Agent, observation: PaneObservation) -> str | None:
    """Return the ISO time at which the agent's usage limit ends, or None if it is at no limit."""
    if agent.turn and agent.turn.phase == "rate_limited":
        return agent.turn.due_at
    if not observation.reset_time:
        return None
    remaining_s = observation.reset_time - observation.now.timestamp()
    if 0 < remaining_s < limits.MAX_RATE_LIMIT_WAIT_S:
        return datetime.fromtimestamp(observation.reset_time, UTC).isoformat()
    return None


def may_press_key(agent: Agent, observation: PaneObservation) -> bool:
    """Return whether a key may be pressed now. One with no effect is repeated, up to a limit."""
    pane = agent.pane
    if not pane or observation.input_block_reason or pane.key_count >= _MAX_KEY_PRESSES:
        return False
    return not pane.key_count or observation.since_key_s >= _KEY_REPEAT_INTERVAL_S


def interrupt_turn(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Interrupt a turn that was canceled, or that an urgent message preempts.

    Afterwards, clear the prompt if the CLI has restored it to its input field.
    """
    turn = agent.turn
    pane = agent.pane
    screen = observation.screen
    if not pane or observation.input_block_reason or screen.kind != "box":
        return []
    is_safe_to_interrupt = screen.busy and screen.draft is None
    if turn and turn.interrupt and is_safe_to_interrupt and agent is not team.leader:
        if may_press_key(agent, observation):
            return [KeyChosen(agent_id=agent.id, key="Interrupt", message_id=turn.message_id)]
    elif pane.restored_prompt_id and observation.input_matches_message and not screen.busy:
        prompt_id = pane.restored_prompt_id
        if screen.is_draft_clipped:
            if observation.since_key_s >= _KEY_REPEAT_INTERVAL_S and may_press_key(
                agent, observation
            ):
                return [KeyChosen(agent_id=agent.id, key="ClearAll", message_id=prompt_id)]
        elif pane.key != "Clear" or may_press_key(agent, observation):
            return [KeyChosen(agent_id=agent.id, key="Clear", message_id=prompt_id)]
    return []


def admit_next_message(
    history: TeamHistory, agent: Agent, observation: PaneObservation
) -> list[Event]:
    """Start the paste of the agent's next message, or log why the message must wait."""
    team = history.team
    message = team.inboxes[agent.id].peek_next_message()
    if not message or not agent.pane:
        return []
    joins_turn = (
        message.priority == "now" and observation.accepts_mid_turn_input and observation.is_busy
    )
    if agent.context.handoff:
        admitted_kind = _ADMITTED_KIND_BY_HANDOFF_STAGE.get(
            agent.context.handoff.stage, message.kind
        )
        if message.kind != admitted_kind:
            return defer_messages(team, agent, "handing_off")
    transport = _select_transport(message, observation)
    if reason := _find_deferral_reason(team, agent, observation, message, joins_turn, transport):
        return defer_messages(team, agent, reason)
    if observation.screen.kind != "box":
        return []
    now = format_timestamp(observation.now)
    if not budgets.is_turn_within_budget(history, agent.id, message.served_route_id, now):
        return defer_messages(team, agent, "budget_exhausted")
    if worktree_rules.find_route_to_update(team, agent, message):
        return defer_messages(team, agent, "updating_worktree")
    if message.paste_failure_count:
        failure_backoff_s = 2 ** min(message.paste_failure_count - 1, _MAX_BACKOFF_DOUBLINGS)
        if observation.waited_s < min(failure_backoff_s, _MAX_BACKOFF_S):
            return defer_messages(team, agent, "paste_failed")
    # The paste guard stops each attempt while the cursor moves. Those must not fill the log.
    guard_backoff_s = (message.guard_rejection_count - 1) * _GUARD_BACKOFF_STEP_S
    if observation.waited_s < min(guard_backoff_s, _MAX_BACKOFF_S):
        return []
    events: list[Event] = [*abandon_waiting_tasks(agent)]
    events.append(
        MessagePasteStarted(
            message_id=message.id,
            recipient=agent.id,
            pane_id=agent.pane.id,
            transcript_offset=observation.transcript_offset,
            joining=joins_turn,
            note=_build_note(team, agent, message),
            transport=transport,
        )
    )
    for receipt in _select_batched_receipts(team, message):
        events.append(
            MessagePasteStarted(
                message_id=receipt.id,
                recipient=agent.id,
                pane_id=agent.pane.id,
                transcript_offset=observation.transcript_offset,
                riding=True,
                transport=transport,
            )
        )
    return events


def _select_transport(message: Message, observation: PaneObservation) -> TransportName:
    """A structured transport takes only prompts, and `clear` is a command of the CLI."""
    if message.needs_paste or message.kind == "clear":
        return "paste"
    return observation.structured_transport or "paste"


def _select_batched_receipts(team: Team, first_message: Message) -> list[Message]:
    """Return the queued receipts to paste along with `first_message`, if that is a receipt.

    Receipts for the same parent route share a turn, unless one would overtake an earlier message
    from its sender.
    """
    recipient = first_message.recipient
    if first_message.kind != "receipt" or team.get_agent(recipient).provider == COMMAND_PROVIDER:
        return []
    batch = []
    skipped_senders = set()
    remaining_characters = MAX_INLINE_CHARACTERS - first_message.character_count
    for message in islice(team.inboxes[recipient].waiting.values(), 1, _MAX_BATCH_SCAN_LENGTH):
        if (
            message.kind == "receipt"
            and message.served_route_id == first_message.served_route_id
            and message.sender not in skipped_senders
            and message.character_count <= remaining_characters
        ):
            batch.append(message)
            remaining_characters -= message.character_count
        else:
            skipped_senders.add(message.sender)
    return batch[:_MAX_BATCHED_RECEIPTS]


def _build_note(team: Team, agent: Agent, message: Message) -> str | None:
    """Join the agent's pending notices and its route summary, to be pasted with `message`."""
    if message.kind == "clear":
        return None
    sentences = [notice for _, notice in agent.notices if notice]
    if route_summary := _summarize_routes(team, agent):
        sentences.append(route_summary)
    return " ".join(sentences) or None


def _summarize_routes(team: Team, agent: Agent) -> str | None:
    """List the routes of an agent whose context was cleared or compacted."""
    if not agent.context.is_lost:
        return None
    assigned = ledger.format_routes(
        route for route in ledger.iter_assigned_routes(team, agent.id) if route.delivered_count
    )
    pending = ledger.format_routes(ledger.iter_pending_routes(team, agent.id))
    if assigned == "none" and pending == "none":
        return None
    return f"you owe: {assigned}. You await: {pending}."


def _find_deferral_reason(
    team: Team,
    agent: Agent,
    observation: PaneObservation,
    message: Message,
    joins_turn: bool,
    transport: TransportName,
) -> str | None:
    """Return the key of `REASONS` that keeps `message` from being submitted now, if any."""
    assert agent.pane
    if not agent.pane.ready and observation.screen.kind == "dialog":
        if agent.pane.startup_exhausted:
            return "trust_auto_answer_exhausted"
        return "actionable_startup_prompt"
    if agent.status == "blocked":
        return agent.reason
    if not agent.pane.ready:
        return "recipient_starting"
    if observation.input_block_reason and transport == "paste":
        return observation.input_block_reason
    for earlier_message in team.inboxes[agent.id].in_flight.values():
        if earlier_message.status == "exposed" or earlier_message.reason == "canceled":
            return "recipient_busy"
    if agent.status == "rate_limited":
        return "rate_limited"
    # A turn stays open until its answer has been read, which must precede the next paste.
    if (observation.is_busy or agent.list_open_turns()) and not joins_turn:
        return "recipient_busy"
    if agent.id in team.ledger.unverified.values():
        return "verifying"
    for turn in agent.turns.values():
        is_same_route = (
            turn.served_route_id is not None and turn.served_route_id == message.served_route_id
        )
        if turn.holds_queue and not is_same_route:
            return "background_work" if turn.phase == "background" else "recipient_busy"
    return "draft" if observation.screen.draft is not None and transport == "paste" else None


def defer_leader_messages(team: Team) -> list[Event]:
    """Log once for each message in the leader's queue that no leader is attached."""
    # The messages that are not yet logged are at either end of the queue.
    queue = team.inboxes[LEADER].waiting.values()
    messages = list(takewhile(lambda message: not message.is_block_logged, queue))
    if len(messages) < len(queue):
        newest_first = list(takewhile(lambda message: not message.is_block_logged, reversed(queue)))
        messages.extend(reversed(newest_first))
    return [
        DeliveryBlocked(
            message_id=message.id,
            recipient=LEADER,
            sender=message.sender,
            reason="leader_not_attached",
        )
        for message in messages
    ]


def defer_messages(team: Team, agent: Agent, reason: str) -> list[Event]:
    """Log that the messages queued for `agent` wait because of `reason`.

    The first message logs each change of reason. The others wait for the same condition, and log
    only their first reason; otherwise each change would cost one event for every queued message.
    A persistent reason is logged for all of them, and their senders are notified.
    """
    inbox = team.inboxes[agent.id]
    first_message = inbox.peek_next_message()
    if not first_message:
        return []
    queue = inbox.waiting.values()
    if reason in _PERSISTENT_REASONS:
        messages = [message for message in queue if message.reason != reason]
    else:
        messages = list(takewhile(lambda message: message.reason is None, reversed(queue)))
        messages.reverse()
        if first_message.reason != reason and len(messages) < len(queue):
            messages.insert(0, first_message)
    deferral_type = _DEFERRAL_TYPES.get(reason, MessageDeferred)
    events: list[Event] = [
        deferral_type(
            message_id=message.id, recipient=agent.id, sender=message.sender, reason=reason
        )
        for message in messages
    ]
    if reason in _PERSISTENT_REASONS:
        events.extend(notify_senders(team, messages, status_text="is waiting", reason=reason))
    return events
