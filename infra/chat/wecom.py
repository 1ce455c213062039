"""WeCom's smart robot, over a WebSocket. A new connection of a bot closes its previous one."""

import asyncio
import logging
import os
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aibot  # type: ignore[import-untyped]
import websockets

from teamlog.domain.json_types import JsonObject
from teamlog.infra.chat.service import (
    ButtonPress,
    Card,
    ChatListener,
    ChatService,
    InboundMessage,
    RequestRejectedError,
)

_INVALID_SECRET_CODE = 853000
_NOT_SUBSCRIBED_CODE = 846609
_RATE_LIMIT_CODES = {45009, 45033, 846607}
_TRANSIENT_CODES = {*_RATE_LIMIT_CODES, _NOT_SUBSCRIBED_CODE}
_EXPIRED_REPLY_HANDLE_CODES = {846604, 846605, 846608}
_ACK_ERROR = re.compile(r"Reply ack error: errcode=(\d+), errmsg=([^,]*)")

_ZERO_WIDTH_SPACE = "\N{ZERO WIDTH SPACE}"
# Markup that WeCom interprets even inside a code block.
_ACTIVE_MARKUP = re.compile(r"`(?=``)|<(?=@|/?think|/?font)", re.IGNORECASE)
_OUTER_CODE_FENCES = re.compile(r"\A```\s?|\s?```\s*\Z")
_LEADING_MENTION = re.compile(r"\A\s*@\S+\s*")
_BUTTONS = [
    {"key": "allow", "text": "Allow once", "style": 1},
    {"key": "deny", "text": "Deny", "style": 2},
]
# A card that has no buttons must have an action.
_PLACEHOLDER_CARD_ACTION = {"type": 1, "url": "https://work.weixin.qq.com"}


class WeCom(ChatService):
    """A client of a WeCom smart robot. It can send only while `receive_updates` is running."""

    send_interval_s = 60 / 30
    reply_handle_ttl_s = 24 * 3600
    max_card_characters = 112
    timeout_s: float = 15
    heartbeat_s: float = 30

    def __init__(self, bot_id: str, secret: str, url: str | None) -> None:
        self._bot_id = bot_id
        self._secret = secret
        self._url = url
        self._active_connection: _Connection | None = None

    async def check_credentials(self) -> None:
        if self._active_connection:
            return  # it proves that the secret is valid, and a second connection would close it
        async with self._open_connection():
            pass

    async def receive_updates(self, listener: ChatListener) -> None:
        async with self._open_connection() as connection:
            self._active_connection = connection
            try:
                listener.on_connected()
                while frame := await connection.frames.get():
                    await _dispatch_frame(frame, listener, connection)
            finally:
                self._active_connection = None

    async def send_message(
        self, chat_id: str, content: str | Card, reply_handle: str | None
    ) -> None:
        connection = self._active_connection
        if not connection:
            raise RequestRejectedError("not connected")
        body = _build_text_body(content) if isinstance(content, str) else _build_card_body(content)
        if reply_handle:
            with suppress(_ReplyHandleExpiredError):  # fall back to a message that is no reply
                await connection.send_request(
                    command=aibot.WsCmd.RESPONSE, request_id=reply_handle, body=body
                )
                return
        await connection.send_request(
            command=aibot.WsCmd.SEND_MSG,
            request_id=aibot.generate_req_id(aibot.WsCmd.SEND_MSG),
            body={"chatid": chat_id, **body},
        )

    @asynccontextmanager
    async def _open_connection(self) -> AsyncIterator["_Connection"]:
        connection = _Connection(self._url, heartbeat_s=self.heartbeat_s, timeout_s=self.timeout_s)
        try:
            await connection.open(bot_id=self._bot_id, secret=self._secret)
            yield connection
        finally:
            await connection.close()


def _get_tls_context() -> ssl.SSLContext:
    """Honor `SSL_CERT_FILE`. The SDK's own context trusts only certifi's certificates."""
    if certificate_file := os.environ.get("SSL_CERT_FILE"):
        return ssl.create_default_context(cafile=certificate_file)
    context: ssl.SSLContext = aibot.ws._SSL_CONTEXT
    return context


