"""Exactly-once, in-order delivery to the real CLIs, checked in the model's requests."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from teamlog.infra.providers import CLI_PROVIDERS, PROVIDERS
from tests.agents.conftest import MODELS
from tests.environment import parse_message_id, wait_until

AGENTS = {name: {"provider": name} for name in CLI_PROVIDERS}


def assert_delivered_once_in_order(env, sent_ids):
    """`sent_ids` maps each agent's name to the ids of all messages that were sent to it."""
    env.wait_until_idle(timeout_s=120)
    delivered = env.list_events("message.delivered")
    for name, message_ids in sent_ids.items():
        assert env.list_received_ids(name) == message_ids
        assert len(env.model.list_requests(name)[-1].user_texts) == len(message_ids)
        logged_ids = [event["message_id"] for event in delivered if event["recipient"] == name]
        assert logged_ids == message_ids
    assert {event["evidence"] for event in delivered} <= {"hook", "transcript"}
    assert not env.list_events("message.uncertain")


def wait_for_message_id(env, sender, recipient):
    """Return the id of the first message from `sender` in the inbox of `recipient`."""

    def list_messages():
        return [message for message in env.list_inbox(recipient) if message["sender"] == sender]

    return wait_until(list_messages)[0]["message_id"]


def test_twenty_messages_reach_each_model_once_and_in_order(env):
    started = env.start_team(AGENTS)
    assert started["status"] == "ready"
    sent_ids = {
        name: [env.send_message(name, f"task {number}") for number in range(20)] for name in AGENTS
    }
    assert_delivered_once_in_order(env, sent_ids)
    for name in AGENTS:  # a hook that starts a process can come after the transcript
        evidence = {
            event["evidence"] for event in env.list_events("message.delivered", recipient=name)
        }
        if name in ("claude", "codex"):
            assert evidence == {"hook"}
        else:
            assert "hook" in evidence
    wait_until(lambda: len(env.list_events("message.confirmed")) == 20 * len(AGENTS))
    assert "scripted-secret" not in env.run_cli("events", "--json").stdout
    assert "trust" not in (env.home_directory / ".codex/config.toml").read_text()


def test_delivery_is_exactly_once_across_twenty_coordinator_kills(env):
    env.start_team(AGENTS)
    rng = random.Random(7)
    sent_ids = {name: [] for name in AGENTS}
    with ThreadPoolExecutor() as pool:
        for number in range(20):
            pid = env.get_coordinator_pid()
            sends = {name: pool.submit(env.send_message, name, f"task {number}") for name in AGENTS}
            time.sleep(rng.uniform(0.08, 0.4))
            os.kill(pid, signal.SIGKILL)
            for name, send in sends.items():
                sent_ids[name].append(send.result())
    assert_delivered_once_in_order(env, sent_ids)


def test_a_model_can_send_and_read_messages_after_the_coordinator_was_killed(env):
    env.start_team(AGENTS)
    env.kill_coordinator()
    for name, recipient in pairwise([*AGENTS, "claude"]):
        call = ["send_message", {"to": recipient, "content": f"from {name}\twith a tab"}]
        env.deliver_message(name, f"<<tool {json.dumps(call)}>>")
        message_id = wait_for_message_id(env, sender=name, recipient=recipient)
        call = ["read_message", {"message_id": message_id}]
        env.deliver_message(recipient, f"<<tool {json.dumps(call)}>>")
        env.wait_until_idle()
        assert env.list_received_ids(recipient).count(message_id) == 1
        (result,) = env.model.list_requests(recipient)[-1].tool_results
        assert f"from {name}\\twith a tab" in result.replace("\\\\", "\\").replace("\\\\", "\\")


def test_two_agents_in_one_directory_each_resume_their_own_conversation(env, provider):
    env.start_team({name: {"provider": provider} for name in "ab"})
    sent_ids = {name: [env.deliver_message(name, f"{name} before")] for name in "ab"}
    env.wait_until_idle()
    sessions = {name: env.get_agent(name)["session_id"] for name in "ab"}
    env.expect_success("shutdown")
    for name in "ab":
        sent_ids[name].append(env.send_message(name, f"{name} while down"))
    assert all(agent["resumed"] for agent in env.expect_success("restart")["agents"].values())
    assert_delivered_once_in_order(env, sent_ids)
    for name in "ab":
        conversation = env.model.list_requests(name)[-1].user_texts
        assert [*map(parse_message_id, conversation)] == sent_ids[name]
        assert env.get_agent(name)["session_id"] == sessions[name]

    os.unlink(env.get_agent("a")["transcript"])
    error = env.expect_failure("restart")
    assert (error["reason"], error["unresumable"]) == ("refused_resume_atomicity", ["a"])
    agents = env.expect_success("restart", "--allow-fresh")["agents"]
    assert (agents["a"]["resumed"], agents["b"]["resumed"]) == (False, True)
    last_ids = {name: env.deliver_message(name, f"{name} after") for name in "ab"}
    env.wait_until_idle()
    received_ids = {
        name: [*map(parse_message_id, env.model.list_requests(name)[-1].user_texts)]
        for name in "ab"
    }
    assert received_ids == {"a": [last_ids["a"]], "b": [*sent_ids["b"], last_ids["b"]]}


