"""Views of the answers that `wait`, `collect` and `send --until answered` return."""

from collections.abc import Container
from typing import NotRequired

from teamlog.domain import text
from teamlog.domain.events.routes import RouteAnswered, RouteReport
from teamlog.domain.history import TeamHistory
from teamlog.domain.json_types import JsonObject
from teamlog.domain.routes import obstacle_lookup
from teamlog.domain.routes.receipts import format_follow_up_hint
from teamlog.domain.routes.waiting import WaitTarget, has_answer, is_wait_over
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.routes import Route
from teamlog.projections.views.changes import WorkView, build_work_view


class AnswerView(WorkView):
    """A route's latest report. Without a `body`, `status` says why there is none."""

    status: str
    body: NotRequired[str]
    action: NotRequired[str]
    # Only if the report is an outcome:
    revision: NotRequired[int]
    envelope: NotRequired[JsonObject | None]
    # Only if the receipt was pasted, or was returned by an earlier command:
    outcome_status: NotRequired[str]
    message_id: NotRequired[str]


class WaitResultView(AnswerView):
    route_id: str | None
    owner: str
    detail: NotRequired[str]  # the obstacle of a route that has no answer


def build_wait_result(
    history: TeamHistory, caller: str, target: WaitTarget, taken_ids: Container[str]
) -> WaitResultView:
    """Return the entry for `target` in the reply to `wait`.

    `taken_ids` holds the receipts that this command took. If the route's receipt reached `caller`
    in another way, the entry has the receipt's id in place of the answer.
    """
    team = history.team
    route = history.find_route(target.route_id)
    owner = route.owner if route else target.owner
    if not route or not has_answer(team, route.id):
        if not is_wait_over(team, target):
            status = "pending"
        elif route and route.owner == COORDINATOR:
            status = "needs_you"
        else:
            status = "stale"
        view: WaitResultView = {"route_id": target.route_id, "owner": owner, "status": status}
        if obstacle := next(obstacle_lookup.list_obstacles(team, target.route_id), None):
            _, explanation = obstacle
            view["detail"] = explanation.cause
            view["action"] = explanation.action
        return view
    receipt_ids = [
        receipt.message_id
        for receipt in map(history.find_accepted_message, route.receipt_ids)
        if receipt and receipt.recipient == caller
    ]
    if not receipt_ids or any(message_id in taken_ids for message_id in receipt_ids):
        answer = build_answer_view(history, route, caller)
        return {"route_id": target.route_id, "owner": owner, **answer}
    unsettled_receipt = team.find_unsettled_message(receipt_ids[-1])
    is_uncertain = unsettled_receipt is not None and unsettled_receipt.status != "delivered"
    return {
        "route_id": target.route_id,
        "owner": owner,
        "status": "uncertain" if is_uncertain else "delivered",
        "outcome_status": route.outcome.status if route.outcome else route.status,
        "message_id": receipt_ids[-1],
    }


def build_answer_view(history: TeamHistory, route: Route, reader: str) -> AnswerView:
    """Return the latest report of `route`, which must have an outcome, a question or an error."""
    report_position: int | None
    if route.outcome:
        report_position = route.outcome.position
    else:
        receipt = history.find_accepted_message(route.receipt_ids[-1])
        report_position = receipt.told_at if receipt else None
    assert report_position
    report = history.get_event(report_position, RouteReport)
    view: AnswerView = {"status": report.status, "body": text.strip_markers(report.body)}
    if isinstance(report, RouteAnswered):
        return {
            **view,
            "revision": report.revision,
            "envelope": report.envelope,
            **build_work_view(history, route),
        }
    return {**view, "action": format_follow_up_hint(route, reader)}
