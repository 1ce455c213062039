"""Handlers that connect a chat bot and edit its allowlist."""

from __future__ import annotations

import asyncio
import re
from typing import TYPE_CHECKING

from teamlog.domain import hosts
from teamlog.domain.chat.inbound import PAIRING_TIMEOUT
from teamlog.domain.commands.chat import AllowChat, ConnectChat, DisconnectChat, PairChat
from teamlog.domain.errors import StateError, ValidationError, create_argument_error
from teamlog.domain.events.base import Event
from teamlog.domain.events.chat import (
    ChatAllowed,
    ChatConnected,
    ChatDisconnected,
    ChatRevoked,
    PairingOffered,
)
from teamlog.domain.state.chat import get_address_service
from teamlog.domain.state.teams import Team
from teamlog.infra.chat import accounts
from teamlog.infra.chat.service import RequestRejectedError
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.projections.views.chat import build_chat_status_view

if TYPE_CHECKING:
    from teamlog.projections.replies.chat import ChatStatusReply

_OPERATION = "change who can reach the team"
_ID_PATTERN = re.compile(r"[!-~]{1,128}")


@register_handler(ConnectChat)
async def connect_chat(context: CommandContext, command: ConnectChat) -> ChatStatusReply:
    """Verify the bot's credentials with its service, save them on this host, and connect it."""
    await context.authorize_operator(_OPERATION)
    workspace = context.workspace
    hosts.require_joined_host(context.team, workspace.key)
    if not _ID_PATTERN.fullmatch(command.bot_id) or not command.secret:
        raise create_argument_error("a bot needs an id, with no spaces, and a secret")
    account = accounts.BotAccount(
        service=command.service,
        bot_id=command.bot_id,
        secret=command.secret,
        url=command.url,
        workspace=workspace.directory,
        team=context.team.id,
    )
    if not command.force:  # this raises if another team uses the bot
        accounts.load_account(workspace, context.team.id, command.service, command.bot_id)
    try:
        service = await asyncio.to_thread(account.create_client)
        await service.check_credentials()
    except RequestRejectedError as error:
        raise ValidationError(
            reason="chat_refused",
            message=f"{accounts.SERVICE_CLASS_NAMES[command.service]} rejected this bot: {error}.",
            action="Check its secret." if error.is_permanent else "Check the network.",
        ) from None
    accounts.save_account(workspace, account)

    def decide_events() -> list[Event]:
        host = context.writer.host_name or ""
        return [ChatConnected(service=command.service, bot_id=command.bot_id, host=host)]

    await context.execute(decide_events)
    return {"ok": True, **build_chat_status_view(context.team)}


@register_handler(DisconnectChat)
async def disconnect_chat(context: CommandContext, command: DisconnectChat) -> ChatStatusReply:
    await context.authorize_operator(_OPERATION)

    def decide_events() -> list[Event]:
        _require_connected_bot(context.team, command.service)
        return [ChatDisconnected(service=command.service)]

    await context.execute(decide_events)
    return {"ok": True, **build_chat_status_view(context.team)}


@register_handler(PairChat)
async def offer_pairing(context: CommandContext, command: PairChat) -> ChatStatusReply:
    await context.authorize_operator(_OPERATION)

    def decide_events() -> list[Event]:
        _require_connected_bot(context.team, service=None)
        expires_at = context.now + PAIRING_TIMEOUT
        return [PairingOffered(digest=command.digest, expires_at=expires_at.isoformat())]

    (offered,) = await context.execute(decide_events)
    assert isinstance(offered, PairingOffered)
    return {"ok": True, **build_chat_status_view(context.team), "expires_at": offered.expires_at}


@register_handler(AllowChat)
async def update_allowlist(context: CommandContext, command: AllowChat) -> ChatStatusReply:
    await context.authorize_operator(_OPERATION)

    def decide_events() -> list[Event]:
        address = _resolve_address(context.team, command.address)
        is_allowed = address in context.team.chat.allowed_addresses
        if not command.revoke:
            return [] if is_allowed else [ChatAllowed(address=address)]
        if not is_allowed:
            raise StateError(
                reason="not_allowed",
                message=f"{address} is not on the allowlist.",
                action="teamlog chat status",
            )
        return [ChatRevoked(address=address)]

    await context.execute(decide_events)
    return {"ok": True, **build_chat_status_view(context.team)}


def _resolve_address(team: Team, address: str) -> str:
    """Return `address` as SERVICE:ID. The service may be omitted if the team has only one bot."""
    address = address.strip()
    if ":" not in address and len(team.chat.accounts) == 1:
        (service,) = team.chat.accounts
        address = f"{service}:{address}"
    _, _, chat_id = address.partition(":")
    if not _ID_PATTERN.fullmatch(chat_id):
        raise create_argument_error("write the address as /id shows it: SERVICE:ID")
    _require_connected_bot(team, get_address_service(address))
    return address


def _require_connected_bot(team: Team, service: str | None) -> None:
    """Raise `StateError` unless the team has a bot on `service`, or on any service if None."""
    if team.chat.accounts and (service is None or service in team.chat.accounts):
        return
    message = f"This team has no bot on {service[:32]}." if service else "This team has no bot."
    raise StateError(reason="chat_not_connected", message=message, action="teamlog chat connect")
