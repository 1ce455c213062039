"""A running team always has a coordinator, and can always be inspected and stopped."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from teamlog.infra import client, supervisor
from tests.environment import is_running, wait_until
from tests.scripts import FOREVER_MS, build_rules, send_and_wait


def kill_supervisor_and_coordinator(env):
    coordinator = psutil.Process(env.get_coordinator_pid())
    coordinator.parent().kill()
    coordinator.kill()


def terminate_coordinator(env):
    env.kill_coordinator(signal.SIGTERM)


def delete_coordinator_socket(env):
    os.unlink(env.workspace.socket_path)


def find_relay(env, agent_name):
    children = psutil.Process(env.get_agent(agent_name)["pid"]).children()
    return next(child for child in children if "infra.relay" in " ".join(child.cmdline()))


@pytest.mark.parametrize(
    "disrupt_coordinator",
    [kill_supervisor_and_coordinator, terminate_coordinator, delete_coordinator_socket],
)
def test_the_coordinator_restarts_without_a_write_command(env, disrupt_coordinator):
    env.start_team({"w": {}})
    env.run_pane_command("w", "copy-mode")
    message_id = env.send_message("w", "queued")
    old_pid = env.get_coordinator_pid()
    disrupt_coordinator(env)
    wait_until(lambda: not is_running(old_pid))
    env.run_pane_command("w", "copy-mode", "-q")
    wait_until(lambda: env.list_received_ids("w") == [message_id])
    assert env.get_coordinator_pid() != old_pid
    assert env.expect_success("doctor")


def test_a_deleted_tmux_socket_is_restored_and_shutdown_leaves_no_server(env):
    env.start_team({"w": {}})
    server_pid = psutil.Process(env.get_agent("w")["pid"]).ppid()
    socket_path = env.workspace.get_tmux_socket_path("current")
    os.unlink(socket_path)
    wait_until(lambda: os.path.exists(socket_path))
    os.unlink(socket_path)
    env.expect_success("shutdown")
    wait_until(lambda: not is_running(server_pid))


def test_an_agent_whose_relay_was_killed_is_restarted_in_its_conversation(env):
    env.start_team({"w": build_rules(report={"send_to": "operator", "reply": "has tools"})})
    first_id = send_and_wait(env, "w", "first")["message_id"]
    old_pid = env.get_agent("w")["pid"]
    find_relay(env, "w").kill()
    wait_until(lambda: env.get_agent("w")["pid"] not in (None, old_pid))
    second_id = send_and_wait(env, "w", "report")["message_id"]
    assert "has tools" in [message["content"] for message in env.list_inbox("operator")]
    assert env.list_received_ids("w") == [first_id, second_id]
    assert [event["reason"] for event in env.list_events("agent.summoned")] == ["relay_lost"]


def test_a_running_team_cannot_be_given_a_new_log(env):
    env.start_team({"w": {}})
    old_log = env.get_status()["log"]
    assert env.expect_failure("relink", "--fresh")["reason"] == "team_running"
    agent_variables = {"TEAMLOG_TOKEN": env.get_agent_variables("w")["TEAMLOG_TOKEN"]}
    env.expect_success("shutdown")
    assert env.expect_failure("relink", "--fresh", env=agent_variables)["reason"] == "people_only"
    assert env.expect_success("relink", "--fresh")["log"] != old_log


@pytest.mark.parametrize("change", ["deleted", "moved", "replaced"])
def test_status_and_shutdown_work_after_the_workspace_directory_has_changed(env, change):
    env.start_team({"a": {}, "b": {"turn_ms": FOREVER_MS}})
    pids = [env.get_agent(name)["pid"] for name in "ab"]
    directory = env.directory
    if change == "moved":
        directory = env.directory.rename(env.root / "moved")
    else:
        shutil.rmtree(env.directory)
    if change == "replaced":
        env.directory.mkdir()

    def run_in_workspace(*arguments):
        return env.run_json(*arguments, "--workspace", str(directory), cwd=env.root)

    try:
        assert env.expect_success("teams", cwd=env.root)["teams"][0]["status"] == "running"
        assert change in run_in_workspace("status")["warning"]
        assert run_in_workspace("peek", "a")["ok"]
        assert not run_in_workspace("send", "a", "refused")["ok"]
        assert run_in_workspace("stop-agent", "a")["ok"]
        assert run_in_workspace("shutdown")["ok"]
        assert not any(map(is_running, pids))
    finally:
        env.directory.mkdir(exist_ok=True)


def test_shutdown_works_from_inside_a_deleted_workspace(env):
    env.start_team({"w": {}})
    pid = env.get_agent("w")["pid"]
    script = 'cd "$1" && rm -rf "$1" && "$0" shutdown'
    subprocess.run(
        ["bash", "-c", script, env.executable, env.directory], env=env.variables, check=True
    )
    env.directory.mkdir()
    assert not is_running(pid)


def test_a_broadcast_that_is_retried_after_a_spawn_reaches_its_first_recipients(env):
    env.start_team({"a": {}, "b": {}})
    arguments = {"to": "*", "content": "to all", "kind": "fyi"}
    request = client._encode_request(
        team_id=None, command_name="send", arguments=arguments, replaces_other_build=False
    )

    def send_request():
        connection = supervisor.connect_to_coordinator(env.workspace)
        reply = client._exchange_request(connection, request, timeout_s=20)
        return [delivery["message_id"] for delivery in reply["deliveries"]]

    message_ids = send_request()
    env.expect_success("add-agent", "c")
    assert send_request() == message_ids
    assert env.list_inbox("c") == []


def test_a_non_utf8_argument_is_rejected_with_its_cause(env):
    env.start_team({"w": {}})
    for arguments in (["why"], ["inbox"], ["peek"], ["status"], ["events", "--agent"]):
        assert env.expect_failure(*arguments, b"\xff")["reason"] == "not_utf8"


def test_a_file_name_that_is_too_long_is_rejected_with_its_cause(env):
    env.start_team({"w": {}})
    reply = env.expect_failure("export", "x" * 300)
    assert reply["reason"] == "file_error"
    assert reply["error"].startswith("File name too long")
