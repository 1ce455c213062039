"""Lays out a summary as titled tables, and prints those as text or as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import click

from teamlog.domain.git.results import abbreviate_commit, format_count
from teamlog.tools.formatting.terminal import escape_control_characters, join_nonempty
from teamlog.tools.formatting.usage import format_cost

if TYPE_CHECKING:
    from teamlog.projections.replies.summary import SummaryReport, TaskList

_MAX_ROWS = 20
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$@#!]|(?<=\w):(?=//)|(?<=www)\.")


class Table(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    omitted_count: int = 0


def format_duration(duration_s: float) -> str:
    minutes, seconds = divmod(round(duration_s), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if minutes else f"{seconds} s"


def format_period(report: SummaryReport) -> str:
    since = datetime.fromisoformat(report["since"]).astimezone()
    until = datetime.fromisoformat(report["until"]).astimezone()
    return f"{since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M %Z}"


def format_headline(report: SummaryReport) -> str:
    """Return the counts of the whole summary, and the time that was lost, in two sentences."""
    times = report["time"].values()
    rate_limited = format_duration(sum(time["rate_limited_s"] for time in times))
    blocked = format_duration(sum(time["blocked_s"] for time in times))
    return (
        f"{report['finished']['count']:,} finished, {report['failed']['count']:,} not done, "
        f"{report['open']['count']:,} open; "
        f"{format_count(report['merged']['commit_count'], 'commit')} merged. "
        f"Agents waited {rate_limited} at usage limits, and {blocked} for approvals and dialogs."
    )


def build_tables(report: SummaryReport) -> list[Table]:
    """Return the tables that have rows, the most urgent first."""
    attention_rows: list[tuple[str, ...]] = [
        (item["id"], item["kind"], item["text"], item["action"] or "")
        for item in report["needs_you"]
    ]
    merged = report["merged"]
    merge_rows: list[tuple[str, ...]] = [
        (abbreviate_commit(item["commit"]), item["target"], item["agent"], item["task"])
        for item in merged["items"][-_MAX_ROWS:]
    ]
    budget_rows: list[tuple[str, ...]] = [
        (budget["kind"], budget["name"], f"{budget['spent']:,}", f"{budget['limit']:,}")
        for budget in report["budgets"]
    ]
    tables = [
        Table("Needs you", ("id", "kind", "what", "next step"), attention_rows),
        _build_task_table("Not done", report["failed"]),
        _build_task_table("Open", report["open"]),
        Table(
            title="Merged",
            headings=("commit", "into", "agent", "task"),
            rows=merge_rows,
            omitted_count=merged["count"] - len(merge_rows),
        ),
        _build_task_table("Finished", report["finished"]),
        _build_agent_table(report),
        Table("Token budgets", ("kind", "name", "spent", "limit"), budget_rows),
    ]
    return [table for table in tables if table.rows]


def _build_task_table(title: str, tasks: TaskList) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            item["id"],
            item["agent"],
            item["status"],
            join_nonempty(" → ", [item["task"], item["detail"]]),
        )
        for item in tasks["items"][-_MAX_ROWS:]
    ]
    headings = ("route", "agent", "status", "task")
    return Table(title, headings, rows, omitted_count=tasks["count"] - len(rows))


def _build_agent_table(report: SummaryReport) -> Table:
    rows: list[tuple[str, ...]] = []
    for agent_id in dict.fromkeys([*report["usage"], *report["time"]]):
        durations = ("", "", "")
        if time := report["time"].get(agent_id):
            durations = (
                format_duration(time["working_s"]),
                format_duration(time["rate_limited_s"]),
                format_duration(time["blocked_s"]),
            )
        usage = report["usage"].get(agent_id)
        amounts = (f"{usage['tokens']:,}", format_cost(usage)) if usage else ("", "")
        rows.append((agent_id, *durations, *amounts))
    if len(report["usage"]) > 1:
        total = report["total_usage"]
        rows.append(("(all)", "", "", "", f"{total['tokens']:,}", format_cost(total)))
    headings = ("agent", "working", "at limits", "blocked", "tokens", "est. cost at list prices")
    return Table("Agents", headings, rows)


def format_omission(table: Table) -> str:
    return f"and {table.omitted_count:,} earlier"


def _iterate_text_lines(table: Table) -> Iterator[str]:
    rows = [[escape_control_characters(cell) for cell in row] for row in table.rows]
    rows.insert(0, list(table.headings))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield click.style(line.rstrip(), dim=index == 0)
    if table.omitted_count:
        yield format_omission(table)


def print_text_summary(report: SummaryReport) -> None:
    click.secho(f"{escape_control_characters(report['team'])}: {format_period(report)}", bold=True)
    click.echo(format_headline(report))
    if not report["needs_you"]:
        click.echo("Nothing needs you.")
    for table in build_tables(report):
        click.secho(f"\n{table.title}", bold=True)
        for line in _iterate_text_lines(table):
            click.echo(f"  {line}")


def _escape_markdown(value: str) -> str:
    """Keep an agent's text from becoming a link, an image, a mention, HTML or a table cell."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(escape_control_characters(value).split()))


def print_markdown_summary(report: SummaryReport) -> None:
    click.echo(f"# {_escape_markdown(report['team'])}: {format_period(report)}\n")
    click.echo(format_headline(report))
    if not report["needs_you"]:
        click.echo("Nothing needs you.")
    for table in build_tables(report):
        click.echo(f"\n## {table.title}\n")
        click.echo(f"| {' | '.join(table.headings)} |")
        click.echo(f"|{'---|' * len(table.headings)}")
        for row in table.rows:
            click.echo(f"| {' | '.join(map(_escape_markdown, row))} |")
        if table.omitted_count:
            click.echo(f"\n{format_omission(table)}")
