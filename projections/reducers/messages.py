"""The reducer of inboxes, which hold each message from its acceptance until it is settled."""

from teamlog.domain.events.messages import (
    DeliveryBlocked,
    EvidenceWithdrawn,
    MessageAccepted,
    MessageCanceled,
    MessageConfirmed,
    MessageConsumed,
    MessageDeferred,
    MessageDelivered,
    MessageEvent,
    MessageFailed,
    MessageHeld,
    MessagePasted,
    MessagePasteStarted,
    MessageReleased,
    MessageRequeued,
    MessageRerouted,
    MessageResubmitted,
    MessageUncertain,
)
from teamlog.domain.messages.chains import compute_chain_length
from teamlog.domain.messages.lifecycle import STATUS_TRANSITIONS
from teamlog.domain.state.messages import HANDOFF_KINDS, Inbox, Message
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers import chat, lifecycle, routes
from teamlog.projections.reducers.registry import register_reducer

# These kinds overtake waiting tasks, so that a task in progress ends before the next one starts.
_EXPEDITED_KINDS = (*HANDOFF_KINDS, "nudge")
_EVENTS_AFFECTING_ROUTES = {
    MessageDelivered,
    EvidenceWithdrawn,
    MessageConsumed,
    MessageRerouted,
    MessageCanceled,
    MessageFailed,
}


@register_reducer(MessageEvent)
def _apply_message_event(team: Team, event: MessageEvent, position: int, timestamp: str) -> None:
    # The operator has no pane and no inbox. Messages to the operator are read from the log.
    inbox = team.inboxes.get(event.recipient)
    if type(event) is MessageAccepted:
        _accept_message(team, inbox, event, position)
        return
    if inbox is None or type(event) is MessageReleased:
        return
    message_id = event.message_id
    message = inbox.find_message(message_id)
    if message is None:
        raise KeyError(message_id)
    allowed_statuses, next_status = STATUS_TRANSITIONS[type(event)]
    if message.status not in allowed_statuses:
        raise ValueError(f"{event.wire_name} cannot follow {message.status}")
    message.status = next_status
    message.changed_position = position
    message.reason = None
    if (message.route_id or message.kind == "handoff") and type(event) in _EVENTS_AFFECTING_ROUTES:
        routes.record_message_progress(team, message, event)
    if type(event) is MessageDelivered:
        team.get_agent(event.recipient).chain_length = message.chain_length
    match event:
        case MessagePasteStarted():
            _start_paste(team, inbox, message, event, position)
        case MessagePasted():
            message.pasted = True
            team.get_agent(event.recipient).context.is_lost = False
        case MessageDelivered() if event.evidence == "hook":  # the transcript must confirm it
            inbox.waiting.pop(message_id, None)
            inbox.in_flight[message_id] = message
        case MessageConfirmed() | MessageDelivered():
            _complete_delivery(team, inbox, message, timestamp)
        case MessageDeferred() | MessageUncertain():
            _record_wait_reason(inbox, message, event)
        case MessageHeld():
            message.reason = event.reason
            inbox.held[message_id] = inbox.waiting.pop(message_id)
        case MessageResubmitted():
            message.resubmit_count = event.attempt
            if pane := team.get_agent(event.recipient).pane:
                pane.key = "Submit"
                pane.key_position = position
        case MessageRequeued():
            _requeue_message(inbox, message, event)
        case MessageCanceled() | MessageFailed() | MessageConsumed() | MessageRerouted():
            _discard_message(team, inbox, message, event)


def _accept_message(team: Team, inbox: Inbox | None, event: MessageAccepted, position: int) -> None:
    if event.route_id:
        routes.record_accepted_message(team, event)
    if inbox is None:
        chat.enqueue_operator_message(team, event, position)
        return
    message = Message(
        id=event.message_id,
        sender=event.sender,
        recipient=event.recipient,
        accepted_position=position,
        changed_position=position,
        kind=event.kind,
        priority=event.priority,
        route_id=event.route_id,
        served_route_id=event.serves,
        deadline=event.deadline,
        character_count=len(event.content),
        chain_length=compute_chain_length(team, event),
    )
    if event.priority == "normal" and event.kind not in _EXPEDITED_KINDS:
        inbox.waiting[message.id] = message  # it sorts last, so the queue needs no sorting
        return
    _insert_in_delivery_order(inbox, message)
    if event.priority == "urgent" and (turn := team.get_agent(event.recipient).turn):
        turn.interrupt = turn.interrupt or "due"


