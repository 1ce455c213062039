"""Replies to the commands that create, start, stop and inspect a team."""

from typing import NotRequired, TypedDict

from teamlog.domain.json_types import JsonObject
from teamlog.domain.replies import Reply, SummaryReply
from teamlog.projections.replies.agents import ChangeReport
from teamlog.projections.views.team_agent_compat import CompatibleStatusView
from teamlog.projections.views.teams import AgentView, TeamView


class CoordinatorStatus(TypedDict):
    ok: bool
    pid: int | None
    status: str
    log: NotRequired[str]  # absent from the reply to `shutdown`


class InitReply(SummaryReply):
    team_dir: str
    agents: dict[str, str]  # the provider, by agent id


class StartedAgentView(AgentView):
    resumed: bool


class WorkerReadiness(TypedDict):
    state: str


class StartTeamReply(ChangeReport, SummaryReply):
    """The reply to `quick-start` and `restart`."""

    status: str
    team: str
    session_name: str | None
    agents: dict[str, StartedAgentView]
    leader_receiver: JsonObject | None
    tmux_socket: str
    team_dir: str
    dry_run: bool
    worker_readiness: WorkerReadiness
    coordinator: CoordinatorStatus
    next_actions: list[str]
    coordinator_started: NotRequired[bool]  # only in the reply to `restart`
    grants: NotRequired[list[str]]  # only with the reason `consent_required`


class ShutdownReply(Reply):
    team: str
    session_name: str
    session_killed: bool
    keep_logs: bool
    hosts_unreachable: list[str]
    waiting: int
    teams_remaining: list[str]
    coordinator: CoordinatorStatus


class EmergencyShutdownReply(Reply):
    """The reply to `shutdown` if the CLI stopped the agents without the log."""

    status: str
    logged: bool
    waiting: int
    stopped: list[str]
    hosts_unreachable: list[str]


class BriefStatusReply(TeamView, Reply):
    """The reply to `status` with the argument `brief`."""


class EventHeader(TypedDict):
    position: int
    event: str
    ts: str


class StatusReply(BriefStatusReply, CompatibleStatusView):
    digest: str
    workspace: str
    log: str
    projections: str
    tmux_socket: str
    coordinator: CoordinatorStatus
    last_events: list[EventHeader]


class TeamSummary(TypedDict):
    workspace: str
    team: str | None
    status: str
    agents: dict[str, str]  # the status, by agent id
    action: str | None
    error: NotRequired[str]  # only with the status `unreadable`
    # With any other status:
    name: NotRequired[str]
    open_routes: NotRequired[int]
    leader_receiver: NotRequired[JsonObject | None]


class TeamListReply(Reply):
    teams: list[TeamSummary]


class RelinkReply(SummaryReply):
    log: str


class DemoReply(Reply):
    # Only if `ok` is true:
    sent: NotRequired[int]
    taken: NotRequired[int]
    events: NotRequired[int]
