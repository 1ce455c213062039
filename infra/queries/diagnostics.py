"""The queries behind `why`, `diagnose` and `replay`, which explain present and past states."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from teamlog.domain import jobs, names, schedules
from teamlog.domain.approvals import requests
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.base import EventRecord
from teamlog.domain.messages.reasons import get_display_status
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.domain.times import LogPoint
from teamlog.infra.log.filters import check_position
from teamlog.infra.log.search import EventQuery, find_last_position, find_records
from teamlog.infra.log.stream import Stream, compute_state_digest
from teamlog.projections.views.jobs import explain_job_view
from teamlog.projections.views.log import build_event_view
from teamlog.projections.views.routes import RouteView, build_route_view, is_stuck
from teamlog.projections.views.schedules import build_schedule_view
from teamlog.projections.views.teams import (
    HALTED_STATUSES,
    QueuedMessageView,
    build_agent_view,
    build_queued_message_view,
    build_team_view,
    get_team_state,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.diagnostics import (
        DiagnosisReply,
        ExplanationReply,
        ReplayReply,
        StateChange,
        StateDiffReply,
        StateVersion,
        StepView,
        SubjectStatus,
    )
    from teamlog.projections.views.schedules import ScheduleView

_MAX_STEPS = 200
_MAX_AGENT_STEPS = 30
_MAX_DIAGNOSIS_STEPS = 5
_MAX_CAUSES = 8
_MAX_DIAGNOSED_SUBJECTS = 50
# A message that waits for one of these reasons needs no intervention.
_TRANSIENT_WAIT_REASONS = (
    "in_progress",
    "recipient_busy",
    "recipient_starting",
    "recipient_sleeping",
    "verifying",
    "updating_worktree",
)
_COMMIT_EVENT_GLOBS = ("route.opened", "route.answered", "worktree.*", "check.*", "merge.*")
_AGENT_EVENT_GLOBS = (
    "agent.*",
    "turn.*",
    "handoff.*",
    "approval.*",
    "restart.*",
    "leader*",
    "owner*",
)


class _Subject(NamedTuple):
    """The message, route, approval, agent, job, schedule, epoch or commit that `why` explains."""

    kind: str
    id: str
    query: EventQuery  # finds its events
    status_fields: SubjectStatus  # its current status, as fields of the reply


def explain_subject(
    stream: Stream,
    name: str,
    max_steps: int = _MAX_STEPS,
    find_commit: Callable[[str], str | None] = lambda _: None,
) -> ExplanationReply:
    """Return the status of the subject `name`, and its last `max_steps` events.

    If those are all of its events, they are preceded by the events that caused the first.
    `find_commit` resolves a git revision.
    """
    subject = _resolve_subject(stream, name) or _resolve_commit(stream, name, find_commit)
    limit = min(max_steps, _MAX_AGENT_STEPS) if subject.kind == "agent" else max_steps
    matches = list(find_records(stream, subject.query, limit=limit + 1))
    records = matches[-limit:]
    has_more = len(records) < len(matches)
    if records and not has_more:
        causes = list(islice(_iterate_causes(stream, records[0]), _MAX_CAUSES))
        records = [*reversed(causes), *records]
    return {
        "ok": True,
        "kind": subject.kind,
        "id": subject.id,
        "waiting_for": None,
        "detail": None,
        "action": None,
        **subject.status_fields,
        "steps": _build_step_views(records),
        "more": has_more,
    }


def _iterate_causes(stream: Stream, record: EventRecord) -> Iterator[EventRecord]:
    """Yield the cause of `record`, then the cause of that, and so on."""
    while record.cause:
        record = stream.get_record(record.cause)
        yield record


def _build_step_views(records: list[EventRecord]) -> list[StepView]:
    """Return each record's view, with the seconds since the previous record."""
    views: list[StepView] = []
    previous_time: datetime | None = None
    for record in records:
        record_time = datetime.fromisoformat(record.ts)
        elapsed_s = (record_time - previous_time).total_seconds() if previous_time else None
        views.append({**build_event_view(record), "elapsed_s": elapsed_s})
        previous_time = record_time
    return views


