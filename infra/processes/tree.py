"""Finds and terminates an agent's processes, by launch token or by ancestry, never by name."""

import errno
import os
import socket
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import psutil

from teamlog.infra.processes.launcher import TOKEN_VARIABLE

_EXIT_TIMEOUT_S = 2
_EXIT_POLL_INTERVAL_S = 0.01
_SOL_LOCAL = 0  # macOS
_LOCAL_PEERPID = 2  # macOS
_UCRED = struct.Struct("3i")  # Linux: pid, uid, gid


def is_alive(pid: int) -> bool:
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def read_argv(pid: int) -> list[str]:
    """Return the command line of `pid`, or an empty list if it cannot be read."""
    try:
        return psutil.Process(pid).cmdline()
    except (psutil.Error, OSError):
        return []


def read_environment(pid: int) -> dict[str, str]:
    """Return the environment of `pid`, or an empty dict if it cannot be read."""
    try:
        return psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return {}


def has_token(pid: int, token: str) -> bool:
    """Return whether the environment of `pid` contains the launch token `token`."""
    return read_environment(pid).get(TOKEN_VARIABLE) == token


def find_processes_by_token(token: str) -> set[psutil.Process]:
    """Return the processes that have `token`, and their descendants, in any process group."""
    processes: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(psutil.Error):
            if not has_token(pid, token):
                continue
            process = psutil.Process(pid)
            if process not in processes:
                processes |= {process, *process.children(recursive=True)}
    return processes


def expand_trees(seeds: dict[str, set[psutil.Process]]) -> dict[str, set[psutil.Process]]:
    """Extend each set of a pane's running processes by their descendants and session members.

    A pane's process is a session leader, so each of these sessions was created within the pane.
    An orphan stays in its session. `is_running` compares start times, so it rejects a reused pid.
    """
    children_by_pid: dict[int, list[psutil.Process]] = defaultdict(list)
    members_by_session_id: dict[int, list[psutil.Process]] = defaultdict(list)
    session_ids: dict[int, int] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children_by_pid[process.ppid()].append(process)
            session_ids[pid] = os.getsid(pid)
            members_by_session_id[session_ids[pid]].append(process)
    trees = {}
    for key, seed in seeds.items():
        tree: set[psutil.Process] = set()
        pending = list(seed)
        while pending:
            process = pending.pop()
            if process in tree or process.pid not in session_ids or not process.is_running():
                continue
            tree.add(process)
            pending += children_by_pid.pop(process.pid, [])
            pending += members_by_session_id.pop(session_ids[process.pid], [])
        trees[key] = tree
    return trees


def terminate_processes(processes: set[psutil.Process], token: str) -> None:
    """Send SIGTERM to the processes, and then SIGKILL to the survivors and to any with `token`.

    Blocks for at most `_EXIT_TIMEOUT_S` after each signal.
    """
    remaining = processes
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        if not remaining:
            return
        for process in remaining:
            with suppress(psutil.Error):
                send_signal(process)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while time.monotonic() < deadline and any(is_alive(process.pid) for process in remaining):
            time.sleep(_EXIT_POLL_INTERVAL_S)
        survivors = {process for process in remaining if is_alive(process.pid)}
        remaining = survivors | find_processes_by_token(token)


def kill_tree(pid: int) -> None:
    """Send SIGKILL to `pid` and its descendants."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def get_peer_pid(connection: socket.socket) -> int:
    """Return the pid at the other end of the Unix socket `connection`.

    Returns 0, whose lineage is empty, if the peer has disconnected and its pid is unknown.
    """
    if sys.platform == "darwin":
        try:
            return connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID)
        except OSError as error:
            if error.errno != errno.ENOTCONN:
                raise
            return 0
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid: int = _UCRED.unpack(credentials)[0]
    return pid


def iterate_lineage(pid: int) -> Iterator[int]:
    """Yield `pid` and the pids of its ancestors, except init."""
    with suppress(psutil.Error):
        while pid > 1:
            yield pid
            pid = psutil.Process(pid).ppid()
