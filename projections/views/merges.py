"""Views of the entries of the merge queue."""

from typing import TypedDict

from teamlog.domain.history import TeamHistory
from teamlog.domain.state.merges import Merge


class MergeView(TypedDict):
    id: str
    agent: str
    task: str | None  # the route whose commits it merges
    target: str
    squash: bool
    asked_by: str
    status: str
    commit: str | None  # once it has landed: the merge commit, unless the target needed none
    detail: str


def describe_merge(merge: Merge) -> str:
    """Return what the unsettled `merge` waits for."""
    if merge.blocked_cause:
        return merge.blocked_cause
    match merge.status:
        case "waiting":
            return f"waits for {merge.awaited_route_id} to be done"
        case "fixing":
            return f"waits for its fix, {merge.awaited_route_id}"
        case "checking":
            return "its check is running"
        case "landing":
            return f"{merge.target} is being moved"
        case "queued":
            return "its batch failed, and is being bisected" if merge.is_suspect else "it is queued"


def build_merge_view(history: TeamHistory, route_id: str) -> MergeView:
    """Return the view of the merge `route_id`, even if it is settled."""
    requested = history.find_merge_request(route_id)
    route = history.find_route(route_id)
    assert requested and route
    commit = None
    status: str
    if merge := history.team.merge_queue.merges.get(route_id):
        status = "blocked" if merge.blocked_cause else merge.status
        detail = describe_merge(merge)
    else:
        answer = history.get_answer(route)
        landed = history.find_landed_merge(route_id)
        status = "landed" if landed else answer.status
        commit = landed.merge_commit if landed else None
        detail = answer.body
    return {
        "id": route_id,
        "agent": requested.agent_id,
        "task": requested.task_route_id,
        "target": requested.target,
        "squash": requested.squash,
        "asked_by": route.receiver,
        "status": status,
        "commit": commit,
        "detail": detail,
    }
