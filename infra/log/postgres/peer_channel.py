"""Connects coordinators through PostgreSQL: commit notifications, presence and remote queries.

Presence and the primary lock are session advisory locks, so the server releases them when a
session ends.
"""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import orjson
import psycopg
from psycopg.pq import PGnotify

from teamlog.domain.json_types import JsonObject
from teamlog.domain.replies import Reply
from teamlog.infra.log.postgres import connections
from teamlog.infra.log.postgres.connections import SESSION_TIMEOUT_S, AsyncConnection
from teamlog.infra.postgres_url import PostgresUrl

_REFRESH_INTERVAL_S = 1
# Expires before the server can grant it to another host.
_PRIMARY_LOCK_TTL_S = SESSION_TIMEOUT_S - 0.5
_RECONNECT_INTERVAL_S = 0.5
_REPLY_TTL_S = 10

# A lock's first key is the table `links`. Its second is a host's id in that table, or 0 for the
# primary lock. A host's presence lock is shared, so that a host that reconnects need not wait for
# the server to end its previous session.
_REGISTER_HOST_SQL = """
INSERT INTO links (host) SELECT %(host)s WHERE NOT EXISTS (SELECT FROM links WHERE host = %(host)s)
ON CONFLICT DO NOTHING
"""
_ANNOUNCE_PRESENCE_SQL = """
SELECT pg_advisory_lock_shared('links'::regclass::integer, id), pg_notify(%(channel)s, '')
FROM links WHERE host = %(host)s
"""
_REFRESH_SQL = """
WITH swept AS (DELETE FROM errands WHERE expires < now())
SELECT CASE WHEN %s THEN true ELSE pg_try_advisory_lock('links'::regclass::integer, 0) END, ARRAY(
    SELECT host FROM links JOIN pg_locks ON objid = id::oid
    WHERE locktype = 'advisory' AND classid = 'links'::regclass AND objsubid = 2 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)
"""
# Queries and replies go through the table `errands`, because a notification holds only 8,000
# bytes, and any user of the database can listen to it.
_SEND_SQL = """
WITH posted AS (
    INSERT INTO errands VALUES (%s, %s, %s, %s, %b, now() + make_interval(secs => %s))
    RETURNING recipient
)
SELECT pg_notify(%s, recipient) FROM posted
"""
_RECEIVE_SQL = "DELETE FROM errands WHERE recipient = %s RETURNING id, sender, is_reply, body"


class _PendingQuery(NamedTuple):
    """A query that was sent to `host`, and awaits its reply."""

    host: str
    reply: asyncio.Future[Reply | None]


