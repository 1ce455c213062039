"""Handles the messages and button presses that one bot receives.

Nothing from a sender who is not allowed is stored.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from teamlog.domain.approvals.masking import MASK
from teamlog.domain.chat import inbound, outbox
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.chat import ChatAllowed, ChatInputReceived
from teamlog.domain.ids import derive_message_id
from teamlog.domain.json_types import JsonObject
from teamlog.domain.state.agents import OPERATOR
from teamlog.infra.chat.accounts import BotAccount
from teamlog.infra.chat.service import ButtonPress, ChatService, InboundMessage
from teamlog.infra.coordinator.dispatcher import dispatch_command
from teamlog.infra.coordinator.requests import ClientWait, CommandRequest
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.storage_errors import VersionConflictError

if TYPE_CHECKING:
    from teamlog.domain.replies import ErrorReply
    from teamlog.projections.replies.agents import StartAgentReply
    from teamlog.projections.replies.approvals import DecideApprovalReply

_UNKNOWN_SENDER_REPLY_INTERVAL_S = 2  # so that they cannot exhaust the bot's rate limit


class InboundHandler:
    """Turns one bot's input into events and commands of the operator."""

    def __init__(
        self, runtime: WorkspaceRuntime, account: BotAccount, service: ChatService
    ) -> None:
        self._runtime = runtime
        self._account = account
        self._service = service
        self._writer = runtime.team_runtimes[account.team].writer
        self._unknown_sender_task: asyncio.Task[None] | None = None

    def _format_address(self, user_or_chat_id: str) -> str:
        return f"{self._account.service}:{user_or_chat_id}"

    def _is_allowed(self, update: InboundMessage | ButtonPress) -> bool:
        """Return whether the user, or the group chat, of `update` is allowed."""
        allowed_addresses = self._writer.team.chat.allowed_addresses
        if self._format_address(update.user) in allowed_addresses:
            return True
        return not update.is_private and self._format_address(update.chat) in allowed_addresses

    async def handle_message(self, message: InboundMessage) -> None:
        """Store `message` and act on it. A repeated delivery is stored only once."""
        while True:  # a conflict is retried here, because not every service redelivers a message
            with suppress(VersionConflictError):
                await self._store_message(message)
                return

    async def _store_message(self, message: InboundMessage) -> None:
        writer = self._writer
        now = datetime.now(UTC)
        chat = self._format_address(message.chat)
        user = self._format_address(message.user)
        message_id = derive_message_id(f"heard {self._account.bot_id} {chat} {message.id}")
        text = message.text
        if text:
            text = text.replace(self._account.secret, MASK)
        chat_input = ChatInputReceived(
            message_id=message_id, chat=chat, user=user, text=text, slot=message.reply_handle
        )
        if not writer.stream.find_chat_input_position(message_id):
            if message.is_private and inbound.matches_pairing_offer(writer.team, text, now):
                writer.stage_events([ChatAllowed(address=user, paired=True)], OPERATOR)
                chat_input = replace(chat_input, text=inbound.PAIRED_COMMAND)
            if not self._is_allowed(message):
                if reply_text := inbound.get_public_reply(chat_input):
                    self._reply_to_unknown_sender(message, reply_text)
                return
            writer.stage_events(
                inbound.handle_chat_input(writer.stream, chat_input, message.quoted_text, now),
                OPERATOR,
            )
        await writer.store_events()
        command_name, argument = inbound.parse_command(chat_input.text)
        if command_name == "new" and self._is_allowed(message):
            await self._reset_agent(chat_input, argument)

    def _reply_to_unknown_sender(self, message: InboundMessage, text: str) -> None:
        """Send `text` in the background, unless such a reply was sent recently."""

        async def send_reply() -> None:
            with suppress(Exception):
                content = f"{outbox.SYSTEM_HEADING}\n{text}"
                await self._service.send_message(message.chat, content, message.reply_handle)
            await asyncio.sleep(_UNKNOWN_SENDER_REPLY_INTERVAL_S)

        if not self._unknown_sender_task or self._unknown_sender_task.done():
            self._unknown_sender_task = asyncio.create_task(send_reply())

    async def _reset_agent(self, chat_input: ChatInputReceived, agent_name: str) -> None:
        """Carry out `/new`. This is idempotent, because the service may redeliver the message."""
        writer = self._writer
        reply_command_id = f"{chat_input.message_id}:told"
        with suppress(TeamlogError):  # an invalid `agent_name` was answered with the stored input
            agent_id = inbound.resolve_worker_to_reset(writer.team, agent_name)
            if writer.stream.has_command(reply_command_id):
                return
            reply: StartAgentReply | ErrorReply = await self._run_command(
                name="reset-agent",
                arguments={"agent_id": agent_id, "discard_session": True, "timeout_s": 0},
                command_id=chat_input.message_id,
                user=chat_input.user,
            )
            text = f"{agent_id} gets a new conversation." if "started" in reply else reply["error"]
            reply_event = outbox.create_reply(
                writer.team, chat=chat_input.chat, text=text, reply_to_id=chat_input.message_id
            )
            await writer.store_events([reply_event], actor=OPERATOR, command_id=reply_command_id)

    async def handle_button_press(self, press: ButtonPress) -> str | None:
        """Decide an approval. Return the text to show, or None if the user is not allowed."""
        if not self._is_allowed(press):
            return None
        approval_id, _, _ = press.card_id.partition("-")
        if press.card_id != outbox.get_card_id(self._writer.stream, approval_id):
            return "This card is not one of this team's."
        user = self._format_address(press.user)
        reply: DecideApprovalReply = await self._run_command(
            name="decide",
            arguments={"approval_id": approval_id, "choice": press.choice},
            command_id=f"{approval_id} {press.choice} {user}",
            user=user,
        )
        return reply["summary"] if reply["ok"] else reply["error"]

    async def _run_command(
        self, name: str, arguments: JsonObject, command_id: str, user: str
    ) -> Any:
        """Run the command `name` as the operator `user`, and return its reply or error reply."""
        never_disconnected = asyncio.get_running_loop().create_future()
        request = CommandRequest(
            command_id=command_id,
            client_wait=ClientWait(first_sent_at=time.time(), disconnected=never_disconnected),
            team=self._account.team,
            worker_id=None,
            is_from_launched_leader=False,
            ancestor_pids=[],
            caller_environment={"USER": user},
        )
        try:
            return await dispatch_command(self._runtime, name, arguments, request)
        except TeamlogError as error:
            return error.to_reply()