def _resolve_subject(stream: Stream, name: str) -> _Subject | None:
    """Try in turn each kind of subject that the log alone can resolve."""
    team = stream.team
    # The index files approvals, jobs and schedules under the same prefix as messages.
    id_query = EventQuery(messages=[name])
    if stream.find_sent_message(name):
        return _Subject("message", name, id_query, _describe_message(stream, name))
    if stream.find_route(name):
        return _Subject("route", name, EventQuery(routes=[name]), _describe_route(stream, name))
    if stream.find_approval_position(name):
        return _Subject(
            "approval", name, id_query, {"status": requests.get_approval_status(stream, name)}
        )

    agent_id_by_folded_name = {
        names.normalize_name(agent_id): agent_id for agent_id in team.inboxes
    }
    if agent_id := agent_id_by_folded_name.get(names.normalize_name(name)):
        query = EventQuery(types=_AGENT_EVENT_GLOBS, agents=[agent_id])
        return _Subject("agent", agent_id, query, _describe_agent(team, agent_id))

    if stream.find_job(name):
        return _Subject("job", name, id_query, _describe_job(stream, name))
    if schedule := schedules.find_schedule(team, name):
        status_fields = _describe_schedule(build_schedule_view(schedule))
        return _Subject("schedule", schedule.id, EventQuery(messages=[schedule.id]), status_fields)
    if stream.find_schedule(name):
        return _Subject("schedule", name, id_query, {"status": "removed", "detail": None})

    epoch_match = re.fullmatch(r"(?:epoch[: -]?)?(\d{1,18})", name.lower())
    epoch = int(epoch_match[1]) if epoch_match else 0
    if 0 < epoch <= team.lease.epoch:
        return _Subject(
            "epoch", str(epoch), EventQuery(epochs=[epoch]), _describe_epoch(team, epoch)
        )

    if name != name.lower() and stream.find_route(name.lower()):
        return _resolve_subject(stream, name.lower())
    return None


def _resolve_commit(
    stream: Stream, name: str, find_commit: Callable[[str], str | None]
) -> _Subject:
    """Raises `ValidationError` unless `name` is a commit that a task or a merge has recorded."""
    from teamlog.infra.queries.commits import find_commit_origin  # few subjects are commits

    commit = find_commit(name)
    origin = find_commit_origin(stream, commit or name.lower())
    if origin:
        route_ids = [origin["task"]["route_id"]] if origin["task"] else []
        if origin["merge"]:
            route_ids.append(origin["merge"]["id"])
        query = EventQuery(types=_COMMIT_EVENT_GLOBS, routes=route_ids)
        status = "merged" if origin["merge"] else "unmerged"
        return _Subject(
            "commit", commit or name.lower(), query, {"status": status, "origin": origin}
        )
    if commit:
        raise ValidationError(
            reason="unknown_id",
            message=f"No finished task and no merge of this team has the commit {commit}.",
            action=f"git show {commit}",
        )
    kinds = "message, route, agent, job, schedule, epoch or commit"
    hint = names.format_suggestion(name, stream.team.inboxes)
    raise ValidationError(
        reason="unknown_id",
        message=f"There is no {kinds} {name[:140]!r}.{hint}",
        action="teamlog events",
    )


def _extract_status_fields(view: QueuedMessageView | RouteView) -> SubjectStatus:
    return {
        "status": view["status"],
        "waiting_for": view["waiting_for"],
        "detail": view["detail"],
        "action": view["action"],
    }


def _describe_message(stream: Stream, message_id: str) -> SubjectStatus:
    message = stream.team.find_unsettled_message(message_id)
    if message and message.status != "delivered":
        return _extract_status_fields(build_queued_message_view(stream.team, message))
    sent = stream.find_sent_message(message_id)
    if sent and not stream.find_accepted_message(message_id):  # its route has not released it
        return _describe_route(stream, sent.route_id or "")
    view = stream.build_message_view(message_id)
    return {"status": view["status"], "evidence": view["evidence"], "reason": view["reason"]}


def _describe_route(stream: Stream, route_id: str) -> SubjectStatus:
    route = stream.find_route(route_id)
    assert route
    status_fields = _extract_status_fields(build_route_view(stream.team, route, OPERATOR))
    if route.outcome:
        status_fields["status"] = route.outcome.status
    return status_fields


def _describe_agent(team: Team, agent_id: str) -> SubjectStatus:
    """If the agent's own status has no detail, report what its next message waits for."""
    agent = team.get_agent(agent_id)
    if agent.removed:
        return {"status": "removed"}
    view = build_agent_view(team, agent)
    next_message = team.inboxes[agent_id].peek_next_message()
    if not view["detail"] and next_message:
        message_view = build_queued_message_view(team, next_message)
        return {**_extract_status_fields(message_view), "status": view["status"]}
    return {
        "status": view["status"],
        "waiting_for": view["reason"],
        "detail": view["detail"],
        "action": view["action"],
    }


def _describe_job(stream: Stream, job_id: str) -> SubjectStatus:
    view = explain_job_view(stream.team, jobs.load_job_view(stream, job_id))
    actions = (node["action"] for node in view.get("nodes", ()) if node.get("action"))
    return {"status": view["status"], "detail": view["summary"], "action": next(actions, None)}


def _describe_schedule(view: ScheduleView) -> SubjectStatus:
    next_run = view["next_at"]
    detail = f"its next run is at {next_run}" if next_run else None
    return {"status": view["status"], "detail": detail}


