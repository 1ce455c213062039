"""Events of chat: the allowed addresses, inbound messages and outbound posts.

An address is `SERVICE:ID`, of a user or a chat. A user's private chat has the user's address.
"""

from typing import Any, Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event


class ChatEvent(Event):
    """Base class of chat events."""


class ChatConnected(ChatEvent, wire_name="chat.connected"):
    """A bot was connected to the team. Its secret is never stored."""

    service: str
    bot_id: str
    host: str = ""  # the host that has the bot's secret


class ChatDisconnected(ChatEvent, wire_name="chat.disconnected"):
    """A bot was disconnected, and all addresses on its service were revoked."""

    service: str


class ChatConnectionChanged(ChatEvent, wire_name="chat.line_changed"):
    """The connection to a service was established, or failed with the error in `fault`."""

    service: str
    fault: str | None


class PairingOffered(ChatEvent, wire_name="chat.pairing_offered"):
    """The first user to send the phrase that has this digest will be allowed."""

    digest: str
    expires_at: str


class ChatAllowed(ChatEvent, wire_name="chat.allowed"):
    """A user, or every member of a chat, was allowed to act as the operator."""

    address: str
    paired: bool = False


class ChatRevoked(ChatEvent, wire_name="chat.revoked"):
    """An address is no longer allowed to act as the operator."""

    address: str


class ChatInputReceived(ChatEvent, wire_name="chat.heard"):
    """A chat message was received. Its effects are in the same commit, under the same id."""

    message_id: str
    chat: str
    user: str
    text: str | None
    slot: str | None

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.CHAT_INPUT_RECEIVED}{self.message_id}",)


class PostEvent(ChatEvent):
    """Base class of the events of one post. `post_id` is the id of its message or approval."""

    post_id: str


class ChatReplied(PostEvent, wire_name="chat.replied"):
    """teamlog queued a reply of its own for a chat."""

    chat: str
    text: str
    answers: str | None = None  # the id of the inbound message that it replies to


class PostChunked(PostEvent, wire_name="chat.frozen"):
    """A post was split into chunks: texts, optionally followed by a card."""

    chunks: list[str | dict[str, Any]]
    answers: str | None


class PostSendStarted(PostEvent, wire_name="chat.sending"):
    """The intent to send a post's next chunk."""

    chunk: int


class PostSent(PostEvent, wire_name="chat.sent"):
    """The service acknowledged a post's current chunk."""


class PostSendFailed(PostEvent, wire_name="chat.unsent"):
    """A chunk was not acknowledged. It is retried automatically only if `status` is `waiting`."""

    status: Literal["waiting", "failed", "uncertain"]
    cause: str


class PostReleased(PostEvent, wire_name="chat.released"):
    """The operator resent or skipped a post's current chunk, or dropped the whole post."""

    resolution: Literal["resend", "skip", "drop"]
