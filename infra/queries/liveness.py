"""Corrects a reader's state for agents that died while no coordinator was running to log it."""

import socket
import subprocess
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDied
from teamlog.domain.state.agents import LEADER, Pane
from teamlog.domain.state.teams import Team
from teamlog.infra import supervisor
from teamlog.infra.log.stream import Stream
from teamlog.infra.tmux.server import build_tmux_command
from teamlog.infra.workspace import Workspace
from teamlog.projections.reducers.agents import apply_agent_event

_TMUX_TIMEOUT_S = 2
_PANE_FORMAT = "#{pane_id} #{pane_pid} #{@birth} #{pane_dead}"


class _ObservedStream(Stream):
    """A read-only view of `logged_stream` with another `team`. Its digest remains the log's."""

    def __init__(self, logged_stream: Stream, team: Team) -> None:
        self._logged_stream = logged_stream
        self.team = team

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logged_stream, name)

    def compute_digest(self) -> str:
        return self._logged_stream.compute_digest()


def observe_stream(workspace: Workspace, stream: Stream, is_log_stalled: bool = False) -> Stream:
    """Return `stream`, or a view of it in which the agents whose processes are gone are dead.

    Nothing is stored, and `stream` is not changed. `is_log_stalled` means that a coordinator may
    be running, but cannot store a death.
    """
    if not is_log_stalled and _may_have_coordinator(workspace):
        return stream
    deaths = _find_deaths(workspace, stream.team)
    if not deaths:
        return stream
    return _ObservedStream(stream, _apply_deaths(stream.team, deaths))


def list_running_teams(workspace: Workspace) -> list[str]:
    """Return the ids of the teams that run on this host.

    If the log cannot be read, return the paths of the tmux sockets that have live panes instead.
    """
    from teamlog.infra.log.repository import TeamRepository

    try:
        repository = TeamRepository(workspace, writable=False)
    except TeamlogError:
        return [path for path in workspace.list_tmux_sockets() if _list_live_panes(path)]
    teams = [stream.team for stream in repository.streams.values()]
    return [
        team.id
        for team in teams
        if team.running and team.find_host_by_key(workspace.key) is not None
    ]


def _find_deaths(workspace: Workspace, team: Team) -> list[AgentDied]:
    """Check only this host's agents: a pid from another host means nothing here."""
    host = team.find_host_by_key(workspace.key)
    panes = {
        agent.id: agent.pane
        for agent in (team.leader, *team.agents.values())
        if agent.pane and agent.is_running and team.get_agent_host(agent) == host
    }
    if not panes:
        return []
    deaths = []
    leader_pane = panes.pop(LEADER, None)
    if leader_pane and not _is_leader_alive(leader_pane):
        deaths.append(
            AgentDied(agent_id=LEADER, birth=leader_pane.launch_id, reason="its process is gone")
        )
    tmux_socket = workspace.get_tmux_socket_path(team.id)
    server_lost = not _may_be_listening(tmux_socket)
    live_panes = [] if server_lost else _list_live_panes(tmux_socket)
    if live_panes is None:
        return deaths
    reason = "its process and its tmux server are gone" if server_lost else "its process is gone"
    for agent_id, pane in panes.items():
        is_listed = f"{pane.id} {pane.pid} {pane.launch_id}" in live_panes
        if not is_listed and not _is_worker_alive(workspace, pane):
            deaths.append(
                AgentDied(
                    agent_id=agent_id, birth=pane.launch_id, reason=reason, server_lost=server_lost
                )
            )
    return deaths


def _may_have_coordinator(workspace: Workspace) -> bool:
    """A coordinator logs deaths itself. A sandbox that forbids the socket may hide pids too."""
    try:
        connection = supervisor.connect_to_coordinator(workspace)
    except PermissionError:
        return True
    if connection:
        connection.close()
    return connection is not None


def _may_be_listening(socket_path: str) -> bool:
    """Return False only if the socket is missing or refuses the connection."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TMUX_TIMEOUT_S)
        try:
            connection.connect(socket_path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError | ConnectionRefusedError)
    return True


def _list_live_panes(tmux_socket: str) -> list[str] | None:
    """Return `PANE_ID PID LAUNCH_ID` for each live pane, or None if tmux does not respond."""
    argv = build_tmux_command(tmux_socket, "list-panes", "-a", "-F", _PANE_FORMAT)
    with suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TMUX_TIMEOUT_S
        )
        lines = result.stdout.splitlines()  # none if the server has no session left
        return [line.removesuffix(" 0") for line in lines if line.endswith(" 0")]
    return None


def _is_worker_alive(workspace: Workspace, pane: Pane) -> bool:
    """A process that reuses the pid does not have the launch's token in its environment."""
    from teamlog.infra.processes import tree  # imports psutil, which a live team does not need

    return tree.has_token(pane.pid, workspace.get_token(pane.launch_id))


def _is_leader_alive(pane: Pane) -> bool:
    from teamlog.infra.processes import identity  # imports psutil

    return pane.leader_pane is None or identity.is_running(pane.leader_pane.cli_process)


def _apply_deaths(logged_team: Team, deaths: list[AgentDied]) -> Team:
    """Return a copy of `logged_team` in which the dead agents have no turn, handoff or approval."""
    team = copy(logged_team)
    team.leader = deepcopy(logged_team.leader)
    team.agents = deepcopy(logged_team.agents)
    for death in deaths:
        agent = team.get_agent(death.agent_id)
        apply_agent_event(team, death, position=agent.changed_position, timestamp=agent.active_at)
        agent.turns = {}
        agent.context.handoff = None
    dead_agent_ids = {death.agent_id for death in deaths}
    team.approvals = {
        approval.id: approval
        for approval in logged_team.approvals.values()
        if approval.agent_id not in dead_agent_ids
    }
    return team
