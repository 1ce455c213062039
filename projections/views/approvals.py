"""Views of what waits for the operator: permission requests, questions, reviews and chat posts."""

from collections.abc import Iterator
from itertools import islice
from typing import NotRequired, TypedDict

from teamlog.domain.chat.outbox import STALLED_STATUSES
from teamlog.domain.events.approvals import ApprovalRequested
from teamlog.domain.events.routes import RouteReport
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes.receipts import format_follow_up_hint, format_review_hint
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.approvals import Approval
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.domain.text import strip_markers
from teamlog.projections.views.chat import PostView, build_post_view
from teamlog.projections.views.notes import build_note_view

_MAX_QUESTIONS = 200  # each one costs a read of the log


class ApprovalView(TypedDict):
    id: str
    agent: str
    tool: str
    detail: str
    rule: str | None  # the rule that `approve --always` would add
    route_id: str | None
    since: str
    action: str


class QuestionView(TypedDict):
    id: str
    agent: str
    kind: str
    text: str
    since: str
    action: str


class ReviewView(TypedDict):
    """Of a plan's node, which has `job` and `node`, or of a proposed note, which has `scope`."""

    id: str
    agent: str | None
    job: NotRequired[str]
    node: NotRequired[str]
    scope: NotRequired[str]
    text: str
    since: str
    action: str


class PendingRequestsView(TypedDict):
    approvals: list[ApprovalView]
    questions: list[QuestionView]
    more: bool  # there are more questions than those listed, which are the oldest
    reviews: list[ReviewView]
    posts: list[PostView]


def build_pending_requests_view(
    history: TeamHistory, team: Team, agent_id: str | None = None
) -> PendingRequestsView:
    """With `agent_id`, return only that agent's approvals, questions and reviews."""
    approvals = [
        _build_approval_view(history, approval)
        for approval in team.approvals.values()
        if not approval.choice and agent_id in (None, approval.agent_id)
    ]
    asking_routes = (
        route
        for route in team.ledger.routes.values()
        if route.awaits_operator and agent_id in (None, _get_asking_agent(route))
    )
    questions = [
        _build_question_view(history, route) for route in islice(asking_routes, _MAX_QUESTIONS)
    ]
    reviews = _build_review_views(history, team)
    return {
        "approvals": approvals,
        "questions": questions,
        "more": next(asking_routes, None) is not None,
        "reviews": [review for review in reviews if agent_id in (None, review["agent"])],
        "posts": [
            build_post_view(post)
            for post in team.chat.outbox.values()
            if post.status in STALLED_STATUSES
        ],
    }


def _get_asking_agent(route: Route) -> str:
    return route.receiver if route.owner == OPERATOR else route.owner


def _build_review_views(history: TeamHistory, team: Team) -> Iterator[ReviewView]:
    for job in team.work.jobs.values():
        if not job.plan or job.owner != OPERATOR:
            continue
        for node in job.plan.list_nodes("review"):
            route = history.find_route(node.route_id)
            assert route and route.first_outcome
            answer_record = history.get_record(route.first_outcome.position)
            assert isinstance(answer_record.event, RouteReport)
            yield {
                "id": route.id,
                "agent": node.agent,
                "job": job.id,
                "node": node.id,
                "text": strip_markers(answer_record.event.body),
                "since": answer_record.ts,
                "action": format_review_hint(job.id, node.id, OPERATOR),
            }
    for note in team.notes.values():
        if note.scope == "proposed":
            action = f"teamlog note accept {note.id} (or remove)"
            yield {**build_note_view(history, note), "action": action}


def _build_approval_view(history: TeamHistory, approval: Approval) -> ApprovalView:
    request = history.get_event(approval.requested_position, ApprovalRequested)
    return {
        "id": approval.id,
        "agent": approval.agent_id,
        "tool": approval.tool,
        "detail": request.detail,
        "rule": request.rule,
        "route_id": approval.served_route_id,
        "since": approval.created_at,
        "action": f"teamlog approve {approval.id}, or teamlog deny {approval.id}",
    }


def _build_question_view(history: TeamHistory, route: Route) -> QuestionView:
    """`route` is a `request_human`, or a task of the operator with status `need` or `error`."""
    if route.owner == OPERATOR:
        request = history.find_sent_message(route.request_id)
        assert request
        return {
            "id": route.id,
            "agent": route.receiver,
            "kind": "ask",
            "text": request.content,
            "since": route.created_at,
            "action": f'teamlog answer {route.id} "…"',
        }
    receipt = history.find_accepted_message(route.receipt_ids[-1])
    assert receipt and receipt.told_at
    return {
        "id": route.id,
        "agent": route.owner,
        "kind": route.status,
        "text": strip_markers(history.get_event(receipt.told_at, RouteReport).body),
        "since": history.get_record(receipt.told_at).ts,
        "action": format_follow_up_hint(route, OPERATOR),
    }
