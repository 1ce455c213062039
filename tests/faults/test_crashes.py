"""A worker whose CLI crashes is resumed, and one that someone ends is not."""

import os
import signal
from datetime import datetime

import pytest

from tests.environment import is_running, wait_until
from tests.reboot import suspend_coordinator
from tests.scripts import FOREVER_MS, build_rules

# The nudge that follows a resume contains the request, so its rule comes first.
HANGS_ONCE = build_rules(owe={"reply": "Finished."}, work={"turn_ms": FOREVER_MS})


def crash_agent(env, name="w"):
    pid = env.get_agent(name)["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    return pid


def wait_for_new_process(env, old_pid):
    def has_new_process():
        agent = env.get_agent("w")
        return agent["pid"] not in (None, old_pid) and agent["status"] == "busy"

    wait_until(has_new_process)


def test_by_default_a_crashed_worker_is_resumed_and_finishes_its_tasks(env):
    env.start_team({"w": HANGS_ONCE}, crash_retry_sec=None, notify_command="cat >>alerts")
    env.deliver_message("w", "work")
    env.send_message("w", "second")
    session_id = env.get_agent("w")["session_id"]
    crash_agent(env)
    results = env.expect_success("wait", "r1", "r2", "--timeout", "30")["results"]
    assert [result["status"] for result in results] == ["done", "done"]
    assert results[0]["body"] == "Finished."
    assert env.get_agent("w")["session_id"] == session_id
    assert env.list_windows() == ["w"]
    assert not (env.directory / "alerts").exists()


def test_the_requester_gets_dead_only_when_the_retries_are_used_up(env):
    env.start_team({"w": {"turn_ms": FOREVER_MS}}, crash_retry_sec=[0, 2])
    env.deliver_message("w", "work")
    for _ in range(2):
        wait_for_new_process(env, crash_agent(env))
    assert not env.list_events("route.answered")
    crash_time = env.list_events("agent.died")[-1]["ts"]
    launch_time = env.list_events("agent.launch_requested")[-1]["ts"]
    delay = datetime.fromisoformat(launch_time) - datetime.fromisoformat(crash_time)
    assert delay.total_seconds() > 1

    crash_agent(env)
    assert env.run_json("wait", "r1", "--timeout", "30")["results"][0]["status"] == "dead"
    env.expect_success("start-agent", "w")  # this restores the retries
    env.deliver_message("w", "work")
    wait_for_new_process(env, crash_agent(env))


def test_a_finished_turn_restores_the_retries(env):
    env.start_team({"w": HANGS_ONCE}, crash_retry_sec=[0])
    for route_id in ("r1", "r2"):
        env.deliver_message("w", "work")
        crash_agent(env)
        env.expect_success("wait", route_id, "--timeout", "30")


def test_a_pane_that_someone_closed_stays_closed(env):
    env.start_team({"w": HANGS_ONCE}, crash_retry_sec=[0])
    env.deliver_message("w", "work")
    env.run_pane_command("w", "kill-pane")
    env.wait_for_status("w", "dead")
    assert not env.list_events("agent.summoned")


@pytest.mark.parametrize(("exit_status", "is_resumed"), [(0, False), (3, True)])
def test_only_a_failing_exit_status_is_a_crash(env, exit_status, is_resumed):
    program = (
        f"printf 'ready> '; while [ ! -e end ]; do sleep 0.1; done; rm end; exit {exit_status}"
    )
    role = {"provider": "command", "command": ["sh", "-c", program], "ready_pattern": "ready>"}
    env.start_team({"w": role}, crash_retry_sec=[0])
    wait_until(lambda: env.run_pane_command("w", "show", "-pv", "remain-on-exit") == ["failed"])
    (env.directory / "end").touch()
    wait_until(lambda: env.list_events("agent.died"))
    env.wait_for_status("w", "idle" if is_resumed else "dead")
    assert bool(env.list_events("agent.summoned")) == is_resumed


def test_a_crash_is_resumed_by_a_coordinator_that_was_down(env):
    env.start_team({"w": HANGS_ONCE}, crash_retry_sec=[1])
    env.deliver_message("w", "work")
    pid = env.get_agent("w")["pid"]
    with suspend_coordinator(env):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
    env.send_message("w", "second")  # this starts a coordinator
    wait_until(lambda: env.list_events("agent.summoned"))
    env.kill_coordinator()
    env.expect_success("wait", "r1", "--timeout", "30")


def test_a_worker_that_waits_to_be_resumed_says_so_and_can_be_stopped(env):
    env.start_team({"w": {}}, crash_retry_sec=[600])
    crash_agent(env)
    assert "crashed, and is resumed after 600 s" in env.wait_for_status("w", "starting")["detail"]
    assert env.expect_success("stop-agent", "w")["status"] == "stopped"
    assert env.expect_success("start-agent", "w")["status"] == "idle"


def test_a_busy_worker_with_no_output_is_reported_once(env):
    settings = {"silence_report_sec": 2, "notify_command": "cat >>alerts"}
    env.start_team({"w": HANGS_ONCE, "idle": {}}, **settings)
    env.deliver_message("w", "work")
    alerts_path = env.directory / "alerts"
    wait_until(lambda: alerts_path.exists() and "agent_silent" in alerts_path.read_text())
    assert "with no output" in env.get_agent("w")["detail"]
    (item,) = env.expect_success("summary")["needs_you"]
    assert "teamlog peek w" in item["action"]
    assert len(env.list_events("agent.obstacle_reported")) == 1

    env.expect_success("interrupt", "w", "You owe me an answer.")
    env.expect_success("wait", "r1", "--timeout", "30")
    assert env.expect_success("summary")["needs_you"] == []
