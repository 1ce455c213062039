"""The reducer of agent events: each agent's definition, process, session and status."""

from teamlog.domain.events.agents import (
    AgentBlocked,
    AgentBusy,
    AgentClaimed,
    AgentCompacted,
    AgentDefined,
    AgentDied,
    AgentEvent,
    AgentIdle,
    AgentLaunched,
    AgentNoteUpdated,
    AgentRemoved,
    AgentStopped,
    ContextAdviceIssued,
    ContextWindowObserved,
    KeyChosen,
    LaunchRequested,
    SessionImported,
    SessionObserved,
    StartupRetriesExhausted,
    StartupRetryScheduled,
    TrustKeyChosen,
    TurnArmed,
    TurnClosed,
)
from teamlog.domain.events.handoffs import HandoffEvent
from teamlog.domain.events.tasks import AgentRateLimited
from teamlog.domain.routes import ledger
from teamlog.domain.state.agents import Agent, AgentStatus, Pane, Session
from teamlog.domain.state.messages import Inbox
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.handoffs import apply_handoff_event
from teamlog.projections.reducers.lifecycle import apply_lifecycle_event, mark_agent_stopped
from teamlog.projections.reducers.registry import register_reducer
from teamlog.projections.reducers.routes import end_turn
from teamlog.projections.reducers.tasks import TaskEvent, apply_task_event


@register_reducer(AgentEvent)
def apply_agent_event(team: Team, event: AgentEvent, position: int, timestamp: str) -> None:
    """Apply `event` to its agent, which an `AgentDefined` creates if necessary."""
    if isinstance(event, AgentDefined):
        _define_agent(team, event, position, timestamp)
    agent = team.get_agent(event.agent_id)
    agent.changed_position = position
    pane = agent.pane
    previous_status = agent.status
    match event:
        case AgentIdle() if pane:
            _mark_agent_ready(agent, pane, "idle")
        case AgentBusy() if pane:
            _mark_agent_ready(agent, pane, "busy")
            agent.active_at = timestamp
            agent.obstacle = None  # it is also stored when a silent agent has output again
        case AgentRateLimited() if pane:
            _mark_agent_ready(agent, pane, "rate_limited")
            agent.rate_limited_until = event.until
        case AgentBlocked():
            agent.status = "blocked"
            agent.reason = event.reason
        case LaunchRequested():
            _request_launch(team, agent, event)
        case AgentLaunched():
            _record_launch(team, agent, event)
        case SessionObserved() if agent.session and agent.session.id == event.session_id:
            agent.session.transcript = event.transcript
        case SessionObserved() if agent.session:
            _replace_session(team, agent, agent.session, event)
        case AgentDied():
            _record_death(agent, event)
        case TurnClosed():
            end_turn(team, agent, event, position)
            agent.active_at = timestamp
            if pane:
                pane.key_count = 0
            if event.ending in ("final", "empty"):
                agent.process.crash_count = 0
        case KeyChosen() if pane:
            _record_key(agent, pane, event, position)
        case AgentCompacted():
            agent.context.is_lost = True
        case ContextWindowObserved():
            agent.context.window_tokens = event.tokens
        case ContextAdviceIssued() if agent.session:
            agent.session.last_advice = event.advice
        case AgentNoteUpdated():
            agent.note = event.note
        case SessionImported():
            _import_session(agent, event)
        case AgentStopped() if event.birth in agent.process.pending_launch_ids:
            agent.process.pending_launch_ids.remove(event.birth)
        case AgentStopped():
            agent.pane = None
        case TurnArmed():
            agent.first_send_at = agent.first_send_at or timestamp
        case AgentRemoved():
            agent.removed = True
            agent.added_rules = []
            agent.spawn.is_pending = False
            agent.spawn.reserved_by = None
            mark_agent_stopped(agent)
        case TrustKeyChosen() if pane:
            pane.handled_options.append(event.selected)
            pane.key = event.key
            pane.key_position = position
        case StartupRetryScheduled() if pane:
            pane.startup_attempt = event.attempt
            pane.handled_options = []
        case StartupRetriesExhausted() if pane:
            pane.startup_exhausted = True
        case AgentClaimed():
            _claim_name(team, agent, event, timestamp)
        case HandoffEvent():
            apply_handoff_event(agent, event, position)
        case _ if isinstance(event, TaskEvent):
            apply_task_event(team, agent, event)
        case _:
            apply_lifecycle_event(agent, event)
    if agent.status != previous_status:
        agent.obstacle = None


def _define_agent(team: Team, event: AgentDefined, position: int, timestamp: str) -> None:
    name = event.agent_id
    if name not in team.agents:
        team.agents[name] = Agent(
            id=name,
            provider=event.provider,
            role=event.role,
            model=None,
            defined_position=0,
            changed_position=0,
        )
    agent = team.agents[name]
    agent.provider = event.provider
    agent.role = event.role
    agent.model = event.model
    agent.daily_token_budget = event.daily_token_budget
    agent.defined_position = position
    agent.removed = False
    agent.spawned = event.spawned
    agent.active_at = agent.active_at or timestamp
    if not (agent.pane or agent.process.pending_launch_ids or agent.session):
        agent.host = event.host if event.host in team.hosts else team.default_host
    if not event.spawned:
        agent.spawn.launch_id = None
        agent.spawn.is_pending = False
        agent.spawn.parent = None
        agent.spawn.reserved_by = None
        agent.spawn.spawner = None
        agent.spawn.depth = 0
    team.inboxes.setdefault(name, Inbox())


