"""A team at one position of its log, with all the data that its rows are built from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from teamlog.domain.events.base import CustomEvent, EventRecord
from teamlog.domain.json_types import JsonObject
from teamlog.domain.state.teams import Team
from teamlog.projections.views.approvals import PendingRequestsView
from teamlog.projections.views.changes import DivergenceView
from teamlog.projections.views.log import build_event_view
from teamlog.tools.formatting.log import format_event_fields
from teamlog.tools.formatting.routes import format_age
from teamlog.tools.formatting.terminal import format_local_time
from teamlog.tools.top.view_model import Cell, Row, create_cell

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import AgentUsage

# An event whose name contains one of these is shown in red.
_ALERT_NAME_PARTS = (
    "uncertain",
    "failed",
    "blocked",
    "died",
    "dead",
    "stalled",
    "lost",
    "approval.req",
)
_SUBJECT_FIELDS = ("message_id", "route_id", "agent_id")
_IDENTIFIER_FIELDS = ("message_id", "request_id", "birth", "session_id", "transcript")


class EventSummary(NamedTuple):
    """The cached part of an event. It never holds the whole body."""

    timestamp: str
    excerpt: str
    row: Row


def summarize_event(record: EventRecord) -> EventSummary:
    event: JsonObject = dict(build_event_view(record))
    name = event["event"]
    subject = None
    agent_id = None
    if not isinstance(record.event, CustomEvent):
        subject = next((event[field] for field in _SUBJECT_FIELDS if event.get(field)), None)
        agent_id = event.pop("agent_id", None) or event.pop("recipient", None) or event.get("owner")
        # The panel truncates each line, so the least informative fields move to the end.
        for field in _IDENTIFIER_FIELDS:
            if field in event:
                event[field] = event.pop(field)
    is_alert = any(part in name for part in _ALERT_NAME_PARTS)
    cells = (
        Cell(str(record.position), "dim"),
        Cell(format_local_time(record.ts)[11:19], "dim"),
        create_cell(name, "red" if is_alert else "cyan"),
        create_cell(agent_id, "bold"),
        create_cell(format_event_fields(event, False)),
    )
    row = Row(
        key=str(record.position),
        cells=cells,
        agent_id=agent_id,
        subject=subject,
        position=record.position,
    )
    excerpt = create_cell(event.get("content")).text
    return EventSummary(timestamp=record.ts, excerpt=excerpt, row=row)


@dataclass(frozen=True)
class TeamSnapshot:
    """The input of each section builder."""

    team: Team
    now: str
    get_event_summary: Callable[[int], EventSummary]  # by position
    requests: PendingRequestsView
    usage: Mapping[str, AgentUsage]  # by agent id
    divergence: Mapping[str, DivergenceView]  # by agent id

    def format_age(self, start: str | int, end: str | None = None) -> Cell:
        """Format the time from `start`, a timestamp or a position, to `end` or `now`."""
        timestamp = self.get_event_summary(start).timestamp if isinstance(start, int) else start
        return Cell(format_age(timestamp, end or self.now).rjust(3), "dim")
