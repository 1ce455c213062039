"""Recovery from crashes of the coordinator and of agents, and rebuilding from the log."""

import os
import random
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from teamlog.infra import client
from teamlog.infra.supervisor import connect_to_coordinator
from teamlog.infra.version import BUILD_ID
from tests.environment import is_running, wait_until
from tests.reboot import suspend_coordinator


def wait_for_coordinator(supervisor):
    def list_running_children():
        return [child for child in supervisor.children() if is_running(child.pid)]

    return wait_until(list_running_children)[0]


def test_a_thousand_messages_survive_a_hundred_kills(env):
    scripts = {
        "a": {},
        "b": {"turn_ms": 10},
        "c": {"transcript_lag_ms": 100},
        "d": {"hooks": False},
    }
    env.start_team(scripts)
    supervisor = psutil.Process(env.get_coordinator_pid()).parent()
    rng = random.Random(1)
    sent_ids = {name: [] for name in scripts}

    def send_messages(name, count):
        sent_ids[name] += [
            env.send_command("send", to=name, content="task")["message_id"] for _ in range(count)
        ]

    with ThreadPoolExecutor(4) as pool:
        for _ in range(100):
            env.send_command("status")  # wait for the restart, so that the kill interrupts work
            coordinator = wait_for_coordinator(supervisor)
            futures = [
                pool.submit(send_messages, name, count)
                for name, count in zip(scripts, (4, 3, 2, 1), strict=True)
            ]
            time.sleep(rng.uniform(0, 0.06))
            coordinator.kill()
            for future in futures:
                future.result()
            wait_until(lambda: not is_running(coordinator.pid))  # noqa: B023
    env.wait_until_idle(timeout_s=120)
    assert sum(map(len, sent_ids.values())) == 1000
    assert len(env.tmux.cmd("list-clients").stdout) == 1
    wait_until(
        lambda: all(len(env.list_received_ids(name)) >= len(ids) for name, ids in sent_ids.items())
    )
    assert {name: env.list_received_ids(name) for name in scripts} == sent_ids
    assert len(env.list_events("message.delivered")) == 1000
    assert not env.list_events("message.uncertain")


def test_the_coordinator_restarts_automatically_and_detects_a_running_turn(env):
    env.start_team({"w": {"turn_ms": 6000}})
    first_id = env.deliver_message("w", "first")
    second_id = env.send_message("w", "second")
    wait_until(lambda: env.list_events("message.confirmed"))
    env.kill_coordinator()
    wait_until(lambda: env.list_received_ids("w") == [first_id, second_id])
    turn_ended_at = next(
        record["at"] for record in env.read_transcript("w") if record["type"] == "system"
    )
    (paste_started_event,) = env.list_events("message.exposed", message_id=second_id)
    assert datetime.fromisoformat(paste_started_event["ts"]).timestamp() > turn_ended_at


def test_a_read_starts_no_coordinator_and_doctor_reports_that_none_runs(env):
    env.start_team({"w": {}})
    with suspend_coordinator(env):
        for command in (["status"], ["events"], ["inbox", "w"], ["peek", "w"]):
            assert env.run_cli(*command).returncode == 0
        assert env.expect_failure("doctor")["reason"] == "coordinator_unavailable"
        assert env.get_status()["coordinator"]["pid"] is None
    message_id = env.deliver_message("w", "hello")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]


def test_an_agents_tool_call_starts_the_coordinator(env):
    env.start_team({"w": {"rules": [{"match": "report", "send_to": "operator", "reply": "here"}]}})
    with suspend_coordinator(env):
        env.run_pane_command("w", "send-keys", "report", "Enter")
    (received,) = wait_until(lambda: env.list_inbox("operator"))
    assert (received["sender"], received["content"], received["kind"]) == ("w", "here", "fyi")


def test_a_cli_of_another_version_replaces_the_coordinator(env):
    env.start_team({"w": {}})
    old_pid = env.get_coordinator_pid()
    request = client._encode_request(
        team_id=None, command_name="status", arguments={}, replaces_other_build=True
    )
    other_build_request = request.replace(BUILD_ID.encode(), b"0")
    connection = connect_to_coordinator(env.workspace)
    assert client._exchange_request(connection, other_build_request, timeout_s=10) is None
    wait_until(lambda: not is_running(old_pid))
    message_id = env.deliver_message("w", "hello")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]


def test_a_kill_during_start_up_leaves_one_pane_for_each_agent(env):
    names = [f"w{index}" for index in range(8)]
    env.write_team({name: {} for name in names})
    with ThreadPoolExecutor() as pool:
        start_future = pool.submit(env.expect_success, "quick-start")
        wait_until(lambda: os.path.exists(env.workspace.get_tmux_socket_path("current")))
        coordinator_pid = env.send_command("status")["coordinator"]["pid"]
        os.kill(coordinator_pid, signal.SIGKILL)
        assert start_future.result()["status"] == "ready"
    assert sorted(window.name for window in env.tmux.windows) == names
    assert len(env.list_events("agent.launch_requested")) == 8


