"""Renders a team's history as a self-contained HTML page.

Each agent has a lane, and each message is an arrow between two lanes.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from importlib.resources import files
from string import Template

from teamlog.domain import text
from teamlog.domain.events.agents import AgentDied, AgentEvent, AgentRemoved
from teamlog.domain.events.base import CustomEvent, Event, EventRecord, get_event_name
from teamlog.domain.events.leadership import (
    EpochAdvanced,
    LeaderBinding,
    OwnerImported,
    RebindApplied,
    ReceiverAttached,
)
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteReport
from teamlog.domain.events.teams import TeamImported, TeamStarted, TeamStopped
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.times import format_timestamp
from teamlog.infra.log import search
from teamlog.infra.log.search import EventQuery
from teamlog.infra.log.stream import Stream
from teamlog.infra.queries import activity
from teamlog.infra.queries.summary import build_summary
from teamlog.projections.replies.summary import SummaryReport
from teamlog.tools.formatting.summary import format_period
from teamlog.tools.formatting.terminal import join_nonempty
from teamlog.tools.html_summary import escape_html, render_summary

_MAX_BODY_CHARACTERS = 4000
_RENDERED_EVENT_TYPES = (
    MessageAccepted,
    AgentDied,
    AgentRemoved,
    TeamStarted,
    TeamStopped,
    TeamImported,
    EpochAdvanced,
    RebindApplied,
    ReceiverAttached,
    OwnerImported,
)


def render_page(stream: Stream, query: EventQuery, limit: int) -> tuple[str, int]:
    """Return the page for the newest `limit` events in the range of `query`, and their count."""
    team = stream.team
    query = replace(query, types=[event_type.wire_name for event_type in _RENDERED_EVENT_TYPES])
    matches = [
        _truncate_content(record) for record in search.find_records(stream, query, limit + 1)
    ]
    records = matches[-limit:]
    lanes = _list_lanes(stream, records)
    message_count = sum(1 for record in records if isinstance(record.event, MessageAccepted))
    summary = f"{message_count:,} messages, of a log of {team.version:,} events. Times are UTC."
    if len(matches) > limit:
        summary += " Earlier ones are left out."
    report = _build_report(stream, query, first_record=records[0] if len(matches) > limit else None)
    intervals = activity.iterate_intervals(stream, report["since"], report["until"])
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.substitute(
        title=escape_html(team.settings.name if team.settings else team.id),
        period=escape_html(format_period(report)),
        overview=render_summary(report, intervals),
        summary=summary,
        lane_count=len(lanes),
        lanes="".join(f"<b>{escape_html(name)}</b>" for name in lanes),
        rows="\n".join(_render_rows(stream, records, lanes)),
    )
    return page, len(records)


def _build_report(
    stream: Stream, query: EventQuery, first_record: EventRecord | None
) -> SummaryReport:
    """Summarize the page's period, which starts at `first_record` if the page is truncated."""
    now = format_timestamp(datetime.now(UTC))
    if not stream.team.version:
        return build_summary(stream, since=now, until=now, now=now)
    first_timestamp = first_record.ts if first_record else stream.get_record(1).ts
    last_timestamp = stream.get_record(stream.team.version).ts
    since = search.convert_to_timestamp(stream, query.since or first_timestamp)
    until = search.convert_to_timestamp(stream, query.until or last_timestamp)
    return build_summary(stream, max(since, first_timestamp), min(until, last_timestamp), now)


def _truncate_content(record: EventRecord) -> EventRecord:
    event = record.event
    if not isinstance(event, MessageAccepted):
        return record
    content = text.truncate_text(event.content, _MAX_BODY_CHARACTERS)
    return record._replace(event=replace(event, content=content))


def _list_lanes(stream: Stream, records: list[EventRecord]) -> list[str]:
    """Return the operator, the team's members and every name in `records`, in display order."""
    team = stream.team
    participants = {OPERATOR, *(agent.id for agent in team.list_members())}
    for record in records:
        if isinstance(record.event, MessageAccepted):
            participants.update(_get_endpoints(stream, record.event))
        if isinstance(record.event, AgentEvent):
            participants.add(record.event.agent_id)
    return [name for name in (OPERATOR, LEADER, *team.agents, COORDINATOR) if name in participants]


