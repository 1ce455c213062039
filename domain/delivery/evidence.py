"""Decides the status of a message from evidence, once the intent to paste it is stored."""

from collections.abc import Callable, Iterator
from typing import Literal

from teamlog.domain import limits, text
from teamlog.domain.delivery import admission
from teamlog.domain.events.agents import TurnArmed
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import (
    EvidenceWithdrawn,
    MessageCanceled,
    MessageConfirmed,
    MessageDelivered,
    MessageFailed,
    MessagePasted,
    MessageRequeued,
    MessageResubmitted,
    MessageUncertain,
)
from teamlog.domain.events.routes import IdlePushFailed, IdleReminded
from teamlog.domain.history import TeamHistory
from teamlog.domain.messages.notices import notify_senders
from teamlog.domain.observations import Evidence, PaneObservation, PromptRejection
from teamlog.domain.routes import settlement
from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.state.messages import Inbox, Message
from teamlog.domain.state.teams import Team

_MAX_PASTE_ATTEMPTS = 5
_CANCELLATION_DELAY_S = 1  # by then, the pane shows whether a canceled paste was submitted
_REJECTION_DELAY_S = 1
_RESUBMIT_DELAYS_S = (0.3, 0.6, 1.2, 2.4)

# What the pane options record of a paste: it was completed, it was attempted, or (None) neither.
PasteMarker = Literal["done", "try"] | None


def record_paste_result(
    team: Team, message: Message, paste_marker: PasteMarker, tmux_failed: bool
) -> list[Event]:
    """Record `paste_marker` for all messages in the paste of `message`.

    With no marker they are requeued, or they fail if tmux has reported an error too often.
    """
    recipient = message.recipient
    batch = team.inboxes[recipient].list_pasting_messages()
    if paste_marker:
        return [
            MessagePasted(message_id=entry.id, recipient=recipient, witness=paste_marker)
            for entry in batch
        ]
    if (
        tmux_failed
        and message.paste_failure_count + 1 >= _MAX_PASTE_ATTEMPTS
        and message.kind != "receipt"
    ):
        return _fail_messages(team, batch, "paste_failed")
    reason = "paste_failed" if tmux_failed else "not_pasted"
    if message.transport != "paste":
        reason = "transport_refused"
    return [
        MessageRequeued(message_id=entry.id, recipient=recipient, reason=reason) for entry in batch
    ]


