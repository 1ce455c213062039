"""Views of routes, for `routes` and `stuck-list`."""

from typing import NamedTuple, TypedDict

from teamlog.domain.messages.reasons import (
    explain_reason,
    get_display_status,
    get_unreachable_reason,
)
from teamlog.domain.routes import ledger, timeouts
from teamlog.domain.routes.receipts import format_follow_up_hint
from teamlog.domain.state.agents import COORDINATOR, OPERATOR
from teamlog.domain.state.routes import Outcome, Route
from teamlog.domain.state.teams import Team
from teamlog.projections.views.merges import describe_merge
from teamlog.projections.views.teams import (
    HALTED_STATUSES,
    describe_waiting_task,
    format_id_list,
    get_wait_reason,
    needs_action,
)


class OutcomeView(TypedDict):
    status: str
    revision: int


class RouteView(TypedDict):
    id: str
    owner: str
    receiver: str
    parent: str | None
    status: str
    kind: str
    summary: str
    task_id: str | None
    asker: str | None
    request_id: str
    created: str
    deadline: str | None
    job: str | None
    schedule: str | None
    after: list[str]
    outcome: OutcomeView | None
    first_outcome: OutcomeView | None
    settled_at: str | None
    late: bool
    waiting_for: str | None
    detail: str | None
    action: str | None


class WaitCause(NamedTuple):
    """What a route waits for: a reason code, its description, and the command that ends it."""

    reason: str | None
    detail: str | None
    action: str | None = None


def build_route_view(team: Team, route: Route, reader: str) -> RouteView:
    """`reader` is the caller, whose interface decides the form of `action`."""
    cause = find_wait_cause(team, route, reader)
    return {
        "id": route.id,
        "owner": route.owner,
        "receiver": route.receiver,
        "parent": route.parent,
        "status": route.status,
        "kind": route.kind,
        "summary": route.summary,
        "task_id": route.task_id,
        "asker": route.asker,
        "request_id": route.request_id,
        "created": route.created_at,
        "deadline": route.deadline,
        "job": route.job_id,
        "schedule": route.schedule_id,
        "after": route.pending_prerequisite_ids,
        "outcome": _build_outcome_view(route.outcome),
        "first_outcome": _build_outcome_view(route.first_outcome),
        "settled_at": route.first_outcome.settled_at if route.first_outcome else None,
        "late": bool(route.outcome and route.outcome.late),
        "waiting_for": cause.reason,
        "detail": cause.detail,
        "action": cause.action,
    }


def _build_outcome_view(outcome: Outcome | None) -> OutcomeView | None:
    return {"status": outcome.status, "revision": outcome.revision} if outcome else None


def find_wait_cause(team: Team, route: Route, reader: str) -> WaitCause:
    if route.status == "held":
        return WaitCause(
            "prerequisites", f"waits for {format_id_list(route.pending_prerequisite_ids)}"
        )
    if route.kind == "plan" and not route.outcome:
        return WaitCause("nodes", "waits for its nodes", f"teamlog plan show {route.request_id}")
    if merge := team.merge_queue.merges.get(route.id):
        return WaitCause("merge", describe_merge(merge), "teamlog merges")
    if route.id in team.ledger.unverified:
        subject = "its command is running" if route.kind == "run" else "its answer is being checked"
        return WaitCause("check", subject if team.running else "the team is stopped")
    if route.status in ("need", "error"):
        detail = f"waits for {route.receiver}'s reply"
        return WaitCause("follow_up", detail, format_follow_up_hint(route, reader))
    is_open_with_agent = not route.outcome and route.owner != OPERATOR
    if is_open_with_agent and (reason := get_unreachable_reason(team, team.get_agent(route.owner))):
        return _explain_reason(team, reason, route.owner)
    if cause := _find_turn_cause(team, route) or _find_delivery_cause(team, route):
        return cause
    if route.outcome:
        return WaitCause(None, None)
    if route.owner == OPERATOR:
        return WaitCause("person", "waits for a person", f'teamlog answer {route.id} "…"')
    return _find_owner_cause(team, route)


def _find_turn_cause(team: Team, route: Route) -> WaitCause | None:
    """Return a cause if the owner's current task serves `route`."""
    turn = team.find_turn(route.owner)
    if (
        not turn
        or turn.served_route_id != route.id
        or team.get_agent(route.owner).status == "blocked"
    ):
        return None
    owner = team.get_agent(route.owner)
    if owner.obstacle and owner.is_silent:
        return WaitCause(owner.obstacle.reason, owner.obstacle.detail, owner.obstacle.action)
    if turn.is_open:
        return WaitCause("turn", f"{route.owner} is at work on it")
    if turn.phase == "rate_limited":
        return WaitCause("rate_limited", explain_reason(team, "rate_limited", route.owner).cause)
    if detail := describe_waiting_task(team.get_agent(route.owner)):
        return WaitCause(turn.phase, detail)
    return None


def _find_delivery_cause(team: Team, route: Route) -> WaitCause | None:
    """Return a cause if a message to the owner, or a receipt to the receiver, is undelivered."""
    if route.pending_message_ids:
        message = team.find_unsettled_message(route.pending_message_ids[0], route.owner)
    elif route.unread_receipt_ids:
        message = team.find_unsettled_message(route.unread_receipt_ids[0], route.receiver)
    else:
        return None
    if not message:
        return None
    reason = get_wait_reason(team, message)
    cause, action = explain_reason(team, reason, message.recipient, message.id)
    subject = "its answer" if message.kind == "receipt" else "the message"
    detail = f"{subject} is undelivered: {cause}"
    return WaitCause(reason, detail, action if needs_action(reason) else None)


def _find_owner_cause(team: Team, route: Route) -> WaitCause:
    owner = team.get_agent(route.owner)
    if owner.status == "blocked":
        return _explain_reason(team, str(owner.reason), route.owner)
    if owner.status in ("dead", "stopped"):
        return _explain_reason(team, f"recipient_{owner.status}", route.owner)
    if child_ids := [child.id for child in ledger.iter_open_children(team, route)]:
        return WaitCause("children", f"waits for {format_id_list(child_ids)}")
    detail = f"{route.owner} has not answered"
    if route.progress.nudge_count:
        detail += f", after {route.progress.nudge_count} nudges"
    return WaitCause("answer", detail, f"teamlog peek {route.owner}")


def _explain_reason(team: Team, reason: str, agent_id: str) -> WaitCause:
    detail, action = explain_reason(team, reason, agent_id)
    return WaitCause(reason, detail, action)


def is_stuck(team: Team, route: Route) -> bool:
    """Return whether `route` is open, and nothing that is in progress will advance it."""
    if merge := team.merge_queue.merges.get(route.id):
        return merge.blocked_cause is not None
    if route.outcome or route.alert == "muted" or route.owner == COORDINATOR:
        return False
    if route.work.submission_position:
        return False
    if route.status in ("need", "error") or route.owner == OPERATOR:
        return not route.unread_receipt_ids
    owner = team.get_agent(route.owner)
    if get_display_status(team, owner) in HALTED_STATUSES or owner.is_silent:
        return True
    for message_id in route.pending_message_ids:
        message = team.find_unsettled_message(message_id, route.owner)
        if message and message.status in ("uncertain", "held"):
            return True
    return timeouts.is_route_stale(team, route)
