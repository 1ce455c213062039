"""The reducers of the merge queue. An entry leaves the queue when its route is settled."""

from teamlog.domain.events.merges import (
    BatchBlocked,
    BatchChecked,
    BatchCheckStarted,
    BatchEvent,
    LandingEnded,
    LandingStarted,
    MergeEvent,
    MergeQueued,
    MergeRequested,
    MergeReturned,
)
from teamlog.domain.state.merges import Merge, MergeQueue, MergeStatus
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(MergeEvent)
def _apply_merge_event(team: Team, event: MergeEvent, position: int, timestamp: str) -> None:
    merges = team.merge_queue.merges
    match event:
        case MergeRequested():
            merges[event.route_id] = Merge(
                id=event.route_id,
                agent_id=event.agent_id,
                host=event.host,
                target=event.target,
                squash=event.squash,
                awaited_route_id=event.task_route_id,
            )
            _add_merge_to_plan(team, event)
        case MergeQueued():
            merge = merges.pop(event.route_id)
            _set_status(merge, "queued", previous_statuses=("waiting", "fixing"))
            merge.source = event
            merges[merge.id] = merge
        case MergeReturned():
            merge = merges[event.route_id]
            _set_status(merge, "fixing", previous_statuses=("queued", "checking"))
            merge.awaited_route_id = event.fix_route_id
            merge.fix_count += 1
            merge.is_suspect = False
            team.ledger.routes[event.fix_route_id].is_internal = True


@register_reducer(BatchEvent)
def _apply_batch_event(team: Team, event: BatchEvent, position: int, timestamp: str) -> None:
    queue = team.merge_queue
    merges = [queue.merges[route_id] for route_id in event.route_ids if route_id in queue.merges]
    match event:
        case BatchCheckStarted():
            for merge in merges:
                _set_status(merge, "checking", previous_statuses=("queued", "checking"))
        case BatchChecked():
            for merge in merges:
                _set_status(merge, "queued", previous_statuses=("checking",))
            if not event.has_passed:
                _mark_suspects(queue, event)
        case BatchBlocked():
            for merge in merges:
                merge.blocked_cause = event.detail
        case LandingStarted():
            queue.landings.append(event)
            for merge in merges:
                _set_status(merge, "landing", previous_statuses=("queued", "checking"))
        case LandingEnded():
            (landing,) = (other for other in queue.landings if other.route_ids == event.route_ids)
            queue.landings.remove(landing)
            for merge in merges:
                _set_status(merge, "queued", previous_statuses=("landing",))


def _add_merge_to_plan(team: Team, event: MergeRequested) -> None:
    route = team.ledger.routes[event.route_id]
    parent = team.ledger.routes.get(route.parent or "")
    job = team.work.jobs.get(parent.request_id) if parent and parent.kind == "plan" else None
    if job and job.plan and event.task_route_id:
        job.plan.merge_ids[event.task_route_id] = event.route_id
        route.is_internal = True


def _set_status(
    merge: Merge, status: MergeStatus, previous_statuses: tuple[MergeStatus, ...]
) -> None:
    if merge.status not in previous_statuses:
        raise ValueError(f"the merge {merge.id} cannot be {status} after {merge.status}")
    merge.status = status
    merge.blocked_cause = None


def _mark_suspects(queue: MergeQueue, failed_batch: BatchChecked) -> None:
    for merge in queue.merges.values():
        if merge.target == failed_batch.target:
            merge.is_suspect = merge.id in failed_batch.route_ids
