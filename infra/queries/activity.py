"""When each agent worked, and when it waited at a usage limit or a dialog."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from teamlog.domain.events.agents import (
    AgentBlocked,
    AgentBusy,
    AgentDied,
    AgentEvent,
    AgentIdle,
    AgentStopped,
    LaunchRequested,
)
from teamlog.domain.events.base import Event
from teamlog.domain.events.tasks import AgentRateLimited
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log.stream import Stream

Activity = Literal["working", "rate_limited", "blocked"]

# The activity that each event begins. Each ends the previous one.
_ACTIVITY_BY_EVENT_TYPE: dict[type[Event], Activity | None] = {
    AgentBusy: "working",
    AgentRateLimited: "rate_limited",
    AgentBlocked: "blocked",
    AgentIdle: None,
    AgentDied: None,
    AgentStopped: None,
    LaunchRequested: None,
}
_EVENT_NAMES = [event_type.wire_name for event_type in _ACTIVITY_BY_EVENT_TYPE]
_ACTIVITY_BY_STATUS: dict[str, Activity] = {
    "busy": "working",
    "rate_limited": "rate_limited",
    "blocked": "blocked",
}


class Interval(NamedTuple):
    """A period of one activity, between two timestamps."""

    agent_id: str
    activity: Activity
    start: str
    end: str

    @property
    def duration_s(self) -> float:
        duration = datetime.fromisoformat(self.end) - datetime.fromisoformat(self.start)
        return max(0.0, duration.total_seconds())


def iterate_intervals(stream: Stream, since: str, until: str) -> Iterator[Interval]:
    """Yield the intervals of all agents, clipped to the range from `since` to `until`."""
    open_intervals: dict[str, tuple[Activity | None, str]] = {}  # by agent id
    query = EventQuery(types=_EVENT_NAMES, since=since, until=until)
    for record in find_records(stream, query, limit=None):
        if not isinstance(record.event, AgentEvent):  # an imported event can have the same name
            continue
        agent_id = record.event.agent_id
        if agent_id not in open_intervals:
            open_intervals[agent_id] = (_find_activity(stream, agent_id, since), since)
        activity, start = open_intervals[agent_id]
        if activity:
            yield Interval(agent_id, activity, start=start, end=record.ts)
        open_intervals[agent_id] = (_ACTIVITY_BY_EVENT_TYPE[type(record.event)], record.ts)
    for agent in (stream.team.leader, *stream.team.list_members()):
        if agent.id not in open_intervals:
            open_intervals[agent.id] = (_find_activity(stream, agent.id, since), since)
    for agent_id, (activity, start) in open_intervals.items():
        if activity:
            yield Interval(agent_id, activity, start=start, end=until)


def _find_activity(stream: Stream, agent_id: str, timestamp: str) -> Activity | None:
    """Return what the agent was doing at `timestamp`."""
    agent = stream.team.get_agent(agent_id)
    if not agent.changed_position or stream.get_record(agent.changed_position).ts < timestamp:
        return _ACTIVITY_BY_STATUS.get(agent.status)
    query = EventQuery(types=_EVENT_NAMES, agents=[agent_id], until=timestamp)
    for record in find_records(stream, query, limit=1):
        return _ACTIVITY_BY_EVENT_TYPE.get(type(record.event))
    return None
