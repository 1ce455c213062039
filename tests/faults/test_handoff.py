"""Handoffs of the fake agent, with coordinator crashes and failures."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.environment import wait_until
from tests.probes import read_json_lines
from tests.scripts import FOREVER_MS, build_rules, send_and_wait
from tests.user_tmux import UserTmux

BRIEF = "The parser is half done; the lexer works; next comes the error recovery."
STAGES = ["waiting", "briefing", "clearing", "carrying", "resuming"]


def build_script(turn_ms=0, **overrides):
    rules = {
        "about to be replaced": {"reply": BRIEF},
        "was replaced with": {"reply": "ready"},
        "Go on with": {"reply": "finished"},
        "hand off": {"calls": [{"tool": "handoff", "brief": BRIEF}], "reply": "Pausing here."},
        "open task": {"then": "mute"},
        "long": {"turn_ms": FOREVER_MS},
    }
    return {"turn_ms": turn_ms, **build_rules(**rules), **overrides}


def read_prompts(transcript_path):
    records = read_json_lines(transcript_path)
    return [record["message"]["content"] for record in records if "promptSource" in record]


def list_answers(env):
    return [
        (event["route_id"], event["status"], event["body"])
        for event in env.list_events("route.answered")
    ]


@pytest.mark.parametrize("kill_stage", [None, *STAGES])
def test_a_handoff_keeps_the_pane_and_routes_if_the_coordinator_is_killed_at_any_stage(
    env, kill_stage
):
    env.start_team({"w": build_script(turn_ms=900, clear="slow", transcript_lag_ms=500)})
    agent_before = env.get_agent("w")
    coordinator_pid = env.get_coordinator_pid()
    env.deliver_message("w", "open task 1")
    env.deliver_message("w", "open task 2")
    with ThreadPoolExecutor() as pool:
        handoff_future = pool.submit(env.send_command, "handoff", agent_id="w")
        wait_until(lambda: env.send_command("status")["agents"]["w"]["handoff"])
        later_reply = env.send_command("send", to="w", content="later")
        if kill_stage:
            wait_until(lambda: env.send_command("status")["agents"]["w"]["handoff"] == kill_stage)
            os.kill(coordinator_pid, signal.SIGKILL)
        reply = handoff_future.result()
        assert (reply["status"], reply["brief"]) == ("handed_off", BRIEF)
    env.expect_success("wait", later_reply["route_id"])
    agent_after = env.get_agent("w")
    assert (agent_after["pane_id"], agent_after["pid"]) == (
        agent_before["pane_id"],
        agent_before["pid"],
    )
    assert agent_after["handoff"] is None
    assert agent_after["session_id"] != agent_before["session_id"]
    assert len(read_prompts(agent_before["transcript"])) == 3
    brief_prompt, first_prompt, second_prompt, last_prompt = env.list_prompts("w")
    assert BRIEF in brief_prompt
    assert "open task 1" in first_prompt
    assert "open task 2" in second_prompt
    assert "later" in last_prompt
    assert list_answers(env) == [
        ("r1", "done", "finished"),
        ("r2", "done", "finished"),
        ("r3", "done", "Done: later"),
    ]
    assert len(env.list_events("agent.session_seen")) == 1
    (episode,) = env.list_events("agent.episode_archived")
    session_ids = episode["old_session_id"], episode["new_session_id"]
    assert session_ids == (agent_before["session_id"], agent_after["session_id"])
    assert env.expect_success("restart")["agents"]["w"]["session_id"] == agent_after["session_id"]


@pytest.mark.parametrize("hooks", [True, False])
def test_the_turn_that_requests_a_handoff_answers_no_route(env, hooks):
    env.start_team({"w": build_script(hooks=hooks)})
    assert send_and_wait(env, "w", "hand off")["outcome"]["body"] == "finished"
    assert "Pausing here." in env.list_prompts("w")[1]
    assert list_answers(env) == [("r1", "done", "finished")]


@pytest.mark.parametrize("kills_coordinator", [False, True])
def test_a_failed_handoff_releases_the_withheld_answer_once(env, kills_coordinator):
    env.start_team({"w": build_script(clear="ignore")}, evidence_timeout_sec=2)
    session_id = env.get_agent("w")["session_id"]
    env.send_message("w", "hand off")
    if kills_coordinator:
        wait_until(lambda: env.list_events("handoff.advanced", stage="clearing"))
        env.kill_coordinator()
    assert env.expect_success("wait", "r1")["results"][0]["body"] == "Pausing here."
    assert send_and_wait(env, "w", "later")["ok"]
    assert env.get_agent("w")["session_id"] == session_id
    _, notice, _ = env.list_prompts("w")
    assert "handoff of your context has failed" in notice
    assert BRIEF not in notice
    assert [route_id for route_id, *_ in list_answers(env)] == ["r1", "r2"]
    assert not env.get_status()["queued_messages"]


def test_an_agent_that_is_never_idle_or_writes_no_brief_keeps_its_context(env):
    env.start_team(
        {"w": build_script(), "mute": build_rules(replaced={"then": "mute"})}, handoff_timeout_sec=3
    )
    assert "it wrote no brief" in env.expect_failure("handoff", "mute")["error"]
    env.deliver_message("w", "long")
    assert env.expect_failure("handoff", "w", "--timeout", "0")["reason"] == "timeout"
    assert env.expect_failure("handoff", "w")["reason"] == "handoff_in_progress"
    ended_events = wait_until(lambda: env.list_events("handoff.ended", agent_id="w"))
    assert "still waiting" in ended_events[0]["failure"]
    assert not env.list_events("agent.session_seen")
    assert env.expect_failure("handoff", "w", "--brief", "short")["reason"] == "bad_arguments"


def test_a_restart_during_a_handoff_fails_it_and_never_clears_the_new_process(env):
    env.start_team({"w": build_script()})
    first_id = send_and_wait(env, "w", "one")["message_id"]
    env.run_pane_command("w", "send-keys", "-l", "a draft")
    wait_until(lambda: "a draft" in env.read_screen("w"))
    reply = env.expect_failure("handoff", "w", "--brief", BRIEF, "--timeout", "1")
    assert reply["status"] == "clearing"
    assert "a draft" in env.read_screen("w")
    env.expect_success("restart")
    second_id = send_and_wait(env, "w", "two")["message_id"]
    assert env.list_received_ids("w") == [first_id, second_id]


def test_a_manual_clear_is_detected_without_hooks(env):
    env.start_team({"w": build_script(hooks=False)})
    env.deliver_message("w", "open task")
    env.wait_until_idle()
    old_session_id = env.get_agent("w")["session_id"]
    env.run_pane_command("w", "send-keys", "/clear", "Enter")
    wait_until(lambda: env.get_agent("w")["session_id"] != old_session_id)
    send_and_wait(env, "w", "next")
    assert "you owe: r1" in env.list_prompts("w")[0]


def test_a_launched_leader_supports_handoff_and_an_unmanaged_leader_does_not(env):
    env.start_team({"w": {}})
    user_tmux = UserTmux(env)
    pane = user_tmux.launch_leader(**build_script())
    env.wait_for_status("leader", "idle")
    assert env.expect_success("handoff", "leader")["brief"] == BRIEF
    assert BRIEF in env.read_transcript("leader")[0]["body"]
    pane.kill_cli()
    unmanaged_pane = user_tmux.start_unmanaged_cli(behind_shell=True)
    assert unmanaged_pane.run_cli("claim-leader", "--confirm")["ok"]
    assert env.expect_failure("handoff", "leader")["reason"] == "handoff_unsupported"
