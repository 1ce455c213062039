"""Events of a message, from its acceptance to its delivery, cancellation or failure."""

from typing import Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event, Subject

TransportName = Literal["paste", "mod"]
Priority = Literal["normal", "now", "urgent"]


class MessageEvent(Event):
    """Base class of the events of one message."""

    message_id: str
    recipient: str


class MessageAccepted(MessageEvent, wire_name="message.accepted", appendable=True):
    """A message was stored, with its body."""

    sender: str
    content: str
    kind: str = "task"  # or ask, fyi; from teamlog: receipt, nudge, reminder, handoff, clear
    task_id: str | None = None
    priority: Priority = "normal"
    route_id: str | None = None  # the route that it opens, follows up or answers
    leg: int = 0
    serves: str | None = None  # the route that its turn answers
    told_at: int | None = None  # for a receipt, the position of its `RouteReport`
    deadline: str | None = None  # for a message with no route
    chat: str | None = None  # the chat in which the operator wrote it, or is to read it

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.MESSAGE_ACCEPTED}{self.message_id}",)

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        if self.recipient == "operator" and self.kind == "receipt":
            return (("inbox", self.recipient), ("operator_receipts", ""))
        return (("inbox", self.recipient),)


class MessageDeferred(MessageEvent, wire_name="message.deferred", appendable=True):
    """A message waits. The queue's head logs each change of reason; the others, their first."""

    sender: str
    reason: str


class MessageDeferredBusy(MessageDeferred, wire_name="send.deferred_busy", appendable=True):
    """A message waits for a turn to end."""


class MessageDeferredAtStartup(
    MessageDeferred, wire_name="delivery.deferred_startup_prompt", appendable=True
):
    """A message waits for a startup dialog."""


class DeliveryBlocked(
    MessageDeferred, wire_name="leader_receiver.delivery_blocked", appendable=True
):
    """A message waits because no leader is bound. It is logged once for each message."""

    channel: str = "rebind_required"
    action: str = "In the leader's pane: teamlog claim-leader, or teamlog takeover --confirm"


class MessagePasteStarted(MessageEvent, wire_name="message.exposed"):
    """The intent to submit a message. Its transport marks the attempt with this position."""

    pane_id: str
    transcript_offset: int
    joining: bool = False  # it is pasted into a running turn
    riding: bool = False  # it is batched into the same paste as the previous message
    note: str | None = None
    transport: TransportName = "paste"


class MessagePasted(MessageEvent, wire_name="message.pasted"):
    """Its transport shows that a message was handed to the CLI, or may have been."""

    witness: Literal["done", "try"]


class MessageResubmitted(MessageEvent, wire_name="message.resubmitted"):
    """The intent to press Enter again."""

    attempt: int


class MessageRequeued(MessageEvent, wire_name="message.requeued", appendable=True):
    """A message was not received, and returned to its original position in the queue."""

    reason: str


class MessageDelivered(MessageEvent, wire_name="message.delivered", appendable=True):
    """There is evidence that the recipient received a message."""

    evidence: Literal["hook", "transcript", "screen", "session", "person", "imported"]
    joined: bool = False  # it opened no turn


class MessageConfirmed(MessageEvent, wire_name="message.confirmed"):
    """The transcript confirmed the hook's evidence."""


class EvidenceWithdrawn(MessageEvent, wire_name="message.evidence_withdrawn"):
    """The transcript did not confirm the hook's evidence."""


class MessageUncertain(MessageEvent, wire_name="message.uncertain", appendable=True):
    """There is no evidence whether a message was received. It waits for the operator."""

    reason: str


class MessageHeld(MessageEvent, wire_name="message.held"):
    """A chain of messages between workers exceeded the limit. This one waits for the operator."""

    reason: str


class MessageReleased(MessageEvent, wire_name="message.released", appendable=True):
    """The operator resent or dropped an uncertain or held message."""

    resolution: Literal["resend", "drop"]


class MessageConsumed(MessageEvent, wire_name="message.taken", appendable=True):
    """A receipt was returned by a command, so it is never pasted."""

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.MESSAGE_CONSUMED}{self.message_id}",)


class MessageRerouted(MessageEvent, wire_name="message.rerouted", appendable=True):
    """A message was replaced by `successor`, for a new owner or receiver."""

    successor: str


class MessageCanceled(MessageEvent, wire_name="message.canceled", appendable=True):
    """A message was canceled."""


class MessageFailed(MessageEvent, wire_name="message.failed", appendable=True):
    """A message cannot be delivered."""

    reason: str
    detail: str | None = None