class PeerChannel:
    """One host's connection to the other coordinators of the same log."""

    def __init__(
        self,
        url: str,
        host: str,
        on_stored: Callable[[str, int], None],
        on_change: Callable[[], None],
        on_query: Callable[[JsonObject], Awaitable[Reply]],
    ) -> None:
        """Create the channel of `host`. It connects in `run`.

        `on_stored(team_id, version)` is called for each commit, but not for those made while the
        channel is disconnected: catch up in `on_change`. `on_change()` is called when
        `is_connected`, `present_hosts` or `is_primary` changes. `on_query(request)` returns the
        reply to another host's query.
        """
        self._address = PostgresUrl(url)
        self.host = host
        self._on_stored = on_stored
        self._on_change = on_change
        self._on_query = on_query
        self._commit_channel = connections.get_commit_channel(self._address)
        # Its payload is a host that has rows in `errands`, or empty when a host connects.
        self._host_channel = f"{self._commit_channel}.links"
        self.is_connected = False
        self.present_hosts: set[str] = set()
        self.connection_error: str | None = None  # why the channel is not connected
        self._primary_expiry_time = 0.0  # 0 unless this session holds the primary lock
        self._next_refresh_time = 0.0
        self._has_incoming_rows = False
        self._wakeup = asyncio.Event()
        self._outgoing_rows: deque[Sequence[object]] = deque()  # parameters of `_SEND_SQL`
        self._pending_queries: dict[str, _PendingQuery] = {}  # by query id
        self._reply_tasks: set[asyncio.Task[None]] = set()

    @property
    def is_primary(self) -> bool:
        """Whether this host holds the primary lock.

        It also expires by the local clock, since the server ends the session of a stalled process.
        """
        return time.monotonic() < self._primary_expiry_time

    async def run(self) -> None:
        """Connect, and reconnect after errors, until cancelled. The log's tables must exist."""
        settings = {"synchronous_commit": "off", "idle_session_timeout": f"{SESSION_TIMEOUT_S}s"}
        while True:
            try:
                connection = await connections.open_async_connection(self._address, settings)
                await self._serve_connection(connection)
            except psycopg.Error as error:
                self.connection_error = connections.summarize_error(error)
            await asyncio.sleep(_RECONNECT_INTERVAL_S)

    async def query_host(self, host: str, request: JsonObject, timeout_s: float) -> Reply | None:
        """Return the reply of `host` to `request`, or None if it is absent, times out or fails."""
        if host not in self.present_hosts:
            return None
        query_id = os.urandom(12).hex()
        reply = asyncio.get_running_loop().create_future()
        self._enqueue_row(query_id, recipient=host, is_reply=False, body=request, ttl_s=timeout_s)
        self._pending_queries[query_id] = _PendingQuery(host=host, reply=reply)
        try:
            await asyncio.wait([reply], timeout=timeout_s)
        finally:
            del self._pending_queries[query_id]
        return reply.result() if reply.done() else None

    async def _serve_connection(self, connection: AsyncConnection) -> None:
        try:
            connection.pgconn.notify_handler = self._handle_notification
            await connection.execute(
                f'LISTEN "{self._commit_channel}"; LISTEN "{self._host_channel}"'
            )
            parameters = {"host": self.host, "channel": self._host_channel}
            await connection.execute(_REGISTER_HOST_SQL, parameters)
            await connection.execute(_ANNOUNCE_PRESENCE_SQL, parameters)
            self.connection_error = None
            self._next_refresh_time = 0
            while True:
                if time.monotonic() >= self._next_refresh_time:
                    await self._refresh_presence(connection)
                elif self._has_incoming_rows:
                    await self._receive_rows(connection)
                elif self._outgoing_rows:
                    await connection.execute(_SEND_SQL, self._outgoing_rows.popleft())
                else:
                    await self._wait_for_work(connection)
        finally:
            self._update_status(is_connected=False, present_hosts=set(), primary_expiry_time=0)
            self._outgoing_rows.clear()
            for task in self._reply_tasks:
                task.cancel()
            await connection.close()

    async def _wait_for_work(self, connection: AsyncConnection) -> None:
        """Wait for a notification, an outgoing row or the next refresh.

        psycopg's `notifies()` is not used, because it locks the connection while it waits.
        """
        loop = asyncio.get_running_loop()
        libpq_connection = connection.pgconn
        self._wakeup.clear()
        timer = loop.call_later(self._next_refresh_time - time.monotonic(), self._wakeup.set)
        descriptor = libpq_connection.socket
        loop.add_reader(descriptor, self._wakeup.set)
        try:
            await self._wakeup.wait()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)
        libpq_connection.consume_input()
        while notification := libpq_connection.notifies():
            self._handle_notification(notification)

    def _handle_notification(self, notification: PGnotify) -> None:
        payload = notification.extra.decode()
        if notification.relname.decode() == self._commit_channel:
            version, _, team_id = payload.partition(" ")
            if version.isdecimal():
                asyncio.get_running_loop().call_soon(self._on_stored, team_id, int(version))
        elif not payload:  # a host has connected
            self._next_refresh_time = 0
        elif payload == self.host:
            self._has_incoming_rows = True

    async def _refresh_presence(self, connection: AsyncConnection) -> None:
        """List the present hosts, try to acquire the primary lock, and delete expired rows."""
        request_time = time.monotonic()
        self._next_refresh_time = request_time + _REFRESH_INTERVAL_S
        had_primary_lock = bool(self._primary_expiry_time)
        cursor = await connection.execute(_REFRESH_SQL, [had_primary_lock])
        ((has_primary_lock, present_hosts),) = await cursor.fetchall()
        self._update_status(
            is_connected=True,
            present_hosts=set(present_hosts),
            primary_expiry_time=request_time + _PRIMARY_LOCK_TTL_S if has_primary_lock else 0,
        )

    def _update_status(
        self, is_connected: bool, present_hosts: set[str], primary_expiry_time: float
    ) -> None:
        """Set the status, fail the queries to absent hosts, and report any change."""
        previous_status = (self.is_connected, self.present_hosts, self.is_primary)
        self.is_connected = is_connected
        self.present_hosts = present_hosts
        self._primary_expiry_time = primary_expiry_time
        for query in self._pending_queries.values():
            if query.host not in present_hosts and not query.reply.done():
                query.reply.set_result(None)
        if previous_status != (is_connected, present_hosts, self.is_primary):
            asyncio.get_running_loop().call_soon(self._on_change)

    def _enqueue_row(
        self,
        query_id: str,
        recipient: str,
        is_reply: bool,
        body: JsonObject | Reply | None,
        ttl_s: float,
    ) -> None:
        row = (query_id, self.host, recipient, is_reply, orjson.dumps(body), float(ttl_s))
        self._outgoing_rows.append((*row, self._host_channel))
        self._wakeup.set()

    async def _receive_rows(self, connection: AsyncConnection) -> None:
        self._has_incoming_rows = False
        cursor = await connection.execute(_RECEIVE_SQL, [self.host], binary=True)
        for query_id, sender, is_reply, body in await cursor.fetchall():
            if is_reply:
                query = self._pending_queries.get(query_id)
                if query and not query.reply.done():
                    query.reply.set_result(orjson.loads(body))
            else:
                task = asyncio.create_task(self._reply_to_query(query_id, sender, body))
                self._reply_tasks.add(task)
                task.add_done_callback(self._reply_tasks.discard)

    async def _reply_to_query(self, query_id: str, sender: str, request: bytes) -> None:
        try:
            reply = await self._on_query(orjson.loads(request))
            self._enqueue_row(query_id, sender, is_reply=True, body=reply, ttl_s=_REPLY_TTL_S)
        except Exception:
            logging.exception("a remote query from %s failed", sender)
            self._enqueue_row(query_id, sender, is_reply=True, body=None, ttl_s=_REPLY_TTL_S)
