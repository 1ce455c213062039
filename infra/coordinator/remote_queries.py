"""Answers queries about data that only this host has: its screens, transcripts and files."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from hashlib import file_digest
from typing import TYPE_CHECKING, TypeVar

from teamlog.domain import hosts
from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.domain.json_types import JsonObject
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.infra.queries.usage import UsageMeter, UsageReader
    from teamlog.projections.replies.hosts import FileDigestsReply, RemoteScreenReply
    from teamlog.projections.replies.usage import AgentUsageReply, UsageReport

T = TypeVar("T")

MAX_HASHED_FILE_BYTES = 100 << 20  # hashing blocks the event loop


def _compute_file_digest(path: str) -> str | None:
    """Return the SHA-256 of `path`, or None if it is unreadable, too large or not a file."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_HASHED_FILE_BYTES:
            return None
        with open(path, "rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


class RemoteQueries:
    """Runs the queries that any host of a team, including this one, addresses to this host."""

    def __init__(self, workspace: Workspace, repository: TeamRepository) -> None:
        self._workspace = workspace
        self._repository = repository
        self._usage_readers: dict[str, UsageReader] = {}  # by team id

    async def run_query(self, request: JsonObject) -> Reply:
        """Return the reply to `request`. A `TeamlogError` is returned as an error reply."""
        try:
            return await self._build_reply(request)
        except TeamlogError as error:
            return error.to_reply()

    async def _build_reply(
        self, request: JsonObject
    ) -> RemoteScreenReply | UsageReport | AgentUsageReply | FileDigestsReply:
        from teamlog.infra.queries.screens import read_local_screen

        team = self._repository.select_stream(request["team"]).team
        hosts.require_joined_host(team, self._workspace.key)
        match request:
            case {"errand": "screen", "agent": str(agent_id), "lines": int(line_count)}:
                text = await asyncio.to_thread(
                    read_local_screen,
                    self._workspace,
                    team.id,
                    team.get_agent(agent_id),
                    line_count,
                )
                return {"ok": True, "text": text}
            case {"errand": "usage", "since": str(since), "until": str(until)}:
                return await self._read_usage(
                    team.id, lambda meter: meter.build_unrecorded_report(since, until)
                )
            case {"errand": "meters"}:
                agents = await self._read_usage(team.id, lambda meter: meter.get_agent_usage())
                return {"ok": True, "agents": agents}
            case {"errand": "digests", "paths": list(paths)}:
                return {"ok": True, "digests": [_compute_file_digest(path) for path in paths]}
        raise ValidationError(
            reason="unknown_errand",
            message="The remote host does not support this query.",
            action="Upgrade teamlog there.",
        )

    async def _read_usage(self, team_id: str, build_result: Callable[[UsageMeter], T]) -> T:
        """Read the team's transcripts on a thread, because they can be long."""
        from teamlog.infra.queries.usage import UsageReader

        reader = self._usage_readers.setdefault(team_id, UsageReader(self._workspace, team_id))
        return await asyncio.to_thread(reader.run_query, build_result)