def test_the_role_files_model_and_effort_are_used(env):
    env.start_team(
        {name: {**AGENTS[name], "model": MODELS[name], "effort": "low"} for name in AGENTS}
    )
    for name in AGENTS:
        env.send_message(name, "hello")
    env.wait_until_idle()
    first = {name: env.model.list_requests(name)[0] for name in AGENTS}
    assert {name: request.model for name, request in first.items()} == MODELS
    assert first["claude"].body["output_config"]["effort"] == "low"
    assert first["codex"].body["reasoning"]["effort"] == "low"
    assert first["copilot"].body["reasoning_effort"] == "low"  # Gemini has no such setting


def test_a_killed_agent_keeps_its_messages_and_its_conversation(single_agent_env):
    first = single_agent_env.deliver_message("w", "first")
    wait_until(lambda: single_agent_env.list_events("route.answered"))
    single_agent_env.wait_until_idle()
    os.kill(single_agent_env.get_agent("w")["pid"], signal.SIGKILL)
    wait_until(lambda: single_agent_env.list_events("agent.died"))
    second = single_agent_env.send_message("w", "second")
    single_agent_env.wait_until_idle()
    assert single_agent_env.list_received_ids("w") == [first, second]
    # Gemini shows this text until it has resumed its session.
    assert "Prompts will be queued" not in single_agent_env.read_screen("w")
    assert len(single_agent_env.model.list_requests("w")[-1].user_texts) == 2


def test_a_clear_begins_a_new_conversation_with_the_same_role_and_tools(single_agent_env, provider):
    single_agent_env.deliver_message("w", "before")
    single_agent_env.wait_until_idle()
    old_agent = single_agent_env.get_agent("w")
    single_agent_env.submit_prompt("w", "/clear")
    wait_until(lambda: "Done." not in single_agent_env.read_screen("w"))
    if PROVIDERS[provider].reports_session_after_clear:
        wait_until(lambda: single_agent_env.get_agent("w")["session_id"] != old_agent["session_id"])
    else:
        time.sleep(1)  # Copilot looks idle briefly before it shows that it reloads its tools
    message_id = single_agent_env.deliver_message(
        "w", f"after <<tool {json.dumps(['routes', {}])}>>"
    )
    wait_until(lambda: single_agent_env.list_events("message.confirmed", message_id=message_id))
    single_agent_env.wait_until_idle()
    new_agent = single_agent_env.get_agent("w")
    last_request = single_agent_env.model.requests[-1]
    assert new_agent["session_id"] != old_agent["session_id"]
    assert new_agent["transcript"] != old_agent["transcript"]
    assert last_request.agent == "w"
    assert [*map(parse_message_id, last_request.user_texts)] == [message_id]
    assert "r2" in last_request.tool_results[0]


def test_claude_receives_messages_with_its_hooks_disabled(env):
    env.write_claude_settings(disableAllHooks=True)
    env.start_team({"w": {"provider": "claude"}})
    sent_ids = [env.send_message("w", f"task {number}") for number in range(3)]
    assert_delivered_once_in_order(env, {"w": sent_ids})
    assert {event["evidence"] for event in env.list_events("message.delivered")} == {"transcript"}


def test_a_turn_that_another_stop_hook_continues_is_not_idle(env):
    flag_path = env.root / "continued"
    block = json.dumps({"decision": "block", "reason": "go on"})
    command = f"test -e {flag_path} || {{ touch {flag_path}; echo '{block}'; }}"
    env.write_claude_settings(
        hooks={"Stop": [{"hooks": [{"type": "command", "command": command}]}]}
    )
    env.start_team({"w": {"provider": "claude"}})
    env.model.delay_s = 1
    env.send_message("w", "first")
    second = env.send_message("w", "second")
    env.wait_until_idle()
    first, continued, last_request = env.model.list_requests("w")
    assert "go on" in continued.raw
    assert "go on" not in first.raw
    assert env.list_received_ids("w")[-1] == second
    assert last_request.at > continued.at + 1
    assert (
        env.list_events("message.exposed")[1]["position"]
        > env.list_events("turn.ended")[0]["position"]
    )
