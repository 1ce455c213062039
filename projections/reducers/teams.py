"""Reducers of the team's start, trust, stop and import."""

from teamlog.domain.events.teams import TeamImported, TeamStarted, TeamStopped, TeamTrusted
from teamlog.domain.state.agents import Pane
from teamlog.domain.state.chat import Chat
from teamlog.domain.state.leadership import Lease
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.lifecycle import mark_agent_stopped
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(TeamStarted)
def _apply_team_started(team: Team, event: TeamStarted, position: int, timestamp: str) -> None:
    team.settings = event
    team.running = True


@register_reducer(TeamTrusted)
def _apply_team_trusted(team: Team, event: TeamTrusted, position: int, timestamp: str) -> None:
    """Record the trust, and reset the startup state of each agent that is not yet ready."""
    team.trust = event
    for host in team.hosts.values():
        host.trusted = team.is_directory_trusted(host.directory, host.directory_id)
    for agent in team.agents.values():
        if agent.pane and not agent.pane.ready and agent.is_running:
            agent.pane = Pane(id=agent.pane.id, pid=agent.pane.pid, launch_id=agent.pane.launch_id)
            agent.status = "starting"
            agent.reason = None


@register_reducer(TeamStopped)
def _apply_team_stopped(team: Team, event: TeamStopped, position: int, timestamp: str) -> None:
    team.running = False
    for agent in team.agents.values():
        mark_agent_stopped(agent)


@register_reducer(TeamImported)
def _apply_team_imported(team: Team, event: TeamImported, position: int, timestamp: str) -> None:
    """Discard the state that is valid only in the workspace that the log came from."""
    team.running = False
    team.trust = None
    team.imported_position = position
    team.merge_queue.landings = []
    team.approvals = {}
    team.chat = Chat()
    team.hosts = {}
    team.host_directories = []
    team.lease = Lease(owner=team.lease.owner, logged_epoch=team.lease.epoch)
    for schedule in team.work.schedules.values():
        schedule.paused = True
        schedule.is_run_requested = False
    for agent in (team.leader, *team.agents.values()):
        mark_agent_stopped(agent)
        agent.pane = None
        agent.context.handoff = None
        agent.worktree = None
        agent.added_rules = []
        agent.previous_session = None
        agent.process.pending_launch_ids = []
        agent.host = ""
