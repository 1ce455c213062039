"""One team on several hosts."""

import os
import signal

import psutil
import pytest

from tests.agents.conftest import RealCliEnvironment
from tests.agents.model_server import ModelServer
from tests.environment import is_running, wait_until
from tests.postgres.multi_host import join_team, start_team_on_hosts, wait_until_converged
from tests.user_tmux import UserTmux


def test_tasks_answers_transfer_and_takeover_cross_three_hosts(make_host):
    with ModelServer() as model:
        a = make_host("a")
        b = make_host("b")
        c = make_host("c", RealCliEnvironment, model=model)
        task = 'finish it <<say "RESULT: from claude">>'
        transfer_rule = {"calls": [{"tool": "transfer", "to": "claude", "content": task}]}
        script = {"rules": [{"match": "pass on", **transfer_rule}]}
        start_team_on_hosts([a, b, c], {"w": (b, script), "claude": (c, {"provider": "claude"})})
        assert a.list_windows() == ["teamlog placeholder"]
        assert b.list_windows() == ["w"]
        assert c.list_windows() == ["claude"]

        first_leader = UserTmux(a).launch_leader()
        wait_until(lambda: c.get_status()["owner_epoch"] == 1)
        assert first_leader.run_cli("send", "w", "hello")["ok"]
        wait_until(lambda: any("hello" in body for body in first_leader.list_bodies()))
        assert first_leader.run_cli("send", "w", "pass on")["ok"]
        wait_until(lambda: any("from claude" in body for body in first_leader.list_bodies()))
        assert len(c.list_received_ids("claude")) == 1 and len(first_leader.list_prompts()) == 2

        second_leader = UserTmux(b).launch_leader()
        assert second_leader.run_cli("claim-leader")["reason"] == "force_confirm_required"
        assert second_leader.run_cli("takeover", "--confirm")["owner_epoch"] == 2
        assert not first_leader.run_cli("send", "w", "from the former leader")["ok"]
        assert second_leader.run_cli("send", "claude", '<<say "RESULT: again">>')["ok"]
        wait_until(lambda: any("again" in body for body in second_leader.list_bodies()))
        assert len(first_leader.list_prompts()) == 2
        agents_by_host = [host["agents"] for host in a.expect_success("hosts")["hosts"]]
        assert agents_by_host == [[], ["leader", "w"], ["claude"]]
        assert (
            a.expect_success("usage")["agents"]["claude"]
            == c.expect_success("usage")["agents"]["claude"]
        )
        wait_until_converged(a, b, c)
        model.shutdown()


def test_an_agent_is_controlled_from_any_host(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"v": (a, {}), "w": (b, {"tokens": 500})})
    assert "fake on b" in a.run_cli("status").stdout
    assert "b (reachable)" in a.run_cli("status").stdout
    assert "hello" in a.run_cli("send", "w", "hello", "--until", "answered").stdout
    assert "hello" in a.read_screen("w")
    assert a.expect_failure("attach", "w")["reason"] == "other_host"
    assert a.expect_success("usage")["total"] == b.expect_success("usage")["total"]
    assert a.expect_success("usage")["total"]["tokens"]

    session_id = a.get_agent("w")["session_id"]
    pid = a.get_agent("w")["pid"]
    assert a.expect_success("stop-agent", "w")["status"] == "stopped" and not is_running(pid)
    assert a.expect_success("start-agent", "w")["resumed"]
    assert a.get_agent("w")["session_id"] == session_id
    assert a.expect_success("fork-agent", "w", "--as", "twin")["host"] == "b"
    assert (
        a.expect_success("handoff", "w", "--brief", "Go on as before. " * 3)["status"]
        == "handed_off"
    )
    assert b.expect_success("add-agent", "local")["host"] == "b"
    added = b.expect_success("add-agent", "remote", "--host", "A", "--task", "do it")
    assert added["host"] == "a"
    assert b.expect_success("wait", added["route_id"])["results"][0]["status"] == "done"
    assert a.expect_failure("add-agent", "--host", "z")["reason"] == "unknown_host"
    assert (
        "not a folder" in a.expect_failure("add-agent", "--host", "b", "--directory", "no")["error"]
    )
    b.expect_success("remove-agent", "remote")
    assert (a.list_windows(), b.list_windows()) == (["v"], ["local", "twin", "w"])

    b.expect_success("shutdown")
    assert not a.list_windows() and not b.list_windows()
    restarted = a.expect_success("restart")["agents"]
    assert {agent["status"] for agent in restarted.values()} == {"idle"}
    assert b.get_agent_variables("w")["HOME"] == str(b.home_directory)
    assert b.expect_success("restart")["status"] == "restarted"
    assert a.get_agent_variables("v")["HOME"] == str(a.home_directory)
    wait_until_converged(a, b)


