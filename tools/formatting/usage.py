"""Prints token usage and token budgets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

import click

from teamlog.tools.formatting.terminal import escape_control_characters, print_note

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import BudgetListReply, UsageReply, UsageRow

_COLUMNS: Final = ("input", "cached", "output", "tokens")
_COLUMN_WIDTH = 14
_MAX_ROUTE_ROWS = 10


def format_cost(row: UsageRow) -> str:
    """Return the estimated cost. It is a lower bound if some of the tokens have no price."""
    cost_usd = row["estimated_cost_usd"]
    if cost_usd is None:
        return "no price"
    return f"{'≥ ' if row['unpriced_tokens'] else ''}${cost_usd:,.2f}"


def _print_usage_table(heading: str, totals_by_name: dict[str, UsageRow], name_width: int) -> None:
    column_headings = "".join(column.rjust(_COLUMN_WIDTH) for column in (*_COLUMNS, "est. cost"))
    click.secho(heading.ljust(name_width) + column_headings, bold=True)
    for name, totals in totals_by_name.items():
        line = escape_control_characters(name).ljust(name_width)
        line += "".join(f"{totals[column]:>{_COLUMN_WIDTH},}" for column in _COLUMNS)
        line += format_cost(totals).rjust(_COLUMN_WIDTH)
        context_tokens = totals.get("context_tokens")
        context_window = totals.get("context_window")
        if context_tokens and context_window:
            line += f"  context {context_tokens / context_window:.0%}"
        click.echo(line)


def print_usage(reply: UsageReply) -> None:
    for path in reply["missing_transcripts"]:
        print_note(f"{path} cannot be read, so only its logged turns are counted.")
    for host_name in reply["hosts_unreachable"]:
        print_note(f"The host {host_name} cannot be reached, so only its logged turns are counted.")
    if not reply["agents"]:
        click.echo("No tokens were spent.")
        return
    routes_by_cost = sorted(reply["routes"].items(), key=lambda item: -item[1]["tokens"])
    agent_totals = {**reply["agents"], "(all)": reply["total"]}
    route_totals = dict(routes_by_cost[:_MAX_ROUTE_ROWS])
    name_width = max(len(name) for name in [*agent_totals, *route_totals, *reply["days"]])
    _print_usage_table("agent", agent_totals, name_width)
    click.echo()
    _print_usage_table("route", route_totals, name_width)
    if len(routes_by_cost) > _MAX_ROUTE_ROWS:
        click.echo(f"and {len(routes_by_cost) - _MAX_ROUTE_ROWS:,} more (--json lists them all)")
    click.echo()
    _print_usage_table("day", reply["days"], name_width)


def print_budgets(reply: BudgetListReply) -> None:
    if not reply["budgets"]:
        click.echo("There is no token budget. Set `daily_token_budget` in TEAM.md or a role file.")
    for budget in reply["budgets"]:
        subject = "the team" if budget["kind"] == "team" else budget["name"]
        period = "" if budget["kind"] == "job" else " today"
        line = f"{subject}: {budget['spent']:,} of {budget['limit']:,} tokens{period}"
        line += f" ({budget['spent'] * 100 // budget['limit']}%)"
        if budget["exhausted"]:
            line += f"; no turn starts → {budget['action']}"
        click.echo(escape_control_characters(line))
