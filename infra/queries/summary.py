"""The summary of a period: what needs the operator, what was finished and merged, and its cost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from teamlog.domain import text
from teamlog.domain.events.merges import MergeLanded
from teamlog.domain.events.routes import RouteAnswered, RouteOpened
from teamlog.domain.state.agents import COORDINATOR, OPERATOR
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log.stream import Stream
from teamlog.infra.queries import activity, diagnostics, usage_totals
from teamlog.projections.views.approvals import build_pending_requests_view
from teamlog.projections.views.routes import build_route_view
from teamlog.projections.views.usage import build_budget_views

if TYPE_CHECKING:
    from teamlog.projections.replies.summary import (
        AgentTime,
        AttentionItem,
        MergeItem,
        MergeList,
        SummaryReport,
        TaskItem,
        TaskList,
    )

_MAX_ITEMS = 200
_WORK_KINDS = ("task", "plan")


def build_summary(stream: Stream, since: str, until: str, now: str) -> SummaryReport:
    """Summarize the events between two timestamps. What is open or waits is as of `now`."""
    finished, failed = _list_settled_tasks(stream, since, until)
    usage = usage_totals.build_report(usage_totals.iterate_logged_usage(stream, since, until))
    return {
        "ok": True,
        "team": stream.team.settings.name if stream.team.settings else stream.id,
        "since": since,
        "until": until,
        "needs_you": list(_iterate_attention_items(stream)),
        "finished": finished,
        "failed": failed,
        "open": _list_open_tasks(stream),
        "merged": _list_merges(stream, since, until),
        "time": _sum_time_by_agent(stream, since, until),
        "usage": usage["agents"],
        "total_usage": usage["total"],
        "budgets": build_budget_views(stream.team, now),
    }


def _create_attention_item(
    item_id: str, kind: str, description: str, action: str | None
) -> AttentionItem:
    return {"id": item_id, "kind": kind, "text": text.summarize_text(description), "action": action}


def _iterate_attention_items(stream: Stream) -> Iterator[AttentionItem]:
    """Yield the pending requests, and then whatever is stuck for another cause."""
    requests = build_pending_requests_view(stream, stream.team)
    listed_ids = set()
    for approval in requests["approvals"]:
        listed_ids.add(approval["agent"])
        description = f"{approval['agent']} asks to use {approval['tool']}: {approval['detail']}"
        yield _create_attention_item(approval["id"], "approval", description, approval["action"])
    for question in requests["questions"]:
        listed_ids.add(question["id"])
        description = f"{question['agent']}: {question['text']}"
        yield _create_attention_item(question["id"], "question", description, question["action"])
    for review in requests["reviews"]:
        description = f"{review['agent']}: {review['text']}"
        yield _create_attention_item(review["id"], "review", description, review["action"])
    for post in requests["posts"]:
        description = f"{post['status']}, to {post['chat']}: {post['detail']}"
        yield _create_attention_item(post["id"], "post", description, post["action"])
    for stuck in diagnostics.diagnose_team(stream, is_coordinator_running=True)["stuck"]:
        message = stream.team.find_unsettled_message(stuck["id"])
        route = stream.team.ledger.routes.get(stuck["id"])
        subject_ids = {stuck["id"], route.owner if route else None}
        if message and message.status == "accepted":
            subject_ids.add(message.recipient)
        if listed_ids.isdisjoint(subject_ids):
            listed_ids.add(stuck["id"])
            description = stuck["detail"] or stuck["status"]
            yield _create_attention_item(stuck["id"], stuck["kind"], description, stuck["action"])


def _get_opened_event(stream: Stream, route_id: str) -> RouteOpened:
    position = stream.find_route_position(route_id)
    assert position
    return stream.get_event(position, RouteOpened)


def _format_owner(owner: str, route_kind: str) -> str:
    return route_kind if owner == COORDINATOR else owner


def _list_settled_tasks(stream: Stream, since: str, until: str) -> tuple[TaskList, TaskList]:
    """Return the tasks that ended as `done`, and the others. A failed merge is among the latter."""
    position_by_route: dict[str, tuple[int, bool]] = {}  # of the latest answer, and if it is done
    query = EventQuery(types=[RouteAnswered.wire_name], since=since, until=until)
    for record in find_records(stream, query, limit=None):
        if isinstance(record.event, RouteAnswered):
            position_by_route.pop(record.event.route_id, None)
            is_done = record.event.status == "done"
            position_by_route[record.event.route_id] = (record.position, is_done)
    done_positions: list[int] = []
    failed_positions: list[int] = []
    for route_id, (position, is_done) in position_by_route.items():
        kind = _get_opened_event(stream, route_id).kind
        if kind in _WORK_KINDS or (kind == "merge" and not is_done):
            (done_positions if is_done else failed_positions).append(position)
    return _build_task_list(stream, done_positions), _build_task_list(stream, failed_positions)


def _build_task_list(stream: Stream, answer_positions: list[int]) -> TaskList:
    items: list[TaskItem] = []
    for position in answer_positions[-_MAX_ITEMS:]:
        answer = stream.get_event(position, RouteAnswered)
        opened = _get_opened_event(stream, answer.route_id)
        item: TaskItem = {
            "id": answer.route_id,
            "agent": _format_owner(answer.owner, opened.kind),
            "status": answer.status,
            "task": opened.summary,
            "detail": text.summarize_text(text.strip_markers(answer.body)),
        }
        items.append(item)
    return {"count": len(answer_positions), "items": items}


def _list_open_tasks(stream: Stream) -> TaskList:
    team = stream.team
    routes = [
        route
        for route in team.ledger.routes.values()
        if not route.outcome and route.kind in (*_WORK_KINDS, "merge")
    ]
    items: list[TaskItem] = [
        {
            "id": route.id,
            "agent": _format_owner(route.owner, route.kind),
            "status": route.status,
            "task": route.summary,
            "detail": build_route_view(team, route, OPERATOR)["detail"],
        }
        for route in routes[-_MAX_ITEMS:]
    ]
    return {"count": len(routes), "items": items}


def _list_merges(stream: Stream, since: str, until: str) -> MergeList:
    query = EventQuery(types=[MergeLanded.wire_name], since=since, until=until)
    items: list[MergeItem] = []
    for record in find_records(stream, query, limit=None):
        landed = record.event
        if not isinstance(landed, MergeLanded) or not landed.merge_commit:
            continue
        requested = stream.find_merge_request(landed.route_id)
        task_route_id = requested.task_route_id if requested else None
        item: MergeItem = {
            "id": landed.route_id,
            "agent": landed.agent_id,
            "target": landed.target,
            "commit": landed.merge_commit,
            "commit_count": len(landed.commits),
            "task": _get_opened_event(stream, task_route_id or landed.route_id).summary,
        }
        items.append(item)
    commit_count = sum(item["commit_count"] for item in items)
    return {"count": len(items), "commit_count": commit_count, "items": items[-_MAX_ITEMS:]}


def _sum_time_by_agent(stream: Stream, since: str, until: str) -> dict[str, AgentTime]:
    durations_by_agent: dict[str, dict[activity.Activity, float]] = {}
    for interval in activity.iterate_intervals(stream, since, until):
        durations = durations_by_agent.setdefault(interval.agent_id, {})
        durations[interval.activity] = durations.get(interval.activity, 0) + interval.duration_s
    return {
        agent_id: {
            "working_s": round(durations.get("working", 0), 1),
            "rate_limited_s": round(durations.get("rate_limited", 0), 1),
            "blocked_s": round(durations.get("blocked", 0), 1),
        }
        for agent_id, durations in durations_by_agent.items()
    }
