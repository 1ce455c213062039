"""State records of messages."""

from dataclasses import field
from typing import Literal

from teamlog.domain.events.messages import Priority, TransportName
from teamlog.domain.records import mutable

HANDOFF_KINDS = ("handoff", "clear")
MessageStatus = Literal[
    "accepted", "exposed", "delivered", "uncertain", "held", "canceled", "failed"
]


@mutable
class Message:
    """The delivery state of a message that is not yet settled."""

    id: str
    sender: str
    recipient: str
    accepted_position: int  # of its `MessageAccepted`, which contains its body
    changed_position: int
    kind: str
    priority: Priority
    route_id: str | None
    served_route_id: str | None
    deadline: str | None
    character_count: int
    status: MessageStatus = "accepted"
    reason: str | None = None  # why it waits, or why it is uncertain
    paste_started_position: int | None = None
    transcript_offset: int = 0
    joins_turn: bool = False  # it is pasted into a running turn
    is_batched: bool = False  # it is in the same paste as the previous message
    cancel_requested: bool = False  # it was canceled after its paste had started
    note: str | None = None
    transport: TransportName = "paste"  # that of its latest attempt
    needs_paste: bool = False  # a structured transport has refused it
    pasted: bool = False
    resubmit_count: int = 0
    paste_failure_count: int = 0  # pastes that failed in tmux
    guard_rejection_count: int = 0  # pastes that the tmux guard condition prevented
    chain_length: int = 0  # the worker-to-worker messages that led to it, itself included
    is_block_logged: bool = False  # it has been logged as waiting for a leader


@mutable
class Inbox:
    """The unsettled messages to one agent, by id."""

    waiting: dict[str, Message] = field(default_factory=dict)  # in delivery order
    in_flight: dict[str, Message] = field(default_factory=dict)  # paste started, not confirmed
    held: dict[str, Message] = field(default_factory=dict)  # until the operator releases them

    def find_message(self, message_id: str) -> Message | None:
        return (
            self.in_flight.get(message_id)
            or self.waiting.get(message_id)
            or self.held.get(message_id)
        )

    def peek_next_message(self) -> Message | None:
        """Return the waiting message that is to be delivered next."""
        return next(iter(self.waiting.values()), None)

    def has_unconfirmed_messages(self) -> bool:
        """Return whether a message in flight still awaits evidence from the pane or transcript."""
        return any(
            message.status != "uncertain" or message.reason == "canceled"
            for message in self.in_flight.values()
        )

    def list_pasting_messages(self) -> list[Message]:
        """Return the messages of the paste that is in progress. There is at most one paste."""
        return [message for message in self.in_flight.values() if message.status == "exposed"]

    def find_pasting_message(self) -> Message | None:
        """Return the first message of the paste that is in progress."""
        return next(iter(self.list_pasting_messages()), None)
