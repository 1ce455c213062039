"""Joining and removing hosts, and tracking their reachability.

Only the host on which a pane runs can observe the state of that pane.
"""

from collections.abc import Container, Iterator

from teamlog.domain import names
from teamlog.domain.agents import spawning, stopping
from teamlog.domain.delivery import evidence
from teamlog.domain.errors import (
    AuthorizationError,
    StateError,
    ValidationError,
    create_argument_error,
)
from teamlog.domain.events.agents import AgentRemoved, AgentStopped
from teamlog.domain.events.base import Event
from teamlog.domain.events.hosts import HostDisconnected, HostJoined, HostReconnected, HostRemoved
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes import receipts, timeouts
from teamlog.domain.state.agents import Agent
from teamlog.domain.state.teams import Team


def resolve_host_name(team: Team, name: str) -> str:
    """Return the canonical spelling of `name`. Raise `ValidationError` if it is no host."""
    normalized_name = names.normalize_name(name.strip())
    if normalized_name in team.hosts:
        return normalized_name
    hint = names.format_suggestion(name, team.hosts)
    raise ValidationError(
        reason="unknown_host",
        message=f"The team has no host named {name[:64]!r}.{hint}",
        action="teamlog hosts",
        hosts=list(team.hosts),
    )


def require_joined_host(team: Team, workspace_key: str) -> None:
    """Raise `StateError` unless the workspace `workspace_key` is a host of `team`."""
    if team.find_host_by_key(workspace_key) is None:
        raise StateError(
            reason="not_joined", message="This host has not joined the team.", action="teamlog join"
        )


def require_reachable_host(team: Team, name: str) -> None:
    """Raise `StateError` unless the host `name` is reachable."""
    if not team.is_host_reachable(name):
        raise create_unreachable_error(name)


def create_unreachable_error(name: str) -> StateError:
    return StateError(
        reason="host_unreachable",
        message=f"The host {name} cannot be reached.",
        action="teamlog hosts",
    )


def join_host(team: Team, request: HostJoined, is_name_explicit: bool) -> list[Event]:
    """Validate `request`, and return the event that adds the host, or none if it is up to date.

    A host that joins again keeps its name. `is_name_explicit` is whether the operator chose
    `request.name`; if so, a name that differs from the present one is an error.
    """
    if name_error := names.find_name_error(request.name):
        raise create_argument_error(f"name: {name_error}")
    current_name = team.find_host_by_key(request.key)
    if current_name and is_name_explicit and current_name != request.name:
        raise StateError(
            reason="already_joined",
            message=f"This host has joined as {current_name}, and keeps that name.",
            action="Leave out --name.",
        )
    if not current_name and request.name in team.hosts:
        raise StateError(
            reason="name_taken",
            message=f"Another machine has joined as {request.name}.",
            action="Choose another --name. "
            f"If that one is gone: teamlog hosts remove {request.name}",
        )
    if current_name and team.is_directory_trusted(request.folder, request.folder_id):
        return []
    if not request.trusted:
        raise AuthorizationError(
            reason="consent_required",
            message="Whoever can write to the team's database will be able to run agents in "
            f"{request.folder}.",
            action="teamlog join --yes",
            grants=[],
        )
    return [
        HostJoined(
            name=current_name or request.name,
            key=request.key,
            folder=request.folder,
            folder_id=request.folder_id,
            trusted=True,
        )
    ]


def remove_host(history: TeamHistory, name: str, caller: str) -> Iterator[Event]:
    """Remove the host `name` and its agents. Raise `StateError` if it is the only host."""
    if len(history.team.hosts) == 1:
        raise StateError(
            reason="last_host",
            message=f"{name} is the team's only host.",
            action="teamlog shutdown",
        )
    return _remove_host_and_agents(history, name, caller)


def _remove_host_and_agents(history: TeamHistory, name: str, caller: str) -> Iterator[Event]:
    team = history.team
    if team.leader.pane and team.get_agent_host(team.leader) == name:
        yield from _abandon_pane(history, team.leader)
    for agent in team.agents.values():
        if agent.host == name:
            yield from _abandon_pane(history, agent)
    leaving_agents = [agent for agent in team.agents.values() if _get_target_host(agent) == name]
    for agent in leaving_agents:
        if not agent.removed:
            yield from spawning.remove_agent(team, agent, AgentRemoved(agent_id=agent.id), caller)
    yield HostRemoved(name=name)
    for agent in leaving_agents:
        if not agent.pane:
            yield from receipts.reroute_receipts(history, agent.id)
            yield from evidence.defer_or_fail_messages(team, agent)
            yield from timeouts.fail_routes_of_dead_agent(history, agent)


def _get_target_host(agent: Agent) -> str:
    """Return the host that has been asked to start `agent`, or else its present host."""
    return agent.process.start_request.host if agent.process.start_request else agent.host


def _abandon_pane(history: TeamHistory, agent: Agent) -> Iterator[Event]:
    """Record an unobservable pane as stopped. Its in-flight messages become uncertain."""
    if agent.pane:
        stopped = AgentStopped(agent_id=agent.id, birth=agent.pane.launch_id)
        yield from stopping.settle_agent_exit(history, agent, lambda _: False, "", stopped)


def update_reachability(
    history: TeamHistory, absent_keys: Container[str], present_keys: Container[str]
) -> Iterator[Event]:
    """Log which hosts were lost or are reachable again, by their workspace keys.

    A host that is in neither container has been absent only briefly, and keeps its status.
    """
    team = history.team
    for host in team.hosts.values():
        if host.reachable:
            if host.workspace_key in absent_keys:
                yield HostDisconnected(name=host.name)
        elif host.workspace_key in present_keys:
            yield HostReconnected(name=host.name)
    if _is_takeover_blocked(team):
        yield from _abandon_pane(history, team.leader)


def _is_takeover_blocked(team: Team) -> bool:
    """Return whether a new leader waits for an unreachable host to release the former's pane."""
    leader = team.leader
    new_leader_pane = team.lease.leader_pane
    is_changing_pane = leader.pane and leader.launch and not leader.is_running
    if not is_changing_pane or not new_leader_pane:
        return False
    return team.is_agent_unreachable(leader) and team.is_host_reachable(
        team.get_leader_pane_host(new_leader_pane)
    )


def relocate_path(team: Team, path: str, directory: str) -> str:
    """Translate `path` from any host's workspace to the workspace at `directory`.

    A path that is in no workspace is returned unchanged.
    """
    matching_roots = [root for root in team.host_directories if path.startswith(f"{root}/")]
    longest_root = max(matching_roots, key=len, default=None)
    if not longest_root:
        return path
    return directory + path.removeprefix(longest_root)


def convert_to_stored_path(team: Team, path: str) -> str:
    """Translate `path` to the first host's workspace, so that every host stores the same path."""
    if not team.host_directories:
        return path
    return relocate_path(team, path, team.host_directories[0])
