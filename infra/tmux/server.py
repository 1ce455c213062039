"""Starts and stops a team's private tmux server, which never reads the user's tmux.conf."""

import os
import re
import shutil
import subprocess
from typing import Protocol

from teamlog.domain.errors import StateError

PLACEHOLDER_WINDOW_NAME = "teamlog placeholder"  # cannot collide: no agent's name contains a space
# The window size while no terminal is attached.
DETACHED_COLUMNS = 160
DETACHED_ROWS = 48

_MIN_VERSION = (3, 2)
_COMMAND_TIMEOUT_S = 10
_INSTALL_ACTION = (
    "Install tmux 3.2 or newer: apt install tmux, dnf install tmux or brew install tmux"
)
_SERVER_OPTIONS = (
    "-g remain-on-exit on",
    "-g automatic-rename off",
    "-g history-limit 10000",
    "-g mouse on",
    "-g status-left-length 40",
    "-s escape-time 10",
    "-s exit-empty off",  # so that the last agent's exit is not mistaken for a lost server
)


class TmuxError(Exception):
    """tmux rejected a command."""


class TmuxUnreachableError(Exception):
    """tmux did not reply, so it is unknown whether the command ran."""


class TmuxClient(Protocol):
    """A client of one tmux server."""

    async def run(self, *commands: str) -> list[str]:
        """Run each command list up to its first error, and return the output lines.

        Raises `TmuxError` if a command fails, and `TmuxUnreachableError` if there is no reply.
        """


def build_tmux_command(socket_path: str, *arguments: str) -> list[str]:
    """Return the argv of a tmux command. It never starts a server, which would read tmux.conf."""
    return ["tmux", "-N", "-S", socket_path, *arguments]


def require_tmux() -> str:
    """Return the version of tmux. Raise `StateError` if tmux is missing or too old."""
    executable = shutil.which("tmux")
    if not executable:
        raise StateError(
            reason="tmux_missing", message="tmux is not on the PATH.", action=_INSTALL_ACTION
        )
    version = subprocess.run([executable, "-V"], capture_output=True, text=True).stdout.strip()
    match = re.search(r"(\d+)\.(\d+)", version)
    if match and (int(match[1]), int(match[2])) < _MIN_VERSION:
        raise StateError(
            reason="tmux_too_old", message=f"{version} is too old.", action=_INSTALL_ACTION
        )
    return version


def ensure_session(socket_path: str, session_name: str) -> None:
    """Start the server and create the session, unless they exist. Raise `TmuxError` on failure.

    A session cannot be empty, so a new one has a placeholder window until its first agent starts.
    """
    # libtmux is not used here: importing it would add a tenth to a team's start-up time.
    argv = ["tmux", "-f", os.devnull, "-S", socket_path, "start-server"]
    for option in _SERVER_OPTIONS:
        argv += [";", "set", *option.split()]
    argv += [";", "new-session", "-d", "-s", session_name, "-n", PLACEHOLDER_WINDOW_NAME]
    argv += ["-x", str(DETACHED_COLUMNS), "-y", str(DETACHED_ROWS), "cat", "-"]
    try:
        result = subprocess.run(argv, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TmuxError(str(error)) from error
    if result.returncode and "duplicate session" not in result.stderr:
        raise TmuxError(result.stderr.strip())


def kill_server(socket_path: str) -> None:
    """Kill the server and all its panes, if its socket exists."""
    if os.path.exists(socket_path):
        argv = build_tmux_command(socket_path, "kill-server")
        subprocess.run(argv, capture_output=True, timeout=_COMMAND_TIMEOUT_S)
