"""The view of a message, built from its stored events."""

from collections.abc import Sequence
from typing import TypedDict

from teamlog.domain.delivery import rendering
from teamlog.domain.events.base import EventRecord
from teamlog.domain.events.messages import (
    EvidenceWithdrawn,
    MessageAccepted,
    MessageConsumed,
    MessageDelivered,
    MessageEvent,
    MessagePasteStarted,
)
from teamlog.domain.messages.lifecycle import STATUS_TRANSITIONS
from teamlog.domain.state.agents import OPERATOR


class MessageFields(TypedDict):
    """The fields of `MessageAccepted`."""

    message_id: str
    recipient: str
    sender: str
    content: str
    kind: str
    task_id: str | None
    priority: str
    route_id: str | None
    leg: int
    serves: str | None
    told_at: int | None
    deadline: str | None
    chat: str | None


class MessageView(MessageFields):
    created_at: str
    status: str
    reason: str | None
    evidence: str | None
    delivered_at: str | None
    remarks: list[str]


def build_message_fields(accepted: MessageAccepted) -> MessageFields:
    return {
        "message_id": accepted.message_id,
        "recipient": accepted.recipient,
        "sender": accepted.sender,
        "content": accepted.content,
        "kind": accepted.kind,
        "task_id": accepted.task_id,
        "priority": accepted.priority,
        "route_id": accepted.route_id,
        "leg": accepted.leg,
        "serves": accepted.serves,
        "told_at": accepted.told_at,
        "deadline": accepted.deadline,
        "chat": accepted.chat,
    }


def build_message_view(records: Sequence[EventRecord]) -> MessageView:
    """Return the JSON view of a message, given the `records` that are indexed under its id."""
    message_records = [record for record in records if isinstance(record.event, MessageEvent)]
    accepted = message_records[0].event
    assert isinstance(accepted, MessageAccepted)
    view: MessageView = {
        **build_message_fields(accepted),
        "created_at": message_records[0].ts,
        "status": "stored" if accepted.recipient == OPERATOR else "accepted",
        "reason": None,
        "evidence": None,
        "delivered_at": None,
        "remarks": [],
    }
    note = None
    for record in message_records[1:]:
        event = record.event
        if isinstance(event, MessagePasteStarted):
            note = event.note
        if type(event) in STATUS_TRANSITIONS:
            _, next_status = STATUS_TRANSITIONS[type(event)]
            view.update({"status": next_status, "reason": vars(event).get("reason")})
        if isinstance(event, MessageDelivered):
            view.update({"evidence": event.evidence, "delivered_at": record.ts})
        elif isinstance(event, MessageConsumed):
            view.update({"evidence": "returned", "delivered_at": record.ts})
        elif isinstance(event, EvidenceWithdrawn):
            view.update({"evidence": None, "delivered_at": None})
    view["remarks"] = rendering.list_remarks(accepted, note)
    return view
