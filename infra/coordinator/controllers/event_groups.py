"""The events that affect agents' panes, grouped by which controllers they wake."""

from teamlog.domain.events.agents import (
    AgentDefined,
    AgentDied,
    AgentRemoved,
    AgentStartRequested,
    AgentStopped,
    AgentStopRequested,
    AgentSuspended,
    LaunchRequested,
)
from teamlog.domain.events.approvals import ApprovalDecided
from teamlog.domain.events.base import Event
from teamlog.domain.events.changes import ChangesRecorded, CheckFinished
from teamlog.domain.events.handoffs import HandoffEvent
from teamlog.domain.events.hosts import HostEvent
from teamlog.domain.events.jobs import JobClosed, NodeEnded
from teamlog.domain.events.leadership import LeaderBinding
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageCanceled,
    MessageRequeued,
    MessageUncertain,
)
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.events.teams import TeamStopped, TeamTrusted
from teamlog.domain.state.agents import LEADER

_LIFECYCLE_EVENTS = (
    LaunchRequested,
    AgentRemoved,
    AgentStopRequested,
    AgentSuspended,
    AgentStartRequested,
)
_AGENT_EVENTS = (*_LIFECYCLE_EVENTS, HandoffEvent, ApprovalDecided, ChangesRecorded)
_INBOX_EVENTS = (MessageAccepted, MessageRequeued, MessageUncertain, MessageCanceled)

# These affect every agent of the team.
TEAM_WIDE_EVENTS = (TeamStopped, TeamTrusted, HostEvent)
# These can change which host runs an agent.
PLACEMENT_EVENTS = (
    *_LIFECYCLE_EVENTS,
    *TEAM_WIDE_EVENTS,
    AgentDefined,
    AgentStopped,
    AgentDied,
    LeaderBinding,
)
# After one of these, an ephemeral agent may no longer be needed.
WORK_ENDED_EVENTS = (RouteAnswered, NodeEnded, JobClosed)


def find_affected_agent_id(event: Event) -> str | None:
    """Return the one agent whose controller must act on `event`, whichever host stored it."""
    if isinstance(event, _INBOX_EVENTS):
        return event.recipient
    if isinstance(event, RouteAnswered) and event.status == "canceled":
        return event.owner
    if isinstance(event, CheckFinished):
        return event.owner
    if isinstance(event, _AGENT_EVENTS):
        return event.agent_id
    if isinstance(event, LeaderBinding):
        return LEADER
    return None
