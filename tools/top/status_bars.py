"""The text of the header, the footer and the help dialog."""

from collections.abc import Mapping, Sequence

from teamlog.tools.formatting.terminal import format_local_time
from teamlog.tools.top.refresh import Refresher
from teamlog.tools.top.view_model import Cell, Row, create_cell

BarContents = tuple[Sequence[Cell], Sequence[Cell]]  # left-aligned and right-aligned

HELP_TEXT = """\
↑ ↓  j k    select a row; also PgUp, PgDn, Home, End and the mouse
tab  1-7    go to a panel
z           give that panel the whole screen
s           send to the agent, or answer its question
a  d        approve or deny a request; accept or reject a review
c           cancel a route, a job, or a message that waits
i           interrupt an agent, with a correction
m           merge an agent's work
r           release an uncertain or held message
w           why: its story, and what it waits for
enter       jump to the agent's pane; on an event, rewind to it
[ ]  { }    step through history by 1 or by 100 events
t           go to a time or a position
esc         back to the present
q           quit; the team runs on"""


def build_header(refresher: Refresher) -> BarContents:
    summary = [Cell(f" {text} ", style) for text, style in refresher.view.summary]
    return summary, [_build_status_cell(refresher)]


def _build_status_cell(refresher: Refresher) -> Cell:
    view = refresher.view
    if refresher.error_message:
        return create_cell(refresher.error_message, "bold reverse red")
    if view.history_timestamp:
        local_time = format_local_time(view.history_timestamp)[5:19]
        location = f"{view.version:,} of {view.latest_version:,} · {local_time}"
        return Cell(f" HISTORY {location} ", "bold reverse magenta")
    if view.team_state == "dead":
        return Cell(" team dead: teamlog restart ", "bold reverse red")
    if view.team_state == "stopped":
        return Cell(" team stopped: teamlog restart ", "reverse")
    if not refresher.has_coordinator:
        return Cell(" no coordinator: as last logged ", "bold reverse yellow")
    return Cell(f" live · {view.latest_version:,} events ", "green")


def build_footer(refresher: Refresher, row: Row | None) -> BarContents:
    """List only the keys that have an effect on the selected `row`."""
    labels = _get_row_key_labels(refresher, row) if row else {"↓": "select", "tab": "panel"}
    if refresher.is_in_history:
        labels |= {"[ ]": "step", "esc": "present"}
    else:
        labels["["] = "history"
    return _format_key_labels(labels), _format_key_labels({"?": "keys", "q": "quit"})


def _get_row_key_labels(refresher: Refresher, row: Row) -> dict[str, str]:
    labels = {}
    if not refresher.is_in_history:
        labels = {key: action.verb for key, action in row.actions.items()}
        if refresher.data_source.find_agent(row.agent_id):
            labels["enter"] = "pane"
    if row.position:
        labels["enter"] = "rewind"
    if row.subject:
        labels["w"] = "why"
    return labels


def _format_key_labels(labels: Mapping[str, str]) -> list[Cell]:
    cells = []
    for key, label in labels.items():
        cells += [Cell(f" {key}", "bold cyan"), Cell(f" {label} ")]
    return cells
