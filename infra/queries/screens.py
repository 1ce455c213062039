"""Reads agents' screens, and builds the commands that attach to them, outside the coordinator."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from shlex import quote
from typing import TYPE_CHECKING, NamedTuple

from teamlog.domain.errors import StateError
from teamlog.domain.names import resolve_name
from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.state.teams import Team
from teamlog.infra import client
from teamlog.infra.tmux.server import build_tmux_command, require_tmux
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.projections.replies.hosts import RemoteScreenReply

_TEAM_SUBJECT = "The team"  # in an error message, in place of an agent's id


class _PaneCommandResult(NamedTuple):
    """The output of a tmux command, and the pane that it was run on."""

    socket_path: str
    pane_id: str
    output: str


def read_screen_by_name(
    workspace: Workspace, team: Team, name: str, history_lines: int
) -> tuple[str, str]:
    """Resolve `name`, and return that agent's id and the text of its screen."""
    agent = team.get_agent(resolve_name(team, name, [LEADER]))
    require_tmux()
    return agent.id, read_agent_screen(workspace, team, agent, history_lines)


def read_agent_screen(
    workspace: Workspace, team: Team, agent: Agent, history_lines: int = 0
) -> str:
    """Return the text of the agent's screen, by a remote query if its pane is on another host."""
    remote_host = _get_remote_host(workspace, team, agent)
    if not remote_host:
        return read_local_screen(workspace, team.id, agent, history_lines)
    request = {"errand": "screen", "agent": agent.id, "lines": history_lines}
    reply: RemoteScreenReply = client.query_remote_host(workspace, team.id, remote_host, request)
    return reply["text"]


def _get_remote_host(workspace: Workspace, team: Team, agent: Agent) -> str | None:
    """Return the agent's host if it has a pane there and that is not this host."""
    host = team.get_agent_host(agent)
    return host if agent.pane and host != team.find_host_by_key(workspace.key) else None


def _require_local_pane(workspace: Workspace, team: Team, agent: Agent) -> None:
    if host := _get_remote_host(workspace, team, agent):
        remote_command = (
            f"teamlog attach {agent.id} --workspace {quote(team.hosts[host].directory)}"
        )
        raise StateError(
            reason="other_host",
            message=f"The pane of {agent.id} is on {host}.",
            action=f"teamlog peek {agent.id}; or on {host}: {remote_command}",
        )


def read_local_screen(
    workspace: Workspace, team_id: str, agent: Agent, history_lines: int = 0
) -> str:
    """Return the text of a pane on this host. For a dead agent, return its last saved screen."""
    if pane := agent.pane:
        with (
            suppress(FileNotFoundError),
            open(workspace.get_last_screen_path(pane.launch_id), "rb") as file,
        ):
            return file.read().decode()
    capture_command = ("capture-pane", "-p", "-S", str(-history_lines))
    return _run_pane_command(workspace, team_id, agent, *capture_command).output


def build_show_pane_command(workspace: Workspace, team: Team, agent: Agent) -> list[str]:
    """Return the argv that shows the agent's pane in this terminal.

    A tmux server cannot be attached inside itself, so there the client is switched instead.
    """
    _require_local_pane(workspace, team, agent)
    socket_path, pane_id, _ = _run_pane_command(workspace, team.id, agent, "has-session")
    current_socket_path = os.environ.get("TMUX", "").rsplit(",", 2)[0]
    if current_socket_path == socket_path:
        return build_tmux_command(socket_path, "switch-client", "-E", "-t", pane_id)
    return [
        "env",
        "-u",
        "TMUX",
        *build_tmux_command(socket_path, "attach-session", "-E", "-t", pane_id),
    ]


def _run_pane_command(
    workspace: Workspace, team_id: str, agent: Agent, *command: str
) -> _PaneCommandResult:
    """Run a tmux command on the agent's pane. Raise `StateError` if it is no longer the agent's."""
    pane = agent.pane
    if not pane:
        raise _create_no_pane_error(agent.id, server_lost=_has_lost_server(agent))
    socket_path = (
        pane.leader_pane.socket if pane.leader_pane else workspace.get_tmux_socket_path(team_id)
    )
    # Not through libtmux: importing it would double the time of `peek`.
    print_pid_command = ("display-message", "-p", "-t", pane.id, "#{pane_pid}")
    argv = build_tmux_command(socket_path, "-u", *print_pid_command, ";", *command, "-t", pane.id)
    result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    pid, _, output = result.stdout.decode(errors="replace").partition("\n")
    if pid != str(pane.pid):
        raise _create_no_pane_error(agent.id, server_lost=_has_lost_server(agent))
    return _PaneCommandResult(socket_path=socket_path, pane_id=pane.id, output=output)


def build_attach_command(workspace: Workspace, team: Team, name: str | None) -> list[str]:
    """Return the argv that attaches this terminal to the agent `name`, or to the team's session."""
    agent_id = resolve_name(team, name, [LEADER]) if name else None
    if agent_id == LEADER:
        return build_show_pane_command(workspace, team, team.leader)
    socket_path = workspace.get_tmux_socket_path(team.id)
    agents = [team.agents[agent_id]] if agent_id else team.list_members()
    local_agents = [
        agent for agent in agents if agent.pane and not _get_remote_host(workspace, team, agent)
    ]
    if not local_agents:
        for agent in agents:
            _require_local_pane(workspace, team, agent)
    pane_id = _find_agent_pane(socket_path, local_agents, subject=agent_id or _TEAM_SUBJECT)
    target = pane_id if agent_id else f"={team.config.session_name}"
    return build_tmux_command(socket_path, "attach-session", "-E", "-t", target)


def _find_agent_pane(socket_path: str, agents: list[Agent], subject: str) -> str:
    """Return the pane id of the first of `agents` whose pane exists, or raise `StateError`."""
    import libtmux

    require_tmux()
    server = libtmux.Server(socket_path=socket_path)
    pane_lines = server.cmd("list-panes", "-a", "-F", "#{pane_id} #{pane_pid}").stdout
    for agent in agents:
        if agent.pane and f"{agent.pane.id} {agent.pane.pid}" in pane_lines:
            return agent.pane.id
    server_lost = any(_has_lost_server(agent) for agent in agents)
    raise _create_no_pane_error(subject, server_lost=server_lost)


def _has_lost_server(agent: Agent) -> bool:
    return agent.status == "dead" and agent.process.server_lost


def _create_no_pane_error(subject: str, server_lost: bool) -> StateError:
    if subject == LEADER:
        action = "teamlog claude"
    elif subject == _TEAM_SUBJECT or server_lost:
        action = "teamlog restart"
    else:
        action = f"teamlog start-agent {subject}"
    return StateError(reason="no_pane", message=f"{subject} is not running.", action=action)
