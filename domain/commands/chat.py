"""Commands that connect chat bots and edit the allowlist."""

from typing import Literal

from teamlog.domain.commands.base import Command


class ConnectChat(Command, wire_name="chat-connect"):
    """Connect the team to a bot on a chat service."""

    service: Literal["telegram", "wecom"]
    bot_id: str
    secret: str
    url: str | None = None
    force: bool = False


class DisconnectChat(Command, wire_name="chat-disconnect"):
    """Disconnect the team's bot on `service`."""

    service: str


class PairChat(Command, wire_name="chat-pair"):
    """Offer a pairing code, of which only the `digest` is stored."""

    digest: str


class AllowChat(Command, wire_name="chat-allow"):
    """Add `address` to the chat allowlist, or with `revoke` remove it."""

    address: str
    revoke: bool = False
