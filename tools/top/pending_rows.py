"""The rows of what needs the operator: requests first, and then whatever is stuck."""

from collections.abc import Iterator
from itertools import chain, islice

from teamlog.domain.state.agents import OPERATOR, Agent
from teamlog.domain.state.messages import Message
from teamlog.domain.state.routes import Route
from teamlog.infra.queries.diagnostics import find_stuck_ids
from teamlog.projections.views.routes import build_route_view
from teamlog.projections.views.teams import build_agent_view, build_queued_message_view
from teamlog.tools.top import actions
from teamlog.tools.top.snapshot import TeamSnapshot
from teamlog.tools.top.view_model import Cell, Row, Section, create_cell

_MAX_ROWS = 100
_REQUEST_KINDS = ("approve", "ask", "need", "review")
_RELEASABLE_STATUSES = ("uncertain", "held")


def build_pending_section(snapshot: TeamSnapshot) -> Section:
    all_rows = chain(_build_request_rows(snapshot), _build_stuck_rows(snapshot))
    rows = list(islice(all_rows, _MAX_ROWS + 1))
    count_label = f"{_MAX_ROWS}+" if len(rows) > _MAX_ROWS else str(len(rows) or "")
    return Section(rows=rows[:_MAX_ROWS], count_label=count_label, empty_text="Nothing needs you.")


def _build_cells(kind: str, source: str | None, age: Cell, detail: str | None) -> list[Cell]:
    style = "bold yellow" if kind in _REQUEST_KINDS else "bold red"
    return [create_cell(kind, style), create_cell(source, "bold"), age, create_cell(detail)]


def _build_request_rows(snapshot: TeamSnapshot) -> Iterator[Row]:
    for approval in snapshot.requests["approvals"]:
        age = snapshot.format_age(approval["since"])
        detail = f"{approval['tool']}: {approval['detail']}"
        yield Row(
            key=f"approval {approval['id']}",
            cells=_build_cells("approve", approval["agent"], age, detail),
            agent_id=approval["agent"],
            subject=approval["id"],
            actions=actions.build_approval_actions(approval),
        )
    for question in snapshot.requests["questions"]:
        age = snapshot.format_age(question["since"])
        yield Row(
            key=f"question {question['id']} {question['since']}",  # a route can ask again
            cells=_build_cells(question["kind"], question["agent"], age, question["text"]),
            agent_id=question["agent"],
            subject=question["id"],
            actions=actions.build_question_actions(question),
        )
    for review in snapshot.requests["reviews"]:
        job_id = review.get("job")
        title = f"{job_id} {review['node']}" if job_id else "a note"
        age = snapshot.format_age(review["since"])
        yield Row(
            key=f"review {review['id']}",
            cells=_build_cells("review", review["agent"], age, f"{title}: {review['text']}"),
            agent_id=review["agent"],
            subject=job_id,
            actions=actions.build_review_actions(review),
        )
    for post in snapshot.requests["posts"]:
        yield Row(
            key=f"post {post['id']}",
            cells=_build_cells(post["status"], post["chat"], Cell(""), post["detail"]),
            actions=actions.build_message_actions(post["id"], post["status"], post["detail"] or ""),
        )


def _build_stuck_rows(snapshot: TeamSnapshot) -> Iterator[Row]:
    """Omit the messages and routes that only wait for an agent which already has a row."""
    team = snapshot.team
    listed_agent_ids = {approval["agent"] for approval in snapshot.requests["approvals"]}
    question_ids = {question["id"] for question in snapshot.requests["questions"]}
    for stuck_id in find_stuck_ids(team):
        if message := team.find_unsettled_message(stuck_id):
            if message.status in _RELEASABLE_STATUSES or message.recipient not in listed_agent_ids:
                yield _build_message_row(snapshot, message)
        elif route := team.ledger.routes.get(stuck_id):
            if route.owner not in listed_agent_ids and route.id not in question_ids:
                yield _build_route_row(snapshot, route)
        elif stuck_id not in listed_agent_ids:
            listed_agent_ids.add(stuck_id)
            yield _build_agent_row(snapshot, team.get_agent(stuck_id))


def _build_message_row(snapshot: TeamSnapshot, message: Message) -> Row:
    kind = message.status if message.status in _RELEASABLE_STATUSES else "mail"
    detail = build_queued_message_view(snapshot.team, message)["detail"]
    excerpt = snapshot.get_event_summary(message.accepted_position).excerpt
    age = snapshot.format_age(message.changed_position)
    return Row(
        key=f"{kind} {message.id}",
        cells=_build_cells(kind, message.recipient, age, detail),
        agent_id=message.recipient,
        subject=message.id,
        actions=actions.build_message_actions(message.id, message.status, f"{excerpt}\n\n{detail}"),
    )


def _build_route_row(snapshot: TeamSnapshot, route: Route) -> Row:
    view = build_route_view(snapshot.team, route, OPERATOR)
    detail = f"{route.id} {route.summary}: {view['detail']}"
    agent_actions = actions.build_agent_actions(route.owner)
    return Row(
        key=f"route {route.id}",
        cells=_build_cells(
            "stuck", route.owner, snapshot.format_age(route.changed_position), detail
        ),
        agent_id=route.owner,
        subject=route.id,
        actions=agent_actions | actions.build_route_actions(route.id, detail),
    )


def _build_agent_row(snapshot: TeamSnapshot, agent: Agent) -> Row:
    view = build_agent_view(snapshot.team, agent)
    detail = f"{view['detail']} → {view['action']}" if view["action"] else view["detail"]
    return Row(
        key=f"agent {agent.id}",
        cells=_build_cells(
            view["status"], agent.id, snapshot.format_age(agent.changed_position), detail
        ),
        agent_id=agent.id,
        subject=agent.id,
        actions=actions.build_agent_actions(agent.id),
    )
