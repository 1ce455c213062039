"""The base class of the fake chat servers."""

import asyncio
import itertools
import threading
from abc import ABC, abstractmethod
from typing import NamedTuple

from aiohttp import web

_DELIVERING_FAILURES = ("drop_after", "hang_after", "break_after")
_BUTTON_LABELS = {"allow": "Allow once", "deny": "Deny"}


class BotMessage(NamedTuple):
    """A message from the bot that the service has displayed."""

    chat: str
    text: str  # as rendered; for a card, the title and then the detail
    card_id: str | None
    is_reply: bool
    raw: dict  # the request's payload


class FakeChatServer(ABC):
    """A server that runs in a thread, and outlives its clients.

    Each send consumes the first item of `send_failures`: "reject" (transient), "forbid"
    (permanent), "drop_before", "drop_after", "hang_before", "hang_after" or "break_after" (an
    internal error). Those that end in "after" display the message first. None lets a send succeed.

    "suspend" rejects the send and prevents a retry: on Telegram for an hour, and on WeCom until
    `accepts_logins` is set again. While `accepts_logins` is false, no client can reconnect.
    """

    scheme = None
    bot_id = None
    secret = None
    tls_context = None

    def __init__(self):
        self.bot_messages = []  # each `BotMessage`, in order
        self.outcomes = []  # the text displayed after each button press
        self.send_failures = []
        self.accepts_logins = True
        self._id_counter = itertools.count(1)
        self._ids_by_key = {}
        self._client_transport = None

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        port = self._run_coroutine(self._start_server())
        self.url = f"{self.scheme}://127.0.0.1:{port}"
        return self

    def __exit__(self, *_):
        self._run_coroutine(self._stop_server())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def is_connected(self):
        transport = self._client_transport
        return transport is not None and not transport.is_closing()

    def send_message(self, text, user="7", chat=None, quoted_message=None, key=None, **fields):
        """Send a message from `user` to the bot, and return the service's id for it.

        If `text` is None, it is a photo. In a group, it mentions the bot. Messages with the same
        `key` get the same id, as in a redelivery. `fields` override those of the service's payload.
        """
        message_id = next(self._id_counter)
        if key is not None:
            message_id = self._ids_by_key.setdefault(key, message_id)
        self._run_coroutine(
            self._push_message(message_id, text, user, chat or user, quoted_message, fields)
        )
        return str(message_id)

    def press_button(self, card_message, choice, user="7"):
        """Press the button of `card_message` for `choice`, which is "allow" or "deny"."""
        self._run_coroutine(self._push_button_press(card_message, _BUTTON_LABELS[choice], user))

    def drop_connections(self):
        self._run_coroutine(self._abort_connections())

    @abstractmethod
    async def _handle_request(self, request): ...

    @abstractmethod
    async def _push_message(self, message_id, text, user, chat, quoted_message, fields): ...

    @abstractmethod
    async def _push_button_press(self, card_message, label, user): ...

    def _record_send(self, message):
        """Return the next failure or None, and display `message` unless the failure prevents it."""
        failure = self.send_failures.pop(0) if self.send_failures else None
        if failure is None or failure in _DELIVERING_FAILURES:
            self.bot_messages.append(message)
        return failure

    def _run_coroutine(self, coroutine):
        with_timeout = asyncio.wait_for(coroutine, 60)
        return asyncio.run_coroutine_threadsafe(with_timeout, self._loop).result()

    async def _start_server(self):
        self._server = web.Server(self._handle_request, handler_cancellation=True, access_log=None)
        self._listener = await self._loop.create_server(
            self._server, "127.0.0.1", 0, ssl=self.tls_context
        )
        return self._listener.sockets[0].getsockname()[1]

    async def _abort_connections(self):
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _stop_server(self):
        self._listener.close()
        await self._abort_connections()
        await self._server.shutdown(1)
