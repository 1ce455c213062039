"""Stopping an agent terminates its descendants that lack the launch token, and no other process."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest

from teamlog.infra.processes import tree
from teamlog.infra.tmux import panes
from teamlog.infra.tmux.process_trees import ProcessTrees
from teamlog.infra.tmux.server import ensure_session, kill_server
from teamlog.infra.tmux.subprocess_client import SubprocessTmuxClient
from tests.environment import is_running, wait_until

# Starts two processes that ignore SIGHUP and have an empty environment. One is an orphan, and the
# other has its own session.
AGENT_PROGRAM = """
import os, signal, subprocess, sys
signal.signal(signal.SIGHUP, signal.SIG_IGN)
orphan = subprocess.check_output(["sh", "-c", "sleep 600 >/dev/null & echo $!"], env={}, text=True)
detached = subprocess.Popen(["sleep", "600"], env={}, start_new_session=True)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with open("pids.new", "w") as file:
    file.write(f"{os.getpid()} {orphan} {detached.pid}")
os.rename("pids.new", "pids")
print("ready>", end="", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def read_processes(env):
    """Yield a function that returns the processes of `AGENT_PROGRAM`. Kill them on teardown."""
    processes = []

    def read_pid_file():
        wait_until((env.directory / "pids").exists)
        processes.extend(
            psutil.Process(int(pid)) for pid in (env.directory / "pids").read_text().split()
        )
        return processes

    yield read_pid_file
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_shutdown_terminates_descendants_that_have_no_token(env, read_processes):
    command = [sys.executable, "-c", AGENT_PROGRAM]
    env.start_team({"w": {"provider": "command", "command": command, "ready_pattern": "ready>"}})
    descendants = read_processes()
    with subprocess.Popen(["sleep", "600"], env={}) as unrelated_process:
        env.expect_success("shutdown")
        survived = unrelated_process.poll() is None
        unrelated_process.kill()
    assert survived
    assert not any(is_running(process.pid) for process in descendants)


def test_descendants_are_still_tracked_after_the_pane_has_died(env, read_processes):
    socket_path = str(env.root / "tmux.sock")

    async def run_scenario():
        ensure_session(socket_path, "s")
        tmux = SubprocessTmuxClient(socket_path)
        argv = [
            "sh",
            "-c",
            'cd "$0"; exec "$@"',
            str(env.directory),
            sys.executable,
            "-c",
            AGENT_PROGRAM,
        ]
        await panes.open_window(
            tmux, session_name="s", window_name="w", launch_id="launch", token="token", argv=argv
        )
        root, *descendants = read_processes()
        trees = ProcessTrees(tmux)
        trees.schedule_scan()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        root.kill()
        wait_until(lambda: not root.is_running())
        assert await trees.pop_tree("other") == set()
        assert await trees.pop_tree("launch") == set(descendants)

    try:
        asyncio.run(run_scenario())
    finally:
        kill_server(socket_path)


def test_a_reused_pid_is_not_part_of_a_tree():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as unrelated_process:
        current = psutil.Process(unrelated_process.pid)
        with patch.object(psutil.Process, "_get_ident", return_value=(unrelated_process.pid, 1.0)):
            former = psutil.Process(unrelated_process.pid)
        trees = tree.expand_trees({"former": {former}, "current": {current}})
        unrelated_process.kill()
    assert trees == {"former": set(), "current": {current}}