def _get_endpoints(stream: Stream, message: MessageAccepted) -> tuple[str, str]:
    """Return the arrow's source and target. A failure report starts at the agent that failed."""
    if message.told_at:
        return stream.get_event(message.told_at, RouteReport).owner, message.recipient
    return message.sender, message.recipient


def _render_rows(stream: Stream, records: list[EventRecord], lanes: list[str]) -> Iterator[str]:
    previous_date = None
    for record in records:
        if isinstance(record.event, MessageAccepted):
            content = _render_arrow(stream, record.event, lanes)
        else:
            content = _render_marker(record.event, lanes)
        if not content:
            continue
        date = record.ts[:10]
        if date != previous_date:
            yield f'<div class="row"><time><b>{escape_html(date)}</b></time></div>'
            previous_date = date
        time_of_day = escape_html(record.ts[11:23])
        time_element = f'<time title="position {record.position}">{time_of_day}</time>'
        yield f'<div class="row">{time_element}{content}</div>'


def _render_arrow(stream: Stream, message: MessageAccepted, lanes: list[str]) -> str:
    source, target = _get_endpoints(stream, message)
    source_index = lanes.index(source)
    target_index = lanes.index(target)
    delivery = stream.build_message_view(message.message_id)
    kind: str = message.kind
    body = message.content
    if message.told_at:
        report = stream.get_event(message.told_at, RouteReport)
        kind = report.status
        body = text.strip_markers(report.body)

    css_classes = [escape_html(kind), "back" if target_index < source_index else "forth"]
    label_parts = [message.route_id, kind]
    if delivery["status"] not in ("delivered", "stored"):
        css_classes.append("unsent")
        label_parts.append(f"({delivery['status']})")
    label = join_nonempty(" ", label_parts)
    status = join_nonempty(", ", [delivery["status"], delivery["evidence"], delivery["reason"]])

    # Each lane spans two columns, so its center is a grid line.
    start_line = 2 * min(source_index, target_index) + 3
    end_line = 2 * max(source_index, target_index) + 3
    if source_index == target_index:
        end_line += 1
    return (
        f'<details class="{" ".join(css_classes)}" style="grid-column: {start_line} / {end_line}">'
        f"<summary><span><i>{escape_html(label)}</i> "
        f"{escape_html(text.summarize_text(body))}</span></summary>"
        f"<pre><i>{escape_html(message.message_id)}: {escape_html(status)}</i>\n"
        f"{escape_html(message.content)}</pre>"
        "</details>"
    )


def _render_marker(event: Event, lanes: list[str]) -> str:
    """Return the element for an event that is not a message, or "" if it is not shown."""
    if isinstance(event, AgentDied | AgentRemoved):
        column = 2 * lanes.index(event.agent_id) + 2
        label = "died" if isinstance(event, AgentDied) else "left"
        return f'<p class="fate" style="grid-column: {column} / span 2"><span>{label}</span></p>'
    if isinstance(event, EpochAdvanced | CustomEvent | OwnerImported | LeaderBinding):
        description = _describe_leadership_change(event)
        return f'<p class="band owner">{escape_html(description)}</p>' if description else ""
    title = event.wire_name.replace(".", " ").capitalize()
    return f'<p class="band">{escape_html(title)}</p>'


def _describe_leadership_change(event: Event) -> str | None:
    """Return how `event` changes the epoch or the leader's pane, or None if it changes neither."""
    match event:
        case EpochAdvanced():
            return f"Epoch {event.owner_epoch}: pane {event.new_pane_id} leads ({event.reason})"
        case CustomEvent(fields={"owner_epoch": epoch, "new_pane_id": pane_id}):
            if get_event_name(event) == EpochAdvanced.wire_name:
                return f"Epoch {epoch}: pane {pane_id} leads (in team-agent)"
        case OwnerImported():
            return f"Epoch {event.team_owner['owner_epoch']}, as team-agent left it"
        case LeaderBinding():
            if event.leader_receiver.get("attached_at") != event.team_owner.get("claimed_at"):
                return f"The leader's mail goes to pane {event.leader_receiver.get('pane_id')}"
    return None
