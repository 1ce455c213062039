"""Telegram, by long polling. Telegram keeps an update for up to a day, until a poll confirms it."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import httpx
from telegram import (
    Bot,
    CallbackQuery,
    InlineKeyboardButton,
    InlineKeyboardMarkup,
    LinkPreviewOptions,
    Message,
    MessageEntity,
    ReplyParameters,
    Update,
    User,
)
from telegram.constants import CallbackQueryLimit, ChatType, FloodLimit, MessageLimit
from telegram.error import (
    BadRequest,
    ChatMigrated,
    Conflict,
    Forbidden,
    InvalidToken,
    RetryAfter,
    TelegramError,
)
from telegram.request import HTTPXRequest

from teamlog.infra.chat.service import (
    ButtonPress,
    Card,
    ChatListener,
    ChatService,
    InboundMessage,
    RequestRejectedError,
)

_POLL_TIMEOUT_S = 30
_UPDATE_TYPES = [Update.MESSAGE, Update.CALLBACK_QUERY]
_BUTTON_LABELS = {"allow": "Allow once", "deny": "Deny"}
_NO_PREVIEW = LinkPreviewOptions(is_disabled=True)
_ASCII_WORD = re.compile("[!-~]+")
_AUTO_LINKED_TEXT = re.compile(r"(?<![A-Za-z0-9])[/@#$]\w|\w\.[A-Za-z]{2}|://")
_NOT_SENT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)

# These libraries log whole messages, and URLs that contain the token.
for _logger_name in ("telegram", "httpx", "httpcore"):
    logging.getLogger(_logger_name).setLevel(logging.CRITICAL + 1)


class Telegram(ChatService):
    """A client of the Telegram Bot API."""

    # If a group's lower rate limit is exceeded, the response says how long to wait.
    send_interval_s = 1 / FloodLimit.MESSAGES_PER_SECOND_PER_CHAT
    reply_handle_ttl_s = 365 * 24 * 3600  # a message can be replied to for as long as it exists
    # A message has up to 4,096 UTF-16 units. A character may take 2; title and outcome need some.
    max_card_characters = 1800
    timeout_s: float = 15

    def __init__(self, bot_id: str, secret: str, url: str | None) -> None:
        self._bot_id = bot_id
        self._token = secret
        self._url = (url or "https://api.telegram.org").rstrip("/")
        self._tls_context = httpx.create_ssl_context()

    async def check_credentials(self) -> None:
        try:
            async with self._connect_bot() as bot:
                await bot.get_me()
        except ConnectionError as error:
            raise RequestRejectedError(str(error)) from None

    async def receive_updates(self, listener: ChatListener) -> None:
        async with self._connect_bot() as bot:
            bot_user = await bot.get_me()
            listener.on_connected()
            offset = None
            while True:
                updates = await bot.get_updates(
                    offset, timeout=_POLL_TIMEOUT_S, allowed_updates=_UPDATE_TYPES
                )
                for update in updates:
                    await _dispatch_update(update, bot_user, listener)
                    offset = update.update_id + 1

    async def send_message(
        self, chat_id: str, content: str | Card, reply_handle: str | None
    ) -> None:
        if isinstance(content, str):
            text = content
            keyboard = None
        else:
            text = f"{content.title}\n{content.detail}"
            keyboard = _build_keyboard(content)
        reply_parameters = None
        if reply_handle:
            reply_parameters = ReplyParameters(int(reply_handle), allow_sending_without_reply=True)
        async with self._connect_bot() as bot:
            await bot.send_message(
                chat_id=chat_id,
                text=text,
                entities=_build_code_entities(text),
                link_preview_options=_NO_PREVIEW,
                reply_parameters=reply_parameters,
                reply_markup=keyboard,
            )

    @asynccontextmanager
    async def _connect_bot(self) -> AsyncIterator[Bot]:
        """Yield a bot on a new connection, and translate the library's errors.

        A reused connection could be stale, which would make the outcome of a send uncertain.
        """
        token_match = re.fullmatch(rf"{re.escape(self._bot_id)}:([\w-]+)", self._token)
        if not token_match:
            raise RequestRejectedError(
                "the secret is not this bot's whole token", is_permanent=True
            )
        async with HTTPXRequest(
            connect_timeout=self.timeout_s,
            read_timeout=self.timeout_s,
            write_timeout=self.timeout_s,
            httpx_kwargs={"verify": self._tls_context},
        ) as request:
            try:
                yield Bot(
                    token=self._token,
                    base_url=f"{self._url}/bot",
                    request=request,
                    get_updates_request=request,
                )
            except TelegramError as error:
                masked_cause = error.message.replace(token_match[1], "***")
                raise _translate_error(error, masked_cause) from None


def _translate_error(error: TelegramError, cause: str) -> Exception:
    """Return `RequestRejectedError` if the request had no effect, or else `ConnectionError`."""
    match error:
        case RetryAfter(retry_after=delay):
            delay_s = delay.total_seconds() if isinstance(delay, timedelta) else delay
            return RequestRejectedError(cause, retry_after_s=delay_s)
        case BadRequest() | ChatMigrated() | Forbidden() | InvalidToken():
            return RequestRejectedError(cause, is_permanent=True)
    if isinstance(error, Conflict) or isinstance(error.__cause__, _NOT_SENT_ERRORS):
        return RequestRejectedError(cause)
    return ConnectionError(cause)


async def _dispatch_update(update: Update, bot_user: User, listener: ChatListener) -> None:
    inbound_message = _parse_message(update.message, bot_user) if update.message else None
    if inbound_message:
        await listener.on_message(inbound_message)
    elif update.callback_query:
        await _handle_button_press(update.callback_query, listener)


def _parse_message(message: Message, bot_user: User) -> InboundMessage | None:
    """Convert `message`. Return None for a service message, such as that a user joined."""
    sender = message.sender_chat or message.from_user  # all anonymous senders share one user
    if not sender or not (message.text or message.effective_attachment):
        return None
    text = message.text
    if text:
        bot_mention = rf"\A(?:@{bot_user.username}\b\s*|(/\w+)@{bot_user.username}\b)"
        text = re.sub(bot_mention, r"\1", text, flags=re.IGNORECASE | re.ASCII)
    quoted_text = None
    if message.reply_to_message and message.reply_to_message.from_user == bot_user:
        quoted_text = message.reply_to_message.text
    return InboundMessage(
        id=str(message.id),
        chat=str(message.chat.id),
        user=str(sender.id),
        is_private=message.chat.type == ChatType.PRIVATE,
        text=text,
        quoted_text=quoted_text,
        reply_handle=str(message.id),
    )


async def _handle_button_press(query: CallbackQuery, listener: ChatListener) -> None:
    """Pass the press to `listener`, and replace the card's buttons with the outcome."""
    choice, _, card_id = (query.data or "").partition(":")
    if not query.message or choice not in _BUTTON_LABELS:
        return
    chat_id = str(query.message.chat.id)
    button_press = ButtonPress(
        chat=chat_id,
        user=str(query.from_user.id),
        is_private=query.message.chat.type == ChatType.PRIVATE,
        card_id=card_id,
        choice="allow" if choice == "allow" else "deny",
    )
    outcome = await listener.on_button_press(button_press)
    if outcome is None:
        return
    text = f"{query.message.text}\n\n{outcome}" if isinstance(query.message, Message) else outcome
    # The decision is final even if it cannot be displayed, as when the query has expired.
    with suppress(TelegramError):
        await query.get_bot().edit_message_text(
            text=text,
            chat_id=chat_id,
            message_id=query.message.message_id,
            entities=_build_code_entities(text),
            link_preview_options=_NO_PREVIEW,
        )
    with suppress(TelegramError):
        await query.answer(outcome[: CallbackQueryLimit.ANSWER_CALLBACK_QUERY_TEXT_LENGTH])


def _build_keyboard(card: Card) -> InlineKeyboardMarkup:
    buttons = [
        InlineKeyboardButton(label, callback_data=f"{choice}:{card.id}")
        for choice, label in _BUTTON_LABELS.items()
    ]
    return InlineKeyboardMarkup.from_row(buttons)


def _build_code_entities(text: str) -> list[MessageEntity]:
    """Mark as code each word that Telegram would turn into a command, a mention or a link."""
    words = [word for word in _ASCII_WORD.finditer(text) if _AUTO_LINKED_TEXT.search(word[0])]
    if len(words) > MessageLimit.MESSAGE_ENTITIES:  # Telegram would ignore the excess entities
        return [MessageEntity(MessageEntity.PRE, offset=0, length=_count_utf16_units(text))]
    return [
        MessageEntity(
            MessageEntity.CODE, offset=_count_utf16_units(text[: word.start()]), length=len(word[0])
        )
        for word in words
    ]


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