class _ReplyHandleExpiredError(RequestRejectedError):
    """WeCom no longer accepts replies to the inbound message."""


class _DisabledLogger(logging.Logger):
    """Discards all records. Both libraries log whole frames, with the secret and the messages."""

    def isEnabledFor(self, level: int) -> bool:  # noqa: N802 (as in `logging.Logger`)
        return False

    def warn(self, *_: object, **__: object) -> None:
        pass


class _Connection(aibot.WsConnectionManager):  # type: ignore[misc]
    """Runs the SDK's subscription, heartbeat and response matching on a socket that it owns.

    The SDK alone cannot open a ws:// URL, misses an orderly close, and keeps running after
    `disconnect`.
    """

    def __init__(self, url: str | None, heartbeat_s: float, timeout_s: float) -> None:
        super().__init__(
            logger=_DisabledLogger("wecom"),
            heartbeat_interval=heartbeat_s * 1000,
            reconnect_base_delay=0,
            max_reconnect_attempts=0,
            ws_url=url,
        )
        self._reply_ack_timeout = timeout_s
        self.frames: asyncio.Queue[JsonObject | None] = asyncio.Queue()  # None marks the end
        self.on_message = self.frames.put_nowait

    async def open(self, bot_id: str, secret: str) -> None:
        """Connect and authenticate. Raise `RequestRejectedError` if either fails."""
        auth_results: asyncio.Queue[Exception | None] = asyncio.Queue()  # None is success
        self.on_authenticated = lambda: auth_results.put_nowait(None)
        self.on_error = auth_results.put_nowait
        self.set_credentials(bot_id, secret)
        try:
            tls_context = _get_tls_context() if self._ws_url.startswith("wss:") else None
            async with asyncio.timeout(self._reply_ack_timeout):
                self._ws = await websockets.connect(
                    self._ws_url, ssl=tls_context, ping_interval=None, logger=self._logger
                )
                self._receive_task = asyncio.create_task(self._receive_loop())
                self._receive_task.add_done_callback(self._on_receive_loop_done)
                await self._send_auth()
                error = await auth_results.get()
        except (OSError, ValueError, websockets.WebSocketException) as connection_error:
            error = connection_error
        if error:
            cause = str(error) or "no answer"
            masked_cause = cause.replace(secret, "***") if secret else cause
            raise RequestRejectedError(
                masked_cause, is_permanent=f"(code: {_INVALID_SECRET_CODE})" in cause
            )

    async def send_request(self, command: str, request_id: str, body: JsonObject) -> None:
        """Send a request, and wait for its acknowledgment.

        Raise `RequestRejectedError` if it had no effect, and `ConnectionError` if that is unknown.
        """
        if not self.is_connected:
            raise RequestRejectedError("not connected")
        try:
            await self.send_reply(request_id, body, command)
        except (RuntimeError, OSError, websockets.WebSocketException) as error:
            # Only the text of the SDK's error distinguishes a rejection from a lost connection.
            ack_error = _ACK_ERROR.match(str(error))
            if not ack_error:
                raise ConnectionError("WeCom did not confirm the message") from None
            code = int(ack_error[1])
            if code == _NOT_SUBSCRIBED_CODE:
                self._abort_transport()
            cause = f"{ack_error[2]} ({code})"
            is_permanent = code not in _TRANSIENT_CODES
            if code in _EXPIRED_REPLY_HANDLE_CODES:
                raise _ReplyHandleExpiredError(cause, is_permanent=is_permanent) from None
            raise RequestRejectedError(cause, is_permanent=is_permanent) from None

    async def close(self) -> None:
        tasks = [task for task in (self._receive_task, self._heartbeat_task) if task]
        self._abort_transport()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _abort_transport(self) -> None:
        if self._ws:
            self._ws.transport.abort()

    def _on_receive_loop_done(self, _: object) -> None:
        self._stop_heartbeat()
        self._clear_pending_messages("closed")
        self.on_error(ConnectionError("WeCom closed the connection"))
        self.frames.put_nowait(None)

    async def _send_heartbeat(self) -> None:
        if self._missed_pong_count < self._max_missed_pong:
            await super()._send_heartbeat()
        else:
            self._abort_transport()  # the SDK would cancel its own attempt to close


