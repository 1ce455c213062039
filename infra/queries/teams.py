"""Builds the replies to read-only commands. With no coordinator, the CLI calls these itself."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from teamlog.domain import jobs, notes
from teamlog.domain.commands.routes import ListRoutes
from teamlog.domain.errors import AuthorizationError, TeamlogError, ValidationError
from teamlog.domain.events.agents import EpisodeArchived
from teamlog.domain.events.base import EventRecord, get_event_name
from teamlog.domain.events.jobs import JobClosed
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteMoved, RouteOpened, RouteReport
from teamlog.domain.messages.reasons import get_display_status
from teamlog.domain.names import resolve_name
from teamlog.domain.routes.job_rules import iter_job_and_ancestors
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.search import EventQuery, find_first_position, find_records
from teamlog.infra.log.stream import Stream
from teamlog.infra.workspace import Workspace, list_workspaces
from teamlog.projections.index_keys import AGENT_PREFIX, INBOX_PREFIX, TYPE_PREFIX
from teamlog.projections.views import approvals
from teamlog.projections.views.jobs import explain_job_view
from teamlog.projections.views.notes import build_note_view
from teamlog.projections.views.routes import build_route_view, is_stuck
from teamlog.projections.views.schedules import build_schedule_view
from teamlog.projections.views.team_agent_compat import build_compatible_status_view
from teamlog.projections.views.teams import (
    HALTED_STATUSES,
    build_agent_view,
    build_queued_message_view,
    build_team_view,
    get_lost_agents,
    get_team_state,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.approvals import PendingRequestsReply
    from teamlog.projections.replies.jobs import JobListReply, JobReply
    from teamlog.projections.replies.notes import EpisodeListReply, EpisodeView, NoteListReply
    from teamlog.projections.replies.routes import HaltedAgentView, RouteListReply, StuckListReply
    from teamlog.projections.replies.schedules import ScheduleListReply
    from teamlog.projections.replies.teams import (
        CoordinatorStatus,
        EventHeader,
        StatusReply,
        TeamListReply,
        TeamSummary,
    )
    from teamlog.projections.views.messages import MessageView

_MAX_LAST_EVENTS = 3
_MAX_EPISODES = 10


def get_team_status(
    workspace: Workspace, stream: Stream, agent_name: str | None, coordinator_pid: int | None
) -> StatusReply:
    """Return the reply to `teamlog status`, for the team or only for `agent_name`."""
    view = build_team_view(stream.team, agent_name)
    return {
        "ok": True,
        **view,
        **build_compatible_status_view(stream.team, view),
        "digest": stream.compute_digest(),
        "workspace": workspace.read_identity()[0],
        "log": workspace.log_display_name,
        "projections": workspace.projections_path,
        "tmux_socket": workspace.get_tmux_socket_path(stream.id),
        "coordinator": get_coordinator_status(workspace, coordinator_pid),
        "last_events": _list_last_events(stream),
    }


def _list_last_events(stream: Stream) -> list[EventHeader]:
    version = stream.team.version
    first_position = max(1, version - _MAX_LAST_EVENTS + 1)
    records = [stream.get_record(position) for position in range(first_position, version + 1)]
    return [
        {"position": record.position, "event": get_event_name(record.event), "ts": record.ts}
        for record in records
    ]


def get_coordinator_status(workspace: Workspace, pid: int | None) -> CoordinatorStatus:
    """Describe the coordinator. `pid` is None if it is not running."""
    return {
        "ok": bool(pid),
        "pid": pid,
        "status": "running" if pid else "stopped",
        "log": workspace.coordinator_log_path,
    }


def list_teams() -> TeamListReply:
    """List the teams of every workspace on this host."""
    views = []
    for workspace in list_workspaces():
        views += _list_workspace_teams(workspace)
    views.sort(key=lambda view: (view["workspace"], view["team"] or ""))
    return {"ok": True, "teams": views}


def _list_workspace_teams(workspace: Workspace) -> list[TeamSummary]:
    """Return a view of each started team, or one view of the error if the log is unreadable."""
    from teamlog.infra.queries.liveness import observe_stream  # not needed by `read_inbox`

    directory = workspace.read_identity()[0]
    try:
        repository = TeamRepository(workspace, writable=False)
    except TeamlogError as error:
        if error.reason == "no_team":
            return []
        error_view: TeamSummary = {
            "workspace": directory,
            "team": None,
            "status": "unreadable",
            "error": error.message,
            "agents": {},
            "action": None,
        }
        return [error_view]
    started_teams = [
        observe_stream(workspace, stream).team
        for stream in repository.streams.values()
        if stream.team.settings
    ]
    return [_build_team_summary(directory, team) for team in started_teams]


def _build_team_summary(directory: str, team: Team) -> TeamSummary:
    return {
        "workspace": directory,
        "team": team.id,
        "name": team.config.name,
        "status": get_team_state(team),
        "action": format_restart_command(directory, team) if get_lost_agents(team) else None,
        "agents": {agent.id: agent.status for agent in team.list_members()},
        "open_routes": sum(len(assigned) for assigned in team.ledger.assigned.values()),
        "leader_receiver": team.lease.receiver,
    }


def format_restart_command(directory: str, team: Team) -> str:
    return shlex.join(["teamlog", "restart", "--workspace", directory, "--team", team.id])


def find_task_route_id(repository: TeamRepository, stream: Stream, task_id: str) -> str:
    """Return the id of the newest route whose task id or route id is `task_id`."""
    positions = repository.retry_after_rebuild(
        lambda: stream.index.list_positions(TYPE_PREFIX + RouteOpened.wire_name)
    )
    for position in reversed(positions):
        opened = stream.get_event(position, RouteOpened)
        if task_id in (opened.task_id, opened.route_id):
            return opened.route_id
    raise ValidationError(
        reason="unknown_route",
        message=f"There is no task {task_id[:140]!r}.",
        action="teamlog routes --all",
    )


def read_inbox(
    repository: TeamRepository,
    requested_team: str | None,
    agent_name: str,
    limit: int | None,
    since: str = "",
    message_id: str | None = None,
) -> tuple[str, list[MessageView]]:
    """Return the agent's id, and its newest `limit` messages from the timestamp `since` on.

    With `message_id`, return only that message. It also selects the team, if none is requested
    and only one team has it.
    """
    matching_team_id = _find_team_of_message(repository, message_id) if message_id else None
    stream = repository.select_stream(requested_team or matching_team_id)
    agent_id = agent_name
    if agent_name not in stream.team.agents:
        agent_id = resolve_name(stream.team, agent_name, (LEADER, OPERATOR))

    def find_message_ids() -> Iterator[str]:
        """Yield the newest first."""
        if message_id:
            accepted = stream.find_accepted_message(message_id)
            if not accepted or accepted.recipient != agent_id:
                raise ValidationError(
                    reason="unknown_message",
                    message=f"{agent_id} has no message with the id {message_id[:140]!r}.",
                    action=f"teamlog inbox {agent_id}",
                )
            if stream.build_message_view(message_id)["created_at"] >= since:
                yield message_id
            return
        first_position = find_first_position(stream, since) if since else 1
        for position in reversed(stream.index.list_positions(INBOX_PREFIX + agent_id)):
            if position < first_position:
                return
            if not since or stream.get_record(position).ts >= since:  # the clock can go back
                yield stream.get_event(position, MessageAccepted).message_id

    def read_messages() -> list[MessageView]:
        views = [
            stream.build_message_view(found_id) for found_id in islice(find_message_ids(), limit)
        ]
        return views[::-1]

    return agent_id, repository.retry_after_rebuild(read_messages)


def _find_team_of_message(repository: TeamRepository, message_id: str) -> str | None:
    """Return the id of the team that has `message_id`, or None unless exactly one has it."""
    team_ids = [
        stream.id
        for stream in repository.streams.values()
        if stream.find_accepted_message(message_id)
    ]
    return team_ids[0] if len(team_ids) == 1 else None


def list_routes(
    repository: TeamRepository, stream: Stream, command: ListRoutes, reader: str
) -> RouteListReply:
    """List the newest routes, oldest first. A worker sees only those that it owns or receives."""
    team = stream.team
    candidates: Iterable[Route] = reversed(team.ledger.routes.values())
    if command.all:
        positions = repository.retry_after_rebuild(lambda: _find_opened_positions(stream, reader))
        candidates = _read_routes(stream, reversed(positions))
    visible_routes = (
        route for route in candidates if reader in (route.owner, route.receiver, LEADER, OPERATOR)
    )
    limit = max(0, min(command.limit, sys.maxsize))  # the range that `islice` accepts
    views = [build_route_view(team, route, reader) for route in islice(visible_routes, limit)]
    return {"ok": True, "routes": views[::-1], "more": next(visible_routes, None) is not None}


def _read_routes(stream: Stream, opened_positions: Iterable[int]) -> Iterator[Route]:
    for position in opened_positions:
        if route := stream.find_route(stream.get_event(position, RouteOpened).route_id):
            yield route


def _find_opened_positions(stream: Stream, reader: str) -> Sequence[int]:
    """Return, in order, the `route.opened` positions of the routes that `reader` may see."""
    opened_positions = stream.index.list_positions(TYPE_PREFIX + RouteOpened.wire_name)
    if reader in (LEADER, OPERATOR):
        return opened_positions
    reader_positions = set(stream.index.list_positions(AGENT_PREFIX + reader))
    visible_positions = reader_positions.intersection(opened_positions)
    moved_positions = stream.index.list_positions(TYPE_PREFIX + RouteMoved.wire_name)
    for moved_position in reader_positions.intersection(moved_positions):
        route_id = stream.get_event(moved_position, RouteMoved).route_id
        if opened_position := stream.find_route_position(route_id):
            visible_positions.add(opened_position)
    return sorted(visible_positions)


def list_approvals(
    stream: Stream, team: Team | None = None, agent_name: str | None = None
) -> PendingRequestsReply:
    """List the requests that await the operator's decision; with `agent_name`, only that agent's.

    `team` is an earlier state to use instead of the current one.
    """
    return {
        "ok": True,
        **approvals.build_pending_requests_view(stream, team or stream.team, agent_name),
    }


def query_jobs(
    stream: Stream, name: str | None, worker: str | None = None
) -> JobReply | JobListReply:
    """Show the job `name`, or list the open jobs that `worker` can see if `name` is None."""
    if name is not None:
        return get_job(stream, name, worker)
    team = stream.team
    views = [explain_job_view(team, jobs.build_job_view(job)) for job in team.work.jobs.values()]
    visible_views = [view for view in views if _is_job_visible(team, view, worker)]
    return {"ok": True, "status": "listed", "jobs": visible_views}


def get_job(stream: Stream, name: str, worker: str | None = None) -> JobReply:
    """Show the job `name`. Raise `AuthorizationError` if `worker` cannot see it."""
    team = stream.team
    view = jobs.load_job_view(stream, name)
    if not _is_job_visible(team, view, worker):
        raise AuthorizationError(
            reason="not_job_owner",
            message=f"Job {view['id']} belongs to {view['owner']}.",
            action="Ask them.",
        )
    result = None
    job_route = stream.find_route(view.get("route_id"))
    if job_route and job_route.outcome:
        result = stream.get_event(job_route.outcome.position, RouteReport).body or None
    return {"ok": True, **explain_job_view(team, view), "result": result, "version": team.version}


def _is_job_visible(team: Team, job: jobs.JobView, worker: str | None) -> bool:
    """A `worker` sees a job only if it is a member, or owns the job or one of its ancestors."""
    ancestors = iter_job_and_ancestors(team, team.work.jobs.get(job["parent"] or ""))
    ancestor_owners = [ancestor.owner for ancestor in ancestors]
    return worker in (None, job["owner"], *job["members"], *ancestor_owners)


def list_schedules(team: Team) -> ScheduleListReply:
    views = [build_schedule_view(schedule) for schedule in team.work.schedules.values()]
    return {"ok": True, "schedules": views}


def list_notes(stream: Stream, agent_name: str | None, reader: str) -> NoteListReply:
    """List the notes that `reader` can see. The leader and the operator may read as any agent."""
    viewer = reader
    if agent_name and reader in (LEADER, OPERATOR):
        viewer = resolve_name(stream.team, agent_name, [LEADER])
    views = [
        build_note_view(stream, note) for note in notes.list_visible_notes(stream.team, viewer)
    ]
    return {"ok": True, "notes": views}


def list_episodes(repository: TeamRepository, stream: Stream, agent_name: str) -> EpisodeListReply:
    """List the agent's most recent archived sessions, each with its summary."""
    agent_id = (
        agent_name
        if agent_name in stream.team.inboxes
        else resolve_name(stream.team, agent_name, [LEADER])
    )
    query = EventQuery(types=[EpisodeArchived.wire_name], agents=[agent_id])
    records = repository.retry_after_rebuild(
        lambda: find_records(stream, query, limit=_MAX_EPISODES)
    )
    views = [_build_episode_view(stream, record) for record in records]
    return {"ok": True, "agent_id": agent_id, "episodes": views}


