"""WeCom's WebSocket API. It pushes each message once, to the client that subscribed last."""

import asyncio
import re
from contextlib import suppress

from aiohttp import web
from markdown_it import MarkdownIt

from tests.chat.loopback import BotMessage, FakeChatServer

OK = (0, "ok")
RESPONSES_BY_FAILURE = {
    None: OK,
    "reject": (846607, "aibot send msg frequency limit exceeded"),
    "suspend": (846609, "aibot websocket not subscribed"),  # the client then disconnects
    "forbid": (93006, "invalid chatid"),
    "break_after": (-1, "system busy"),
}
# WeCom does not document that a code block escapes these tags, so they are always interpreted.
TAG_PATTERN = re.compile(r"<think>.*?</think>|<@\w+>|</?font[^>]*>", re.DOTALL | re.IGNORECASE)


class WeComServer(FakeChatServer):
    scheme = "ws"
    bot_id = "aib-loopback"
    secret = "l00pback-0nly-secret"

    def __init__(self):
        super().__init__()
        self.reply_handles = {}  # the chat of each message's request id
        self.is_subscribed = False
        self.answers_pings = True
        self._button_presses = {}  # the task id of each button press's request id
        self._task_ids = set()
        self._subscriber = None

    def close_gracefully(self):
        self._run_coroutine(self._subscriber.close())

    async def _push_message(self, message_id, text, user, chat, quoted_message, fields):
        if text is None:
            content = {"msgtype": "image", "image": {"url": "unused", "aeskey": "unused"}}
        else:
            content = _build_text_content(text if chat == user else f"@Team {text}")
        if quoted_message:
            content["quote"] = _build_text_content(
                quoted_message.raw.get("markdown", {}).get("content", quoted_message.text)
            )
        request_id = f"message-{next(self._id_counter)}"
        self.reply_handles[request_id] = chat
        body = {"msgid": str(message_id), **_build_sender_fields(user, chat), **content, **fields}
        await self._push_frame("aibot_msg_callback", request_id, body)

    async def _push_button_press(self, card_message, label, user):
        card = card_message.raw["template_card"]
        [key] = [button["key"] for button in card["button_list"] if button["text"] == label]
        details = {"card_type": card["card_type"], "event_key": key, "task_id": card["task_id"]}
        request_id = f"press-{next(self._id_counter)}"
        self._button_presses[request_id] = card["task_id"]
        event = _build_event("template_card_event", template_card_event=details)
        body = {"msgid": request_id, **_build_sender_fields(user, card_message.chat), **event}
        await self._push_frame("aibot_event_callback", request_id, body)

    async def _push_frame(self, command, request_id, body):
        while not self.is_connected:
            await asyncio.sleep(0.01)
        await _write_frame(self._subscriber, request_id, cmd=command, body=body)

    async def _handle_request(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            frame = message.json()
            request_id = frame["headers"]["req_id"]
            body = frame.get("body")
            if frame["cmd"] == "aibot_subscribe":
                await self._subscribe(socket, request.transport, request_id, body)
            elif response := self._handle_command(socket, frame["cmd"], request_id, body):
                error_code, error_message = response
                await _write_frame(socket, request_id, errcode=error_code, errmsg=error_message)
        return socket

    async def _subscribe(self, socket, transport, request_id, body):
        if body != {"bot_id": self.bot_id, "secret": self.secret}:
            await _write_frame(
                socket, request_id, errcode=853000, errmsg="invalid bot_id or secret"
            )
            return
        if not self.accepts_logins:
            await _write_frame(socket, request_id, errcode=-1, errmsg="system busy")
            return
        if self.is_connected:
            event = _build_event("disconnected_event")
            await _write_frame(self._subscriber, "replaced", cmd="aibot_event_callback", body=event)
            self._client_transport.close()
        self._subscriber = socket
        self._client_transport = transport
        self.is_subscribed = True
        await _write_frame(socket, request_id, errcode=0, errmsg="ok")

    def _handle_command(self, socket, command, request_id, body):
        """Return the response's error code and message, or None to send no response."""
        if socket is not self._subscriber or not self.is_subscribed:
            return 846609, "aibot websocket not subscribed"
        match command:
            case "ping":
                return OK if self.answers_pings else None
            case "aibot_send_msg":
                return self._send_message(body["chatid"], body, is_reply=False)
            case "aibot_respond_msg" if request_id in self.reply_handles:
                return self._send_message(self.reply_handles[request_id], body, is_reply=True)
            case "aibot_respond_update_msg" if request_id in self._button_presses:
                return self._update_card(
                    self._button_presses.pop(request_id), body["template_card"]
                )
        return 846605, "invalid req_id"

    def _send_message(self, chat, body, is_reply):
        match body:
            case {"msgtype": "markdown", "markdown": {"content": content}}:
                if len(content.encode()) > 20480:
                    return 40058, "body.markdown.content exceed max length 20480"
                message = BotMessage(chat, _render_markdown(content), None, is_reply, body)
            case {"msgtype": "template_card", "template_card": {"task_id": task_id} as card}:
                if task_id in self._task_ids or not re.fullmatch(
                    r"[\w@-]{1,128}", task_id, re.ASCII
                ):
                    return 42014, "task_id has existed or is invalid"
                self._task_ids.add(task_id)
                text = f"{card['main_title']['title']}\n{card['sub_title_text'][:112]}"
                message = BotMessage(chat, text, task_id.partition("_")[0], is_reply, body)
            case _:
                return 40008, "invalid message type"
        failure = self._record_send(message)
        if failure in ("drop_before", "drop_after"):
            self._client_transport.abort()
        if failure == "suspend":
            self.accepts_logins = False
        return RESPONSES_BY_FAILURE.get(failure)

    def _update_card(self, task_id, card):
        if card["task_id"] != task_id:
            return 40058, "task_id is not that of the event"
        if not card.get("button_list") and not card.get("card_action", {}).get("url"):
            return 42045, "Template_Card card_action Missing or Invalid"
        self.outcomes.append(card["main_title"]["title"])
        return OK


def _render_markdown(markdown):
    """Return the text that is displayed for `markdown`."""
    parts = []
    for block in MarkdownIt().parse(TAG_PATTERN.sub("", markdown)):
        if block.type == "fence":
            parts.append(block.content.removesuffix("\n"))
        elif block.children:
            parts.append("".join(span.content for span in block.children if span.type == "text"))
    return "\n".join(parts).replace("\N{ZERO WIDTH SPACE}", "")


def _build_sender_fields(user, chat):
    if chat.startswith("-"):
        chat_fields = {"chattype": "group", "chatid": chat}
    else:
        chat_fields = {"chattype": "single"}
    return {"aibotid": WeComServer.bot_id, "from": {"userid": user}, **chat_fields}


def _build_text_content(content):
    return {"msgtype": "text", "text": {"content": content}}


def _build_event(kind, **details):
    return {"msgtype": "event", "event": {"eventtype": kind, **details}}


async def _write_frame(socket, request_id, **frame):
    with suppress(ConnectionError):  # the client may disconnect at any time
        await socket.send_json({"headers": {"req_id": request_id}, **frame})
