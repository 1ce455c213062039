"""The agent lifecycle: spawn, fork, stop, start, reset, removal and sleep."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.environment import is_running, wait_until
from tests.scripts import FOREVER_MS, build_rules, send_and_wait


def write_role_file(env, **fields):
    lines = [f"{key}: {json.dumps(value)}" for key, value in {"provider": "fake", **fields}.items()]
    path = env.root / "extra.md"
    path.write_text("\n".join(["---", *lines, "---", "Help."]))
    return str(path)


def build_call_rule(tool, **arguments):
    return {"calls": [{"tool": tool, **arguments}], "reply": "RESULT: {results}"}


def get_tool_result(env, to, text):
    return json.loads(send_and_wait(env, to, text)["outcome"]["body"])


def find_state_files_containing(env, content):
    directory = Path(env.variables["TEAMLOG_HOME"], "workspaces")
    return [
        path for path in directory.rglob("*") if path.is_file() and content in path.read_bytes()
    ]


def test_added_agent_receives_its_first_task_and_persists_across_quick_start_and_restart(env):
    env.start_team({"a": {}})
    added_agent = env.expect_success("add-agent", "--task", "Count the files", env={"OWN": "1"})
    assert added_agent["agent_id"] == "ada"
    assert added_agent["role"] == "Count the files"
    assert added_agent["status"] == "idle"
    results = env.expect_success("wait", added_agent["route_id"])["results"]
    assert results[0]["body"] == "Done: Count the files"
    assert env.get_agent_variables("ada")["OWN"] == "1"
    named_agent = env.expect_success(
        "add-agent", "Ève", "--role-file", write_role_file(env, role="Edits", name="x")
    )
    assert named_agent["agent_id"] == "Ève"
    assert named_agent["role"] == "Edits"
    assert named_agent["dispatched"] is False
    assert [*env.expect_success("quick-start")["agents"]] == ["a", "ada", "Ève"]
    assert env.expect_success("restart")["agents"]["ada"]["resumed"]
    env.expect_success("remove-agent", "ADA")
    assert env.expect_success("add-agent")["agent_id"] == "alan"
    assert not env.expect_success("add-agent", "Ada")["first_send_at"]
    assert env.list_prompts("ada") == []


def test_teammates_are_notified_of_spawn_and_removal_once_without_an_extra_turn(env):
    env.start_team({"a": {}})
    env.expect_success("add-agent", "b", "--role", "Tester")
    env.expect_success("remove-agent", "b")
    for text in ("one", "two"):
        send_and_wait(env, "a", text)
    first_prompt, second_prompt = env.list_prompts("a")
    assert "[teamlog: b (Tester) has joined the team. b has left the team.]" in first_prompt
    assert "[teamlog" not in second_prompt


def test_sixteen_concurrent_spawns_of_one_name_create_one_agent(env):
    env.start_team({"a": {}})
    with ThreadPoolExecutor(16) as pool:
        names = ["twin", "TWIN"] * 8
        replies = [*pool.map(lambda name: env.send_command("add-agent", new_agent_id=name), names)]
    assert sorted(reply.get("reason") or "" for reply in replies) == ["", *["name_taken"] * 15]
    assert sorted(map(str.lower, env.list_windows())) == ["a", "twin"]
    assert len(env.list_events("agent.claimed")) == len(env.list_events("agent.born")) == 1
    failure = env.expect_failure("add-agent", "twin")
    assert (failure["alive"], failure["busy"]) == (True, False)
    assert failure["idle_s"] < 60


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["leader"], "bad_arguments"),
        (["two words"], "bad_arguments"),
        (["b", "--provider", "claud"], "bad_arguments"),
        (["b", "--provider", "claude"], "provider_missing"),
        (["b", "--worktree"], "bad_arguments"),
        (["b", "--directory", "nowhere"], "bad_arguments"),
        (["b", "--role-file", "nowhere.md"], "bad_team_file"),
        (["b", "--task", " "], "empty_message"),
        (["b", "--task", "x", "--return", "transfer"], "nothing_to_transfer"),
    ],
)
def test_rejected_spawn_stores_nothing(env, arguments, reason):
    env.start_team({"a": {}})
    version = env.get_status()["version"]
    assert env.expect_failure("add-agent", *arguments)["reason"] == reason
    assert env.get_status()["version"] == version
    assert len(os.listdir(env.workspace.get_launch_directory(""))) == 1


def test_spawn_is_rolled_back_if_the_agent_does_not_start(env):
    env.start_team({"a": {}})
    exiting_role = write_role_file(env, script={"exit_at_start": "no such model"})
    failure = env.expect_failure("add-agent", "b", "--role-file", exiting_role, "--task", "x")
    assert failure["reason"] == "agent_not_started"
    assert "no such model" in failure["error"]
    slow_role = write_role_file(env, script={"deaf_ms": FOREVER_MS})
    timed_out = env.expect_failure("add-agent", "b", "--role-file", slow_role, "--timeout", "1")
    assert "in time" in timed_out["error"]
    assert [*env.get_status()["agents"]] == env.list_windows() == ["a"]
    assert not env.list_events("message.accepted")
    assert not env.list_events("notice.posted")
    assert env.expect_success("add-agent", "b")["status"] == "idle"


def test_spawn_completes_or_is_rolled_back_after_a_coordinator_crash(env):
    env.start_team({"a": {}})
    slow_role = write_role_file(env, script={"deaf_ms": 1500})
    with ThreadPoolExecutor() as pool:
        spawn_future = pool.submit(
            env.expect_success, "add-agent", "b", "--role-file", slow_role, "--task", "x"
        )
        wait_until(lambda: "b" in env.get_status()["agents"])
        env.kill_coordinator()
        assert spawn_future.result()["dispatched"]
    accepted_events = env.list_events("message.accepted", recipient="b")
    assert len(env.list_events("agent.claimed")) == len(accepted_events)

    unresponsive_role = write_role_file(env, script={"deaf_ms": FOREVER_MS})
    argv = [env.executable, "add-agent", "c", "--role-file", unresponsive_role]
    with subprocess.Popen(argv, cwd=env.directory, env=env.variables) as caller:
        pid = wait_until(lambda: env.get_status()["agents"].get("c", {}).get("pid"))
        coordinator_pid = env.get_coordinator_pid()
        os.kill(coordinator_pid, signal.SIGSTOP)  # It must observe neither of the next two exits.
        caller.kill()
        os.kill(pid, signal.SIGKILL)
        os.kill(coordinator_pid, signal.SIGKILL)
    wait_until(lambda: [*env.get_status()["agents"]] == env.list_windows() == ["a", "b"])


def test_worker_spawns_children_within_its_own_permissions(env):
    script = build_rules(
        spawn=build_call_rule("add_agent", task="help me"),
        grant=build_call_rule(
            "add_agent", role_file_path=write_role_file(env, dangerously_skip_permissions=True)
        ),
        unrelated=build_call_rule("stop_agent", agent_id="other"),
        child=build_call_rule("stop_agent", agent_id="ada"),
    )
    (env.directory / "sub").mkdir()
    (env.team_directory / "profiles").mkdir(parents=True)
    (env.team_directory / "profiles/own.env").write_text("ACCOUNT=gateway")
    inherited_fields = {"tools": ["fs_read"], "directory": "sub", "profile": "own"}
    read_only_role = {"provider": "fake", "script": script, **inherited_fields}
    env.write_team({"w": read_only_role, "other": {}})
    env.expect_success("quick-start", "--yes", env={"KEY": "the team's"})
    env.kill_coordinator()
    assert get_tool_result(env, "w", "spawn")["route_id"] == "r1.1"
    assert env.get_agent("ada")["parent"] == "w"
    assert env.get_agent_variables("ada")["KEY"] == "the team's"
    assert env.get_agent("ada")["directory"] == "sub"
    assert env.get_agent_variables("ada")["ACCOUNT"] == "gateway"
    assert env.list_events("agent.defined", agent_id="ada")[0]["tools"] == ["fs_read"]
    assert get_tool_result(env, "w", "grant")["reason"] == "consent_required"
    assert get_tool_result(env, "w", "unrelated")["reason"] == "team_owner_mismatch"
    assert get_tool_result(env, "w", "child")["status"] == "stopped"
    assert not find_state_files_containing(env, b"the team's\0")


def test_fork_inherits_the_conversation_but_no_tasks(env):
    env.start_team({"a": {}})
    assert env.expect_failure("fork-agent", "a", "--as", "b")["reason"] == "no_session"
    first_id = send_and_wait(env, "a", "one")["message_id"]
    fork = env.expect_success(
        "fork-agent", "a", "--as", "b", "--label", "Second opinion", "--task", "two"
    )
    env.expect_success("wait", fork["route_id"])
    assert env.list_received_ids("a") == [first_id]
    assert env.list_received_ids("b") == [first_id, fork["message_id"]]
    assert "You are now b (Second opinion), a fork of a." in env.list_prompts("b")[1]
    assert env.get_agent("a")["session_id"] != env.get_agent("b")["session_id"]

    env.expect_success("clone-agent", "a", "--as", "c")
    env.expect_success("restart")  # The fork has no transcript of its own yet.
    third_id = send_and_wait(env, "c", "three")["message_id"]
    assert env.list_received_ids("c") == [first_id, third_id]


def test_stop_cancels_tasks_and_start_resumes_with_queued_messages(env):
    env.start_team({"a": build_rules(long={"turn_ms": FOREVER_MS}), "b": {}})
    pid = env.get_agent("a")["pid"]
    other_pid = env.get_agent("b")["pid"]
    first_id = env.deliver_message("a", "long")
    env.send_message("a", "queued")
    assert env.expect_success("stop-agent", "a")["routes"] == ["r1", "r2"]
    assert not is_running(pid)
    assert env.list_windows() == ["b"]
    queued = env.expect_success("send", "a", "later")
    assert queued["action"] == "teamlog start-agent a"
    assert env.expect_success("start-agent", "a")["resumed"]
    env.expect_success("wait", queued["route_id"])
    assert env.list_received_ids("a") == [first_id, queued["message_id"]]
    assert not env.expect_success("start-agent", "a")["started"]
    assert env.get_agent("b")["pid"] == other_pid
    os.unlink(env.get_agent("a")["transcript"])
    assert env.expect_failure("start-agent", "a", "--force")["unresumable"] == ["a"]
    assert not env.expect_success("start-agent", "a", "--force", "--allow-fresh")["resumed"]


def test_interrupting_another_callers_task_requires_force_and_keeps_the_queued_task(env):
    delegation_rule = {
        "calls": [{"tool": "send_message", "to": "a", "content": "long", "kind": "task"}]
    }
    env.start_team(
        {"a": build_rules(long={"turn_ms": FOREVER_MS}), "b": build_rules(delegate=delegation_rule)}
    )
    env.send_message("b", "delegate")
    wait_until(lambda: env.get_agent("a")["serves"] == "r1.1")
    assert env.expect_failure("stop-agent", "a", "--interrupt")["reason"] == "nothing_to_interrupt"
    env.send_message("a", "mine")
    assert "r1.1, which b gave it" in env.expect_failure("stop-agent", "a", "--interrupt")["error"]
    assert env.get_agent("a")["serves"] == "r1.1"
    assert env.expect_success("stop-agent", "a", "--interrupt", "--force")["routes"] == ["r1.1"]
    assert env.list_events("turn.ended", agent_id="a", ending="interrupted")
    assert env.expect_success("wait", "r2")["results"][0]["body"] == "Done: mine"


def test_removing_a_busy_agent_requires_force_and_fails_its_routes(env):
    env.start_team({"a": {"turn_ms": FOREVER_MS}, "b": {}})
    env.deliver_message("a", "long")
    assert env.expect_failure("remove-agent", "a")["reason"] == "agent_at_work"
    removal = env.expect_success("remove-agent", "a", "--from-spec", "--confirm")
    assert "role file" in removal["notes"][0]
    assert env.expect_failure("wait", "r1")["reason"] == "dead"
    assert [*env.expect_success("restart")["agents"]] == env.list_windows() == ["b"]


def test_changed_system_prompt_or_directory_requires_a_reset_which_keeps_tasks(env):
    script = build_rules(**{"still owe": {"reply": "RESULT: at last"}, "task": {"then": "mute"}})
    env.start_team({"a": script, "b": {}})
    env.deliver_message("a", "task")
    env.wait_until_idle()
    (env.directory / "sub").mkdir()
    changed_role = {"provider": "fake", "script": script, "role": "New", "directory": "sub"}
    env.write_team({"a": changed_role, "b": {}})
    conflict = env.expect_failure("quick-start")
    assert conflict["reason"] == "directory_pending"
    assert "sub" in conflict["error"]
    assert conflict["charter_changed"] == {"a": ["role"]}
    assert env.list_events("notice.posted")[0]["readers"] == ["a"]
    session_id = env.get_agent("a")["session_id"]
    pid = env.get_agent("a")["pid"]
    reset = env.expect_success("reset-agent", "a", "--discard-session")
    assert reset["session_id"] != session_id
    assert not is_running(pid)
    assert psutil.Process(reset["pid"]).cwd() == str(env.directory / "sub")
    assert env.expect_success("wait", "r1")["results"][0]["body"] == "at last"


def test_restart_reminds_each_agent_of_its_assigned_tasks(env):
    env.start_team(
        {"a": build_rules(**{"still owe": {"reply": "at last"}, "task": {"then": "mute"}})}
    )
    env.deliver_message("a", "task")
    wait_until(lambda: env.list_events("turn.ended"))
    env.expect_success("restart")
    assert env.expect_success("wait", "r1")["results"][0]["body"] == "at last"


def test_agent_with_a_running_background_process_is_not_suspended(env):
    server_script = build_rules(serve={"then": "background", "reply": "RESULT: It listens."})
    env.start_team({"a": server_script, "b": {}}, max_panes=1)
    send_and_wait(env, "a", "serve")
    send_and_wait(env, "b", "one")
    env.wait_until_idle()
    assert not env.list_events("agent.slept", agent_id="a")


def test_exceeding_max_panes_suspends_the_longest_idle_agent_and_a_message_resumes_it(env):
    env.write_team({name: {} for name in "abc"}, max_panes=2)
    started = env.expect_success("quick-start", "--yes", env={"KEY": "kept"})
    assert [agent["status"] for agent in started["agents"].values()] == ["idle", "idle", "sleeping"]
    first_id = send_and_wait(env, "a", "one")["message_id"]
    send_and_wait(env, "b", "two")
    env.kill_coordinator()
    assert send_and_wait(env, "c", "three")["outcome"]["body"] == "Done: three"
    assert env.get_agent_variables("c")["KEY"] == "kept"
    wait_until(lambda: env.list_windows() == ["b", "c"])

    env.run_pane_command("b", "send-keys", "-l", "a draft")
    wait_until(lambda: "a draft" in env.read_screen("b"))
    second_id = send_and_wait(env, "a", "four")["message_id"]
    assert env.list_received_ids("a") == [first_id, second_id]
    assert "a draft" in env.read_screen("b")
    env.run_pane_command("b", "send-keys", "C-u")
    env.wait_for_status("b", "sleeping")
    assert env.expect_success("restart")["agents"]["b"]["status"] == "sleeping"

    os.unlink(env.get_agent("b")["transcript"])
    env.send_message("b", "five")
    assert "cannot be resumed" in env.wait_for_status("b", "dead")["detail"]


def test_profile_values_are_exposed_only_to_their_agent(env):
    profile_directory = env.team_directory / "profiles"
    profile_directory.mkdir(parents=True)
    (profile_directory / "Work.env").write_bytes(
        b'\xef\xbb\xbf# mine\r\n\r\nexport OWN_KEY="s3cret"\r\n'
    )
    env.write_team({"a": {"provider": "fake", "profile": "work"}, "b": {}})
    assert "Work.env" in env.expect_failure("quick-start")["grants"][0]
    outputs = [
        env.run_cli("quick-start", "--yes"),
        env.run_cli("status", "--json"),
        env.run_cli("export"),
    ]
    assert env.get_agent_variables("a")["OWN_KEY"] == "s3cret"
    assert "OWN_KEY" not in env.get_agent_variables("b")
    (profile_directory / "Work.env").write_text("OWN_KEY=new\n\ns3cret on a line\n")
    failed_restart = env.run_cli("restart")
    outputs.append(failed_restart)
    assert "Work.env:3: expected NAME=value" in failed_restart.stderr
    assert not [output for output in outputs if "s3cret" in output.stdout + output.stderr]
    assert not find_state_files_containing(env, b"s3cret")


def test_teams_lists_the_teams_of_every_workspace(env, make_env):
    assert env.expect_success("teams")["teams"] == []
    env.start_team({"a": {}})
    env.team_directory = env.directory / ".team" / "other"
    env.write_team({"a": {"reply": "from the other"}})
    env.expect_success("quick-start", "--team", "other", "--yes")
    assert send_and_wait(env, "other/a", "hello")["outcome"]["body"] == "from the other"
    second_env = make_env(directory_name="second")
    second_env.start_team({"z": {}})
    reply = send_and_wait(second_env, f"{env.directory}::current/a", "hello")
    assert reply["outcome"]["body"] == "Done: hello"
    second_env.expect_success("stop")
    listed = [
        (team["workspace"], team["team"], team["status"])
        for team in env.expect_success("teams", cwd="/")["teams"]
    ]
    assert listed == [
        (str(env.directory), "current", "running"),
        (str(env.directory), "other", "running"),
        (str(second_env.directory), "current", "stopped"),
    ]


def test_team_agent_verbs_and_reply_keys_are_supported(env):
    assert env.expect_failure("watch", "--anything")["action"] == "teamlog events --follow"
    assert {"dry_run", "worker_readiness", "next_actions"} <= env.start_team({"a": {}}).keys()
    sent = env.expect_success("send", "a", "hello", "--task", "T-1")
    assert {"content", "verification", "stage", "reason", "channel"} <= sent.keys()
    assert env.expect_success("wait", "--task", "T-1")["results"][0]["body"] == "Done: hello"
    status = env.get_status()
    assert status["tmux_session_present"]
    assert status["agent_health"]["a"]["status"] == "IDLE"
    assert status["results"]["total"] == 1
    assert status["latest_results"][0]["task_id"] == "T-1"
    assert status["last_events"][-1]["position"] == status["version"]
    assert {"state_file", "coordinator"} <= env.expect_success("collect").keys()
    assert env.expect_failure("send", "nobody", "x")["log"] == env.workspace.coordinator_log_path


def test_imported_agent_permissions_require_consent_before_launch(env, make_env):
    env.start_team({"a": {}})
    privileged_role = write_role_file(env, dangerously_skip_permissions=True)
    failure = env.expect_failure("add-agent", "b", "--role-file", privileged_role)
    assert failure["reason"] == "consent_required"
    env.expect_success("add-agent", "b", "--role-file", privileged_role, "--yes")
    send_and_wait(env, "b", "one")
    env.expect_success("fork-agent", "b", "--as", "c")
    env.expect_success("shutdown")
    assert env.expect_success("quick-start")["status"] == "ready"
    env.expect_success("shutdown")
    export_path = env.root / "export.jsonl"
    export_path.write_text(env.run_cli("export").stdout)

    other_env = make_env(directory_name="other")
    other_env.write_team({"a": {}})
    other_env.expect_success("import", str(export_path))
    other_env.expect_success("add-agent", "harmless", "--yes")
    for command in (["quick-start"], ["restart"], ["start-agent", "b"], ["fork-agent", "b"]):
        assert other_env.expect_failure(*command)["reason"] == "consent_required"
    assert len(other_env.expect_success("quick-start", "--yes")["agents"]) == 4
