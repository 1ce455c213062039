"""One bot's connection, and the posts that are sent on it. Neither ever blocks a pane."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Literal, NamedTuple

from teamlog.domain.chat import outbox
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import Event
from teamlog.domain.events.chat import (
    ChatConnectionChanged,
    ChatInputReceived,
    PostChunked,
    PostSent,
)
from teamlog.domain.state.chat import Post
from teamlog.infra.chat import accounts
from teamlog.infra.chat.service import Card, ChatListener, ChatService, RequestRejectedError
from teamlog.infra.coordinator.chat.inbound import InboundHandler
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.storage_errors import VersionConflictError

_MIN_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 60
_STABLE_CONNECTION_S = 10  # a connection that lasts longer resets the backoff
_SEND_LOOP_RETRY_DELAY_S = 10
_IDLE_TIMEOUT_S = 3600
_CLOSE_TIMEOUT_S = 0.8
_MAX_ERROR_CHARACTERS = 200


class _SendFailure(NamedTuple):
    """The status that a post gets after a failed send, and the cause."""

    status: Literal["waiting", "failed", "uncertain"]
    cause: str


def _describe_error(error: Exception) -> str:
    return str(error) or type(error).__name__


class ChatConnection:
    """Stays connected to one chat service for one team, and sends its posts one at a time."""

    def __init__(self, runtime: WorkspaceRuntime, team_id: str, service_name: str) -> None:
        self._runtime = runtime
        self._service_name = service_name
        self._writer = runtime.team_runtimes[team_id].writer
        self._send_loop_task: asyncio.Task[None] | None = None
        self._send_task: asyncio.Task[None] | None = None  # outlives a lost connection
        self._next_send_times: dict[str, float] = {}  # by chat, on the monotonic clock
        self._connection_task = asyncio.create_task(self._run_connection_loop())

    async def close(self) -> None:
        """Disconnect. A send in progress gets time to finish: canceling it makes it uncertain."""
        if self._send_loop_task:
            self._send_loop_task.cancel()
        if self._send_task:
            await asyncio.wait([self._send_task], timeout=_CLOSE_TIMEOUT_S)
            self._send_task.cancel()
        self._connection_task.cancel()

    async def _run_connection_loop(self) -> None:
        backoff_s = _MIN_BACKOFF_S
        while True:
            start_time = time.monotonic()
            error_message = "the connection ended"
            try:
                await self._listen_to_service()
            except Exception as error:
                error_message = _describe_error(error)[:_MAX_ERROR_CHARACTERS]
            finally:
                if self._send_loop_task:
                    self._send_loop_task.cancel()
            with suppress(TeamlogError, VersionConflictError):
                await self._writer.store_with_retry(
                    partial(self._decide_connection_change, error_message)
                )
            if time.monotonic() - start_time > _STABLE_CONNECTION_S:
                backoff_s = _MIN_BACKOFF_S
            else:
                backoff_s = min(backoff_s * 2, _MAX_BACKOFF_S)
            await asyncio.sleep(backoff_s)

    def _decide_connection_change(self, error_message: str | None) -> Iterable[Event]:
        """Only the first attempt, and a change between connected and failing, are recorded."""
        account = self._writer.team.chat.accounts.get(self._service_name)
        if not account:
            return
        if bool(account.error) != bool(error_message) or account.error == account.NOT_YET_CONNECTED:
            yield ChatConnectionChanged(service=self._service_name, fault=error_message)

    async def _listen_to_service(self) -> None:
        """Connect, and handle incoming messages until the connection ends."""
        team = self._writer.team
        bot_id = team.chat.accounts[self._service_name].bot_id
        account = accounts.load_account(
            self._runtime.workspace, team.id, self._service_name, bot_id
        )
        if not account:
            raise RequestRejectedError("its secret is gone; connect it again")
        service = await asyncio.to_thread(account.create_client)

        def start_send_loop() -> None:
            self._send_loop_task = asyncio.create_task(self._run_send_loop(service))

        handler = InboundHandler(self._runtime, account, service)
        listener = ChatListener(
            on_connected=start_send_loop,
            on_message=handler.handle_message,
            on_button_press=handler.handle_button_press,
        )
        await service.receive_updates(listener)

    async def _run_send_loop(self, service: ChatService) -> None:
        writer = self._writer
        while True:
            try:
                if self._send_task:
                    await asyncio.wait([self._send_task])
                await writer.store_with_retry(lambda: self._decide_connection_change(None))
                await writer.store_with_retry(
                    lambda: outbox.recover_interrupted_sends(writer.stream, self._service_name)
                )
                post_id = await self._wait_for_next_post()
                self._send_task = asyncio.create_task(self._send_next_chunk(service, post_id))
            except Exception as error:
                logging.error("posting to %s failed: %r", self._service_name, error)
                await asyncio.sleep(_SEND_LOOP_RETRY_DELAY_S)

    async def _wait_for_next_post(self) -> str:
        """Return the id of the next post to send.

        Each chat's posts are sent in order, but approval cards go first: they block an agent.
        """
        while True:
            team = self._writer.team
            now = time.monotonic()
            posts = team.chat.iter_service_posts(self._service_name)
            waiting_posts = [post for post in posts if post.status == "waiting"]
            delays_s = {
                post.chat: self._next_send_times.get(post.chat, 0) - now for post in waiting_posts
            }
            due_ids = [post.id for post in waiting_posts if delays_s[post.chat] <= 0]
            for post_id in due_ids:
                if post_id in team.approvals:
                    return post_id
            if due_ids:
                return due_ids[0]
            await self._wait_for_chat_change(min(delays_s.values(), default=_IDLE_TIMEOUT_S))

    async def _wait_for_chat_change(self, timeout_s: float) -> None:
        writer = self._writer
        previous_position = writer.team.chat.changed_position
        await writer.wait_until(
            lambda: writer.team.chat.changed_position != previous_position, timeout_s
        )

    def _find_post(self, post_id: str, expected_status: str) -> Post | None:
        post = self._writer.team.chat.outbox.get(post_id)
        if post and post.status == expected_status:
            return post
        return None

    async def _send_next_chunk(self, service: ChatService, post_id: str) -> None:
        """Store the intent to send a chunk of the post, send it, and store the outcome."""
        writer = self._writer
        post = self._find_post(post_id, expected_status="waiting")
        if not post:
            return
        self._next_send_times[post.chat] = time.monotonic() + service.send_interval_s
        # After a storage error, the send loop's next iteration recovers the post.
        with suppress(TeamlogError, VersionConflictError):
            await writer.store_with_retry(lambda: self._decide_send_start(service, post_id))
            post = self._find_post(post_id, expected_status="sending")
            if not post or not post.chunked_position:
                return
            frozen_post = writer.stream.get_event(post.chunked_position, PostChunked)
            chunk = frozen_post.chunks[post.sent_count]
            reply_slot = self._find_reply_slot(service, post, frozen_post)
            content = chunk if isinstance(chunk, str) else Card(**chunk)
            failure = await self._send_content(service, post, content, reply_slot)
            await writer.store_with_retry(lambda: self._decide_send_outcome(post_id, failure))

    def _decide_send_start(self, service: ChatService, post_id: str) -> Iterable[Event]:
        post = self._find_post(post_id, expected_status="waiting")
        if not post:
            return ()
        return outbox.begin_send(self._writer.stream, post, service.max_card_characters)

    def _decide_send_outcome(self, post_id: str, failure: _SendFailure | None) -> Iterable[Event]:
        post = self._find_post(post_id, expected_status="sending")
        if not post:
            return ()
        if failure:
            return outbox.record_send_failure(
                self._writer.stream, post, failure.status, failure.cause
            )
        return [PostSent(post_id=post_id)]

    async def _send_content(
        self, service: ChatService, post: Post, content: str | Card, reply_slot: str | None
    ) -> _SendFailure | None:
        """Return None if the service accepted `content`."""
        _, _, chat_id = post.chat.partition(":")
        try:
            await service.send_message(chat_id, content, reply_slot)
        except RequestRejectedError as error:
            backoff_s = min(
                math.ldexp(service.send_interval_s, post.attempt_count - 1), _MAX_BACKOFF_S
            )
            delay_s = max(backoff_s, error.retry_after_s)
            self._next_send_times[post.chat] = time.monotonic() + delay_s
            return _SendFailure(
                status="failed" if error.is_permanent else "waiting", cause=str(error)
            )
        except Exception as error:
            return _SendFailure(status="uncertain", cause=_describe_error(error))
        return None

    def _find_reply_slot(
        self, service: ChatService, post: Post, frozen_post: PostChunked
    ) -> str | None:
        """Return the unexpired slot of the chat input that `post` answers, for its first chunk."""
        if post.sent_count:
            return None
        stream = self._writer.stream
        position = stream.find_chat_input_position(frozen_post.answers or "")
        if not position:
            return None
        chat_input = stream.get_event(position, ChatInputReceived)
        age = datetime.now(UTC) - datetime.fromisoformat(stream.get_record(position).ts)
        if chat_input.chat == post.chat and age.total_seconds() < service.reply_handle_ttl_s:
            return chat_input.slot
        return None
