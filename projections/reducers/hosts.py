"""Reducers of the team's hosts."""

from teamlog.domain.events.hosts import HostDisconnected, HostJoined, HostReconnected, HostRemoved
from teamlog.domain.state.hosts import Host
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.lifecycle import mark_agent_stopped
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(HostJoined)
def _apply_host_joined(team: Team, event: HostJoined, position: int, timestamp: str) -> None:
    team.hosts[event.name] = Host(
        name=event.name,
        workspace_key=event.key,
        directory=event.folder,
        directory_id=event.folder_id,
        trusted=event.trusted or team.is_directory_trusted(event.folder, event.folder_id),
        since=timestamp,
    )
    if event.folder not in team.host_directories:
        team.host_directories.append(event.folder)
    for agent in team.agents.values():
        agent.host = agent.host or team.default_host
    for account in team.chat.accounts.values():
        account.host = account.host or team.default_host


@register_reducer(HostDisconnected, HostReconnected)
def _apply_reachability_change(
    team: Team, event: HostDisconnected | HostReconnected, position: int, timestamp: str
) -> None:
    host = team.hosts[event.name]
    host.reachable = isinstance(event, HostReconnected)
    host.since = timestamp


@register_reducer(HostRemoved)
def _apply_host_removed(team: Team, event: HostRemoved, position: int, timestamp: str) -> None:
    lease = team.lease
    if lease.leader_pane and team.get_leader_pane_host(lease.leader_pane) == event.name:
        lease.former_panes = [*lease.former_panes, lease.leader_pane]
        lease.leader_pane = None
        lease.incident_id = None
        lease.candidates = {}
        mark_agent_stopped(team.leader)
    del team.hosts[event.name]
    for agent in team.agents.values():
        if agent.host == event.name:
            agent.host = team.default_host
            agent.session = None
            agent.worktree = None
            agent.process.pending_launch_ids = []
    for account in team.chat.accounts.values():
        if account.host == event.name:
            account.error = f"its host, {event.name}, was removed"
