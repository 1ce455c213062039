"""Reads the log for the dashboard. Any thread may call a method, and most methods block."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.domain.json_types import JsonObject
from teamlog.domain.state.agents import Agent
from teamlog.domain.state.teams import Team
from teamlog.domain.times import LogPoint, format_timestamp
from teamlog.infra import client
from teamlog.infra.git.divergence import read_divergence
from teamlog.infra.git.repository import Git
from teamlog.infra.log import search
from teamlog.infra.log.filters import check_position
from teamlog.infra.log.reader import TeamReader
from teamlog.infra.log.stream import Stream
from teamlog.infra.queries import diagnostics
from teamlog.infra.queries.liveness import observe_stream
from teamlog.infra.queries.usage import UsageMeter, UsageReader
from teamlog.infra.workspace import Workspace
from teamlog.projections.views.approvals import build_pending_requests_view
from teamlog.projections.views.changes import DivergenceView
from teamlog.projections.views.teams import get_team_state
from teamlog.tools.top.sections import SECTION_BUILDERS, build_summary
from teamlog.tools.top.snapshot import EventSummary, TeamSnapshot, summarize_event
from teamlog.tools.top.view_model import DashboardView

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.projections.replies.diagnostics import ExplanationReply
    from teamlog.projections.replies.log import WatchLogReply
    from teamlog.projections.replies.usage import AgentUsage, AgentUsageReply

_MAX_CACHED_EVENTS = 2048


class DataSource:
    """One team's log, usage and coordinator."""

    def __init__(self, workspace: Workspace, team_id: str | None) -> None:
        self.workspace = workspace
        self._reader = TeamReader(workspace, team_id)
        self._stream = self._reader.stream
        self.team_id = self._stream.id
        self._get_event_summary = lru_cache(_MAX_CACHED_EVENTS)(self._read_event_summary)
        self.current_team = self._stream.team
        self._historical_team: Team | None = None
        self._usage_reader = UsageReader(workspace, self.team_id)
        self._divergence: Mapping[str, DivergenceView] = {}

    def _read_event_summary(self, position: int) -> EventSummary:
        return summarize_event(self._stream.get_record(position))

    def wait_for_events(self, after_version: int, timeout_s: float) -> bool:
        """Wait until the log passes `after_version`. Return False if there is no coordinator."""
        arguments = {"after": after_version, "timeout_s": timeout_s}
        reply: WatchLogReply | None = client.send_query(
            self.workspace, self.team_id, "watch", arguments, wait_s=timeout_s
        )
        return bool(reply and reply["ok"])

    def run_command(self, command: str, arguments: JsonObject) -> Reply:
        reply: Reply = client.send_command(self.workspace, self.team_id, command, arguments)
        return reply

    def read_view(self, position: int | None, usage: Mapping[str, AgentUsage]) -> DashboardView:
        """Return the view of the team at `position`, or of its current state."""
        return self._reader.run_query(lambda: self._build_view(position, usage))

    def _build_view(self, position: int | None, usage: Mapping[str, AgentUsage]) -> DashboardView:
        if self._stream.team is not self.current_team:  # reloaded, possibly from another log
            self.current_team = self._stream.team
            self._historical_team = None
            self._get_event_summary.cache_clear()
        position = min(position or 0, self.current_team.version)
        if position:
            if not self._historical_team or self._historical_team.version != position:
                self._historical_team = self._stream.replay_state(position)
            team = self._historical_team
            usage = {}
            history_timestamp = self._get_event_summary(position).timestamp
        else:
            team = self._observe_stream().team
            history_timestamp = None
        snapshot = TeamSnapshot(
            team=team,
            now=history_timestamp or format_timestamp(datetime.now(UTC)),
            get_event_summary=self._get_event_summary,
            requests=build_pending_requests_view(self._stream, team),
            usage=usage,
            divergence={} if position else self._divergence,
        )
        return DashboardView(
            summary=build_summary(snapshot),
            sections={name: build(snapshot) for name, build in SECTION_BUILDERS.items()},
            version=team.version,
            latest_version=self.current_team.version,
            team_state=get_team_state(team),
            history_timestamp=history_timestamp,
        )

    def _observe_stream(self) -> Stream:
        return observe_stream(self.workspace, self._stream)

    def explain_subject(self, subject: str) -> ExplanationReply:
        """Return the reply of `teamlog why SUBJECT`."""
        return self._reader.run_query(
            lambda: diagnostics.explain_subject(self._observe_stream(), subject)
        )

    def resolve_position(self, point: LogPoint) -> int:
        def find_position() -> int:
            check_position(self._stream, point)
            return search.find_last_position(self._stream, point)

        return self._reader.run_query(find_position)

    def find_agent(self, agent_id: str | None) -> Agent | None:
        """This method does not block."""
        team = self.current_team
        if agent_id and agent_id in team.inboxes:
            return team.get_agent(agent_id)
        return None

    def read_usage(self) -> Mapping[str, AgentUsage]:
        """Return each agent's token usage, from this host and the reachable others."""
        return self._query_remote_usage() | self._usage_reader.run_query(UsageMeter.get_agent_usage)

    def refresh_divergence(self) -> bool:
        """Read the agents' worktrees, for the next view. Return whether anything has changed."""
        team = self.current_team
        branch_by_agent = {
            agent.id: get_worktree_branch(agent.worktree)
            for agent in list(team.agents.values())
            if agent.worktree and not agent.removed
        }
        previous_divergence = self._divergence
        divergence = {}
        if branch_by_agent:
            git = Git(Path(self.workspace.read_identity()[0]), os.environ).without_hooks()
            divergence = read_divergence(git, branch_by_agent, team.config.target)
        self._divergence = divergence
        return divergence != previous_divergence

    def _query_remote_usage(self) -> dict[str, AgentUsage]:
        usage: dict[str, AgentUsage] = {}
        for host in list(self.current_team.hosts.values()):
            if host.reachable and host.workspace_key != self.workspace.key:
                arguments = {"host": host.name, "request": {"errand": "meters"}}
                reply: AgentUsageReply | None = client.send_query(
                    self.workspace, self.team_id, "errand", arguments
                )
                if reply and reply["ok"]:
                    usage |= reply["agents"]
        return usage
