"""Traces a commit to its task and its merge, for `why`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain.events.changes import ChangesRecorded, WorktreeUpdated
from teamlog.domain.events.merges import BatchChecked, MergeLanded
from teamlog.infra.log.stream import Stream
from teamlog.projections.index_keys import COMMIT_PREFIX
from teamlog.projections.views.changes import build_check_view
from teamlog.projections.views.merges import build_merge_view

if TYPE_CHECKING:
    from teamlog.projections.replies.merges import CommitMerge, CommitOrigin, CommitTask


def find_commit_origin(stream: Stream, commit: str) -> CommitOrigin | None:
    """Return None if no task and no merge has recorded `commit`, which is a full commit id.

    A later task or merge can carry the commit along, so the first of each counts.
    """
    task_event: ChangesRecorded | WorktreeUpdated | None = None
    landed: MergeLanded | None = None
    for position in stream.index.list_positions(COMMIT_PREFIX + commit):
        event = stream.get_record(position).event
        if isinstance(event, MergeLanded):
            landed = landed or event
        elif isinstance(event, ChangesRecorded | WorktreeUpdated) and not landed:
            task_event = task_event or event
    if task_event:
        return {
            "agent": task_event.agent_id,
            "task": _build_task(stream, task_event.route_id),
            "merge": _build_merge(stream, landed) if landed else None,
        }
    if not landed:
        return None
    task_route_id = _find_merged_task_id(stream, landed) if commit == landed.merge_commit else None
    return {
        "agent": landed.agent_id,
        "task": _build_task(stream, task_route_id) if task_route_id else None,
        "merge": _build_merge(stream, landed),
    }


def _find_merged_task_id(stream: Stream, landed: MergeLanded) -> str | None:
    """Return the task that the merge was requested for, or else the last that it brought."""
    requested = stream.find_merge_request(landed.route_id)
    assert requested
    if requested.task_route_id:
        return requested.task_route_id
    for commit in landed.commits:
        for position in stream.index.list_positions(COMMIT_PREFIX + commit):
            event = stream.get_record(position).event
            is_fix = getattr(event, "route_id", "").startswith(f"{landed.route_id}.")
            if isinstance(event, ChangesRecorded) and not is_fix:
                return event.route_id
    return None


def _build_task(stream: Stream, route_id: str) -> CommitTask:
    route = stream.find_route(route_id)
    assert route
    check = stream.find_last_check(route)
    return {
        "route_id": route.id,
        "summary": route.summary,
        "asked_by": route.receiver,
        "status": route.outcome.status if route.outcome else route.status,
        "check": build_check_view(check) if check else None,
    }


def _build_merge(stream: Stream, landed: MergeLanded) -> CommitMerge:
    check = None
    if landed.checked_at:
        check = build_check_view(stream.get_event(landed.checked_at, BatchChecked))
    return {**build_merge_view(stream, landed.route_id), "check": check}
