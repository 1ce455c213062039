"""Wall clock jumps and system suspension, simulated for the test's own processes only."""

import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from teamlog.infra import supervisor
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from tests.environment import wait_until
from tests.reboot import suspend_coordinator
from tests.scripts import FOREVER_MS, build_rules

LIBFAKETIME_PATH = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
TIMER_EVENT_NAMES = (
    "route.nudged",
    "route.stalled",
    "message.uncertain",
    "message.failed",
    "agent.died",
)
AGENT_SCRIPTS = {
    "silent": build_rules(task={"then": "mute"}),
    "busy": {"turn_ms": FOREVER_MS},
    "w": {"turn_ms": 20, "transcript_lag_ms": 100},
}


@pytest.fixture
def set_clock_offset(env):
    """Start the team, and yield a function that sets the clock offset.

    The offset is in libfaketime's syntax, and applies to the coordinator and every command.
    """
    if not LIBFAKETIME_PATH:
        pytest.skip("libfaketime is not installed")

    def write_offset(offset):
        (env.root / "offset.new").write_text(offset)
        (env.root / "offset.new").replace(env.root / "offset")

    write_offset("+0")
    env.start_team(AGENT_SCRIPTS)
    faketime_variables = {
        "LD_PRELOAD": str(LIBFAKETIME_PATH),
        "FAKETIME_TIMESTAMP_FILE": str(env.root / "offset"),
        "NO_FAKE_STAT": "1",  # the build id contains a file's modification time
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # if enabled, a timed wait for the GIL spins
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_DISABLE_SHM": "1",
    }
    argv = build_isolated_python_command(supervisor.__name__, env.workspace.directory)
    with suspend_coordinator(env), open(env.workspace.coordinator_log_path, "a") as log_file:
        env.variables |= faketime_variables  # a command would not pass them to the supervisor
        subprocess.run(argv, env=env.variables, stdout=log_file, stderr=log_file, check=True)
    yield write_offset
    with suspend_coordinator(env):  # libfaketime breaks the `time.sleep` of a shutdown
        del env.variables["LD_PRELOAD"]


def list_timer_events(env):
    return [event["event"] for event in env.list_events() if event["event"] in TIMER_EVENT_NAMES]


def test_a_clock_jump_fires_no_timer_and_delays_no_message(env, set_clock_offset):
    env.deliver_message("silent", "task")
    env.deliver_message("busy", "task")
    env.send_message("busy", "waits")
    sent_ids = []
    for offset_days in (400, -400, 0):
        sent_ids.append(env.send_message("w", "in flight at the jump"))
        set_clock_offset(f"{offset_days:+}d")
        reply = env.expect_success(
            "send", "w", "after it", "--until", "answered", "--timeout", "30"
        )
        sent_ids.append(reply["message_id"])
        (accepted_event,) = env.list_events("message.accepted", message_id=sent_ids[-1])
        clock_offset = datetime.fromisoformat(accepted_event["ts"]) - datetime.now(UTC)
        assert round(clock_offset.total_seconds() / 86400) == offset_days
    assert env.list_received_ids("w") == sent_ids
    assert list_timer_events(env) == []


def test_a_deadline_follows_the_wall_clock_and_expires_once(env, set_clock_offset):
    route_id = env.expect_success("send", "busy", "task", "--deadline", "3")["route_id"]
    set_clock_offset("-8")
    time.sleep(3.5)
    assert not env.list_events("route.answered")
    set_clock_offset("+1d")
    assert env.run_json("wait", route_id)["results"][0]["status"] == "timeout"
    set_clock_offset("+0")
    env.deliver_message("w", "still there?")
    assert len(env.list_events("route.answered", route_id=route_id)) == 1


def test_a_suspension_longer_than_several_timer_periods_fires_the_timer_once(env):
    env.start_team(AGENT_SCRIPTS, nudge_after_sec=2)
    coordinator = psutil.Process(env.get_coordinator_pid())
    tmux_server = psutil.Process(env.get_agent("w")["pid"]).parent()
    processes = [
        coordinator.parent(),
        coordinator,
        tmux_server,
        *tmux_server.children(recursive=True),
    ]
    env.send_command("send", to="silent", content="task", until="delivered")
    sent_ids = [env.send_command("send", to="w", content="x")["message_id"] for _ in range(5)]
    time.sleep(0.05)
    try:
        for process in processes:
            process.suspend()
        time.sleep(7)
    finally:
        resumed_at = time.time()
        for process in reversed(processes):
            process.resume()
    wait_until(
        lambda: (
            env.list_received_ids("w") == sent_ids
            and env.list_events("route.answered", status="silent")
        )
    )
    assert list_timer_events(env) == ["route.nudged"] * 2
    second_nudge_time = datetime.fromisoformat(env.list_events("route.nudged")[1]["ts"])
    assert second_nudge_time.timestamp() >= resumed_at + 2