def test_a_conversation_stays_on_its_host_until_it_is_discarded(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"w": (a, {})})
    a.deliver_message("w", "hello")
    a.write_team({"w": {"provider": "fake", "host": "b"}})
    assert a.expect_failure("quick-start")["reason"] == "directory_pending"
    assert a.expect_success("reset-agent", "w")["host"] == "a"
    pid = a.get_agent("w")["pid"]
    assert a.expect_success("reset-agent", "w", "--discard-session")["host"] == "b"
    assert not is_running(pid) and b.list_windows() == ["w"]
    message_id = a.deliver_message("w", "again")
    assert a.list_received_ids("w") == [message_id]


def test_a_profile_is_read_on_the_agents_own_host(make_host):
    a = make_host("a")
    b = make_host("b")
    (b.team_directory / "profiles").mkdir(parents=True)
    (b.team_directory / "profiles" / "own.env").write_text("ONLY_ON_B=yes\n")
    start_team_on_hosts([a, b], {"w": (b, {"provider": "fake", "profile": "own"})})
    assert b.get_agent_variables("w")["ONLY_ON_B"] == "yes"
    b.expect_success("hosts", "remove", "a")
    assert b.expect_success("restart")["status"] == "restarted"
    assert b.get_agent_variables("w")["ONLY_ON_B"] == "yes"


def test_joining_requires_a_team_consent_and_an_unused_name(make_host):
    a = make_host("a")
    b = make_host("b")
    c = make_host("c", url=None)
    assert c.expect_failure("join", "--yes")["reason"] == "no_store"
    c.write_team({"w": {"provider": "fake", "host": "b"}})
    assert c.expect_failure("quick-start", "--yes")["reason"] == "no_hosts"
    mistyped_variables = {"TEAMLOG_STORE": b.variables["TEAMLOG_STORE"] + "?schema=mistyped"}
    assert b.expect_failure("join", "--yes", env=mistyped_variables)["reason"] == "no_team"
    started = a.start_team({"w": {"provider": "fake", "host": "big"}})
    assert started["status"] == "degraded" and "join --name big" in started["next_actions"][0]
    queued_id = a.send_message("w", "waits")
    a.wait_for_reason(queued_id, "host_not_joined")
    assert b.expect_failure("join")["reason"] == "consent_required"
    assert b.expect_failure("add-agent")["reason"] == "not_joined"
    assert b.expect_failure("join", "--yes", "--name", "A")["reason"] == "name_taken"
    assert b.expect_failure("join", "--yes", "--name", "b;ig")["reason"] == "bad_arguments"
    assert b.expect_success("join", "--yes", "--name", "big")["host"] == "big"
    assert b.expect_success("join")["host"] == "big"
    assert b.expect_failure("join", "--name", "other")["reason"] == "already_joined"
    wait_until(lambda: a.get_agent("w")["transcript"] and a.list_received_ids("w") == [queued_id])
    assert len(a.list_events("host.joined")) == 2
    store_variables = {"TEAMLOG_STORE": a.variables["TEAMLOG_STORE"]}
    assert "relink --fresh" in c.expect_failure("join", "--yes", env=store_variables)["action"]
    assert c.expect_success("relink", "--fresh")
    assert c.expect_success("join", "--yes", env=store_variables)["host"] == "c"


