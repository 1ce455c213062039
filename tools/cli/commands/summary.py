"""The command that summarizes a period."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import click

from teamlog.domain.times import format_timestamp
from teamlog.tools.cli.context import Context, define_command
from teamlog.tools.formatting.summary import print_markdown_summary, print_text_summary
from teamlog.tools.time_arguments import parse_log_point

if TYPE_CHECKING:
    from teamlog.projections.replies.summary import SummaryReport

_DEFAULT_PERIOD = timedelta(hours=24)


@define_command("summary", print_text_summary)
@click.option("--since", metavar="WHEN", help="A position or a time, such as 8h. Default: 24h.")
@click.option("--markdown", is_flag=True, help="Print it as Markdown.")
def show_summary(context: Context, since: str | None, markdown: bool) -> SummaryReport | None:
    """Show what needs you, what was finished and merged, and the time and tokens that it took."""
    from teamlog.infra.log import filters, search
    from teamlog.infra.queries import summary

    if markdown and context.as_json:
        raise click.UsageError("Give only one of --markdown and --json.")
    repository = context.open_repository()
    stream = repository.select_stream(context.team_id)
    now = datetime.now(UTC)
    start = parse_log_point(since)
    filters.check_range(stream, since=start, until=None)
    if start is None:
        start = format_timestamp(now - _DEFAULT_PERIOD)
    end = format_timestamp(now)
    start_timestamp = search.convert_to_timestamp(stream, start)
    report = repository.retry_after_rebuild(
        lambda: summary.build_summary(context.correct_liveness(stream), start_timestamp, end, end)
    )
    if not markdown:
        return report
    print_markdown_summary(report)
    return None
