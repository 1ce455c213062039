"""Formats routes and their results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.messages import print_answer
from teamlog.tools.formatting.terminal import (
    escape_control_characters,
    join_nonempty,
    print_note,
    print_table,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.routes import (
        CancelRouteReply,
        CollectReply,
        RouteListReply,
        StuckListReply,
        WaitReply,
    )
    from teamlog.projections.views.routes import RouteView
    from teamlog.projections.views.waiting import WaitResultView

_DEFAULT_BODY_BY_STATUS = {
    "pending": "No answer yet.",
    "needs_you": "A node of the plan waits for you. End your turn, and it comes as mail.",
    "stale": "It is idle, and has not answered.",
    "delivered": "This answer was returned before; `teamlog inbox` shows it again.",
    "uncertain": "This answer was pasted, and is not known to have been taken.",
}
_AGE_UNITS = ((86400, "d"), (3600, "h"), (60, "m"))


def walk_route_tree(routes: list[RouteView]) -> Iterator[tuple[str, RouteView]]:
    """Yield (tree prefix, route), depth first. A route whose parent is not listed is a root."""
    route_ids = {route["id"] for route in routes}
    children_by_parent: dict[str | None, list[RouteView]] = {}
    for route in routes:
        parent_id = route["parent"] if route["parent"] in route_ids else None
        children_by_parent.setdefault(parent_id, []).append(route)

    def walk_descendants(route_id: str, indent: str) -> Iterator[tuple[str, RouteView]]:
        children = children_by_parent.get(route_id, [])
        for child in children:
            is_last = child is children[-1]
            yield indent + ("└ " if is_last else "├ "), child
            yield from walk_descendants(child["id"], indent + ("  " if is_last else "│ "))

    for root in children_by_parent.get(None, []):
        yield "", root
        yield from walk_descendants(root["id"], indent="")


def print_route_tree(reply: RouteListReply) -> None:
    print_route_views(reply["routes"])
    if reply["more"]:
        print_note("Older routes are left out; raise --limit to see them.")


def print_route_views(routes: list[RouteView], now: str | None = None) -> None:
    """Print `routes` as a tree. Ages are measured to the timestamp `now`, if it is given."""
    rows = [_format_route_row(route, prefix, now) for prefix, route in walk_route_tree(routes)]
    print_table(rows, status_column=2)
    if not rows:
        click.echo("No answers are owed.")


def _format_route_row(
    route: RouteView, prefix: str = "", now: str | None = None
) -> tuple[str, ...]:
    return (
        prefix + route["id"],
        f"{route['receiver']} → {route['owner']}",
        get_route_status(route),
        format_age(since=route["created"], until=route["settled_at"] or now),
        route["summary"],
        join_nonempty(" → ", [route["detail"], route["action"]]),
    )


def get_route_status(route: RouteView) -> str:
    """Return the status of the route's outcome if it has one, else the route's own status."""
    if route["outcome"]:
        return route["outcome"]["status"]
    return route["status"]


def format_age(since: str, until: str | None) -> str:
    """Return the time between two timestamps in its largest unit. `until` defaults to now."""
    from datetime import UTC, datetime

    end = datetime.fromisoformat(until) if until else datetime.now(UTC)
    elapsed_s = max(0, (end - datetime.fromisoformat(since)).total_seconds())
    for unit_s, suffix in _AGE_UNITS:
        if elapsed_s >= unit_s:
            return f"{elapsed_s // unit_s:.0f}{suffix}"
    return f"{int(elapsed_s)}s"


def print_wait_results(reply: WaitReply) -> None:
    for result in reply["results"]:
        default_body = result.get("detail") or _DEFAULT_BODY_BY_STATUS.get(result["status"], "")
        outcome: WaitResultView = {"body": default_body, **result}
        print_answer(route_id=result["route_id"], owner=result["owner"], outcome=outcome)
    if not reply["results"]:
        click.echo("You await no answers.")


def print_collected_results(reply: CollectReply) -> None:
    for result in reply["collected_results"]:
        print_answer(
            route_id=result["route_id"], owner=result["agent_id"], outcome=result["outcome"]
        )
    if not reply["collected_results"]:
        click.echo("No new answers.")
    if reply["more"]:
        print_note("There may be more; run it again.")


def print_changed_routes(reply: CancelRouteReply) -> None:
    changed_ids = ", ".join(reply["routes"]) or reply.get("message_id") or "nothing"
    click.echo(f"{reply['status']} {escape_control_characters(changed_ids)}")


def print_stuck_list(reply: StuckListReply) -> None:
    agent_rows = [
        (agent["agent_id"], agent["status"], f"{agent['detail']} → {agent['action']}")
        for agent in reply["agents"]
    ]
    route_rows = [_format_route_row(route) for route in reply["routes"]]
    message_rows = [
        (message["message_id"], message["status"], f"{message['detail']} → {message['action']}")
        for message in reply["messages"]
    ]
    print_table(agent_rows, status_column=1)
    print_table(route_rows, status_column=2)
    print_table(message_rows, status_column=1)
    if not (agent_rows or route_rows or message_rows):
        click.echo("Nothing is stuck.")
    if reply["more"]:
        print_note("More routes are stuck; teamlog routes lists all that are open.")