async def _dispatch_frame(
    frame: JsonObject, listener: ChatListener, connection: _Connection
) -> None:
    body = frame.get("body", {})
    request_id = frame.get("headers", {}).get("req_id")
    if frame.get("cmd") == aibot.WsCmd.CALLBACK:
        await listener.on_message(_parse_message(body, reply_handle=request_id))
        return
    match body.get("event"):
        case {"eventtype": "disconnected_event"}:
            raise ConnectionError("another program connected as this bot")
        case {"template_card_event": {"event_key": "allow" | "deny" as choice, "task_id": task_id}}:
            chat_id = _get_chat_id(body)
            user_id = body["from"]["userid"]
            card_id, _, _ = task_id.partition("_")
            button_press = ButtonPress(
                chat=chat_id,
                user=user_id,
                is_private=chat_id == user_id,
                card_id=card_id,
                choice=choice,
            )
            outcome = await listener.on_button_press(button_press)
            if outcome is None:
                return
            # The decision is final even if it cannot be displayed, as after 5 seconds.
            with suppress(RequestRejectedError, ConnectionError):
                await connection.send_request(
                    command=aibot.WsCmd.RESPONSE_UPDATE,
                    request_id=request_id,
                    body=_build_outcome_body(task_id=task_id, outcome=outcome),
                )


def _parse_message(body: JsonObject, reply_handle: str) -> InboundMessage:
    is_private = body.get("chattype") == "single"
    text = _extract_text(body)
    if text and not is_private:
        text = _LEADING_MENTION.sub("", text)
    quoted_text = _extract_text(body.get("quote", {}))
    if quoted_text:  # undo `_build_text_body`
        quoted_text = _OUTER_CODE_FENCES.sub("", quoted_text).replace(_ZERO_WIDTH_SPACE, "")
    return InboundMessage(
        id=body["msgid"],
        chat=_get_chat_id(body),
        user=body["from"]["userid"],
        is_private=is_private,
        text=text,
        quoted_text=quoted_text,
        reply_handle=reply_handle,
    )


def _get_chat_id(body: JsonObject) -> str:
    """Return the group's id, or for a private chat the user's id."""
    if body.get("chattype") != "single" and body.get("chatid"):
        return str(body["chatid"])
    return str(body["from"]["userid"])


def _extract_text(message: JsonObject) -> str | None:
    match message:
        case {"msgtype": "text" | "voice" as message_type}:
            return message.get(message_type, {}).get("content") or None
        case {"msgtype": "mixed", "mixed": {"msg_item": items}}:
            item_texts = [_extract_text(item) for item in items]
            return "\n".join(text for text in item_texts if text) or None
    return None


def _build_text_body(text: str) -> JsonObject:
    """Wrap `text` in a code block. WeCom has no plain text type, and no documented escape."""
    escaped_text = _ACTIVE_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
    return {"msgtype": "markdown", "markdown": {"content": f"```\n{escaped_text}\n```"}}


def _build_card_body(card: Card) -> JsonObject:
    return {
        "msgtype": "template_card",
        "template_card": {
            "card_type": "button_interaction",
            "task_id": f"{card.id}_{aibot.generate_random_string()}",  # a bot may use each once
            "main_title": {"title": card.title},
            "sub_title_text": card.detail,
            "button_list": _BUTTONS,
        },
    }


def _build_outcome_body(task_id: str, outcome: str) -> JsonObject:
    """Return the update that replaces a card with `outcome`."""
    return {
        "response_type": "update_template_card",
        "template_card": {
            "card_type": "text_notice",
            "task_id": task_id,
            "main_title": {"title": outcome},
            "card_action": _PLACEHOLDER_CARD_ACTION,
        },
    }
