"""Terminal output primitives. click removes the colors when output is piped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click
import orjson

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply, SummaryReply


# C0 controls become their Unicode pictures. DEL, C1 and bidirectional controls become U+FFFD.
_CONTROL_REPLACEMENTS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
_CONTROL_REPLACEMENTS |= dict.fromkeys(
    [*range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD
)

_SUCCESS_STATUSES = (
    "idle",
    "delivered",
    "stored",
    "ok",
    "done",
    "running",
    "active",
    "shared",
    "reachable",
    "landed",
    "merged",
    "removed",
)
_FAILURE_STATUSES = (
    "blocked",
    "dead",
    "uncertain",
    "failed",
    "error",
    "timeout",
    "silent",
    "unreadable",
    "unreachable",
)


def escape_control_characters(text: object) -> str:
    """Return `text` without characters that a terminal would interpret, except newline and tab."""
    return str(text).replace("\r\n", "\n").translate(_CONTROL_REPLACEMENTS)


def join_nonempty(separator: str, parts: Iterable[str | None]) -> str:
    return separator.join(part for part in parts if part)


def indent_lines(text: str, prefix: str = "  ") -> str:
    """Return `text` with `prefix` before every line, including empty ones."""
    return prefix + text.replace("\n", f"\n{prefix}")


def colorize_status(status: str, text: str | None = None) -> str:
    """Return `text`, or by default `status`, in the color for `status`."""
    if status in _SUCCESS_STATUSES:
        color = "green"
    elif status in _FAILURE_STATUSES:
        color = "red"
    else:
        color = "yellow"
    return click.style(text or status, fg=color)


def format_local_time(timestamp: str) -> str:
    """Return the ISO `timestamp` in local time, as `YYYY-MM-DD HH:MM:SS.mmm`."""
    from datetime import datetime

    return datetime.fromisoformat(timestamp).astimezone().isoformat(" ", "milliseconds")[:23]


def format_detail_and_action(detail: str | None, action: str | None) -> str:
    """Return `DETAIL → ACTION`, or an empty string if there is no `detail`."""
    if not detail:
        return ""
    return join_nonempty(" → ", [detail, action])


def format_table(rows: Sequence[Sequence[object]], status_column: int) -> Iterator[str]:
    """Yield `rows` as aligned lines, with the column at index `status_column` colored."""
    escaped_rows = [[_format_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    for row in escaped_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        cells[status_column] = colorize_status(row[status_column], text=cells[status_column])
        yield ("  " + "  ".join(cells)).rstrip()


def _format_cell(value: object) -> str:
    return escape_control_characters(value or "").replace("\n", " ")


def print_table(rows: Sequence[Sequence[object]], status_column: int) -> None:
    for line in format_table(rows, status_column):
        click.echo(line)


def print_note(text: str) -> None:
    """Print `text` to stderr, labeled `note:`."""
    click.echo(f"{click.style('note:', fg='yellow')} {escape_control_characters(text)}", err=True)


def print_error(reply: Reply) -> None:
    """Print the `error` and `action` of a failed `reply` to stderr."""
    message = escape_control_characters(reply["error"])
    action = escape_control_characters(reply["action"])
    click.echo(f"{click.style('error:', fg='red')} {message}", err=True)
    click.echo(f"{click.style('next:', bold=True)}  {action}", err=True)


def print_json(json_object: Mapping[str, object]) -> None:
    click.echo(orjson.dumps(json_object, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS))


def print_summary(reply: SummaryReply) -> None:
    click.echo(escape_control_characters(reply["summary"]))


def print_fields(reply: Reply) -> None:
    """Print each key of `reply` except `ok`, with its value."""
    for key, value in reply.items():
        if key != "ok":
            click.echo(f"{key}: {escape_control_characters('-' if value is None else value)}")
