"""A fake `PeerChannel`: notifications, presence, the primary lock and remote queries.

It has the delays and the losses of the real one.
"""

import asyncio
from collections import deque
from contextlib import suppress

import orjson

from teamlog.infra.log.postgres.connections import RESPONSE_TIMEOUT_S, SESSION_TIMEOUT_S
from teamlog.infra.log.postgres.peer_channel import (
    _PRIMARY_LOCK_TTL_S,
    _RECONNECT_INTERVAL_S,
    _REFRESH_INTERVAL_S,
)
from tests.simulation.loop import get_current_machine

_ROUND_TRIP_S = 3e-4
_POLL_INTERVAL_S = 0.1


class _DatabaseSession:
    """The server's side of a connection. Its unread notifications are lost when it ends."""

    def __init__(self, host, host_key):
        self.host_key = host_key
        self.last_used_time = host.timeline.now
        self.is_closed = False
        self.notifications = deque()
        self.wakeup = asyncio.Event()
        self._host = host
        self._timeline = host.timeline
        self._loop = asyncio.get_running_loop()
        self._last_delivery_time = 0

    @property
    def is_alive(self):
        return not self.is_closed and self._timeline.now < self.last_used_time + SESSION_TIMEOUT_S

    def notify(self, *notification):
        """Deliver `notification` after a random delay, but not before an earlier one."""
        now = self._timeline.now
        max_delay_s = 0.7 if self._host.should_inject("late notification") else 0.002
        delay_s = self._host.rng.uniform(0, max_delay_s)
        self._last_delivery_time = max(self._last_delivery_time + 1e-6, now + delay_s)
        self._timeline.call_later(self._last_delivery_time - now, self._deliver, notification)

    def _deliver(self, notification):
        if not self._loop.is_closed():
            self.notifications.append(notification)
            self.wakeup.set()


class FakePeerChannel:
    """As in `PeerChannel`, a `host` is a workspace key."""

    def __init__(self, url, host, on_stored, on_change, on_query):
        self.host = host
        self.is_connected = False
        self.present_hosts = set()
        self.connection_error = None
        self._on_stored = on_stored
        self._on_change = on_change
        self._on_query = on_query
        self._machine = get_current_machine()
        self._database = self._machine.environment.database
        self._loop = asyncio.get_running_loop()
        self._primary_expiry_time = 0
        self._next_refresh_time = 0
        self._session = None
        self._outgoing_notifications = deque()
        self._pending_queries = {}  # the queried host, by the future of its reply
        self._reply_tasks = []

    @property
    def is_primary(self):
        return self._loop.time() < self._primary_expiry_time

    async def run(self):
        while True:
            with suppress(ConnectionError):
                await self._wait_until_reachable()
                await self._serve_session(_DatabaseSession(self._machine, self.host))
            self.connection_error = "it does not answer"
            await asyncio.sleep(_RECONNECT_INTERVAL_S)

    async def query_host(self, host, request, timeout_s):
        if host not in self.present_hosts:
            return None
        reply = self._loop.create_future()
        self._enqueue_notification(host, "query", self.host, reply, orjson.dumps(request))
        self._pending_queries[reply] = host
        await asyncio.wait([reply], timeout=timeout_s)
        del self._pending_queries[reply]
        return reply.result() if reply.done() else None

    async def _wait_until_reachable(self):
        """A short partition only delays a statement. A longer one raises `ConnectionError`."""
        await asyncio.sleep(_ROUND_TRIP_S)
        for _ in range(round(RESPONSE_TIMEOUT_S / _POLL_INTERVAL_S)):
            if self._database.is_down:
                break
            if self._database.is_reachable_from(self._machine):
                return
            await asyncio.sleep(_POLL_INTERVAL_S)
        raise ConnectionError

    async def _serve_session(self, session):
        database = self._database
        database.add_session(session)
        self._session = session
        self.connection_error = None
        self._next_refresh_time = 0
        try:
            while True:
                request_time = self._loop.time()
                if not (database.is_reachable_from(self._machine) and session.is_alive):
                    await self._wait_until_reachable()
                if not session.is_alive:
                    raise ConnectionError
                while session.notifications:
                    self._handle_notification(session.notifications.popleft())
                if request_time >= self._next_refresh_time:
                    self._refresh_presence(session, request_time)
                while self._outgoing_notifications:
                    database.notify_host(*self._outgoing_notifications.popleft())
                session.wakeup.clear()
                timer = self._loop.call_at(self._next_refresh_time, session.wakeup.set)
                await session.wakeup.wait()
                timer.cancel()
        finally:
            if database.is_reachable_from(self._machine):  # otherwise the session must time out
                session.is_closed = True
            self._update_status(is_connected=False, present_hosts=set(), primary_expiry_time=0)
            self._outgoing_notifications.clear()
            for task in self._reply_tasks:
                task.cancel()

    def _handle_notification(self, notification):
        match notification:
            case ("commit", team_id, version):
                self._loop.call_soon(self._on_stored, team_id, version)
            case ("host_connected",):
                self._next_refresh_time = 0
            case ("query", sender, reply, request):
                task = asyncio.create_task(self._reply_to_query(sender, reply, request))
                self._reply_tasks.append(task)
            case ("reply", reply, body) if reply in self._pending_queries and not reply.done():
                reply.set_result(orjson.loads(body))

    def _refresh_presence(self, session, request_time):
        session.last_used_time = self._loop.time()
        self._next_refresh_time = request_time + _REFRESH_INTERVAL_S
        has_primary_lock = self._database.try_acquire_primary_lock(session)
        self._update_status(
            is_connected=True,
            present_hosts=self._database.get_present_host_keys(),
            primary_expiry_time=request_time + _PRIMARY_LOCK_TTL_S if has_primary_lock else 0,
        )

    def _update_status(self, is_connected, present_hosts, primary_expiry_time):
        previous_status = (self.is_connected, self.present_hosts, self.is_primary)
        self.is_connected = is_connected
        self.present_hosts = present_hosts
        self._primary_expiry_time = primary_expiry_time
        for reply, host in self._pending_queries.items():
            if host not in present_hosts and not reply.done():
                reply.set_result(None)
        if previous_status != (is_connected, present_hosts, self.is_primary):
            self._loop.call_soon(self._on_change)

    def _enqueue_notification(self, recipient, *notification):
        self._outgoing_notifications.append((recipient, *notification))
        self._session.wakeup.set()

    async def _reply_to_query(self, sender, reply, request):
        try:
            body = orjson.dumps(await self._on_query(orjson.loads(request)))
        except Exception:
            self._machine.checker.check_logged_error()
            body = orjson.dumps(None)
        self._enqueue_notification(sender, "reply", reply, body)