def _build_episode_view(stream: Stream, record: EventRecord) -> EpisodeView:
    episode = stream.get_event(record.position, EpisodeArchived)
    brief_event = stream.get_record(episode.brief_at).event
    if isinstance(brief_event, JobClosed):
        text = jobs.format_job_summary(jobs.get_closed_job_view(brief_event))
    else:
        text = vars(brief_event)["brief"]
    return {"ts": record.ts, "session_id": episode.old_session_id, "text": text}


def list_stuck_work(team: Team, reader: str) -> StuckListReply:
    """List the stuck routes that `reader` is a party to, the halted agents and held messages."""
    stuck_routes = (
        route
        for route in team.ledger.routes.values()
        if reader in (route.owner, route.receiver, OPERATOR) and is_stuck(team, route)
    )
    limit = ListRoutes.limit
    route_views = [build_route_view(team, route, reader) for route in islice(stuck_routes, limit)]
    agent_views: list[HaltedAgentView] = []
    for agent in team.list_members():
        if get_display_status(team, agent) in HALTED_STATUSES:
            view = build_agent_view(team, agent)
            agent_views.append(
                {
                    "agent_id": view["agent_id"],
                    "status": view["status"],
                    "detail": view["detail"],
                    "action": view["action"],
                }
            )
    held_messages = (
        message for agent_inbox in team.inboxes.values() for message in agent_inbox.held.values()
    )
    return {
        "ok": True,
        "routes": route_views,
        "more": next(stuck_routes, None) is not None,
        "agents": agent_views,
        "messages": [
            build_queued_message_view(team, message) for message in islice(held_messages, limit)
        ],
    }
