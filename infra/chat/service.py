"""The interface of a chat service. An implementation stores no state and makes no decisions."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple


class InboundMessage(NamedTuple):
    """A message from a chat user."""

    id: str  # the service's id, which is the same on each redelivery
    chat: str
    user: str
    is_private: bool  # only that user reads the chat
    text: str | None  # without a mention of the bot; None for other content, such as a photo
    quoted_text: str | None = None  # the bot's message that it quotes, as given to `send_message`
    reply_handle: str | None = None  # lets `send_message` reply to this message


class ButtonPress(NamedTuple):
    """A press of a card's button."""

    chat: str
    user: str
    is_private: bool
    card_id: str
    choice: Literal["allow", "deny"]


class Card(NamedTuple):
    """A question with the buttons Allow once and Deny."""

    id: str  # up to 48 characters of A-Z, a-z, 0-9 and -
    title: str
    detail: str


class ChatListener(NamedTuple):
    """The callbacks of `ChatService.receive_updates`."""

    # Called when sends can succeed.
    on_connected: Callable[[], None]
    # After it returns, the service may discard the message.
    on_message: Callable[[InboundMessage], Awaitable[None]]
    # Returns the outcome to display, or None if the user is not authorized.
    on_button_press: Callable[[ButtonPress], Awaitable[str | None]]


class RequestRejectedError(Exception):
    """The service rejected a request, or provably never received it, so a retry is safe."""

    def __init__(self, cause: str, is_permanent: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.is_permanent = is_permanent
        self.retry_after_s = retry_after_s


class ChatService(ABC):
    """A client for one bot.

    It must not put a secret in an exception or a log line, nor a message's text in a log line.
    """

    send_interval_s: float  # the minimum time between two sends to one chat, for the rate limit
    reply_handle_ttl_s: float  # how long a reply handle is valid
    max_card_characters: int  # the longest `detail` that a card displays in full

    @abstractmethod
    def __init__(self, bot_id: str, secret: str, url: str | None) -> None:
        """`url` overrides the service's default endpoint."""

    @abstractmethod
    async def check_credentials(self) -> None:
        """Raise `RequestRejectedError` unless the service is reachable and accepts the secret."""

    @abstractmethod
    async def receive_updates(self, listener: ChatListener) -> None:
        """Pass messages and button presses to `listener`, in order, during one connection.

        It raises or returns when the connection ends, and the caller reconnects. Canceling it
        leaves no task running.
        """

    @abstractmethod
    async def send_message(
        self, chat_id: str, content: str | Card, reply_handle: str | None
    ) -> None:
        """Send a card, or up to 3,800 bytes of text, none of which is interpreted as markup.

        It returns only if the service confirms the send. After any exception other than
        `RequestRejectedError`, the message may have arrived.
        """
