"""Terminates an environment's processes, so that no coordinator logs its agents' exits."""

import os
from contextlib import contextmanager, suppress

import psutil

from tests.environment import is_running, wait_until


@contextmanager
def suspend_coordinator(env):
    """Terminate the supervisor and coordinator, and suspend the relays that would restart them."""
    commands = {}
    for process in psutil.process_iter(["cmdline"]):
        argv = process.info["cmdline"] or []
        if env.workspace.directory in argv:
            commands[process] = " ".join(argv)
    relays = [process for process in commands if "infra.relay" in commands[process]]
    (coordinator,) = (process for process in commands if "tools.coordinator" in commands[process])
    for relay in relays:
        relay.suspend()
    coordinator.parent().kill()
    coordinator.terminate()
    wait_until(lambda: not is_running(coordinator.pid))
    os.unlink(env.workspace.socket_path)
    try:
        yield
    finally:
        for relay in relays:
            with suppress(psutil.NoSuchProcess):
                relay.resume()


def kill_all_processes(env):
    """Send SIGKILL to the supervisor, the coordinator, the tmux server and every worker."""
    coordinator = psutil.Process(env.get_coordinator_pid())
    server = psutil.Process(int(env.tmux.cmd("display-message", "-p", "#{pid}").stdout[0]))
    pane_processes = server.children(recursive=True)
    # A running relay would start a new supervisor as soon as the coordinator exits. The server is
    # suspended first, because tmux resumes a pane process that stops.
    for process in [server, *pane_processes]:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    processes = [coordinator.parent(), coordinator, *reversed(pane_processes), server]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(is_running(process.pid) for process in processes))
