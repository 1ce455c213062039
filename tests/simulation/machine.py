"""Fakes of one machine's processes and tmux servers, and the patches that install them."""

import os
import socket
import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import count
from unittest.mock import patch

import psutil

from teamlog.infra.processes import identity
from teamlog.infra.tmux import session
from teamlog.infra.tmux.socket_restorer import SocketRestorer
from teamlog.infra.tmux.subprocess_client import SubprocessTmuxClient
from tests.simulation.loop import get_current_machine
from tests.simulation.tmux import FakeTmuxServer
from tests.simulation.tmux_clients import FakeTmuxClient


class Process:
    """A program in a pane. It also has the methods of `psutil.Process` that teamlog calls."""

    screen_lines = ("",)
    cursor_x = 0
    cursor_y = 0
    uses_bracketed_paste = False

    def __init__(self, machine, pane, argv, environment=None, pid=None):
        self.machine = machine
        self.pane = pane
        self.pid = pid or next(machine.pids)
        self.start_time = machine.timeline.rng.getrandbits(32)
        self.is_alive = True
        self._argv = list(argv)
        self._environment = environment or {}
        machine.processes[self.pid] = self

    def receive_input(self, text):
        """Receive `text` on standard input."""

    def on_pane_option_set(self):
        """Called when an option is set on its pane."""

    def exit(self, status=1):
        """Exit with `status`."""
        if self.is_alive:
            self.is_alive = False
            del self.machine.processes[self.pid]
            self.pane.on_program_exit(status)

    def terminate(self):
        """Receive SIGHUP, SIGTERM or SIGKILL."""
        self.exit()

    # The interface of `psutil.Process`

    def status(self):
        return psutil.STATUS_SLEEPING

    def environ(self):
        return self._environment

    def cmdline(self):
        return self._argv

    def cwd(self):
        return self.machine.working_directory

    def ppid(self):
        return 1

    def children(self, recursive):
        return []


class Machine:
    """A process table and tmux servers, with no faults. `Host` adds a coordinator and faults."""

    def __init__(self, timeline, name="localhost", working_directory="/"):
        self.timeline = timeline
        self.name = name
        self.working_directory = working_directory
        self.tmux_servers = {}  # by socket path
        self.processes = {}  # by pid
        self.pids = count(1000)  # every machine allocates the same pids

    def maybe_crash(self, crash_point):
        """Called at each point at which the coordinator may be killed."""

    def choose_tmux_delay_s(self, is_paste_or_launch):
        return 1e-4

    def start_program(self, pane, argv):
        return Process(self, pane, argv)

    def ensure_tmux_server(self, socket_path):
        """Return the server at `socket_path`, and start one if none is running."""
        server = self.tmux_servers.get(socket_path)
        if not server or not server.is_alive:
            self.tmux_servers[socket_path] = FakeTmuxServer(self.start_program)
        return self.tmux_servers[socket_path]


class _ProcessLookup:
    """Replaces the class `psutil.Process`: its constructor, and its unbound signal methods."""

    def __call__(self, pid):
        processes = get_current_machine().processes
        if pid not in processes:
            raise psutil.NoSuchProcess(pid)
        return processes[pid]

    def terminate(self, process):
        process.terminate()

    kill = terminate


class _EmptyProcessTrees:
    """Replaces `ProcessTrees`. A simulated program has no children."""

    def __init__(self, tmux):
        pass

    def schedule_scan(self):
        pass

    async def pop_tree(self, launch_id):
        return set()


def _read_process_status(pid):
    process = get_current_machine().processes.get(pid)
    if not process:
        return None
    return identity._ProcessStatus(
        start_time=str(process.start_time), group_id=pid, foreground_group_id=pid
    )


def _create_control_client(socket_path, session_name, on_pane_changed):
    return FakeTmuxClient(get_current_machine(), socket_path, session_name, on_pane_changed)


def _run_subprocess_client(client, *commands):
    return FakeTmuxClient(get_current_machine(), client._socket_path).run(*commands)


def _ensure_session(socket_path, session_name):
    get_current_machine().ensure_tmux_server(socket_path).ensure_session(session_name)


@contextmanager
def patch_external_systems(timeline):
    """Patch the clock, randomness, the process table and tmux with fakes on `timeline`.

    Only what is external to a coordinator is replaced, and each sees only its own machine.
    """

    class SimulatedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(timeline.get_wall_time(), tz)

    def advance_clock(duration_s):
        timeline.now += duration_s

    modules_with_datetime = [
        module
        for name, module in sys.modules.items()
        if name.startswith("teamlog.infra") and vars(module).get("datetime") is datetime
    ]
    replacements = [
        (time, "monotonic", lambda: timeline.now),
        (time, "time", timeline.get_wall_time),
        (time, "sleep", advance_clock),
        *((module, "datetime", SimulatedDatetime) for module in modules_with_datetime),
        (os, "urandom", timeline.rng.randbytes),
        (os, "getpgid", lambda pid: pid),
        (socket, "gethostname", lambda: get_current_machine().name),
        (psutil, "Process", _ProcessLookup()),
        (psutil, "pids", lambda: list(get_current_machine().processes)),
        (identity, "_read_process_status", _read_process_status),
        (session, "ControlClient", _create_control_client),
        (session, "ProcessTrees", _EmptyProcessTrees),
        (session, "ensure_session", _ensure_session),
        (SocketRestorer, "restore_socket", lambda *_: None),  # a simulated socket has no file
        (SubprocessTmuxClient, "run", _run_subprocess_client),
    ]
    with ExitStack() as stack:
        for target, attribute, replacement in replacements:
            stack.enter_context(patch.object(target, attribute, replacement))
        yield
