"""Views of a team, its agents and its undelivered messages, for `status`."""

from itertools import chain
from typing import Literal, NotRequired, TypedDict

from teamlog.domain import names
from teamlog.domain.approvals import requests
from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.domain.json_types import JsonObject
from teamlog.domain.messages.reasons import (
    REASONS,
    explain_reason,
    format_reset_time,
    get_display_status,
    get_unreachable_reason,
)
from teamlog.domain.state.agents import CRASH_REASON, LEADER, Agent
from teamlog.domain.state.messages import Inbox, Message
from teamlog.domain.state.teams import Team
from teamlog.projections.views.changes import DivergenceView
from teamlog.projections.views.hosts import HostView, build_host_views

TeamState = Literal["running", "stopped", "dead"]

HALTED_STATUSES = ("blocked", "dead", "unknown")

_MAX_LISTED_IDS = 5
_REASON_BY_AGENT_STATUS = {
    "starting": "recipient_starting",
    "busy": "recipient_busy",
    "sleeping": "recipient_sleeping",
    "stopped": "recipient_stopped",
    "dead": "recipient_dead",
}


class QueuedMessageView(TypedDict):
    message_id: str
    route_id: str | None
    sender: str
    recipient: str
    status: str
    waiting_for: str
    detail: str
    action: str


class AgentView(TypedDict):
    agent_id: str
    role: str
    provider: str
    model: str | None
    host: str | None
    status: str
    reason: str | None
    detail: str | None
    action: str | None
    pane_id: str | None
    pid: int | None
    session_id: str | None
    transcript: str | None
    first_send_at: str | None
    note: str | None
    parent: str | None
    reserved_by: str | None
    directory: str | None
    branch: str | None
    rate_limited_until: str | None
    handoff: str | None
    serves: str | None
    transport: str | None  # that of its latest message
    owes: int
    waiting: int
    tokens: int  # of its logged turns
    git: NotRequired[DivergenceView]  # added by `teamlog status`, for a worktree on its host


class LeaderIncidentView(TypedDict):
    incident_id: str
    candidates: list[str]


class TeamView(TypedDict):
    team: str
    name: str | None
    session_name: str | None
    running: bool
    state: TeamState
    version: int
    team_owner: JsonObject | None
    leader_receiver: JsonObject | None
    owner_epoch: int
    leader: AgentView | None
    open_routes: int
    open_jobs: int
    open_merges: int
    target: str | None
    schedule_count: int
    hosts: list[HostView]
    leader_incident: LeaderIncidentView | None
    agents: dict[str, AgentView]
    queued_messages: list[QueuedMessageView]


def format_id_list(ids: list[str]) -> str:
    """Join the first `_MAX_LISTED_IDS` of `ids`, and count the others."""
    text = ", ".join(ids[:_MAX_LISTED_IDS])
    if len(ids) > _MAX_LISTED_IDS:
        text += f" and {len(ids) - _MAX_LISTED_IDS} more"
    return text


def get_lost_agents(team: Team) -> list[str]:
    """Return the names of the workers that died with their tmux server, as in a reboot."""
    return [
        agent.id
        for agent in team.list_members()
        if agent.status == "dead" and agent.process.server_lost
    ]


def get_team_state(team: Team) -> TeamState:
    if not team.running:
        return "stopped"
    if get_lost_agents(team) and not any(
        agent.launch or agent.process.start_request for agent in team.list_members()
    ):
        return "dead"
    return "running"


def describe_lost_agents(team: Team) -> str | None:
    if agent_ids := get_lost_agents(team):
        return f"The tmux server is gone, as after a reboot. Dead: {format_id_list(agent_ids)}."
    return None


def needs_action(reason: str) -> bool:
    """Return False if `reason` clears by itself, so that its action is only to check again."""
    return REASONS[reason][1] != REASONS["in_progress"][1]


def get_wait_reason(team: Team, message: Message) -> str:
    """Return the code of the reason that `message` is undelivered."""
    agent = team.get_agent(message.recipient)
    if message.status in ("accepted", "exposed") and (
        host_reason := get_unreachable_reason(team, agent)
    ):
        return host_reason
    if message.status == "exposed" and agent.status == "dead":
        return "leader_not_attached" if agent is team.leader else "recipient_dead"
    if message.status != "accepted":
        return message.reason or "in_progress"
    if agent is team.leader and not agent.launch:
        return "leader_not_attached"
    if agent.status == "blocked" and agent.reason:
        return agent.reason
    if agent.status == "rate_limited":
        return "rate_limited"
    next_message = team.inboxes[message.recipient].peek_next_message()
    if (
        agent.is_running
        and next_message
        and next_message.reason not in (None, "leader_not_attached")
    ):
        return str(next_message.reason)
    return _REASON_BY_AGENT_STATUS.get(agent.status, "in_progress")


def build_queued_message_view(team: Team, message: Message) -> QueuedMessageView:
    reason = get_wait_reason(team, message)
    detail, action = explain_reason(team, reason, message.recipient, message.id)
    return {
        "message_id": message.id,
        "route_id": message.route_id,
        "sender": message.sender,
        "recipient": message.recipient,
        "status": message.status,
        "waiting_for": reason,
        "detail": detail,
        "action": action,
    }


