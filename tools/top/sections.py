"""Builds the dashboard's sections from a `TeamSnapshot`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from teamlog.domain.messages.reasons import get_display_status
from teamlog.domain.state.agents import LEADER, OPERATOR, Agent
from teamlog.domain.state.messages import Message
from teamlog.domain.state.routes import Ledger
from teamlog.domain.state.teams import Team
from teamlog.projections.views.changes import DivergenceView
from teamlog.projections.views.routes import RouteView, build_route_view
from teamlog.projections.views.teams import AgentView, build_agent_view, build_queued_message_view
from teamlog.tools.formatting.agents import format_divergence
from teamlog.tools.formatting.routes import get_route_status, walk_route_tree
from teamlog.tools.top import actions
from teamlog.tools.top.job_rows import build_work_section
from teamlog.tools.top.pending_rows import build_pending_section
from teamlog.tools.top.snapshot import TeamSnapshot
from teamlog.tools.top.view_model import Cell, Row, Section, create_cell

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import AgentUsage

T = TypeVar("T")

_MAX_ROWS = 100
_MAX_TIMELINE_EVENTS = 200
_GAUGE_WIDTH = 5
# Each status has its own symbol, for a terminal without color. The most urgent come first.
_STATUS_CELLS: dict[str, Cell] = {
    "blocked": Cell("▲ blocked", "bold yellow"),
    "dead": Cell("× dead", "bold red"),
    "unknown": Cell("? unknown", "bold yellow"),
    "rate_limited": Cell("◷ limited", "yellow"),
    "busy": Cell("● busy", "green"),
    "starting": Cell("◌ starting", "cyan"),
    "idle": Cell("○ idle"),
    "sleeping": Cell("· sleeping", "dim"),
    "stopped": Cell("■ stopped", "dim"),
}
_ROUTE_STYLES = {"open": "green", "held": "dim", "done": "dim", "canceled": "dim", "need": "yellow"}


def build_summary(snapshot: TeamSnapshot) -> list[Cell]:
    """Return the header's cells: the team's name, its hosts, status counts and total tokens."""
    team = snapshot.team
    name = team.settings and team.settings.name
    cells = [create_cell(name or team.id, "bold reverse")]
    if len(team.hosts) > 1:
        reachable_count = sum(host.reachable for host in team.hosts.values())
        style = "dim" if reachable_count == len(team.hosts) else "bold red"
        cells.append(Cell(f"{reachable_count} of {len(team.hosts)} hosts", style))
    status_counts = Counter(
        get_display_status(team, agent) for agent in _list_agents_by_urgency(team)
    )
    for status, status_cell in _STATUS_CELLS.items():
        if status in status_counts:
            text = status_cell.text.replace(" ", f" {status_counts[status]} ")
            cells.append(Cell(text, status_cell.style))
    if token_count := sum(usage["tokens"] for usage in snapshot.usage.values()):
        cells.append(Cell(f"{_abbreviate_count(token_count)} tokens", "dim"))
    return cells


def _build_agent_section(snapshot: TeamSnapshot) -> Section:
    rows = [_build_agent_row(snapshot, agent) for agent in _list_agents_by_urgency(snapshot.team)]
    headings = ["agent", "state", "for", "context", "tokens", "mail", "task"]
    if snapshot.divergence:
        headings.insert(-1, "git")
    if snapshot.team.hosts:
        headings.insert(1, "host")
    return Section(
        rows=rows, count_label=str(len(rows)), empty_text="No agents.", headings=headings
    )


def _list_agents_by_urgency(team: Team) -> list[Agent]:
    agents = team.list_members()
    if team.lease.owner:
        agents = [team.leader, *agents]
    statuses = list(_STATUS_CELLS)
    return sorted(agents, key=lambda agent: statuses.index(get_display_status(team, agent)))


def _build_agent_row(snapshot: TeamSnapshot, agent: Agent) -> Row:
    view = build_agent_view(snapshot.team, agent)
    usage = snapshot.usage.get(agent.id)
    start = (
        agent.active_at if agent.status == "busy" and agent.active_at else agent.changed_position
    )
    cells = [
        create_cell(agent.id, "bold"),
        _STATUS_CELLS[view["status"]],
        snapshot.format_age(start) if start else Cell(""),
        _build_context_cell(usage) if usage else Cell(""),
        Cell(_abbreviate_count(usage["tokens"]).rjust(6) if usage and usage["tokens"] else ""),
        Cell(f"{view['waiting']:>4,}" if view["waiting"] else ""),
        _build_task_cell(snapshot.team.ledger, view),
    ]
    if snapshot.divergence:
        cells.insert(-1, _build_divergence_cell(snapshot.divergence.get(agent.id)))
    if snapshot.team.hosts:
        cells.insert(1, create_cell(view["host"], "dim"))
    return Row(
        key=agent.id,
        cells=cells,
        agent_id=agent.id,
        subject=agent.id,
        actions=_build_agent_actions(agent),
    )


def _build_agent_actions(agent: Agent) -> actions.ActionsByKey:
    has_worktree = agent.own_worktree is not None
    agent_actions = actions.build_agent_actions(agent.id, has_worktree=has_worktree)
    if agent.is_working and agent.id != LEADER:
        agent_actions |= actions.build_interrupt_actions(agent.id)
    return agent_actions


def _build_divergence_cell(view: DivergenceView | None) -> Cell:
    if not view:
        return Cell("")
    has_conflict = view["conflicts"] or view["conflicts_with_target"]
    return create_cell(format_divergence(view), "yellow" if has_conflict else "dim")


def _build_task_cell(ledger: Ledger, view: AgentView) -> Cell:
    if view["handoff"]:
        return create_cell(f"handing off ({view['handoff']})", "cyan")
    if route := ledger.routes.get(view["serves"] or ""):
        return create_cell(f"{route.id} {route.summary}")
    first_assigned_id = next(iter(ledger.assigned.get(view["agent_id"], ())), "")
    if route := ledger.routes.get(first_assigned_id):
        return create_cell(f"owes {route.id} {route.summary}", "dim")
    return create_cell(view["detail"] or view["note"] or view["role"], "dim")


def _build_context_cell(usage: AgentUsage) -> Cell:
    token_count = usage["context_tokens"]
    window_size = usage["context_window"]
    if not token_count:
        return Cell("")
    if not window_size:
        return Cell(_abbreviate_count(token_count))
    fraction = min(1, token_count / window_size)
    gauge = ("▰" * round(fraction * _GAUGE_WIDTH)).ljust(_GAUGE_WIDTH, "▱")
    if fraction >= 0.9:
        style = "red"
    elif fraction >= 0.7:
        style = "yellow"
    else:
        style = "blue"
    return Cell(f"{gauge} {fraction:4.0%}", style)


def _abbreviate_count(count: int) -> str:
    for magnitude, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= magnitude:
            return f"{count / magnitude:.1f}{suffix}"
    return str(count)


def _build_route_section(snapshot: TeamSnapshot) -> Section:
    ledger = snapshot.team.ledger
    if len(ledger.routes) <= _MAX_ROWS:
        routes = list(ledger.routes.values())
    else:
        routes = [ledger.routes[route_id] for route_id in _take_from_each(ledger.assigned.values())]
    routes.sort(key=lambda route: route.opened_position)
    views = [build_route_view(snapshot.team, route, OPERATOR) for route in routes]
    rows = [_build_route_row(snapshot, prefix, view) for prefix, view in walk_route_tree(views)]
    count_label = _format_count(len(rows), len(ledger.routes))
    return Section(rows=rows, count_label=count_label, empty_text="No answers are owed.")


def _build_route_row(snapshot: TeamSnapshot, tree_prefix: str, route: RouteView) -> Row:
    status = get_route_status(route)
    parties = f"{route['receiver']} → {route['owner']}"
    cells = (
        Cell(tree_prefix + route["id"], "bold"),
        create_cell(parties),
        create_cell(status, _ROUTE_STYLES.get(status, "red")),
        snapshot.format_age(route["created"], route["settled_at"]),
        create_cell(route["summary"], "dim" if route["outcome"] else ""),
        create_cell(route["detail"], "dim"),
    )
    row_actions = {}
    if not route["outcome"]:
        row_actions = actions.build_route_actions(route["id"], f"{parties}: {route['summary']}")
    return Row(
        key=route["id"],
        cells=cells,
        agent_id=route["owner"],
        subject=route["id"],
        actions=row_actions,
    )


def _build_message_section(snapshot: TeamSnapshot) -> Section:
    undelivered: list[Message] = []
    queues: list[Collection[Message]] = [undelivered]
    for inbox in snapshot.team.inboxes.values():
        in_flight = inbox.in_flight.values()
        undelivered += [message for message in in_flight if message.status != "delivered"]
        queues += [inbox.held.values(), inbox.waiting.values()]
    rows = [_build_message_row(snapshot, message) for message in _take_from_each(queues)]
    count_label = _format_count(len(rows), sum(len(queue) for queue in queues))
    return Section(rows=rows, count_label=count_label, empty_text="No mail waits.")


def _build_message_row(snapshot: TeamSnapshot, message: Message) -> Row:
    detail = build_queued_message_view(snapshot.team, message)["detail"]
    parties = f"{message.sender} → {message.recipient}"
    excerpt = snapshot.get_event_summary(message.accepted_position).excerpt
    cells = (
        create_cell(parties),
        snapshot.format_age(message.accepted_position),
        create_cell(detail, "red" if message.status in ("uncertain", "held") else "yellow"),
        Cell(excerpt),
    )
    description = f"{parties}: {excerpt}\n\n{detail}"
    return Row(
        key=message.id,
        cells=cells,
        agent_id=message.recipient,
        subject=message.id,
        actions=actions.build_message_actions(message.id, message.status, description),
    )


def _take_from_each(queues: Iterable[Collection[T]]) -> list[T]:
    """Return all items; or, past `_MAX_ROWS`, an equal share of each queue's first items."""
    non_empty_queues = [queue for queue in queues if queue]
    share = None
    if sum(len(queue) for queue in non_empty_queues) > _MAX_ROWS:
        share = max(1, _MAX_ROWS // len(non_empty_queues))
    return [item for queue in non_empty_queues for item in islice(queue, share)]


def _format_count(shown_count: int, total_count: int) -> str:
    if shown_count < total_count:
        return f"{shown_count} of {total_count:,}"
    return str(total_count or "")


def _build_timeline_section(snapshot: TeamSnapshot) -> Section:
    positions = range(snapshot.team.version, 0, -1)[:_MAX_TIMELINE_EVENTS]
    return Section(rows=[snapshot.get_event_summary(position).row for position in positions])


# By the id of the table that shows the section.
SECTION_BUILDERS: dict[str, Callable[[TeamSnapshot], Section]] = {
    "needs": build_pending_section,
    "agents": _build_agent_section,
    "routes": _build_route_section,
    "waiting": _build_message_section,
    "timeline": _build_timeline_section,
    "work": build_work_section,
}
