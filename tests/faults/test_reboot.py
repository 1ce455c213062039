"""What read commands report if agents died while no coordinator was running to log it."""

import os
import signal
import subprocess
import sys
from copy import deepcopy

import pytest

from teamlog.domain.state.hosts import Host
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.queries import liveness
from tests.environment import is_running, wait_until
from tests.reboot import kill_all_processes, suspend_coordinator
from tests.scripts import FOREVER_MS, build_rules
from tests.user_tmux import UserTmux

RESTART_ACTION = "teamlog restart"


def read_stream(env):
    return TeamRepository(env.workspace, writable=False).select_stream(None)


def get_observed_status(env, stream, name):
    return liveness.observe_stream(env.workspace, stream).team.get_agent(name).status


def test_after_a_reboot_each_command_shows_dead_agents_and_suggests_restart(env):
    env.start_team(
        {"busy": {"turn_ms": FOREVER_MS}, "asking": build_rules(risky={"then": "permission"})}
    )
    env.deliver_message("busy", "work")
    env.deliver_message("asking", "risky")
    env.send_message("busy", "queued")
    wait_until(lambda: env.expect_success("approvals")["approvals"])
    kill_all_processes(env)
    replayed = env.expect_success("replay")

    status = env.get_status()
    assert (status["state"], status["running"]) == ("dead", False)
    agents = status["agents"].values()
    agent_states = {(agent["status"], agent["action"], agent["pid"]) for agent in agents}
    assert agent_states == {("dead", RESTART_ACTION, None)}
    assert [message["action"] for message in status["queued_messages"]] == [RESTART_ACTION]
    assert (status["version"], status["digest"]) == (replayed["version"], replayed["digest"])
    for command in ("routes", "routes --all", "stuck-list"):
        reasons_and_actions = [
            (route["waiting_for"], route["action"])
            for route in env.expect_success(command)["routes"]
        ]
        assert reasons_and_actions == [("recipient_dead", RESTART_ACTION)] * 3
    assert env.expect_success("approvals")["approvals"] == []
    needs = env.expect_success("summary")["needs_you"]
    assert {item["id"]: item["action"] for item in needs} == dict.fromkeys(
        ("busy", "asking"), RESTART_ACTION
    )
    assert env.expect_success("why", "r1")["action"] == RESTART_ACTION
    assert env.expect_success("why", "busy")["action"] == RESTART_ACTION
    assert env.expect_failure("doctor")["action"] == RESTART_ACTION
    assert env.expect_failure("peek", "busy")["action"] == RESTART_ACTION
    assert env.expect_failure("attach", "busy")["action"] == RESTART_ACTION
    (team,) = env.expect_success("teams")["teams"]
    assert (team["status"], set(team["agents"].values())) == ("dead", {"dead"})
    for command in ("status", "approvals", "diagnose", "teams", "schedule list", "job show"):
        result = env.run_cli(*command.split())
        assert RESTART_ACTION in result.stdout + result.stderr, command
    assert replayed["agents"]["busy"]["status"] == "busy"
    assert env.expect_success("replay") == replayed

    assert env.run_cli(*team["action"].split()[1:], cwd=env.home_directory).returncode == 0
    assert env.get_status()["state"] == "running"
    assert "warning" not in env.expect_success("approvals")
    assert env.expect_success("doctor")["checks"][-1]["status"] == "ok"


def test_a_team_is_still_dead_after_a_send_has_started_its_coordinator(env):
    env.start_team({"w": {}})
    kill_all_processes(env)
    env.send_message("w", "hello")
    wait_until(lambda: env.list_events("agent.died"))
    assert env.get_status()["state"] == env.expect_success("teams")["teams"][0]["status"] == "dead"
    assert env.expect_failure("doctor")["action"] == RESTART_ACTION


def test_without_a_coordinator_only_agents_whose_processes_exited_are_dead(env):
    env.start_team({"alive": {}, "killed": {}})
    leader = UserTmux(env).launch_leader()
    env.wait_for_status("leader", "idle")
    pid = env.get_agent("killed")["pid"]
    with suspend_coordinator(env):
        assert env.get_agent("leader")["status"] == "idle"
        os.kill(pid, signal.SIGKILL)
        leader.kill_cli()
        env.wait_for_status("leader", "dead")
        assert env.wait_for_status("killed", "dead")["action"].endswith("start-agent killed")
        assert env.get_agent("alive")["status"] == "idle"
        assert env.get_status()["state"] == "running"


def test_an_agent_whose_tmux_socket_was_deleted_is_alive(env):
    env.start_team({"w": {}})
    pid = env.get_agent("w")["pid"]
    with suspend_coordinator(env):
        socket_path = env.workspace.get_tmux_socket_path("current")
        os.unlink(socket_path)
        assert env.get_agent("w")["status"] == "idle"
        assert is_running(pid)
    wait_until(lambda: os.path.exists(socket_path))


def test_a_reused_pid_is_dead_and_the_logged_state_is_not_changed(env):
    env.start_team({"w": {}})
    kill_all_processes(env)
    stream = read_stream(env)
    stream.team.agents["w"].pane.pid = os.getpid()
    team_before = deepcopy(stream.team)
    assert get_observed_status(env, stream, "w") == "dead"
    assert stream.team == team_before


@pytest.mark.parametrize(("host", "expected"), [("local", "dead"), ("remote", "idle")])
def test_only_the_agents_of_this_host_are_checked(env, host, expected):
    env.start_team({"w": {}})
    kill_all_processes(env)
    stream = read_stream(env)
    for name, key in (("local", env.workspace.key), ("remote", "another-key")):
        stream.team.hosts[name] = Host(
            name=name, workspace_key=key, directory="/project", directory_id="id", trusted=True
        )
    stream.team.agents["w"].host = host
    assert get_observed_status(env, stream, "w") == expected


def test_reading_a_live_team_without_a_coordinator_does_not_import_psutil(env):
    env.start_team({"w": {}})
    argv = [sys.executable, "-X", "importtime", env.executable, "status"]
    with suspend_coordinator(env):
        result = subprocess.run(
            argv, cwd=env.directory, env=env.variables, capture_output=True, text=True
        )
    assert "teamlog.infra.queries.liveness" in result.stderr
    assert "psutil" not in result.stderr