def describe_waiting_task(agent: Agent) -> str | None:
    """Describe what the agent's task waits for between two turns, other than a usage limit."""
    turn = agent.turn
    if not turn:
        return None
    if turn.served_route_id and turn.phase == "background":
        task_ids = ", ".join(agent.list_background_tasks(turn.served_route_id)) or "just ended"
        return f"{agent.id} awaits background work ({task_ids})"
    if turn.phase == "retrying":
        retry_time = format_reset_time(turn.due_at)
        return f"{agent.id} met a temporary API error, and tries again at {retry_time}"
    if turn.phase == "interrupted":
        return f"{agent.id} was interrupted in its pane, and awaits a correction"
    return None


def _explain_agent_status(team: Team, agent: Agent) -> tuple[str | None, str | None]:
    """Return the `detail` and the `action` of the agent's view."""
    if host_reason := get_unreachable_reason(team, agent):
        return explain_reason(team, host_reason, agent.id)
    for approval in requests.list_agent_approvals(team, agent.id):
        if not approval.choice:
            detail = f"{agent.id} asks to use {approval.tool} ({approval.id}), and needs a person"
            return detail, "teamlog approvals"
    if agent.status == "blocked" and agent.reason:
        return explain_reason(team, agent.reason, agent.id)
    if agent.status == "rate_limited":
        return explain_reason(team, "rate_limited", agent.id).cause, None
    if agent.obstacle and agent.is_silent:
        return agent.obstacle.detail, agent.obstacle.action
    start_request = agent.process.start_request
    if start_request and start_request.reason == CRASH_REASON:
        return f"{agent.id} crashed, and is resumed after {start_request.delay_s:g} s", None
    if agent.id in team.ledger.unverified.values() and not agent.is_working:
        return explain_reason(team, "verifying", agent.id).cause, None
    if agent.is_running and (description := describe_waiting_task(agent)):
        return description, None
    if agent is team.leader and not agent.launch:
        return explain_reason(team, "leader_not_attached", LEADER)
    if agent.status == "dead":
        action = explain_reason(team, "recipient_dead", agent.id).action
        if not agent.process.server_lost:
            action = f"teamlog peek {agent.id}, then {action}"
        return agent.reason, action
    return None, None


def build_agent_view(team: Team, agent: Agent) -> AgentView:
    detail, action = _explain_agent_status(team, agent)
    pane = agent.pane if agent.is_running else None
    session = agent.session
    return {
        "agent_id": agent.id,
        "role": agent.role,
        "provider": agent.provider,
        "model": agent.model,
        "host": team.get_agent_host(agent) or None,
        "status": get_display_status(team, agent),
        "reason": get_unreachable_reason(team, agent) or agent.reason,
        "detail": detail,
        "action": action,
        "pane_id": pane.id if pane else None,
        "pid": pane.pid if pane else None,
        "session_id": session.id if session else None,
        "transcript": session.transcript if session else None,
        "first_send_at": agent.first_send_at,
        "note": agent.note,
        "parent": agent.spawn.parent,
        "reserved_by": agent.spawn.reserved_by,
        "directory": (session.directory or ".") if session else None,
        "branch": get_worktree_branch(agent.worktree) if agent.worktree else None,
        "rate_limited_until": agent.rate_limited_until if agent.status == "rate_limited" else None,
        "handoff": agent.context.handoff.stage if agent.context.handoff else None,
        "serves": agent.turn.served_route_id if agent.turn and agent.is_working else None,
        "transport": pane.transport if pane else None,
        "owes": len(team.ledger.assigned.get(agent.id, ())),
        "waiting": len(team.inboxes[agent.id].waiting),
        "tokens": team.usage.tokens_by_agent.get(agent.id, 0),
    }


def build_team_view(
    team: Team, agent_name: str | None = None, include_messages: bool = True
) -> TeamView:
    """With `agent_name`, list only that agent and its messages."""
    if agent_name is None:
        agents = team.list_members()
        inboxes = list(team.inboxes.values()) if include_messages else []
    else:
        agent_id = names.resolve_name(team, agent_name, [LEADER])
        agents = [team.get_agent(agent_id)]
        inboxes = [team.inboxes[agent_id]]
    lease = team.lease
    state = get_team_state(team)
    incident: LeaderIncidentView | None = None
    if lease.incident_id:
        incident = {"incident_id": lease.incident_id, "candidates": list(lease.candidates.values())}
    return {
        "team": team.id,
        "name": team.settings.name if team.settings else None,
        "session_name": team.settings.session_name if team.settings else None,
        "running": state == "running",
        "state": state,
        "version": team.version,
        "team_owner": lease.owner,
        "leader_receiver": lease.receiver,
        "owner_epoch": lease.epoch,
        "leader": build_agent_view(team, team.leader) if lease.owner else None,
        "open_routes": sum(len(route_ids) for route_ids in team.ledger.assigned.values()),
        "open_jobs": len(team.work.jobs),
        "open_merges": len(team.merge_queue.merges),
        "target": team.settings.target if team.settings else None,
        "schedule_count": len(team.work.schedules),
        "hosts": build_host_views(team),
        "leader_incident": incident,
        "agents": {agent.id: build_agent_view(team, agent) for agent in agents},
        "queued_messages": [
            build_queued_message_view(team, message)
            for inbox in inboxes
            for message in _list_undelivered_messages(inbox)
        ],
    }


def _list_undelivered_messages(inbox: Inbox) -> list[Message]:
    messages = chain(inbox.in_flight.values(), inbox.held.values(), inbox.waiting.values())
    return [message for message in messages if message.status != "delivered"]
