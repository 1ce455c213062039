"""Advances each plan after any event that it may be waiting for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from teamlog.domain.events.agents import AgentRemoved
from teamlog.domain.events.base import Event
from teamlog.domain.events.jobs import NodeEnded, PlanStarted
from teamlog.domain.events.routes import RouteReport
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.json_types import JsonObject
from teamlog.domain.plans import execution
from teamlog.infra.coordinator.controllers.base import RETRY_DELAY_S, Controller
from teamlog.infra.coordinator.event_writer import EventWriter

if TYPE_CHECKING:
    from teamlog.projections.replies.hosts import FileDigestsReply

QueryHost = Callable[[str, JsonObject], Awaitable["FileDigestsReply"]]  # host name, request
_Digests = dict[tuple[str, str], str | None]  # by host name and path


class PlanController(Controller):
    """Advances a team's plans while this host is the primary.

    A decision may need the digests of files, which are computed on the host that has them. One run
    then fetches the digests, and the next run decides.
    """

    event_types = (RouteReport, PlanStarted, NodeEnded, TeamStarted, AgentRemoved)

    def __init__(
        self, writer: EventWriter, is_primary: Callable[[], bool], query_host: QueryHost
    ) -> None:
        super().__init__("a plan")
        self._writer = writer
        self._is_primary = is_primary
        self._query_host = query_host
        self._digests: _Digests = {}  # valid for the next run only

    def on_events(self, events: Sequence[Event]) -> None:
        if self._writer.team.work.jobs:
            super().on_events(events)

    def on_reload(self) -> None:
        if self._writer.team.work.jobs:
            super().on_reload()

    async def reconcile(self) -> float | None:
        """Advance every plan, and fetch the digests that were missing for a decision."""
        writer = self._writer
        now = datetime.now(UTC)
        known_digests = self._digests
        self._digests = {}
        requested_paths: dict[str, list[str]] = defaultdict(list)  # by host name

        def find_changed_paths(host: str, expected_digests: dict[str, str]) -> list[str] | None:
            """Return None, and request the digests, if any is unknown."""
            if any((host, path) not in known_digests for path in expected_digests):
                requested_paths[host].extend(expected_digests)
                return None
            return [
                path
                for path, expected_digest in expected_digests.items()
                if known_digests[host, path] != expected_digest
            ]

        if self._is_primary():
            plan_jobs = [job for job in writer.team.work.jobs.values() if job.plan]
            for job in plan_jobs:
                writer.stage_events(
                    execution.advance_plan(writer.stream, job, find_changed_paths, now)
                )
        await writer.store_events()
        if not requested_paths:
            return None
        await self._fetch_digests(requested_paths)
        if not self._digests:  # no host replied
            return RETRY_DELAY_S
        self._digests = known_digests | self._digests
        return 0

    async def _fetch_digests(self, requested_paths: dict[str, list[str]]) -> None:
        """Add the digests from each host that replies to `_digests`."""
        for host, paths in requested_paths.items():
            unique_paths = list(dict.fromkeys(paths))
            reply = await self._query_host(host, {"errand": "digests", "paths": unique_paths})
            if reply["ok"]:
                for path, digest in zip(unique_paths, reply["digests"], strict=True):
                    self._digests[host, path] = digest
