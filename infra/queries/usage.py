"""Token usage: that in the log, and that which only this host's transcripts have so far.

The latter is the turns that are running, and conversations from before usage was logged.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from teamlog.domain.events.agents import (
    AgentDefined,
    LaunchRequested,
    SessionImported,
    SessionObserved,
)
from teamlog.domain.events.base import Event, EventRecord
from teamlog.domain.events.leadership import LeaderBinding, RebindApplied, ReceiverAttached
from teamlog.domain.events.usage import UsageRecorded
from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.state.leadership import LeaderPane
from teamlog.domain.usage import recording
from teamlog.infra.log.reader import TeamReader
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log.stream import Stream
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.usage_scanner import UsageScanner
from teamlog.infra.queries import usage_totals
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import AgentUsage, UsageReport

T = TypeVar("T")

# Events that name an agent's provider, and events that name only a transcript.
_PROVIDER_EVENT_TYPES = (AgentDefined, LaunchRequested, ReceiverAttached, RebindApplied)
_SESSION_EVENT_TYPES = (SessionObserved, SessionImported)


class _Conversation(NamedTuple):
    agent_id: str
    provider_name: str


class UsageMeter:
    """Measures this host's agents. It keeps only the responses that the log does not have yet."""

    def __init__(self, repository: TeamRepository, stream: Stream) -> None:
        self._repository = repository
        self._stream = stream
        self._scanner_by_agent: dict[str, UsageScanner] = {}

    def _list_local_agents(self) -> list[Agent]:
        team = self._stream.team
        local_host = team.find_host_by_key(self._repository.workspace_key)
        agents = (team.leader, *team.list_members())
        return [agent for agent in agents if team.get_agent_host(agent) == local_host]

    def get_agent_usage(self) -> dict[str, AgentUsage]:
        """Return the total tokens and the current context size of each agent on this host."""
        views: dict[str, AgentUsage] = {}
        scanner_by_agent = {}
        for agent in self._list_local_agents():
            view: AgentUsage = {
                "tokens": self._stream.team.usage.tokens_by_agent.get(agent.id, 0),
                "context_tokens": None,
                "context_window": agent.context.window_tokens,
            }
            if scanner := self._scan_current_conversation(agent):
                scanner_by_agent[agent.id] = scanner
                for response in self._list_unrecorded(scanner):
                    view["tokens"] += response.input + response.cached + response.output
                view["context_tokens"] = scanner.cursor.context_tokens
                view["context_window"] = scanner.cursor.context_window or view["context_window"]
            views[agent.id] = view
        self._scanner_by_agent = scanner_by_agent
        return views

    def _scan_current_conversation(self, agent: Agent) -> UsageScanner | None:
        if not agent.session or not agent.session.transcript:
            return None
        cursor = self._stream.team.usage.get_cursor(agent.id, agent.session.transcript)
        scanner = self._scanner_by_agent.get(agent.id)
        if not scanner or scanner.start_cursor != cursor:
            scanner = UsageScanner(PROVIDERS[agent.session.provider], cursor)
        scanner.read_responses(self._stream.find_accepted_message)
        return scanner

    def _list_unrecorded(self, scanner: UsageScanner) -> list[recording.Response]:
        return recording.list_unrecorded_responses(self._stream, scanner.responses.values())

    def build_unrecorded_report(self, since: str, until: str) -> UsageReport:
        """Total what the log lacks between two timestamps, and add each agent's context size."""
        report = usage_totals.build_report(self._iterate_unrecorded_usage(since, until))
        for agent_id, view in self.get_agent_usage().items():
            row = report["agents"].setdefault(agent_id, usage_totals.create_empty_row())
            row["context_tokens"] = view["context_tokens"]
            row["context_window"] = view["context_window"]
        for agent in self._list_local_agents():
            session = agent.session
            path = session.transcript if session and session.first_send_at else None
            if path and not os.path.exists(path):
                report["missing_transcripts"].append(path)
        return report

    def _iterate_unrecorded_usage(self, since: str, until: str) -> Iterator[UsageRecorded]:
        """A response counts only for the first conversation that contained it."""
        usage_events = (record.event for record in self._find_records(UsageRecorded))
        logged_paths = {
            event.transcript for event in usage_events if isinstance(event, UsageRecorded)
        }
        seen_ids: set[str] = set()
        for path, conversation in self._find_local_conversations().items():
            cursor = self._stream.team.usage.get_cursor(conversation.agent_id, path)
            if path in logged_paths and not cursor.recorded_at:
                continue  # it was logged to its end, before the agent's next conversation
            scanner = UsageScanner(PROVIDERS[conversation.provider_name], cursor)
            scanner.read_responses(self._stream.find_accepted_message)
            responses = [
                response
                for response in self._list_unrecorded(scanner)
                if response.id not in seen_ids and since <= response.at <= until
            ]
            seen_ids.update(response.id for response in responses)
            yield from recording.create_usage_events(conversation.agent_id, responses, cursor)

    def _find_records(self, *event_types: type[Event]) -> Iterator[EventRecord]:
        query = EventQuery(types=[event_type.wire_name for event_type in event_types])
        return self._repository.retry_after_rebuild(
            lambda: find_records(self._stream, query, limit=None)
        )

    def _find_local_conversations(self) -> dict[str, _Conversation]:
        """Return every conversation that this host has had, oldest first, by transcript path."""
        conversations: dict[str, _Conversation] = {}
        provider_name_by_agent: dict[str, str] = {}
        is_remote_by_agent: dict[str, bool] = {}
        for record in self._find_records(*_PROVIDER_EVENT_TYPES, *_SESSION_EVENT_TYPES):
            event = record.event
            fields = vars(event)
            agent_id = fields.get("agent_id", LEADER)
            if isinstance(event, AgentDefined):
                # A running agent keeps the provider that it was launched with.
                provider_name_by_agent.setdefault(agent_id, event.provider)
            elif isinstance(event, _PROVIDER_EVENT_TYPES):
                provider_name_by_agent[agent_id] = fields.get("leader_receiver", fields)["provider"]
                is_remote_by_agent[agent_id] = self._is_on_other_host(event)
            path = fields.get("transcript")
            if path and not is_remote_by_agent.get(agent_id):
                conversation = _Conversation(agent_id, provider_name_by_agent[agent_id])
                conversations.setdefault(path, conversation)
        return conversations

    def _is_on_other_host(self, event: Event) -> bool:
        team = self._stream.team
        workspace_key = self._repository.workspace_key
        if not team.hosts:
            return False
        if isinstance(event, LeaderBinding):
            return LeaderPane(**event.seat).workspace_key != workspace_key
        return vars(event)["host"] not in ("", team.find_host_by_key(workspace_key))


class UsageReader:
    """A `UsageMeter` with its own log reader, so that a long transcript blocks no other query."""

    def __init__(self, workspace: Workspace, team_id: str) -> None:
        self._workspace = workspace
        self._team_id = team_id
        self._lock = Lock()
        self._reader_and_meter: tuple[TeamReader, UsageMeter] | None = None  # created on first use

    def run_query(self, query: Callable[[UsageMeter], T]) -> T:
        """Return `query(meter)` on the current log. This is thread-safe."""
        with self._lock:
            if not self._reader_and_meter:
                reader = TeamReader(self._workspace, self._team_id)
                self._reader_and_meter = (reader, UsageMeter(reader.repository, reader.stream))
            reader, meter = self._reader_and_meter
            return reader.run_query(lambda: query(meter))
