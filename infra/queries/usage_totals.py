"""Adds up token usage and its estimated cost, by agent, route and day."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from teamlog.domain.events.usage import UsageRecorded
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log.stream import Stream
from teamlog.infra.queries.prices import estimate_cost_usd

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import UsageReport, UsageRow


def iterate_logged_usage(stream: Stream, since: str, until: str) -> Iterator[UsageRecorded]:
    """Yield the events whose last response is between the two timestamps."""
    query = EventQuery(types=[UsageRecorded.wire_name], since=since)
    for record in find_records(stream, query, limit=None):
        if isinstance(record.event, UsageRecorded) and since <= record.event.at <= until:
            yield record.event


def create_empty_row() -> UsageRow:
    return {
        "input": 0,
        "cached": 0,
        "output": 0,
        "tokens": 0,
        "responses": 0,
        "estimated_cost_usd": None,
        "unpriced_tokens": 0,
    }


def _create_row(usage: UsageRecorded) -> UsageRow:
    cost_usd = estimate_cost_usd(usage)
    return {
        "input": usage.input,
        "cached": usage.cached,
        "output": usage.output,
        "tokens": usage.total_tokens,
        "responses": usage.response_count,
        "estimated_cost_usd": cost_usd,
        "unpriced_tokens": usage.total_tokens if cost_usd is None else 0,
    }


def _add_row(total: UsageRow, row: UsageRow) -> None:
    total["input"] += row["input"]
    total["cached"] += row["cached"]
    total["output"] += row["output"]
    total["tokens"] += row["tokens"]
    total["responses"] += row["responses"]
    total["unpriced_tokens"] += row["unpriced_tokens"]
    if row["estimated_cost_usd"] is not None:
        cost_usd = (total["estimated_cost_usd"] or 0) + row["estimated_cost_usd"]
        total["estimated_cost_usd"] = round(cost_usd, 6)
    if "context_tokens" in row:
        total["context_tokens"] = row["context_tokens"]
        total["context_window"] = row["context_window"]


def _add_named_row(table: dict[str, UsageRow], name: str, row: UsageRow) -> None:
    _add_row(table.setdefault(name, create_empty_row()), row)


def build_report(usages: Iterable[UsageRecorded]) -> UsageReport:
    report: UsageReport = {
        "ok": True,
        "total": create_empty_row(),
        "agents": {},
        "routes": {},
        "days": {},
        "missing_transcripts": [],
    }
    for usage in usages:
        row = _create_row(usage)
        day = datetime.fromisoformat(usage.at).astimezone().date().isoformat()
        _add_row(report["total"], row)
        _add_named_row(report["agents"], usage.agent_id, row)
        _add_named_row(report["routes"], usage.route_id or "none", row)
        _add_named_row(report["days"], day, row)
    return report


def add_report(total: UsageReport, report: UsageReport) -> None:
    """Add `report` to `total`, in place."""
    _add_row(total["total"], report["total"])
    for name, row in report["agents"].items():
        _add_named_row(total["agents"], name, row)
    for name, row in report["routes"].items():
        _add_named_row(total["routes"], name, row)
    for name, row in report["days"].items():
        _add_named_row(total["days"], name, row)
    total["days"] = dict(sorted(total["days"].items()))
    total["missing_transcripts"] += report["missing_transcripts"]
