"""The status transitions of a message, and the decisions to release or withdraw one.

A message is `accepted` once it is stored, `exposed` once the intent to paste it is stored, and
`delivered` once its recipient shows evidence of it. A hook's evidence is provisional until the
transcript confirms it or it is withdrawn. A message returns to `accepted` only on evidence that it
was not received, or on the operator's command. With no evidence either way it is `uncertain`.
"""

from teamlog.domain import names
from teamlog.domain.commands.messages import ReleaseMessage
from teamlog.domain.errors import StateError
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import (
    DeliveryBlocked,
    EvidenceWithdrawn,
    MessageCanceled,
    MessageConfirmed,
    MessageConsumed,
    MessageDeferred,
    MessageDeferredAtStartup,
    MessageDeferredBusy,
    MessageDelivered,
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
from teamlog.domain.state.agents import LEADER
from teamlog.domain.state.messages import Message, MessageStatus
from teamlog.domain.state.teams import Team

# Event type: (the statuses that it may follow, the next status).
STATUS_TRANSITIONS: dict[type[Event], tuple[set[MessageStatus], MessageStatus]] = {
    MessageDeferred: ({"accepted"}, "accepted"),
    MessageDeferredBusy: ({"accepted"}, "accepted"),
    MessageDeferredAtStartup: ({"accepted"}, "accepted"),
    DeliveryBlocked: ({"accepted"}, "accepted"),
    MessagePasteStarted: ({"accepted"}, "exposed"),
    MessagePasted: ({"exposed"}, "exposed"),
    MessageResubmitted: ({"exposed"}, "exposed"),
    MessageHeld: ({"accepted"}, "held"),
    MessageRequeued: ({"exposed", "uncertain", "held"}, "accepted"),
    MessageDelivered: ({"exposed", "uncertain", "accepted"}, "delivered"),
    MessageConfirmed: ({"delivered"}, "delivered"),
    EvidenceWithdrawn: ({"delivered"}, "exposed"),
    MessageUncertain: ({"exposed", "accepted"}, "uncertain"),
    MessageConsumed: ({"accepted"}, "delivered"),
    MessageRerouted: ({"accepted"}, "canceled"),
    MessageCanceled: ({"accepted", "uncertain", "held"}, "canceled"),
    MessageFailed: ({"accepted", "exposed", "held"}, "failed"),
}


def release_message(team: Team, command: ReleaseMessage) -> list[Event]:
    """Resend or drop an uncertain or held message, or drop one that is still queued.

    Raise `StateError` for any other status, and `TeamlogError` to resend to a removed agent.
    """
    message = team.find_unsettled_message(command.message_id)
    allowed_statuses = ["uncertain", "held"]
    if command.resolution == "drop":
        allowed_statuses.append("accepted")
    if not message or message.status not in allowed_statuses:
        status = message.status if message else "settled or unknown"
        raise StateError(
            reason="not_uncertain",
            message=f"Message {command.message_id[:140]} is {status}; there is nothing to release.",
            action="teamlog status",
        )
    if command.resolution == "drop":
        return [
            MessageReleased(message_id=message.id, recipient=message.recipient, resolution="drop"),
            MessageCanceled(message_id=message.id, recipient=message.recipient),
        ]
    # Raises if the recipient was removed.
    names.resolve_name(team, message.recipient, extra_names=[LEADER])
    return [
        MessageReleased(message_id=message.id, recipient=message.recipient, resolution="resend"),
        MessageRequeued(message_id=message.id, recipient=message.recipient, reason="released"),
    ]


def withdraw_message(message: Message) -> list[Event]:
    """Cancel `message` unless it was delivered.

    If its paste has started, it is `uncertain` until the pane shows whether it was submitted.
    """
    if message.status == "exposed":
        return [
            MessageUncertain(message_id=message.id, recipient=message.recipient, reason="canceled")
        ]
    if message.status == "delivered":
        return []
    return [MessageCanceled(message_id=message.id, recipient=message.recipient)]