def _start_paste(
    team: Team, inbox: Inbox, message: Message, event: MessagePasteStarted, position: int
) -> None:
    message.paste_started_position = position
    message.transcript_offset = event.transcript_offset
    message.pasted = False
    message.resubmit_count = 0
    message.joins_turn = event.joining
    message.is_batched = event.riding
    message.note = event.note
    message.transport = event.transport
    inbox.in_flight[message.id] = inbox.waiting.pop(message.id)
    pane = team.get_agent(event.recipient).pane
    if not pane:
        return
    pane.transcript_offset = event.transcript_offset
    pane.restored_prompt_id = None
    pane.key_count = 0
    if event.joining:  # the prompt that opened the running turn remains the latest
        return
    pane.transport = event.transport
    prompt_part = (message.accepted_position, event.note)
    if event.riding:
        pane.prompt_parts = [*pane.prompt_parts, prompt_part]
    else:
        pane.prompt_parts = [prompt_part]


def _complete_delivery(team: Team, inbox: Inbox, message: Message, timestamp: str) -> None:
    _remove_from_inbox(inbox, message.id)
    agent = team.get_agent(message.recipient)
    session = agent.session
    if session and message.paste_started_position and message.kind != "clear":
        session.first_send_at = session.first_send_at or timestamp
        lifecycle.clear_delivered_attachments(agent, message)


def _record_wait_reason(
    inbox: Inbox, message: Message, event: MessageDeferred | MessageUncertain
) -> None:
    message.reason = event.reason
    if type(event) is MessageUncertain and message.id in inbox.waiting:
        inbox.in_flight[message.id] = inbox.waiting.pop(message.id)
    if event.reason == "canceled":
        message.cancel_requested = True
    if type(event) is DeliveryBlocked:
        message.is_block_logged = True


def _requeue_message(inbox: Inbox, message: Message, event: MessageRequeued) -> None:
    if message.id in inbox.held:
        message.chain_length = 0
        _insert_in_delivery_order(inbox, inbox.held.pop(message.id))
        return
    if event.reason == "paste_failed":
        message.paste_failure_count += 1
    elif event.reason == "not_pasted":
        message.guard_rejection_count += 1
    elif event.reason == "transport_refused":
        message.needs_paste = True
    _insert_in_delivery_order(inbox, inbox.in_flight.pop(message.id))


def _discard_message(team: Team, inbox: Inbox, message: Message, event: MessageEvent) -> None:
    """Remove a message that is settled without having been delivered to the pane."""
    _remove_from_inbox(inbox, message.id)
    agent = team.get_agent(event.recipient)
    if agent.pane and isinstance(event, MessageFailed) and event.reason == "rejected_by_hook":
        agent.pane.restored_prompt_id = message.id
    if agent.context.handoff and message.kind in HANDOFF_KINDS and not message.route_id:
        agent.context.handoff.has_failed_step = True


def _insert_in_delivery_order(inbox: Inbox, new_message: Message) -> None:
    messages = sorted([new_message, *inbox.waiting.values()], key=_get_delivery_sort_key)
    inbox.waiting = {message.id: message for message in messages}


def _get_delivery_sort_key(message: Message) -> tuple[bool, bool, bool, int]:
    """Sort handoff steps first, then raised priorities, then nudges, then the oldest."""
    return (
        message.kind not in HANDOFF_KINDS,
        message.priority == "normal",
        message.kind != "nudge",
        message.accepted_position,
    )


def _remove_from_inbox(inbox: Inbox, message_id: str) -> None:
    if message_id in inbox.held:
        del inbox.held[message_id]
    elif inbox.in_flight.pop(message_id, None) is None:
        del inbox.waiting[message_id]