def _describe_epoch(team: Team, epoch: int) -> SubjectStatus:
    if epoch == team.lease.epoch:
        return {**_describe_agent(team, LEADER), "status": "current"}
    return {"status": "over"}


def diagnose_team(stream: Stream, is_coordinator_running: bool) -> DiagnosisReply:
    """Explain each agent, message and route that is stuck, and any team-wide cause."""
    subject_ids = list(islice(find_stuck_ids(stream.team), _MAX_DIAGNOSED_SUBJECTS + 1))
    notes = []
    if get_team_state(stream.team) == "running" and not is_coordinator_running:
        notes.append(
            "No coordinator answers, so nothing moves. Any command that writes starts one."
        )
    if candidates := ", ".join(stream.team.lease.candidates.values()):
        notes.append(
            f"The leader was lost. In one of {candidates}: !teamlog claim-leader --confirm"
        )
    explanations = [
        explain_subject(stream, subject_id, max_steps=_MAX_DIAGNOSIS_STEPS)
        for subject_id in subject_ids[:_MAX_DIAGNOSED_SUBJECTS]
    ]
    return {
        "ok": True,
        "team": stream.id,
        "stuck": explanations,
        "more": len(subject_ids) > _MAX_DIAGNOSED_SUBJECTS,
        "notes": notes,
    }


def find_stuck_ids(team: Team) -> Iterator[str]:
    """Yield the ids of the stuck agents, messages and routes.

    Of an inbox's queue only the first message is reported, because the others wait for it.
    """
    for agent in (team.leader, *team.list_members()):
        if get_display_status(team, agent) in HALTED_STATUSES:
            yield agent.id
    for inbox in team.inboxes.values():
        if next_message := inbox.peek_next_message():
            wait_reason = build_queued_message_view(team, next_message)["waiting_for"]
            if wait_reason not in _TRANSIENT_WAIT_REASONS:
                yield next_message.id
        for message in inbox.in_flight.values():
            if message.status == "uncertain":
                yield message.id
        yield from inbox.held
    for route in team.ledger.routes.values():
        if not route.pending_message_ids and is_stuck(team, route):
            yield route.id


def replay_team(stream: Stream, point: LogPoint | None) -> ReplayReply:
    """Return the team's state at `point`, a position or a timestamp. None means the latest."""
    version = stream.team.version
    if point is None:
        position = version
    elif isinstance(point, int):
        position = point
    else:
        position = find_last_position(stream, point)
    check_position(stream, position)
    team = stream.team if position == version else stream.replay_state(position)
    return {
        "ok": True,
        **build_team_view(team),
        "digest": compute_state_digest(team),
        "ts": stream.get_record(position).ts if position else None,
        "routes": [
            build_route_view(team, route, OPERATOR) for route in team.ledger.routes.values()
        ],
        "jobs": [
            explain_job_view(team, jobs.build_job_view(job)) for job in team.work.jobs.values()
        ],
        "schedules": [build_schedule_view(schedule) for schedule in team.work.schedules.values()],
    }


def diff_states(stream: Stream, start: LogPoint, end: LogPoint | None) -> StateDiffReply:
    """Return each value that differs between the states at `start` and at `end`."""
    start_state = replay_team(stream, start)
    end_state = replay_team(stream, end)
    end_version = _get_state_version(end_state)
    changes = _find_changes(
        path=[],
        before=_build_comparable_state(start_state),
        after=_build_comparable_state(end_state),
    )
    return {
        "ok": True,
        "from": _get_state_version(start_state),
        "to": end_version,
        **end_version,
        "changes": list(changes),
    }


def _get_state_version(state: ReplayReply) -> StateVersion:
    return {"version": state["version"], "digest": state["digest"], "ts": state["ts"]}


def _build_comparable_state(state: ReplayReply) -> dict[str, object]:
    """Return `state` without its version, and with its lists keyed by id.

    A change is then reported for each item.
    """
    version_keys = _get_state_version(state).keys()
    return {
        **{key: value for key, value in state.items() if key not in version_keys},
        "routes": {route["id"]: route for route in state["routes"]},
        "jobs": {
            job["id"]: {**job, "nodes": {node["id"]: node for node in job.get("nodes", ())}}
            for job in state["jobs"]
        },
        "schedules": {schedule["id"]: schedule for schedule in state["schedules"]},
        "queued_messages": {message["message_id"]: message for message in state["queued_messages"]},
    }


def _find_changes(path: list[str], before: object, after: object) -> Iterator[StateChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from _find_changes([*path, key], before=before.get(key), after=after.get(key))
    elif before != after:
        yield {"path": ".".join(path), "from": before, "to": after}
