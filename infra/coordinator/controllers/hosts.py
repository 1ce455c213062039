"""Connects a coordinator to those of other hosts, and records which hosts are reachable."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from teamlog.domain import hosts
from teamlog.domain.json_types import JsonObject
from teamlog.infra.coordinator.controllers.base import Controller
from teamlog.infra.coordinator.controllers.event_groups import PLACEMENT_EVENTS
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply


# A coordinator that was killed, or that was disconnected by a restart, reconnects sooner.
_HOST_LOST_TIMEOUT_S = 3
_REMOTE_QUERY_TIMEOUT_S = 10


class HostController(Controller):
    """Owns the peer channel and, while it holds the primary lock, records lost and reached hosts.

    With SQLite there are no other hosts and no peer channel, and this host is always the primary.
    """

    event_types = PLACEMENT_EVENTS

    def __init__(
        self,
        workspace: Workspace,
        get_writers: Callable[[], Iterable[EventWriter]],
        on_commit: Callable[[str, int], None],
        on_peers_changed: Callable[[], None],
        on_remote_query: Callable[[JsonObject], Awaitable[Reply]],
    ) -> None:
        """Start the controller and, if the log is in PostgreSQL, the peer channel.

        `get_writers` returns each team's writer. `on_commit` receives the team id and the version
        of an announced commit. `on_peers_changed` is called when the channel connects or
        disconnects, a host does, or the primary lock moves. `on_remote_query` answers a query.
        """
        super().__init__("the hosts")
        self._host_key = workspace.key
        self._get_writers = get_writers
        self._on_remote_query = on_remote_query
        self._disconnect_times: dict[str, float] = {}  # by host key, on the event loop's clock
        self._peer_channel = None
        if url := workspace.store_url:
            from teamlog.infra.log.postgres.peer_channel import PeerChannel

            self._peer_channel = PeerChannel(
                url, workspace.key, on_commit, on_peers_changed, on_remote_query
            )
            channel_task = asyncio.create_task(self._peer_channel.run())
            self.task.add_done_callback(lambda _: channel_task.cancel())

    @property
    def has_peer_channel(self) -> bool:
        return self._peer_channel is not None

    @property
    def is_peer_channel_connected(self) -> bool:
        return bool(self._peer_channel and self._peer_channel.is_connected)

    def is_primary(self) -> bool:
        """Return whether this host does the work that only one host of a team may do."""
        return not self._peer_channel or self._peer_channel.is_primary

    async def run_remote_query(self, host_key: str, request: JsonObject) -> Reply | None:
        """Return the reply of the host `host_key`, which may be this one. None: it gave none."""
        if host_key == self._host_key:
            return await self._on_remote_query(request)
        if not self._peer_channel:
            return None
        return await self._peer_channel.query_host(host_key, request, _REMOTE_QUERY_TIMEOUT_S)

    async def reconcile(self) -> float | None:
        """Record lost and reached hosts. Return the delay until the next host times out."""
        if not self.is_primary():
            self._disconnect_times = {}
            return None
        loop = asyncio.get_running_loop()
        now = loop.time()
        writers = list(self._get_writers())
        connected_keys = (
            self._peer_channel.present_hosts if self._peer_channel else {self._host_key}
        )
        known_keys = {
            host.workspace_key for writer in writers for host in writer.team.hosts.values()
        }
        self._disconnect_times = {
            key: self._disconnect_times.get(key, now) for key in sorted(known_keys - connected_keys)
        }
        lost_keys = set()
        deadlines = []
        for key, disconnect_time in self._disconnect_times.items():
            deadline = disconnect_time + _HOST_LOST_TIMEOUT_S
            if deadline <= now:
                lost_keys.add(key)
            else:
                deadlines.append(deadline)
        for writer in writers:
            if writer.team.hosts:
                events = hosts.update_reachability(
                    writer.stream, absent_keys=lost_keys, present_keys=connected_keys
                )
                await writer.store_events(events)
        if not deadlines:
            return None
        return max(0, min(deadlines) - loop.time())
