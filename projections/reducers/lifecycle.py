"""Reducers of agents' start and stop requests, suspension, added rules and notices."""

from teamlog.domain import limits
from teamlog.domain.events.agents import (
    AgentEvent,
    AgentRulesChanged,
    AgentSpawnCompleted,
    AgentStartRequested,
    AgentStopRequested,
    AgentSuspended,
    NoticePosted,
    WorktreeReleased,
)
from teamlog.domain.state.agents import CRASH_REASON, Agent
from teamlog.domain.state.messages import Message
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer


def apply_lifecycle_event(agent: Agent, event: AgentEvent) -> None:
    match event:
        case AgentStartRequested():
            agent.launch = None
            agent.process.start_request = event
            agent.status = "starting"
            agent.reason = None
            agent.process.last_exit_reason = None
            if event.reason == CRASH_REASON:
                agent.process.crash_count += 1
        case AgentRulesChanged():
            agent.added_rules = list(event.rules)
            if event.needs_restart:
                agent.process.has_outdated_rules = True
        case AgentSpawnCompleted():
            agent.spawn.is_pending = False
        case AgentStopRequested():
            mark_agent_stopped(agent)
        case AgentSuspended():
            mark_agent_stopped(agent)
            agent.status = "sleeping"
        case WorktreeReleased():  # the agent's role file may have been restored in the meantime
            agent.worktree = agent.launch.worktree if agent.launch else None


def mark_agent_stopped(agent: Agent) -> None:
    """Record that `agent` should have no process. Its pane remains until `AgentStopped`."""
    agent.launch = None
    agent.process.start_request = None
    agent.status = "stopped"
    agent.reason = None


@register_reducer(NoticePosted)
def _apply_notice_posted(team: Team, event: NoticePosted, position: int, timestamp: str) -> None:
    for name in event.readers:
        reader = team.get_agent(name)
        reader.notices = [*reader.notices, (position, event.text)][-limits.MAX_NOTICES :]


def clear_delivered_attachments(agent: Agent, message: Message) -> None:
    """Discard the notices and the withheld final text that were delivered with `message`."""
    if agent.notices and message.note and message.paste_started_position:
        agent.notices = [
            (position, text)
            for position, text in agent.notices
            if position > message.paste_started_position
        ]
    if agent.context.handoff and message.kind == "handoff":
        agent.context.handoff.withheld_positions.pop(message.route_id or "", None)
