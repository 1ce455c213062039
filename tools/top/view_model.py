"""What the dashboard shows, as plain values that do not depend on the widgets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from teamlog.tools.formatting.terminal import escape_control_characters

_MAX_CELL_CHARACTERS = 300


class Cell(NamedTuple):
    """Text with a Rich style."""

    text: str
    style: str = ""


def create_cell(value: object, style: str = "") -> Cell:
    """Return `value` as one truncated line with no control characters."""
    text = str(value or "")[:_MAX_CELL_CHARACTERS]
    return Cell(" ".join(escape_control_characters(text).split()), style)


class Choice(NamedTuple):
    """An option of a confirmation dialog, and the command arguments that it adds."""

    label: str
    arguments: Mapping[str, str]


@dataclass(frozen=True)
class RowAction:
    """A coordinator command for one row, and the dialog that precedes it."""

    verb: str
    title: str
    body: str
    command: str
    arguments: Mapping[str, object]
    choices: Mapping[str, Choice] = field(default_factory=dict)  # by key
    input_argument: str | None = None  # with no choices: the argument that the operator types
    allows_blank_input: bool = False


@dataclass(frozen=True)
class Row:
    """One item of a section."""

    key: str  # identifies the item across refreshes
    cells: Sequence[Cell]
    agent_id: str | None = None  # the agent whose pane is previewed
    subject: str | None = None  # the argument for `why`
    actions: Mapping[str, RowAction] = field(default_factory=dict)  # by key
    position: int | None = None  # if the item is an event


@dataclass(frozen=True)
class Section:
    """The contents of one table."""

    rows: Sequence[Row] = ()
    count_label: str = ""
    empty_text: str = ""
    headings: Sequence[str] = ()


@dataclass(frozen=True)
class DashboardView:
    """The contents of the whole dashboard, at the log position `version`."""

    summary: Sequence[Cell]
    sections: Mapping[str, Section]
    version: int
    latest_version: int
    team_state: Literal["running", "stopped", "dead"]
    history_timestamp: str | None  # None if it shows the current state
