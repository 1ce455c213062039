"""Schedules, with fake agents."""

import os
import subprocess
from datetime import UTC, datetime

import pytest

from tests.e2e.test_plans import EXAMPLES_DIRECTORY
from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules
from tests.user_tmux import UserTmux


def list_operator_messages(env):
    return [message["content"] for message in env.list_inbox("operator")]


def test_each_run_has_a_fresh_agent_and_no_crash_repeats_a_run(env):
    env.start_team({"a": {}})
    added = env.expect_success("schedule add", "check", "it", "--every", "2s", "--name", "often")
    assert len(added["next_runs"]) == 3
    assert added["next_runs"] == sorted(added["next_runs"])
    for count in (1, 2, 3):
        wait_until(lambda count=count: len(list_operator_messages(env)) >= count)
        env.kill_coordinator()
    env.expect_success("schedule pause", "OFTEN")
    wait_until(lambda: env.list_windows() == ["a"] and not env.expect_success("routes")["routes"])
    runs = env.list_events("schedule.ran")
    assert len({run["due_at"] for run in runs}) == len(runs) >= 3
    assert not env.list_received_ids("a")
    assert "by operator-task-s1: done" in list_operator_messages(env)[0]
    assert not env.list_events("agent.launch_requested", resume=True)
    assert env.expect_success("why", "often")["status"] == "paused"
    assert env.expect_success("replay")["schedules"][0]["status"] == "paused"
    assert env.expect_success("schedule resume", "s1")["next_at"] > runs[-1]["due_at"]
    env.expect_success("schedule remove", "s1")
    assert env.run_cli("schedule", "list").stdout == "There are no schedules.\n"


def test_run_waits_for_its_agent_is_not_duplicated_and_is_withdrawn_by_a_pause(env):
    env.start_team({"a": build_rules(long={"turn_ms": FOREVER_MS})})
    env.deliver_message("a", "long")
    env.expect_success("schedule add", "check", "--every", "1s", "--agent", "a")
    assert "is not over" in wait_until(lambda: env.list_events("schedule.skipped"))[0]["cause"]
    env.expect_success("schedule pause", "s1")
    assert len(env.list_events("schedule.ran")) == 1
    assert not env.get_status()["queued_messages"]


def test_single_run_executes_and_keeps_the_coordinator_alive_without_agents(env):
    env.start_team({"a": {}})
    env.expect_success("stop-agent", "a")
    env.expect_success("schedule add", "once", "--at", "+3s")
    assert "Done: once" in wait_until(lambda: list_operator_messages(env))[0]
    assert env.expect_success("schedule list")["schedules"][0]["status"] == "finished"


def test_only_the_operator_sets_a_gate_and_a_gate_error_skips_the_run(env):
    env.start_team({"a": {}})
    leader = UserTmux(env).launch_leader()
    failure = leader.run_cli("schedule", "add", "x", "--every", "1h", "--gate", "true")
    assert failure["reason"] == "people_only"
    env.expect_success("schedule add", "x", "--every", "1h", "--gate", "no-such-program")
    assert "status 127" in env.expect_failure("schedule run", "s1")["error"]
    assert leader.run_cli("schedule", "remove", "s1")["reason"] == "not_yours"
    assert not env.list_events("schedule.ran")


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--cron", "0 25 * * *"], "bad hour"),
        (["--cron", "0 2 * *"], "wrong number of fields"),
        (["--cron", "0 0 30 2 *"], "day-of-month"),
        (["--cron", "@daily", "--tz", "Europe/Berln"], "Did you mean Europe/Berlin?"),
        (["--every", "0s"], "not a time span"),
        (["--at", "2001-01-01"], "has passed"),
        (["--at", "1h", "--every", "1h"], "give one of"),
    ],
)
def test_invalid_trigger_is_rejected(env, options, expected_error):
    env.start_team({"a": {}})
    assert expected_error in env.expect_failure("schedule add", "x", *options)["error"]
    assert not env.list_events("schedule.added")


def test_the_nightly_check_example_runs(env):
    env.start_team(
        {"reviewer": build_rules(harmless={"reply": "QUIET"}, commits={"reply": "It is broken."})}
    )
    variables = {
        **env.variables,
        "PATH": f"{os.path.dirname(env.executable)}:{env.variables['PATH']}",
    }

    def run_program(*argv):
        return subprocess.check_output(argv, cwd=env.directory, env=variables, text=True)

    def commit_and_run_schedule(subject):
        identity = ["-c", "user.name=t", "-c", "user.email=t@t"]
        run_program("git", *identity, "commit", "--allow-empty", "-qm", subject)
        env.expect_success("wait", env.expect_success("schedule run", "nightly")["route_id"])

    run_program("git", "init", "-q")
    assert " 02:00:00 CE" in run_program("sh", str(EXAMPLES_DIRECTORY / "nightly-check.sh"))
    assert "status 1" in env.expect_failure("schedule run", "nightly")["error"]
    commit_and_run_schedule("A risky change")
    commit_and_run_schedule("A harmless change")
    (answer,) = list_operator_messages(env)
    assert "It is broken." in answer
    assert len(env.list_events("route.answered")) == 2


def test_the_owner_is_notified_when_a_single_run_is_skipped(env):
    env.start_team({"a": {}})
    env.expect_success("schedule add", "recurring", "--every", "1s", "--gate", "false")
    env.expect_success("schedule add", "deploy", "--at", "+1s", "--gate", "false")
    (notification,) = wait_until(lambda: list_operator_messages(env))
    assert "s2 (deploy) did not run" in notification
    assert "teamlog schedule run s2" in notification
    env.expect_failure("schedule run", "s2")
    wait_until(lambda: env.list_events("schedule.skipped", schedule_id="s1"))
    assert list_operator_messages(env) == [notification]


def test_a_single_run_whose_time_passed_during_a_pause_is_reported_as_skipped(env):
    env.start_team({"a": {}})
    env.expect_success("shutdown")  # The schedule must not run before the pause.
    due_at = env.expect_success("schedule add", "deploy", "--at", "+1s")["next_at"]
    env.expect_success("schedule pause", "s1")
    wait_until(lambda: datetime.now(UTC) > datetime.fromisoformat(due_at))
    assert "while it was paused" in env.run_cli("schedule", "resume", "s1").stderr
    assert "while it was paused" in list_operator_messages(env)[0]
    env.expect_success("restart")
    assert env.expect_success("schedule run", "s1")["started"]
