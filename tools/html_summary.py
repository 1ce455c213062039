"""Renders the top of the HTML export: the summary, and a timeline of who worked when."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from html import escape
from typing import TYPE_CHECKING

from teamlog.infra.queries.activity import Activity, Interval
from teamlog.tools.formatting import summary
from teamlog.tools.formatting.terminal import escape_control_characters

if TYPE_CHECKING:
    from teamlog.projections.replies.summary import SummaryReport

_COLUMN_COUNT = 1000  # the resolution of the timeline, which bounds the size of the page
_TICK_COUNT = 5
# If several activities share a column, the last of these is drawn.
_ACTIVITIES: tuple[Activity, ...] = ("working", "rate_limited", "blocked")


def escape_html(value: object) -> str:
    return escape(escape_control_characters(value))


def render_summary(report: SummaryReport, intervals: Iterable[Interval]) -> str:
    parts = [f"<p>{escape_html(summary.format_headline(report))}</p>"]
    parts += _render_timeline(report, intervals)
    for table in summary.build_tables(report):
        parts.append(f"<h2>{table.title}</h2><table>{_render_row('th', table.headings)}")
        parts += [_render_row("td", row) for row in table.rows]
        parts.append("</table>")
        if table.omitted_count:
            parts.append(f"<p>{summary.format_omission(table)}</p>")
    return "\n".join(parts)


def _render_row(tag: str, cells: tuple[str, ...]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape_html(cell)}</{tag}>' for cell in cells)}</tr>"


def _render_timeline(report: SummaryReport, intervals: Iterable[Interval]) -> Iterator[str]:
    start_time = datetime.fromisoformat(report["since"])
    duration = datetime.fromisoformat(report["until"]) - start_time
    if duration.total_seconds() <= 0:
        return

    def get_column(timestamp: str) -> int:
        fraction = (datetime.fromisoformat(timestamp) - start_time) / duration
        return min(int(fraction * _COLUMN_COUNT), _COLUMN_COUNT - 1)

    columns_by_agent: dict[str, dict[Activity, set[int]]] = {}
    for interval in intervals:
        columns = columns_by_agent.setdefault(interval.agent_id, {})
        covered_columns = range(get_column(interval.start), get_column(interval.end) + 1)
        columns.setdefault(interval.activity, set()).update(covered_columns)
    if not columns_by_agent:
        return
    yield (
        '<h2>Who worked when</h2><p><i class="working">Working</i>, '
        '<i class="rate_limited">at a usage limit</i>, <i class="blocked">blocked</i>.</p>'
        '<div class="timeline">'
    )
    for agent_id, columns in columns_by_agent.items():
        bars = [_render_bars(activity, columns.get(activity, set())) for activity in _ACTIVITIES]
        yield f'<b>{escape_html(agent_id)}</b><div class="track">{"".join(bars)}</div>'
    ticks = (start_time + duration * index / (_TICK_COUNT - 1) for index in range(_TICK_COUNT))
    time_format = "%m-%d %H:%M" if duration.days else "%H:%M:%S"
    labels = "".join(f"<span>{tick.astimezone():{time_format}}</span>" for tick in ticks)
    yield f'<span></span><div class="ticks">{labels}</div></div>'


def _render_bars(activity: Activity, columns: set[int]) -> str:
    """Return one bar for each run of adjacent columns."""
    first_columns = sorted(column for column in columns if column - 1 not in columns)
    last_columns = sorted(column for column in columns if column + 1 not in columns)
    return "".join(
        f'<span class="{activity}" style="left: {first / _COLUMN_COUNT:.1%}; '
        f'width: {(last - first + 1) / _COLUMN_COUNT:.1%}"></span>'
        for first, last in zip(first_columns, last_columns, strict=True)
    )