def requeue_refused_messages(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Requeue, to be pasted, the messages that a structured transport has discarded."""
    return [
        MessageRequeued(message_id=message.id, recipient=agent.id, reason="transport_refused")
        for message in team.inboxes[agent.id].in_flight.values()
        if message.id in observation.refused_message_ids
        and message.status != "delivered"
        and not message.cancel_requested
    ]


def _fail_messages(team: Team, messages: list[Message], reason: str) -> list[Event]:
    events: list[Event] = [
        MessageFailed(message_id=message.id, recipient=message.recipient, reason=reason)
        for message in messages
    ]
    for message in messages:
        if message.kind == "reminder":
            events.append(IdlePushFailed(error=reason))
    events.extend(notify_senders(team, messages, status_text="has failed", reason=reason))
    return events


def evaluate_evidence(team: Team, agent: Agent, evidence: Evidence) -> list[Event]:
    """Mark as delivered or confirmed the messages whose tokens appear in `evidence`."""
    inbox = team.inboxes[agent.id]
    seen_ids = evidence.hook_ids | evidence.transcript_ids | evidence.screen_ids
    seen_messages = [message for message in map(inbox.find_message, seen_ids) if message]
    events = _refute_skipped_messages(team, inbox, seen_messages, evidence)
    for message in sorted(seen_messages, key=lambda message: message.accepted_position):
        if message.paste_started_position is None:
            continue  # teamlog never pasted it, so someone else typed its token
        is_transcribed = message.id in evidence.transcript_ids
        if message.joins_turn and not is_transcribed:
            continue  # its hook fires when the CLI queues it, and it can still be lost or recalled
        if message.status != "delivered":
            source = _select_evidence_source(message, evidence)
            is_joined = message.id in evidence.joined_ids
            events.append(
                MessageDelivered(
                    message_id=message.id, recipient=agent.id, evidence=source, joined=is_joined
                )
            )
            if message.sender == LEADER and message.kind != "nudge":
                events.append(TurnArmed(agent_id=agent.id, message_id=message.id))
            if message.kind == "reminder":
                events.append(IdleReminded(reason="all_idle"))
            if source != "hook":
                continue  # only a hook's evidence needs confirmation
        if is_transcribed:
            events.append(MessageConfirmed(message_id=message.id, recipient=agent.id))
    return events


def _select_evidence_source(
    message: Message, evidence: Evidence
) -> Literal["hook", "transcript", "screen"]:
    if message.id in evidence.hook_ids and not message.joins_turn:
        return "hook"
    return "transcript" if message.id in evidence.transcript_ids else "screen"


def _refute_skipped_messages(
    team: Team, inbox: Inbox, seen_messages: list[Message], evidence: Evidence
) -> list[Event]:
    """Withdraw the hook evidence of messages that were pasted before a transcribed one.

    A transcript is written in order, so a message that it has skipped will never appear in it.
    """
    latest_paste_position = max(
        (
            message.paste_started_position or 0
            for message in seen_messages
            if message.id in evidence.transcript_ids
        ),
        default=0,
    )
    if not latest_paste_position:
        return []
    events: list[Event] = []
    for message in inbox.in_flight.values():
        is_earlier = (message.paste_started_position or 0) < latest_paste_position
        if (
            is_earlier
            and message.id not in evidence.transcript_ids
            and message.status == "delivered"
        ):
            events.extend(_withdraw_hook_evidence(team, message))
    return events


def fail_rejected_messages(
    history: TeamHistory, agent: Agent, observation: PaneObservation
) -> Iterator[Event]:
    """Fail the messages that one of the user's prompt hooks has kept from the model."""
    team = history.team
    rejection = observation.rejection
    if not rejection:
        return
    detail = text.truncate_text(rejection.reason, limits.MAX_NOTE_CHARACTERS)
    for message in list(team.inboxes[agent.id].in_flight.values()):
        if not _is_rejected(message, rejection, observation):
            continue
        if message.status == "delivered":
            yield EvidenceWithdrawn(message_id=message.id, recipient=agent.id)
        yield MessageFailed(
            message_id=message.id, recipient=agent.id, reason="rejected_by_hook", detail=detail
        )
        route = team.ledger.routes.get(message.route_id or "")
        if route and route.id in team.ledger.undelivered_requests:
            body = f"A prompt hook of {agent.id} rejected the task: {detail}"
            yield from settlement.settle_route(history, route, status="failed", body=body)
        else:
            yield from notify_senders(
                team, [message], status_text="has failed", reason="rejected_by_hook", detail=detail
            )


def _is_rejected(
    message: Message, rejection: PromptRejection, observation: PaneObservation
) -> bool:
    if message.status == "uncertain" or message.transcript_offset >= rejection.transcript_offset:
        return False
    if rejection.message_ids is not None:
        return message.id in rejection.message_ids
    # The record names no prompt, and may yet turn out to be that of a Stop hook.
    return message.pasted and not observation.is_busy and observation.waited_s >= _REJECTION_DELAY_S


def check_in_flight_messages(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Resubmit a message that is still in the input field, and time out those without evidence."""
    if observation.is_busy or observation.input_block_reason:
        return []
    inbox = team.inboxes[agent.id]
    pasted_message = inbox.find_pasting_message()
    if (
        pasted_message
        and pasted_message.transport == "paste"
        and observation.input_matches_message
        and pasted_message.resubmit_count < len(_RESUBMIT_DELAYS_S)
    ):
        return _resubmit_if_due(agent, pasted_message, observation)
    events: list[Event] = []
    if observation.screen.kind == "box" and observation.waited_s >= _CANCELLATION_DELAY_S:
        for message in inbox.in_flight.values():
            if message.reason == "canceled":
                events.append(MessageCanceled(message_id=message.id, recipient=agent.id))
    if observation.waited_s < team.config.evidence_timeout_s:
        return events
    for message in inbox.in_flight.values():
        if message.status == "exposed":
            events.extend(_mark_uncertain(team, message, "no_evidence"))
        elif message.status == "delivered":
            events.extend(_withdraw_hook_evidence(team, message))
    return events


def _resubmit_if_due(agent: Agent, message: Message, observation: PaneObservation) -> list[Event]:
    delay_s = _RESUBMIT_DELAYS_S[message.resubmit_count]
    if not message.resubmit_count and observation.submit_pause_s:  # the paste included no Enter
        delay_s = observation.submit_pause_s
    if observation.waited_s < delay_s:
        return []
    return [
        MessageResubmitted(
            message_id=message.id, recipient=agent.id, attempt=message.resubmit_count + 1
        )
    ]


def settle_messages_after_exit(
    team: Team, agent: Agent, is_absent_from_transcript: Callable[[Message], bool]
) -> list[Event]:
    """Requeue, or mark as uncertain, the in-flight messages of an agent whose pane is given up.

    `is_absent_from_transcript` must be true only if the transcript is complete, and provably lacks
    the message.
    """
    events: list[Event] = []
    for message in team.inboxes[agent.id].in_flight.values():
        if message.status == "uncertain":
            if message.reason == "canceled":
                events.append(MessageCanceled(message_id=message.id, recipient=agent.id))
            continue
        if message.status == "delivered":
            events.append(EvidenceWithdrawn(message_id=message.id, recipient=agent.id))
        if is_absent_from_transcript(message):
            events.append(
                MessageRequeued(message_id=message.id, recipient=agent.id, reason="not_taken")
            )
        else:
            events.extend(_mark_uncertain(team, message, "transcript_unclear"))
    return events


def defer_or_fail_messages(team: Team, agent: Agent) -> list[Event]:
    """Defer the messages of an agent that is not running, or fail them if it was removed."""
    if agent is team.leader:
        return admission.defer_leader_messages(team)
    if agent.removed:
        inbox = team.inboxes[agent.id]
        messages = [*inbox.waiting.values(), *inbox.held.values()]
        return _fail_messages(team, messages, "recipient_removed")
    return admission.defer_messages(team, agent, f"recipient_{agent.status}")


def _withdraw_hook_evidence(team: Team, message: Message) -> list[Event]:
    withdrawn = EvidenceWithdrawn(message_id=message.id, recipient=message.recipient)
    return [withdrawn, *_mark_uncertain(team, message, "not_in_transcript")]


def _mark_uncertain(team: Team, message: Message, reason: str) -> list[Event]:
    events: list[Event] = [
        MessageUncertain(message_id=message.id, recipient=message.recipient, reason=reason)
    ]
    if message.kind == "reminder":
        events.append(IdlePushFailed(error=reason))
    events.extend(notify_senders(team, [message], status_text="is uncertain", reason=reason))
    return events
