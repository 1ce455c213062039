"""Commands that report token usage, and show and raise token budgets."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from teamlog.domain.errors import TeamlogError
from teamlog.domain.times import format_timestamp
from teamlog.infra import client
from teamlog.tools.cli.commands.history import SINCE_OPTION, UNTIL_OPTION
from teamlog.tools.cli.context import Context, define_command
from teamlog.tools.cli.token_counts import TOKEN_COUNT
from teamlog.tools.formatting.usage import print_budgets, print_usage
from teamlog.tools.time_arguments import parse_log_point

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import BudgetListReply, UsageReply

_MIN_TIMESTAMP = "1970-01-01T00:00Z"
_MAX_TIMESTAMP = "9999-01-01T00:00Z"


@define_command("usage", print_usage)
@SINCE_OPTION
@UNTIL_OPTION
def show_usage(context: Context, since: str | None, until: str | None) -> UsageReply:
    """Show token usage and its estimated cost at list prices, by agent, route and day."""
    from teamlog.infra.log import filters, search
    from teamlog.infra.queries import usage, usage_totals

    repository = context.open_repository()
    stream = repository.select_stream(context.team_id)
    start = parse_log_point(since)
    end = parse_log_point(until, end_of_day=True)
    filters.check_range(stream, since=start, until=end)
    start_timestamp = search.convert_to_timestamp(stream, start or _MIN_TIMESTAMP)
    end_timestamp = search.convert_to_timestamp(stream, _MAX_TIMESTAMP if end is None else end)

    report = repository.retry_after_rebuild(
        lambda: usage_totals.build_report(
            usage_totals.iterate_logged_usage(stream, start_timestamp, end_timestamp)
        )
    )
    meter = usage.UsageMeter(repository, stream)
    usage_totals.add_report(report, meter.build_unrecorded_report(start_timestamp, end_timestamp))
    unreachable_hosts = []
    request = {"errand": "usage", "since": start_timestamp, "until": end_timestamp}
    for host in stream.team.hosts.values():
        if host.workspace_key == repository.workspace_key:
            continue
        try:
            host_report = client.query_remote_host(context.workspace, stream.id, host.name, request)
            usage_totals.add_report(report, host_report)
        except TeamlogError:
            unreachable_hosts.append(host.name)
    report["agents"] = {name: row for name, row in report["agents"].items() if row["tokens"]}
    return {**report, "hosts_unreachable": unreachable_hosts}


@define_command("budget", print_budgets)
@click.argument("action", required=False, type=click.Choice(["raise"]), metavar="[raise")
@click.argument("limit", required=False, type=TOKEN_COUNT, metavar="TOKENS")
@click.argument("name", required=False, metavar="[AGENT|JOB]]")
def show_or_raise_budget(
    context: Context, action: str | None, limit: int | None, name: str | None
) -> BudgetListReply:
    """Show the token budgets. `raise` sets one to TOKENS; a daily one only for today."""
    if action:
        if not limit:
            raise click.UsageError("`budget raise` needs TOKENS, the new total.")
        return context.send_command("budget-raise", limit=limit, name=name)
    from teamlog.projections.views.usage import build_budget_views

    now = format_timestamp(datetime.now(UTC))
    return {"ok": True, "budgets": build_budget_views(context.read_stream().team, now)}
