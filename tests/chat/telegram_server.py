"""Telegram's Bot API. It redelivers an update until an offset confirms it."""

import asyncio
import json
import re
from contextlib import suppress

from aiohttp import web

from tests.chat.loopback import BotMessage, FakeChatServer

BOT = {"id": 4242, "is_bot": True, "first_name": "Team", "username": "team_bot"}
AUTO_LINK_PATTERN = re.compile(r"(?<![\w/<>])/\w+|(?<!\w)@\w+|\w+://\S+|\bt\.me/\S+", re.ASCII)


class TelegramServer(FakeChatServer):
    scheme = "http"
    bot_id = "4242"
    secret = "4242:AAH-loopback_0nly-t0ken"

    def __init__(self):
        super().__init__()
        self.unconfirmed_updates = []
        self.edits = []
        self.accepts_callback_answers = True
        self._update_added = asyncio.Event()

    def edit_message(self, message_id, text):
        message = _build_message(int(message_id), "7", _build_user("7"), text=text, edit_date=2)
        self._run_coroutine(self._add_update(edited_message=message))

    async def _push_message(self, message_id, text, user, chat, quoted_message, fields):
        if text is None:
            content = {"photo": [{"file_id": "p", "file_unique_id": "p", "width": 1, "height": 1}]}
        elif chat == user or quoted_message:
            content = {"text": text}
        elif text.startswith("/"):
            content = {"text": re.sub(r"^/\w*", r"\g<0>@team_bot", text)}
        else:
            content = {"text": f"@team_bot {text}"}
        if quoted_message:
            content["reply_to_message"] = quoted_message.raw["message"]
        message = _build_message(message_id, chat, _build_user(user), **content)
        await self._add_update(message=message | fields)

    async def _push_button_press(self, card_message, label, user):
        [row] = card_message.raw["reply_markup"]["inline_keyboard"]
        [data] = [button["callback_data"] for button in row if button["text"] == label]
        query = {
            "id": str(next(self._id_counter)),
            "from": _build_user(user),
            "chat_instance": card_message.chat,
        }
        await self._add_update(
            callback_query=query | {"message": card_message.raw["message"], "data": data}
        )

    async def _add_update(self, **update):
        self.unconfirmed_updates.append({"update_id": next(self._id_counter), **update})
        self._update_added.set()

    async def _handle_request(self, request):
        if not request.path.startswith("/bot"):
            return web.Response(status=404, text=f"Nothing is at {request.path}")
        token, _, method = request.path.removeprefix("/bot").partition("/")
        if token != self.secret:
            return _build_error_response(401, "Unauthorized")
        form = {
            name: value if name in ("text", "chat_id") else _parse_json(value)
            for name, value in (await request.post()).items()
        }
        if method in ("sendMessage", "editMessageText") and (
            validation_error := _validate_form(form)
        ):
            return _build_error_response(400, f"Bad Request: {validation_error}")
        match method:
            case "getMe":
                return (
                    _build_success_response(BOT)
                    if self.accepts_logins
                    else _build_error_response(502, "Bad Gateway")
                )
            case "getUpdates":
                return await self._get_updates(request, form)
            case "sendMessage":
                return await self._send_message(request, form)
            case "editMessageText":
                return self._edit_message_text(form)
            case "answerCallbackQuery":
                if not self.accepts_callback_answers or len(form["text"]) > 200:
                    return _build_error_response(400, "Bad Request: query is too old or invalid")
                self.outcomes.append(form["text"])
                return _build_success_response(True)
        return _build_error_response(404, "Not Found")

    async def _get_updates(self, request, form):
        self._client_transport = request.transport
        self.unconfirmed_updates = [
            update
            for update in self.unconfirmed_updates
            if update["update_id"] >= form.get("offset", 0)
        ]
        self._update_added.set()  # ends the poll that this one replaces
        update_added = asyncio.Event()
        self._update_added = update_added
        if not self.unconfirmed_updates:
            with suppress(TimeoutError):
                await asyncio.wait_for(update_added.wait(), form.get("timeout", 0))
        if update_added is not self._update_added:
            return _build_error_response(409, "Conflict: terminated by other getUpdates request")
        return _build_success_response(self.unconfirmed_updates[:100])

    async def _send_message(self, request, form):
        chat = form["chat_id"]
        text = form["text"].strip()
        buttons = _list_callback_data(form)
        message = _build_message(next(self._id_counter), chat, BOT, text=text)
        card_id = buttons[0].partition(":")[2] if buttons else None
        raw = form | {"message": message}
        is_reply = "reply_parameters" in form
        match self._record_send(BotMessage(chat, text, card_id, is_reply, raw)):
            case "reject":
                return _build_error_response(
                    429, "Too Many Requests", parameters={"retry_after": 1}
                )
            case "suspend":
                return _build_error_response(
                    429, "Too Many Requests", parameters={"retry_after": 3600}
                )
            case "forbid":
                return _build_error_response(403, "Forbidden: bot was blocked by the user")
            case "break_after":
                return _build_error_response(502, "Bad Gateway")
            case "drop_before" | "drop_after":
                request.transport.abort()
                await asyncio.Future()
            case "hang_before" | "hang_after":
                await asyncio.Future()
        return _build_success_response(message)

    def _edit_message_text(self, form):
        self.edits.append(form)
        return _build_success_response(
            _build_message(form["message_id"], form["chat_id"], BOT, text=form["text"])
        )


def find_auto_links(form):
    """Return the substrings of a sent `form` that Telegram makes commands, mentions or links."""
    text = form["text"]
    entities = form.get("entities", [])[:100]
    code_entities = [entity for entity in entities if entity["type"] in ("code", "pre")]

    def is_code(match):
        start = _count_utf16_units(text[: match.start()])
        end = _count_utf16_units(text[: match.end()])
        return any(
            entity["offset"] <= start and end <= entity["offset"] + entity["length"]
            for entity in code_entities
        )

    return [match[0] for match in AUTO_LINK_PATTERN.finditer(text) if not is_code(match)]


def _validate_form(form):
    """Return the reason why Telegram would reject `form`, or None."""
    size = _count_utf16_units(form.get("text", ""))
    if not form.get("text", "").strip():
        return "message text is empty"
    if size > 4096:
        return "message is too long"
    if any(entity["offset"] + entity["length"] > size for entity in form.get("entities", [])):
        return "entity ends after the end of the text"
    if any(len(data.encode()) > 64 for data in _list_callback_data(form)):
        return "BUTTON_DATA_INVALID"
    return None


def _list_callback_data(form):
    rows = form.get("reply_markup", {}).get("inline_keyboard", [])
    return [button["callback_data"] for row in rows for button in row]


def _build_message(message_id, chat, sender, **content):
    is_private = chat == str(sender["id"]) or chat.isdigit()
    chat_fields = {"id": _parse_json(chat), "type": "private" if is_private else "supergroup"}
    return {"message_id": message_id, "date": 1, "chat": chat_fields, "from": sender, **content}


def _build_user(user):
    return {"id": _parse_json(user), "is_bot": False, "first_name": "Someone"}


def _parse_json(value):
    """Return `value` decoded as JSON, or unchanged if it is not JSON."""
    try:
        return json.loads(value)
    except ValueError:
        return value


def _count_utf16_units(text):
    return sum(2 if ord(character) > 0xFFFF else 1 for character in text)


def _build_success_response(result):
    return web.json_response({"ok": True, "result": result})


def _build_error_response(status, description, **fields):
    body = {"ok": False, "error_code": status, "description": description, **fields}
    return web.json_response(body, status=status)
