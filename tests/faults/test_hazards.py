"""Delivery failure modes, on real tmux. The agent's transcript shows what it received."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import chain

import psutil
import pytest

from tests.environment import is_running, wait_until
from tests.hostile import HOSTILE_BODIES


def build_rule(match, **fields):
    return {"rules": [{"match": match, **fields}]}


def list_dialog_keys(env, name):
    return [record["key"] for record in env.read_transcript(name) if record["type"] == "dialog_key"]


@pytest.mark.parametrize("enter_behavior", ["newline_if_hasty", "drop_first", "needs_focus"])
def test_an_enter_that_does_not_submit_is_repeated_and_messages_are_not_merged(env, enter_behavior):
    env.start_team({"a": {}, "w": {"enter": enter_behavior}})
    focused_window = env.tmux.cmd("display", "-p", "#{window_name}").stdout
    sent_ids = [env.send_message("w", "A"), env.send_message("w", "B\n" * 500)]
    env.wait_until_idle()
    assert env.list_received_ids("w") == sent_ids
    event_names = [event["event"] for event in env.list_events(message_id=sent_ids[0])]
    assert event_names.index("message.resubmitted") < event_names.index("message.delivered")
    assert env.tmux.cmd("display", "-p", "#{window_name}").stdout == focused_window


def test_enter_is_not_repeated_after_the_operator_types_in_the_input_field(env):
    env.start_team({"w": {"enter": "never"}}, evidence_timeout_sec=3)
    message_id = env.send_message("w", "ours")
    wait_until(lambda: "ours" in env.read_screen("w"))
    env.run_pane_command("w", "send-keys", "-l", "theirs")
    wait_until(lambda: "theirs" in env.read_screen("w"))
    resubmitted_events = env.list_events("message.resubmitted")
    env.wait_for_reason(message_id, "no_evidence")
    assert env.list_events("message.resubmitted") == resubmitted_events
    assert len(resubmitted_events) < 4


def test_hostile_bodies_are_one_ordinary_turn_each(env):
    env.start_team({"w": {}})
    sent_ids = [env.deliver_message("w", body) for body in HOSTILE_BODIES]
    env.wait_until_idle()
    assert env.list_received_ids("w") == sent_ids
    assert HOSTILE_BODIES[7] in env.list_prompts("w")[7]
    assert [entry["content"] for entry in env.list_inbox("w")] == HOSTILE_BODIES
    assert not (env.directory / "pwned").exists()
    for command in (["inbox", "w"], ["events"], ["peek", "w"]):
        assert "\x1b" not in env.run_cli(*command).stdout


@pytest.mark.parametrize(
    ("reason", "enable_command", "disable_command"),
    [
        ("copy_mode", ["copy-mode"], ["send-keys", "-X", "cancel"]),
        ("input_off", ["select-pane", "-d"], ["select-pane", "-e"]),
        ("synchronized", ["setw", "synchronize-panes", "on"], ["setw", "synchronize-panes", "off"]),
    ],
)
def test_delivery_is_deferred_while_tmux_would_misdirect_keys(
    env, reason, enable_command, disable_command
):
    env.start_team({"w": {}})
    env.run_pane_command("w", *enable_command)
    message_id = env.send_message("w", "one\ntwo")
    env.wait_for_reason(message_id, reason)
    assert env.list_received_ids("w") == []
    env.run_pane_command("w", *disable_command)
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]
    assert len(env.list_events("message.deferred", reason=reason)) == 1


def test_no_message_is_lost_if_the_prompt_is_drawn_before_input_is_read(env):
    env.write_team({"w": {"deaf_ms": 2000}})
    env.expect_failure("quick-start", "--yes", "--timeout", "0")
    message_id = env.send_message("w", "first task")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]


@pytest.mark.parametrize("draft", ["half a line", " "])
def test_a_draft_is_preserved_and_the_message_is_delivered_after_it(env, draft):
    env.start_team({"w": {}})
    env.run_pane_command("w", "send-keys", "-l", draft)
    wait_until(lambda: env.run_pane_command("w", "display", "-p", "#{cursor_x}") != ["2"])
    message_id = env.send_message("w", "hello")
    env.wait_for_reason(message_id, "draft")
    env.run_pane_command("w", "send-keys", "?", "Enter")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [f"{draft}?".strip(), message_id]


def test_a_dim_suggestion_is_neither_submitted_nor_waited_for(env):
    env.start_team({"w": {"suggestion": "run the tests"}})
    assert "run the tests" in env.read_screen("w")
    sent_ids = [env.deliver_message("w", "one"), env.deliver_message("w", "two")]
    env.wait_until_idle()
    assert env.list_received_ids("w") == sent_ids
    assert not env.list_events(reason="draft")


def test_no_key_reaches_a_permission_dialog(env):
    env.start_team(
        {"w": build_rule("risky", then="permission")},
        evidence_timeout_sec=1,
        startup_retry_sec=[0.1],
    )
    first_id = env.deliver_message("w", "risky")
    assert "needs a person" in env.wait_for_status("w", "blocked")["detail"]
    second_id = env.send_message("w", "1")
    env.kill_coordinator()
    timeout_reply = env.expect_failure("send", "w", "yes", "--until", "delivered", "--timeout", "4")
    assert timeout_reply["reason"] == "dialog"
    assert list_dialog_keys(env, "w") == []
    env.run_pane_command("w", "send-keys", "Enter")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [first_id, second_id, timeout_reply["message_id"]]


def test_trust_dialogs_are_answered_by_reading_their_options(env):
    agents = {"yes": {"startup_dialog": "trust_yes"}, "no": {"startup_dialog": "trust_no"}}
    start_reply = env.start_team(agents, yes=False)
    assert {agent["reason"] for agent in start_reply["agents"].values()} == {"folder_not_trusted"}
    sent_ids = {name: env.send_message(name, "kept") for name in agents}
    wait_until(lambda: len(env.list_events("delivery.deferred_startup_prompt")) == 2)
    assert list_dialog_keys(env, "yes") == list_dialog_keys(env, "no") == []
    dialog_text = env.read_screen("no")
    assert env.expect_success("quick-start", "--yes")["status"] == "ready"
    later_ids = [
        env.deliver_message("no", dialog_text),
        env.deliver_message("no", "after the quote"),
    ]
    env.wait_until_idle()
    assert "Trust this folder?" in env.read_screen("no")
    assert env.list_received_ids("yes") == [sent_ids["yes"]]
    assert env.list_received_ids("no") == [sent_ids["no"], *later_ids]
    assert list_dialog_keys(env, "yes") == ["Enter"]
    assert list_dialog_keys(env, "no") == ["Down", "Enter"]


@pytest.mark.parametrize(
    ("dialog", "expected_keys"), [("stuck_trust", ["Enter"] * 4), ("login", [])]
)
def test_exhausted_startup_retries_defer_the_message_and_notify_the_sender(
    env, dialog, expected_keys
):
    env.write_team({"w": {"startup_dialog": dialog}}, startup_retry_sec=[0.2, 0.2, 0.2])
    env.run_json("quick-start", "--yes", "--timeout", "0")
    reply = env.expect_failure("send", "w", "hello", "--until", "delivered")
    assert reply["reason"] == "trust_auto_answer_exhausted"
    retry_events = env.list_events("leader_panes.trust_auto_answer_retry_scheduled")
    assert [event["attempt"] for event in retry_events] == [2, 3, 4]
    assert env.list_events("leader_panes.trust_auto_answer_exhausted", attempt=4)
    assert env.get_agent("w")["status"] == "blocked"
    assert list_dialog_keys(env, "w") == expected_keys
    (notice,) = env.list_inbox("operator")
    assert reply["message_id"] in notice["content"]
    assert "startup dialog" in notice["content"]
    if dialog == "login":
        env.run_pane_command("w", "send-keys", "Enter")
        env.wait_until_idle()
        assert env.list_received_ids("w") == [reply["message_id"]]


def test_fifty_parallel_senders_each_keep_their_order(env):
    env.start_team({"w": {"turn_ms": 5}})

    def send_messages(sender_index):
        replies = [
            env.send_command("send", to="w", content=f"{sender_index} {index}")
            for index in range(4)
        ]
        return [reply["message_id"] for reply in replies]

    with ThreadPoolExecutor(50) as pool:
        ids_by_sender = list(pool.map(send_messages, range(50)))
    env.wait_until_idle()
    received_ids = env.list_received_ids("w")
    assert sorted(received_ids) == sorted(chain.from_iterable(ids_by_sender))
    for sent_ids in ids_by_sender:
        assert [message_id for message_id in received_ids if message_id in sent_ids] == sent_ids


def test_a_sender_killed_at_any_point_can_retry_with_the_same_message_id(env):
    env.start_team({"w": {}})
    for index in range(12):
        arguments = ["send", "w", "hello", "--message-id", f"m{index}"]
        with subprocess.Popen(
            [env.executable, *arguments], cwd=env.directory, env=env.variables
        ) as sender_process:
            time.sleep(index / 80)
            sender_process.kill()
        env.expect_success(*arguments)
    env.wait_until_idle()
    assert env.list_received_ids("w") == [f"m{index}" for index in range(12)]


def test_late_evidence_resolves_an_uncertain_message_without_a_second_turn(env):
    env.start_team({"w": {"hooks": False, "transcript_lag_ms": 3000}}, evidence_timeout_sec=0.5)
    reply = env.expect_failure("send", "w", "hello", "--until", "delivered")
    assert reply["status"] == "uncertain"
    wait_until(lambda: env.list_events("message.delivered", evidence="transcript"))
    env.wait_until_idle()
    assert env.list_received_ids("w") == [reply["message_id"]]


def test_an_idle_team_logs_no_events_and_still_receives_messages(env):
    env.start_team({"w": {}})
    version = env.get_status()["version"]
    time.sleep(3)
    assert env.get_status()["version"] == version
    message_id = env.deliver_message("w", "hello")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [message_id]


def test_a_misspelled_recipient_is_rejected_with_the_valid_names(env):
    env.start_team({"coder": {}, "tester": {}})
    version = env.get_status()["version"]
    for recipients in ("codr", "tester,codr"):
        reply = env.expect_failure("send", recipients, "hello")
        assert reply["reason"] == "target_not_in_team"
        assert "Did you mean coder?" in reply["error"]
        assert "coder, tester" in reply["action"]
    assert env.get_status()["version"] == version


def test_an_undeliverable_message_blocks_no_other_and_its_sender_is_notified(env):
    env.start_team({"asker": build_rule("ask", send_to="gone"), "gone": {}, "other": {}})
    os.kill(env.get_agent("gone")["pid"], signal.SIGKILL)
    env.wait_for_status("gone", "dead")
    env.deliver_message("asker", "ask")
    notice = wait_until(lambda: env.list_prompts("asker")[1:])[0]
    assert "from coordinator" in notice
    assert "gone has died" in notice
    reply = env.expect_failure("send", "*", "all", "--until", "delivered")
    assert (reply["status"], reply["reason"]) == ("broadcast_partial", "recipient_dead")
    assert reply["delivered_count"] == 2


def test_an_agent_becomes_idle_after_a_stale_spinner_an_escape_key_or_an_api_error(env):
    env.start_team(
        {
            "spinner": {"stale_spinner": True},
            "esc": build_rule("first", turn_ms=600_000),
            "error": build_rule("first", then="api_error"),
        }
    )
    env.expect_success("send", "*", "first", "--until", "delivered")
    env.expect_success("send", "*", "second")
    wait_until(
        lambda: env.list_events("send.deferred_busy", recipient="esc", reason="recipient_busy")
    )
    env.run_pane_command("esc", "send-keys", "Escape")
    env.wait_until_idle()
    assert [len(env.list_received_ids(name)) for name in ("spinner", "esc", "error")] == [2, 2, 2]


def test_a_stop_hook_alone_does_not_mean_idle(env):
    env.start_team({"w": build_rule("first", then="continue", turn_ms=700)})
    env.send_message("w", "first")
    second_id = env.send_message("w", "second")
    env.wait_until_idle()
    turn_ended_at = next(
        record["at"] for record in env.read_transcript("w") if record["type"] == "system"
    )
    (paste_started_event,) = env.list_events("message.exposed", message_id=second_id)
    assert datetime.fromisoformat(paste_started_event["ts"]).timestamp() > turn_ended_at


@pytest.mark.parametrize("same_session_name", [True, False])
def test_an_unrelated_pane_that_reuses_an_agents_pane_id_gets_no_input_and_survives(
    env, same_session_name
):
    session_name = env.start_team({"w": {}})["session_name"]
    agent = env.get_agent("w")
    input_path = env.root / "received"
    coordinator_pid = env.get_coordinator_pid()
    os.kill(coordinator_pid, signal.SIGSTOP)
    server_pid = int(env.tmux.cmd("display", "-p", "#{pid}").stdout[0])
    os.kill(server_pid, signal.SIGKILL)
    wait_until(lambda: not is_running(server_pid) and not is_running(agent["pid"]))
    name = session_name if same_session_name else "unrelated"
    env.tmux.cmd("-f", "/dev/null", "new-session", "-d", "-s", name, "cat")
    new_window = env.tmux.cmd(
        "new-window", "-P", "-F", "#{pane_id} #{pane_pid}", f"stty raw; cat > {input_path}"
    )
    pane_id, pid = new_window.stdout[0].split()
    assert pane_id == agent["pane_id"]
    os.kill(coordinator_pid, signal.SIGCONT)
    env.wait_for_reason(env.send_message("w", "rm -rf"), "recipient_dead")
    assert env.expect_failure("attach", "w")["reason"] == "no_pane"
    env.expect_success("shutdown")
    assert is_running(int(pid))
    assert input_path.read_bytes() == b""


def test_shutdown_kills_a_signal_ignoring_child_but_no_unrelated_process_of_the_same_name(env):
    env.start_team({"live": {"stubborn_child": True}, "dead": {"stubborn_child": True}})
    agents = [psutil.Process(agent["pid"]) for agent in env.get_status()["agents"].values()]
    processes = list(agents)
    for agent in agents:
        processes.extend(agent.children(recursive=True))
    assert [process.name() for process in processes].count("sleep") == 2
    agents[0].kill()
    with subprocess.Popen(["sleep", "600"]) as unrelated_process:
        env.expect_success("shutdown")
        survived = unrelated_process.poll() is None
        unrelated_process.kill()
    assert survived
    assert not any(is_running(process.pid) for process in processes)


def test_workers_inherit_the_callers_environment_but_not_its_identity(env):
    identity_variables = {
        "TMUX": "/elsewhere,1,0",
        "TMUX_PANE": "%9",
        "CLAUDECODE": "1",
        "CLAUDE_CODE_SESSION_ID": "leaders",
        "CLAUDE_CODE_MESSAGING_TOKEN": "leaders",
        "CODEX_THREAD_ID": "leaders",
        "TEAM_AGENT_LEADER_SESSION_UUID": "leaders",
    }
    inherited_variables = {"CLAUDE_CODE_OAUTH_TOKEN": "top-secret", "ODD": "a\nb \udcff"}
    env.write_team({"w": {}})
    env.expect_success(
        "quick-start", env={**identity_variables, **inherited_variables, "TEAM_AGENT_ID": "leader"}
    )
    process = psutil.Process(env.get_agent("w")["pid"])
    environment = process.environ()
    assert not identity_variables.keys() & environment.keys()
    assert inherited_variables.items() <= environment.items()
    assert environment["TEAM_AGENT_ID"] == "w"
    stored_files = [path for path in (env.root / "state").rglob("*") if path.is_file()]
    assert stored_files
    assert not any(b"top-secret" in path.read_bytes() for path in stored_files)
    assert "top-secret" not in str([process.cmdline(), process.parent().environ()])
    env.expect_success("restart", env={"ODD": "new"})
    assert psutil.Process(env.get_agent("w")["pid"]).environ()["ODD"] == "new"
