"""State records of chat."""

from collections.abc import Iterator
from dataclasses import field
from typing import ClassVar, Literal

from teamlog.domain.events.chat import PairingOffered
from teamlog.domain.records import mutable

ALERT_SERVICE = "notify"  # of the addresses of `notify_command` and `notify_urls`


def get_address_service(address: str) -> str:
    """Return the service of an address of the form `SERVICE:ID`."""
    return address.partition(":")[0]


@mutable
class Account:
    """A bot that is connected to the team."""

    NOT_YET_CONNECTED: ClassVar[str] = "it has not been reached yet"

    bot_id: str
    connected_position: int
    host: str = ""
    error: str | None = NOT_YET_CONNECTED


@mutable
class Post:
    """An outbound chat message that is not completely sent."""

    id: str
    chat: str
    source_position: int  # of the event whose content it shows
    chunked_position: int | None = None  # of its `PostChunked`
    chunk_count: int = 1
    sent_count: int = 0
    status: Literal["waiting", "sending", "failed", "uncertain"] = "waiting"
    attempt_count: int = 0  # to send the next chunk
    cause: str | None = None


@mutable
class Chat:
    """A team's chat accounts, allowed addresses and outbox."""

    accounts: dict[str, Account] = field(default_factory=dict)  # by service
    allowed_addresses: list[str] = field(default_factory=list)
    # The chats that are not allowed themselves, with the allowed user who wrote from each.
    user_by_chat: dict[str, str] = field(default_factory=dict)
    # The chat to which permission requests and questions are posted.
    default_chat: str | None = None
    pairing: PairingOffered | None = None
    outbox: dict[str, Post] = field(default_factory=dict)
    changed_position: int = 0

    def can_post_to(self, address: str) -> bool:
        if get_address_service(address) == ALERT_SERVICE:
            return True
        return address in self.allowed_addresses or address in self.user_by_chat

    def iter_service_posts(self, service: str) -> Iterator[Post]:
        return (post for post in self.outbox.values() if get_address_service(post.chat) == service)
