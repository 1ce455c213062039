"""Delivery through Claude Code's mod, and the fallback to the paste."""

import json
import os
import random
import signal
import time

import pytest

from tests.agents.test_leader import launch_leader
from tests.environment import wait_until
from tests.user_tmux import UserTmux

EXACT_BODIES = [
    "a\ttab, a zero\N{ZERO WIDTH SPACE}width space, e\N{COMBINING ACUTE ACCENT}, \r\n and \x1b[31m",
    "/clear",
    "!touch executed @README.md \\",
    "0123456789 é\n" * 15_000,
]


@pytest.fixture
def provider():
    return "claude"


def list_transports(env):
    return [event["transport"] for event in env.list_events("message.exposed")]


def run_task(env, body):
    env.expect_success("send", "w", "-", "--until", "answered", stdin=body.encode())


def test_a_body_arrives_exactly_beside_a_draft_and_in_copy_mode(single_agent_env):
    env = single_agent_env
    env.run_pane_command("w", "send-keys", "-l", "my draft")
    wait_until(lambda: "my draft" in env.read_screen("w"))
    env.run_pane_command("w", "copy-mode")
    for body in EXACT_BODIES:
        run_task(env, body)
    prompts = env.list_prompts("w")
    assert all(
        f":\n\n{body}\n\n[" in prompt for body, prompt in zip(EXACT_BODIES, prompts, strict=True)
    )
    assert list_transports(env) == ["mod"] * len(EXACT_BODIES)
    assert env.get_agent("w")["transport"] == "mod"
    assert "my draft" in env.read_screen("w")
    assert env.run_pane_command("w", "display", "-p", "#{pane_in_mode}") == ["1"]
    assert "_next_prompt" not in env.model.requests[-1].raw


def test_after_esc_one_message_is_pasted_and_then_the_mod_is_used_again(single_agent_env):
    env = single_agent_env
    sent_ids = [env.deliver_message("w", "<<slow 60>>")]
    wait_until(lambda: env.model.requests)
    env.expect_success("cancel", "r1")
    sent_ids += [env.send_message("w", text) for text in ("one", "two")]
    env.expect_success("wait", "r2", "r3", "--timeout", "60")
    assert list_transports(env) == ["mod", "mod", "paste", "mod"]
    conversation = "".join(env.model.requests[-1].user_texts)
    assert [conversation.count(f"token:{message_id}]") for message_id in sent_ids] == [1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "settings"), [({"transport": "paste"}, {}), ({}, {"disableAllHooks": True})]
)
def test_without_the_mod_messages_are_pasted(env, fields, settings):
    env.write_claude_settings(**settings)
    env.start_team({"w": {"provider": "claude", **fields}})
    run_task(env, "hello")
    assert list_transports(env) == ["paste"]


def test_a_leader_behind_a_shell_gets_the_whole_message_and_keeps_its_draft(env):
    env.trust_directory()
    env.start_team({"w": {}})
    pane = launch_leader(env, UserTmux(env), "teamlog claude")
    pane.cmd("send-keys", "-l", "my draft")
    pane.wait_for_text("my draft")
    env.expect_success("send", "leader", "the\twhole text", "--until", "answered")
    (prompt,) = env.list_prompts("leader")
    assert "the\twhole text" in prompt
    assert "my draft" in pane.read_text()


def test_the_mod_does_not_keep_a_print_run_from_exiting(env):
    env.trust_directory()
    pane = UserTmux(env).open_shell()
    pane.type_line("teamlog claude -p hello; echo status=$?")
    pane.wait_for_text("status=0")


def test_no_message_is_lost_or_repeated_when_processes_are_killed(env):
    """TEAMLOG_TEST_KILLS sets the number of kills. There are four messages for each."""
    rng = random.Random(0)
    kill_count = int(os.environ.get("TEAMLOG_TEST_KILLS", "4"))
    env.start_team({"w": {"provider": "claude"}}, crash_retry_sec=[0] * kill_count)
    run_task(env, "The conversation must exist to be resumed.")
    sent_ids = []
    for index in range(kill_count):
        sent_ids.append(env.deliver_message("w", "<<slow 1>>"))
        sent_ids += [env.send_message("w", "work") for _ in range(3)]
        time.sleep(rng.uniform(0, 0.8))
        if index % 2:
            os.kill(env.get_agent("w")["pid"], signal.SIGKILL)
            wait_until(lambda index=index: len(env.list_events("agent.died")) > index // 2)
        else:
            env.kill_coordinator()
        env.run_json("wait", "--timeout", "90")  # this also starts a coordinator
        wait_until(lambda: not env.get_status()["open_routes"], timeout_s=90)
    assert {event["status"] for event in env.list_events("route.answered")} == {"done"}
    conversation = json.dumps(env.model.requests[-1].user_texts)
    assert all(conversation.count(f"token:{message_id}]") == 1 for message_id in sent_ids)
    positions = [conversation.index(f"token:{message_id}]") for message_id in sent_ids]
    assert positions == sorted(positions)