def test_join_explains_its_consequences_before_asking_for_consent(make_host):
    a = make_host("a")
    b = make_host("b")
    a.start_team({"w": {}})
    shell = UserTmux(b).open_shell()
    shell.type_line("teamlog join --name big")
    shell.wait_for_text("Whoever can write to the team's database will be able to run agents")
    shell.type_line("y")
    shell.wait_for_text("Next: teamlog add-agent --host big")
    shell.type_line(
        "teamlog add-agent builder --host big && teamlog send builder hi && teamlog hosts"
    )
    shell.wait_for_text(f"{b.directory}  builder")


def test_agents_of_a_partitioned_host_are_unknown_and_their_messages_are_queued(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"v": (a, {}), "w": (b, {})})
    former_leader = UserTmux(b).launch_leader()
    wait_until(lambda: a.get_status()["owner_epoch"] == 1)
    b.partition()
    queued_id = a.send_message("w", "waits")
    a.wait_for_reason(queued_id, "host_unreachable")
    assert (a.get_agent("w")["status"], a.get_agent("leader")["status"]) == ("unknown", "unknown")
    assert a.expect_failure("peek", "w")["reason"] == "host_unreachable"
    assert a.expect_failure("add-agent", "--host", "b")["reason"] == "host_unreachable"
    assert a.expect_success("usage")["hosts_unreachable"] == ["b"]
    assert b.expect_failure("send", "w", "refused")["reason"] == "storage_failed"
    a.deliver_message("v", "the rest go on")

    new_leader = UserTmux(a).launch_leader()
    assert new_leader.run_cli("claim-leader")["reason"] == "force_confirm_required"
    assert new_leader.run_cli("claim-leader", "--confirm")["owner_epoch"] == 2
    leader_message_id = a.deliver_message("leader", "to the new one")
    assert a.list_received_ids("w") == []
    b.heal_partition()
    wait_until(lambda: a.list_received_ids("w") == [queued_id])
    assert leader_message_id in new_leader.list_received_ids()
    assert former_leader.list_received_ids() == []
    assert not former_leader.run_cli("send", "w", "from the former leader")["ok"]
    assert not a.list_events("agent.died")
    wait_until_converged(a, b)


@pytest.mark.parametrize("is_partitioned", [True, False])
def test_a_removed_host_loses_its_agents_and_their_routes_are_dead(make_host, is_partitioned):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"v": (b, {}), "w": (a, {"turn_ms": 600_000})})
    UserTmux(a).launch_leader()
    b.deliver_message("w", "begun")
    b.send_message("w", "not begun")
    pid = b.get_agent("w")["pid"]
    if is_partitioned:
        a.partition()
    removed = b.expect_success("hosts", "remove", "a")
    assert (removed["agents"], removed["routes"]) == (["w"], ["r1", "r2"])
    results = b.expect_failure("wait", "r1", "r2")["results"]
    assert [result["status"] for result in results] == ["dead", "dead"]
    assert b.get_agent("leader")["status"] == "stopped"
    assert b.expect_failure("hosts", "remove", "b")["reason"] == "last_host"
    assert b.expect_success("add-agent", "w")["host"] == "b"
    a.heal_partition()
    wait_until(lambda: not is_running(pid) and not os.path.exists(a.workspace.socket_path))
    assert UserTmux(b).launch_leader().run_cli("claim-leader")["owner_epoch"] == 2
    message_id = a.deliver_message("w", "still the operator")
    assert b.list_received_ids("w") == [message_id]
    join_team(a)
    assert b.expect_success("add-agent", "back", "--host", "a")["status"] == "idle"
    wait_until_converged(a, b)


def test_a_host_that_has_rebooted_joins_again_and_keeps_its_tasks(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"w": (b, {"turn_ms": 2000})})
    a.deliver_message("w", "begun")
    coordinator = psutil.Process(b.get_coordinator_pid())
    coordinator.parent().kill()
    os.killpg(coordinator.pid, signal.SIGKILL)  # with its tmux client
    b.tmux.cmd("kill-server")
    a.wait_for_status("w", "unknown")
    join_team(b)
    assert a.wait_for_status("w", "dead")["action"].endswith("teamlog restart")
    assert a.expect_success("start-agent", "w")["resumed"]
    assert a.expect_success("wait", "r1")["results"][0]["status"] == "done"