def test_hook_evidence_is_withdrawn_if_the_agent_dies_before_writing_its_transcript(env):
    env.start_team({"w": {"transcript_lag_ms": 600_000}})
    fyi_reply = env.expect_success("send", "w", "first", "--kind", "fyi", "--until", "delivered")
    sent_ids = [fyi_reply["message_id"], env.deliver_message("w", "second")]
    os.kill(env.get_agent("w")["pid"], signal.SIGKILL)
    env.wait_for_status("w", "dead")
    withdrawn_events = env.list_events("message.evidence_withdrawn")
    assert [event["message_id"] for event in withdrawn_events] == sent_ids
    env.start_team({"w": {}})
    env.wait_until_idle()
    assert env.list_received_ids("w") == sent_ids
    assert env.expect_success("wait", "w")["results"][0]["status"] == "done"


@pytest.mark.parametrize("resolution", ["--resend", "--drop"])
def test_an_uncertain_message_is_resent_only_by_the_operator(env, resolution):
    env.start_team({"w": {"rules": [{"match": "lost", "then": "swallow"}]}}, evidence_timeout_sec=2)
    lost_id = env.send_message("w", "lost")
    next_id = env.send_message("w", "after")
    wait_until(lambda: env.list_received_ids("w") == [next_id])
    env.wait_for_reason(lost_id, "no_evidence")
    assert f"teamlog release {lost_id}" in env.list_inbox("operator")[0]["content"]
    assert f"teamlog release {lost_id}" in env.run_cli("status").stdout
    env.expect_success("shutdown")
    env.start_team({"w": {}})
    assert len(env.list_events("message.exposed", message_id=lost_id)) == 1
    env.expect_success("release", lost_id, resolution)
    env.wait_until_idle()
    assert env.list_received_ids("w") == (
        [next_id, lost_id] if resolution == "--resend" else [next_id]
    )
    assert env.expect_failure("release", lost_id, resolution)["reason"] == "not_uncertain"


@pytest.mark.parametrize("coordinator_runs", [True, False])
def test_rebuild_produces_the_same_state_and_changes_no_pane(env, coordinator_runs):
    env.start_team({"a": {}, "b": {}})
    env.deliver_message("a", "settled")
    wait_until(lambda: env.list_events("message.confirmed"))
    env.wait_until_idle()
    env.run_pane_command("b", "send-keys", "draft")
    wait_until(lambda: "draft" in env.read_screen("b"))
    env.wait_for_reason(env.send_message("b", "waits"), "draft")

    def capture_state():
        panes = [
            (env.read_screen(name), env.run_pane_command(name, "show-options", "-p"))
            for name in "ab"
        ]
        return env.get_status(), env.list_inbox("a"), env.list_inbox("b"), panes

    with nullcontext() if coordinator_runs else suspend_coordinator(env):
        state_before = capture_state()
        for path in Path(env.workspace.directory).glob("projections.db*"):
            path.unlink()
        rebuilt = env.expect_success("rebuild")
        assert rebuilt["version"] == state_before[0]["version"]
        assert rebuilt["digest"] == state_before[0]["digest"]
        assert capture_state() == state_before


def test_a_damaged_log_is_rejected_with_its_position_and_is_not_modified(env):
    env.start_team({"w": {}})
    env.deliver_message("w", "original")
    position = env.list_events("route.opened")[0]["position"]
    env.expect_success("shutdown")
    wait_until(lambda: not os.path.exists(env.workspace.socket_path))
    log_path = Path(env.workspace.log_path)
    with closing(sqlite3.connect(log_path)) as database, database:
        database.execute("UPDATE stored_events SET state = replace(state, 'original', 'tampered')")
    damaged_bytes = log_path.read_bytes()
    env.has_damaged_log = True
    for command in ("rebuild", "doctor"):
        assert f"position {position}" in env.expect_failure(command)["error"]
    Path(env.workspace.projections_path).unlink()
    for command in (["status"], ["send", "w", "hello"], ["restart"], ["quick-start"]):
        reply = env.expect_failure(*command)
        assert (reply["reason"], reply["position"]) == ("log_damaged", position)
    assert log_path.read_bytes() == damaged_bytes
    env.expect_success("relink", "--fresh")
    assert env.expect_success("quick-start")["status"] == "ready"
    assert log_path.read_bytes() == damaged_bytes


def test_the_tmux_server_survives_the_death_of_the_agent_in_the_active_window(env):
    env.start_team({"front": {}, "other": {}})
    env.run_pane_command("front", "select-window")
    coordinator_pid = env.get_coordinator_pid()
    os.kill(coordinator_pid, signal.SIGSTOP)
    os.kill(env.get_agent("front")["pid"], signal.SIGKILL)
    os.kill(coordinator_pid, signal.SIGKILL)  # its successor attaches, which moves the focus
    env.wait_for_status("front", "dead")
    message_id = env.deliver_message("other", "hello")
    assert wait_until(lambda: env.list_received_ids("other")) == [message_id]
