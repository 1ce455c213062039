"""The CLI commands, as an operator or a script runs them."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import libtmux
import psutil
import pytest

from teamlog.tools.cli.main import teamlog
from tests.environment import is_running, wait_until


@pytest.fixture
def run_in_terminal(env):
    """A function that runs teamlog on a separate tmux server and returns its pane."""
    server = libtmux.Server(socket_path=env.root / "own.sock", config_file="/dev/null")

    def run_command(*arguments):
        variables = [f"{name}={value}" for name, value in env.variables.items()]
        command = shlex.join(["env", *variables, env.executable, *arguments]) + "; cat"
        return server.new_session(window_command=command, start_directory=env.directory).active_pane

    yield run_command
    server.cmd("kill-server")


def read_pane_text(pane):
    return "\n".join(pane.capture_pane())


def test_readme_steps_deliver_a_message(env):
    assert env.expect_failure("status")["action"] == "teamlog quick-start"
    assert env.expect_failure("quick-start")["action"] == "teamlog init"
    assert env.run_cli("init", "--provider", "fake").returncode == 0
    assert env.expect_failure("init")["reason"] == "team_exists"
    assert "2 of 2 agents ready" in env.run_cli("quick-start", "--yes").stdout
    (env.directory / "sub").mkdir()
    sent = env.run_cli(
        "send", "Coder", "add", "a test", "--until", "delivered", cwd=env.directory / "sub"
    )
    assert sent.stdout.startswith("delivered")
    assert "evidence: hook" in sent.stdout
    wait_until(lambda: "Done: add a test" in env.read_screen("coder"))
    assert "add a test" in env.run_cli("inbox", "coder").stdout
    assert "reviewer  fake  idle" in env.run_cli("status").stdout
    assert sorted(path.name for path in env.directory.iterdir()) == [".team", "sub"]
    assert os.stat(env.workspace.directory).st_mode & 0o777 == 0o700
    server_pid = int(env.tmux.cmd("display", "-p", "#{pid}").stdout[0])
    coordinator_pid = env.get_coordinator_pid()
    env.expect_success("shutdown")
    wait_until(lambda: not is_running(coordinator_pid) and not is_running(server_pid))
    assert env.get_agent("coder")["status"] == "stopped"


def test_demo_exits_and_leaves_no_files_or_processes(env):
    temporary_directory = env.root / "scratch"
    temporary_directory.mkdir()
    result = env.run_cli("demo", env={"TMPDIR": str(temporary_directory)})
    assert result.returncode == 0
    assert "each of the 8 messages once" in result.stdout
    assert "r1 from planner: done" in result.stdout
    assert "All 12 tests pass." in result.stdout
    assert not list(temporary_directory.iterdir())
    assert not (env.root / "state").exists()
    commands = (
        " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])
    )
    assert not [command for command in commands if str(temporary_directory) in command]


def test_quick_start_asks_for_consent_once_and_lists_agents_that_skip_permissions(
    env, run_in_terminal
):
    env.write_team({"w": {"provider": "fake", "dangerously_skip_permissions": True}})
    assert env.expect_failure("quick-start")["reason"] == "consent_required"
    pane = run_in_terminal("quick-start")
    wait_until(lambda: "Do you trust this folder?" in read_pane_text(pane))
    assert "w runs commands without asking for permission" in read_pane_text(pane)
    pane.send_keys("y")
    wait_until(lambda: "1 of 1 agents ready" in read_pane_text(pane))
    env.expect_success("quick-start")
    env.write_team({"new": {"provider": "fake", "dangerously_skip_permissions": True}})
    assert env.expect_failure("quick-start")["reason"] == "consent_required"


def test_attach_shows_the_agent_and_messages_are_still_delivered(env, run_in_terminal):
    (env.home_directory / ".tmux.conf").write_text("set -g destroy-unattached on\nkill-server\n")
    env.start_team({"first": {}, "second": {}})
    pane = run_in_terminal("attach", "second")
    wait_until(lambda: "fake agent second" in read_pane_text(pane))
    env.deliver_message("second", "while watched")
    wait_until(lambda: "Done: while watched" in read_pane_text(pane))


def test_send_accepts_several_recipients_or_a_broadcast(env):
    env.start_team({"a": {}, "b": {}, "c": {}})
    fanout = env.expect_success(
        "send", "--to", "a, b,a", "some", "--task", "T-1", "--until", "delivered"
    )
    assert (fanout["status"], fanout["targets"]) == ("fanout_delivered", ["a", "b"])
    for _ in range(2):
        broadcast = env.expect_success(
            "send", "*", "all", "--message-id", "once", "--until", "delivered"
        )
    assert (broadcast["status"], broadcast["delivered_count"]) == ("broadcast_delivered", 3)
    env.wait_until_idle()
    assert [len(env.list_received_ids(name)) for name in "abc"] == [2, 2, 1]
    token = f"[team-agent-token:{fanout['deliveries'][0]['message_id']}]"
    expected_prompt = f"Team Agent message from operator for T-1:\n\nsome\n\n{token}"
    assert env.list_prompts("a")[0] == expected_prompt


def test_text_may_start_with_a_dash_but_a_misspelled_option_is_rejected(env):
    env.start_team({"w": {}})
    env.expect_success("send", "w", "- the first\n- the second", "--kind", "fyi")
    env.expect_success("send", "w", "--", "--force")
    assert env.run_cli("send", "w", "hello", "--untill", "delivered").returncode == 2
    contents = [message["content"] for message in env.list_inbox("w")]
    assert contents == ["- the first\n- the second", "--force"]


def test_message_id_permanently_identifies_one_message(env):
    env.start_team({"w": {}})
    env.expect_success("send", "w", "hello", "--message-id", "m", "--until", "delivered")
    env.wait_until_idle()
    env.expect_success("restart")
    assert env.expect_success("send", "w", "hello", "--message-id", "m")["status"] == "delivered"
    assert env.expect_failure("send", "w", "other", "--message-id", "m")["reason"] == "duplicate"
    assert env.list_received_ids("w") == ["m"]


def test_invalid_input_is_rejected_and_nothing_is_stored(env):
    env.start_team({"w": {}})
    version = env.get_status()["version"]
    oversized_body = b"x" * (2**20 + 1)
    assert env.expect_failure("send", "w", "-", stdin=oversized_body)["reason"] == "body_too_large"
    assert env.expect_failure("send", "w", "--file", "/dev/zero")["reason"] == "body_too_large"
    assert env.expect_failure("send", "w", "-", stdin=b"\xff")["reason"] == "not_utf8"
    assert env.expect_failure("send", "w", "\udcff")["reason"] == "not_utf8"
    assert env.expect_failure("send", "w", " ")["reason"] == "empty_message"
    assert env.expect_failure("send", "w", "x", "--message-id", "a b")["reason"] == "bad_id"
    assert env.expect_failure("status", "--team", "other")["reason"] == "unknown_team"
    for command in ("status", "peek", "inbox", "attach"):
        assert env.expect_failure(command, "nobody")["reason"] == "target_not_in_team"
    assert env.run_cli("send", "w").returncode == 2
    assert "status" in env.run_cli("staus").stderr
    assert env.get_status()["version"] == version


def test_body_of_the_maximum_size_is_not_truncated(env):
    env.start_team({"w": {}})
    body = "\x01" * 2**20
    message_id = env.deliver_message("w", body)
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]
    assert "read_message" in env.list_prompts("w")[0]
    assert env.send_command("read_message", message_id=message_id)["content"] == body


def test_missing_program_or_invalid_role_file_starts_nothing(env):
    env.write_team({"a": {}, "b": {"provider": "codex"}})
    assert env.expect_failure("quick-start", env={"PATH": "/nowhere"})["reason"] == "tmux_missing"
    bin_directory = env.root / "bin"
    bin_directory.mkdir()
    (bin_directory / "tmux").symlink_to(shutil.which("tmux"))
    for command in ("quick-start", "doctor"):
        reply = env.expect_failure(command, env={"PATH": str(bin_directory)})
        assert reply["action"] == "npm install -g @openai/codex"
    env.write_team({"b": {"provider": "codx"}})
    assert "agents/b.md:2: provider:" in env.expect_failure("quick-start")["error"]
    assert env.expect_failure("status")["reason"] == "no_team"
    assert not list(Path(env.workspace.directory).glob("launches/*"))


def test_agent_that_exits_at_startup_is_reported_and_its_output_is_readable(env):
    program = env.root / "bin" / "claude"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho; echo no licence; exit 3\n")
    program.chmod(0o755)
    env.write_team({"a": {}, "b": {"provider": "claude"}})
    reply = env.expect_failure(
        "quick-start", env={"PATH": f"{program.parent}:{env.variables['PATH']}"}
    )
    assert reply["action"] == "teamlog peek b"
    assert [agent["status"] for agent in reply["agents"].values()] == ["idle", "dead"]
    assert "no licence" in env.read_screen("b")


def test_restart_resumes_sessions_and_fails_atomically_if_a_transcript_is_missing(env):
    env.start_team({"a": {}, "b": {}, "never": {}})
    first_id = env.deliver_message("a", "first")
    env.deliver_message("b", "first")
    wait_until(lambda: len(env.list_events("message.confirmed")) == 2)
    agents_before = env.get_status()["agents"]
    os.unlink(agents_before["b"]["transcript"])
    assert env.expect_failure("restart")["unresumable"] == ["b"]
    assert all(is_running(agent["pid"]) for agent in agents_before.values())
    env.expect_success("shutdown")
    second_reply = env.expect_success("send", "a", "while down")
    assert second_reply["waiting_for"] == "recipient_stopped"
    agents_after = env.expect_success("restart", "--allow-fresh")["agents"]
    is_resumed = [
        agents_after[name]["session_id"] == agents_before[name]["session_id"]
        for name in agents_after
    ]
    assert is_resumed == [True, False, False]
    env.wait_until_idle()
    assert env.list_received_ids("a") == [first_id, second_reply["message_id"]]


def test_quick_start_applies_role_file_changes_and_keeps_running_agents(env):
    env.start_team({"kept": {}, "left": {}})
    kept_pid = env.get_agent("kept")["pid"]
    env.run_pane_command("left", "copy-mode")
    queued_id = env.expect_success("send", "left", "never taken", "--kind", "fyi")["message_id"]
    (env.team_directory / "agents/left.md").unlink()
    agents = env.start_team({"new": {}})["agents"]
    assert list(agents) == ["kept", "new"]
    assert agents["kept"]["pid"] == kept_pid
    wait_until(lambda: env.list_events("message.failed", message_id=queued_id))
    assert "has left the team" in env.list_inbox("operator")[0]["content"]
    assert sorted(window.name for window in env.tmux.windows) == ["kept", "new"]


def test_two_teams_in_one_workspace_are_isolated(env):
    env.start_team({"w": {}})
    other_directory = env.team_directory.with_name("other")
    shutil.copytree(env.team_directory, other_directory)
    env.expect_success("quick-start", str(other_directory), "--name", "second")
    assert env.expect_failure("send", "w", "hello")["reason"] == "team_ambiguous"
    env.expect_success("send", "w", "hello", "--team", "second", "--until", "delivered")
    env.expect_success("shutdown", "--team", "other")
    assert env.get_agent("w")["status"] == "idle"
    assert env.list_inbox("w") == []


def test_caller_is_identified_by_its_token_and_a_stale_token_is_rejected(env):
    env.start_team({"a": {}, "b": {}}, worker_to_worker=False)
    agent_variables = {"TEAMLOG_TOKEN": env.get_agent_variables("a")["TEAMLOG_TOKEN"]}
    reply = env.expect_success("send", "leader", "report", env=agent_variables)
    assert (reply["sender"], reply["waiting_for"]) == ("a", "leader_not_attached")
    failure = env.expect_failure("send", "b", "hi", env=agent_variables)
    assert failure["reason"] == "peer_messages_off"
    assert env.expect_failure("shutdown", env=agent_variables)["reason"] == "team_owner_mismatch"
    env.expect_success("restart")
    failure = env.expect_failure("send", "leader", "late", env=agent_variables)
    assert failure["reason"] == "stale_token"


def test_caller_in_an_agent_pane_is_identified_without_a_token(env):
    program = env.root / "bin" / "claude"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\nenv -u TEAMLOG_TOKEN {env.executable} send operator hi; cat\n")
    program.chmod(0o755)
    env.write_team({"w": {"provider": "claude"}})
    env.run_json(
        "quick-start", "--timeout", "0", env={"PATH": f"{program.parent}:{env.variables['PATH']}"}
    )
    assert wait_until(lambda: env.list_inbox("operator"))[0]["sender"] == "w"


def test_events_can_be_followed_and_each_names_its_cause(env):
    env.start_team({"w": {}})
    arguments = [env.executable, "events", "--follow", "--json", "--limit", "1"]
    with subprocess.Popen(
        arguments, cwd=env.directory, env=env.variables, stdout=subprocess.PIPE
    ) as follower:
        try:
            follower.stdout.readline()
            env.kill_coordinator()
            message_id = env.send_message("w", "hello")
            message_events = []
            while not message_events or message_events[-1]["event"] != "message.delivered":
                event = json.loads(follower.stdout.readline())
                if event.get("message_id") == message_id:
                    message_events.append(event)
        finally:
            follower.kill()
    assert message_events[0]["event"] == "message.accepted"
    assert message_events[0]["actor"] == "operator"
    expected_causes = [None, *(event["position"] for event in message_events[:-1])]
    assert [event["cause"] for event in message_events] == expected_causes


def test_events_follow_continues_after_a_purge(env):
    for _ in range(3):
        env.expect_success("append", "x.old")
    arguments = [env.executable, "events", "--follow", "--json", "--limit", "1"]
    with subprocess.Popen(
        arguments, cwd=env.directory, env=env.variables, stdout=subprocess.PIPE
    ) as follower:
        try:
            follower.stdout.readline()
            env.expect_success("purge", "--confirm")
            env.expect_success("append", "x.new")
            assert json.loads(follower.stdout.readline())["event"] == "x.new"
        finally:
            follower.kill()


@pytest.mark.parametrize("change", ["moved", "replaced"])
def test_moved_or_replaced_directory_is_detected_and_inherits_no_trust(env, change):
    env.start_team({"w": {"startup_dialog": "trust_yes"}})
    env.expect_success("shutdown")
    message_id = env.send_message("w", "kept")
    moved_directory = env.directory.rename(env.root / "moved")
    if change == "moved":
        env.directory = moved_directory
    else:
        shutil.copytree(moved_directory, env.directory)
    reply = env.expect_failure("status")
    assert change in reply["error"]
    assert "teamlog relink" in reply["action"]
    env.expect_success("relink")
    assert env.expect_success("restart")["agents"]["w"]["reason"] == "folder_not_trusted"
    env.expect_success("quick-start", "--yes")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]


def test_special_characters_c_locale_and_long_paths_are_supported(make_env):
    env = make_env(directory_name='it\'s a "dir" #{x} $y; %41? 日本語')
    env.variables |= {
        "LANG": "C",
        "TEAMLOG_HOME": str(env.root / ("state #?%41 $x;" + "x" * 100)),
    }
    names = ["-dash", "007", "レビュー", "हिन्दी"]
    env.start_team({name: {"startup_dialog": "trust_no"} for name in names})
    reply = env.expect_success("send", "*", "héllo", "--until", "delivered")
    assert reply["targets"] == sorted(names)
    assert "héllo" in wait_until(lambda: env.list_prompts("レビュー"))[0]


def test_help_lists_every_command_and_a_misspelled_command_gets_a_suggestion(env):
    command_section = env.run_cli("--help").stdout.partition("Commands:")[2]
    listed = re.findall(r"^  (\S+)", command_section, re.MULTILINE)
    assert teamlog.get_command(None, "none of them") is None
    assert {*listed, "fake"} == {*teamlog.commands}
    assert len(listed) > 30
    assert "'status'" in env.run_cli("staus").stderr
