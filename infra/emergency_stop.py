"""Stops this host's agents when the log cannot be written, as on a full disk.

Pane options identify teamlog's processes. Once the log is writable, the agents are logged as dead.
"""

import subprocess

from teamlog.domain import names
from teamlog.domain.errors import ValidationError
from teamlog.infra.processes import tree
from teamlog.infra.tmux.server import build_tmux_command
from teamlog.infra.tmux.socket_restorer import SocketRestorer
from teamlog.infra.workspace import Workspace

_TMUX_TIMEOUT_S = 10


def stop_team(workspace: Workspace, tmux_socket: str) -> list[str]:
    """Stop every agent on the tmux server at `tmux_socket`, and return their names.

    The server is killed too. It holds the only copy of the environment, so no schedule or message
    can start an agent again before a `restart`.
    """
    agent_names = _read_agent_names(tmux_socket)
    process_trees = {
        launch_id: tree.find_processes_by_token(workspace.get_token(launch_id))
        for launch_id in agent_names
    }
    _run_tmux(tmux_socket, "kill-server")
    for launch_id, processes in process_trees.items():
        tree.terminate_processes(processes, workspace.get_token(launch_id))
    return sorted(agent_names.values())


def stop_agent(workspace: Workspace, tmux_socket: str, name: str) -> str:
    """Stop the agent `name`, and return its name as it is stored.

    Raise `ValidationError` if it has no pane on the tmux server at `tmux_socket`.
    """
    for launch_id, agent_name in _read_agent_names(tmux_socket).items():
        if names.normalize_name(agent_name) == names.normalize_name(name):
            token = workspace.get_token(launch_id)
            tree.terminate_processes(tree.find_processes_by_token(token), token)
            return agent_name
    raise ValidationError(
        reason="unknown_agent",
        message=f"The log cannot be used, and no agent named {name[:64]!r} has a pane on this "
        "host.",
        action="teamlog status",
    )


def _read_agent_names(tmux_socket: str) -> dict[str, str]:
    """Return the window name of each launch, which is its agent's name, by launch id."""
    SocketRestorer().restore_socket(tmux_socket)
    agent_names = {}
    for line in _run_tmux(tmux_socket, "list-panes", "-a", "-F", "#{@birth} #{window_name}"):
        launch_id, _, window_name = line.partition(" ")
        if launch_id:
            agent_names[launch_id] = window_name
    return agent_names


def _run_tmux(tmux_socket: str, *arguments: str) -> list[str]:
    argv = build_tmux_command(tmux_socket, "-u", *arguments)
    result = subprocess.run(argv, capture_output=True, text=True, timeout=_TMUX_TIMEOUT_S)
    return result.stdout.splitlines()