def test_a_team_moves_back_to_sqlite_with_its_digest_and_can_remove_other_hosts(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"v": (a, {}), "w": (b, {})})
    a.expect_success("shutdown")
    digest = a.get_status()["digest"]
    a.expect_success("move-log", "sqlite")
    del a.variables["TEAMLOG_STORE"]
    assert a.expect_success("verify")["digest"] == digest
    assert a.expect_success("restart")["agents"]["w"]["status"] == "unknown"
    a.expect_success("hosts", "remove", "b")
    assert a.deliver_message("v", "alone") and [*a.get_status()["agents"]] == ["v"]


def test_a_shutdown_reaches_a_host_after_its_partition_heals(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"w": (b, {})})
    pid = a.get_agent("w")["pid"]
    b.partition()
    assert a.expect_success("shutdown")["hosts_unreachable"] == ["b"] and is_running(pid)
    b.heal_partition()
    wait_until(lambda: not is_running(pid))


def test_deadlines_and_plans_continue_whichever_host_is_partitioned(make_host):
    hosts = [make_host("a"), make_host("b")]
    start_team_on_hosts(hosts, {"on-a": (hosts[0], {}), "on-b": (hosts[1], {})})
    for host, other in (hosts, hosts[::-1]):
        other.partition()
        reply = host.expect_success("send", f"on-{other.name}", "late", "--deadline", "1")
        assert host.expect_failure("wait", reply["route_id"])["results"][0]["status"] == "timeout"
        (host.directory / "plan.yaml").write_text(
            f"nodes:\n- {{id: x, agent: on-{host.name}, task: t}}\n"
        )
        assert host.expect_success("plan run", "plan.yaml", "--wait")["status"] == "done"
        other.heal_partition()
        host.wait_for_status(f"on-{other.name}", "idle")
    wait_until_converged(*hosts)


def test_files_are_read_on_the_host_that_has_them(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"v": (a, {}), "w": (b, {})})
    (b.directory / "made.txt").write_text("made")
    plan = "nodes: [{id: x, agent: w, task: t, review: true}, {id: y, agent: v, task: t, after: x}]"
    (a.directory / "plan.yaml").write_text(plan)
    job_id = a.expect_success("plan run", "plan.yaml")["id"]
    wait_until(lambda: a.expect_success("approvals")["reviews"])
    a.expect_success("plan accept", job_id, "x", "--file", "made.txt")
    wait_until(lambda: a.expect_success("plan show", job_id)["status"] == "done")
    a.expect_success(
        "schedule add", "gated", "--agent", "w", "--cron", "0 0 1 1 *", "--gate", "cat made.txt"
    )
    a.expect_success("schedule run", "s1")
    wait_until(
        lambda: any("gated" in prompt and "made" in prompt for prompt in a.list_prompts("w"))
    )


def test_a_node_whose_files_are_on_a_removed_host_fails_with_that_cause(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"v": (a, {}), "w": (b, {})})
    for host in (a, b):
        (host.directory / "made.txt").write_text("made")
    (a.directory / "plan.yaml").write_text("""nodes:
      - {id: x, agent: w, task: t, review: true}
      - {id: slow, agent: v, task: t, review: true}
      - {id: y, agent: v, task: t, after: [x, slow]}
    """)
    job_id = a.expect_success("plan run", "plan.yaml")["id"]
    wait_until(lambda: len(a.expect_success("approvals")["reviews"]) == 2)
    a.expect_success("plan accept", job_id, "x", "--file", "made.txt")
    a.expect_success("hosts remove", "b")
    a.expect_success("plan accept", job_id, "slow")
    wait_until(lambda: a.run_json("plan show", job_id)["status"] == "failed")
    failed_node, _, dependent_node = a.run_json("plan show", job_id)["nodes"]
    assert failed_node["cause"] == "Its files are on b, which has been removed."
    assert dependent_node["status"] == "skipped"