def _claim_name(team: Team, agent: Agent, claim: AgentClaimed, timestamp: str) -> None:
    """Reset the state that `agent` would otherwise inherit from the name's previous holder."""
    _record_lineage(team, claim)
    agent.spawn.launch_id = claim.birth
    agent.spawn.is_pending = True
    agent.spawn.parent = claim.parent
    agent.spawn.reserved_by = claim.reserved_by
    agent.active_at = timestamp
    agent.session = None
    agent.note = None
    agent.first_send_at = None
    agent.notices = []
    agent.unfinished_route_ids = []
    agent.context.window_tokens = None
    team.usage.day_tokens_by_agent.pop(agent.id, None)
    team.usage.raise_by_agent.pop(agent.id, None)


def _record_lineage(team: Team, claim: AgentClaimed) -> None:
    spawner = team.agents.get(claim.spawned_by or "")
    worker = team.agents[claim.agent_id]
    worker.spawn.depth = spawner.spawn.depth + 1 if spawner else 0
    worker.spawn.spawner = spawner.id if spawner else None
    worker.chain_length = 0
    for agent in team.agents.values():
        if agent.spawn.parent == claim.agent_id:  # a child of the name's previous holder
            agent.spawn.parent = None
        if agent.spawn.spawner == claim.agent_id:
            agent.spawn.spawner = None


def _mark_agent_ready(agent: Agent, pane: Pane, status: AgentStatus) -> None:
    agent.status = status
    agent.reason = None
    pane.ready = True


def _request_launch(team: Team, agent: Agent, event: LaunchRequested) -> None:
    start_request = agent.process.start_request
    if not (start_request and start_request.reason):
        agent.process.crash_count = 0
    agent.process.has_outdated_rules = False
    agent.launch = event
    agent.status = "starting"
    agent.reason = None
    agent.process.last_exit_reason = None
    agent.process.start_request = None
    agent.worktree = event.worktree or agent.worktree
    agent.host = event.host or team.default_host
    agent.process.pending_launch_ids.append(event.birth)
    if not event.resume:
        agent.context.window_tokens = None


def _record_launch(team: Team, agent: Agent, event: AgentLaunched) -> None:
    agent.process.pending_launch_ids = [
        launch_id for launch_id in agent.process.pending_launch_ids if launch_id != event.birth
    ]
    leader_pane = team.lease.leader_pane if agent is team.leader else None
    agent.pane = Pane(
        id=event.pane_id, pid=event.pid, launch_id=event.birth, leader_pane=leader_pane
    )
    launch = agent.launch
    if not launch or not agent.is_running:
        return
    if not launch.resume:
        if leader_pane and agent.session and agent.session.transcript:
            agent.previous_session = agent.session
        agent.session = Session(
            provider=launch.provider,
            id=launch.session_id,
            transcript=launch.transcript,
            directory=launch.directory,
            fork_of=launch.fork_of,
        )
    agent.context.is_lost = True
    if not leader_pane:  # a worker is reminded of each unanswered route that it has received
        for route in ledger.iter_assigned_routes(team, agent.id):
            if route.delivered_count and route.id not in agent.unfinished_route_ids:
                agent.unfinished_route_ids.append(route.id)


def _replace_session(team: Team, agent: Agent, previous: Session, event: SessionObserved) -> None:
    """Start a new session. If `previous` has no id, `event` only names it."""
    if previous.id is not None:
        agent.context.is_lost = True
        agent.previous_session = None
    if previous.id:  # the operator has cleared the agent's context
        agent.spawn.reserved_by = None
    agent.session = Session(
        provider=previous.provider,
        id=event.session_id,
        transcript=event.transcript,
        directory=previous.directory,
        fork_of=None if previous.id else previous.fork_of,
    )
    for message in team.inboxes[agent.id].in_flight.values():
        message.transcript_offset = 0
    for turn in agent.turns.values():
        turn.transcript_offset = 0
    if agent.pane and agent.pane.transcript_offset:
        agent.pane.transcript_offset = 0


def _import_session(agent: Agent, event: SessionImported) -> None:
    agent.session = Session(
        provider=agent.provider,
        id=event.session_id,
        transcript=event.transcript,
        first_send_at=event.first_send_at,
    )
    agent.first_send_at = event.first_send_at


def _record_death(agent: Agent, event: AgentDied) -> None:
    """Mark `agent` as dead, unless `event` concerns a launch other than the current one."""
    current_launch_id = agent.launch.birth if agent.launch else ""
    if event.birth != current_launch_id:
        return
    agent.launch = None
    agent.process.start_request = None
    agent.status = "dead"
    agent.reason = event.reason
    agent.process.last_exit_reason = event.reason
    agent.process.server_lost = event.server_lost


def _record_key(agent: Agent, pane: Pane, event: KeyChosen, position: int) -> None:
    pane.key = event.key
    pane.key_position = position
    pane.key_count += 1
    if event.key == "Interrupt":
        pane.restored_prompt_id = event.message_id
        if interrupted_turn := agent.turns.get(event.message_id):
            interrupted_turn.interrupt = "done"
