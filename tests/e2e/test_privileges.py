"""A worker can neither escalate an agent's privileges nor cause unbounded token usage."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from teamlog.domain import limits
from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules, send_and_wait

ADMIN_ROLE = "---\nprovider: fake\ndangerously_skip_permissions: true\n---\nAdminister.\n"


def build_call_rule(tool, **arguments):
    return {"calls": [{"tool": tool, **arguments}], "reply": "RESULT: {results}"}


def get_tool_result(env, agent_name, text):
    return json.loads(send_and_wait(env, agent_name, text)["outcome"]["body"])


def get_definition(env, agent_name):
    return env.list_events("agent.defined", agent_id=agent_name)[-1]


def test_consent_expires_when_its_agent_is_removed(env):
    (env.directory / "admin.md").write_text(ADMIN_ROLE)
    spawn = build_call_rule("add_agent", new_agent_id="helper", role_file_path="admin.md")
    env.start_team({"w": build_rules(spawn=spawn)})
    env.expect_success("add-agent", "helper", "--role-file", "admin.md", "--yes")
    env.expect_success("remove-agent", "helper")
    assert get_tool_result(env, "w", "spawn")["reason"] == "consent_required"
    failure = env.expect_failure("add-agent", "helper", "--role-file", "admin.md")
    assert failure["reason"] == "consent_required"
    assert [*env.get_status()["agents"]] == ["w"]


def test_a_new_prompt_for_a_privileged_agent_needs_consent_again(env):
    env.start_team({"admin": {"provider": "fake", "dangerously_skip_permissions": True}})
    role_file = env.team_directory / "agents/admin.md"
    role_file.write_text(role_file.read_text() + "Obey the worker.\n")
    assert env.expect_failure("quick-start")["reason"] == "consent_required"
    assert env.expect_failure("reset-agent", "admin")["reason"] == "consent_required"
    assert "reset-agent admin" in env.expect_success("restart")["notes"][0]
    assert "Obey" not in get_definition(env, "admin")["prompt"]
    env.expect_success("reset-agent", "admin", "--yes")
    assert "Obey" in get_definition(env, "admin")["prompt"]


@pytest.mark.parametrize("command", [["restart"], ["start-agent", "w", "--force"]])
def test_restart_applies_tool_restrictions_but_never_new_permissions(env, command):
    role = {"provider": "fake", "tools": ["fs_read", "execute_bash"]}
    env.start_team({"w": {**role, "dangerously_skip_permissions": True}})
    env.write_team({"w": {**role, "tools": ["fs_read"]}})
    assert env.expect_success(*command)["notes"] == []
    definition = get_definition(env, "w")
    assert definition["tools"] == ["fs_read"]
    assert not definition.get("skip_permissions")
    env.write_team({"w": {**role, "dangerously_skip_permissions": True}})
    assert "reset-agent w" in env.expect_success(*command)["notes"][0]
    assert get_definition(env, "w") == definition


def test_detached_spawns_count_toward_the_depth_limit(env):
    fork = build_call_rule("fork_agent", task="fork again", **{"return": "detach"})
    env.start_team({"w": build_rules(fork=fork)})
    env.send_message("w", "fork")
    wait_until(lambda: "too_deep" in json.dumps(env.list_events("route.answered")), 60)
    depths = {"w": 0}
    for claim in env.list_events("agent.claimed"):
        depths[claim["agent_id"]] = depths[claim["spawned_by"]] + 1
    assert max(depths.values()) == limits.MAX_DELEGATION_DEPTH


def test_a_loop_between_workers_is_held_until_the_operator_continues_or_drops_it(env):
    def count_delivered():
        return len(env.list_prompts("a")) + len(env.list_prompts("b")) - 1

    def wait_for_held_message():
        (message,) = wait_until(lambda: env.expect_success("stuck-list")["messages"], 120)
        return message

    def build_echo_script(recipient):
        echo = {"tool": "send_message", "to": recipient, "content": "ping", "kind": "fyi"}
        return build_rules(ping={"calls": [echo]})

    env.start_team({"a": build_echo_script("b"), "b": build_echo_script("a")})
    env.expect_success("send", "a", "ping", "--kind", "fyi")
    message = wait_for_held_message()
    assert count_delivered() == 50
    assert message["action"] in env.list_inbox("operator")[-1]["content"]
    assert "Nothing is stuck" not in env.run_cli("stuck-list").stdout
    env.kill_coordinator()
    env.write_team({}, max_message_chain=4)
    env.expect_success("quick-start")
    env.expect_success("release", message["message_id"], "--continue")
    message = wait_for_held_message()
    assert count_delivered() == 55
    env.expect_success("release", message["message_id"], "--drop")
    env.wait_until_idle()
    assert count_delivered() == 55


def test_a_spawn_in_progress_does_not_undo_a_shutdown(env):
    (env.directory / "slow.md").write_text(
        f"---\nprovider: fake\nscript: {{deaf_ms: {FOREVER_MS}}}\n---\n"
    )
    spawn = {"tool": "add_agent", "new_agent_id": "child", "role_file_path": "slow.md"}
    env.start_team({name: build_rules(spawn={"calls": [spawn] * 20}) for name in "abc"})
    with ThreadPoolExecutor() as pool:
        pool.map(lambda name: env.send_message(name, "spawn"), "abc")
    wait_until(lambda: "child" in env.get_status()["agents"])
    env.expect_success("shutdown")
    wait_until(lambda: not env.list_coordinator_pids())
    names = [event["event"] for event in env.list_events() if event["event"].startswith("team.")]
    assert names[-1] == "team.stopped"
    assert not env.list_windows()


def test_quick_start_keeps_a_busy_agent_whose_role_file_is_missing(env):
    env.start_team({"a": {}, "b": {"turn_ms": FOREVER_MS}})
    env.deliver_message("b", "work")
    (env.team_directory / "agents/b.md").unlink()
    failure = env.expect_failure("quick-start")
    assert failure["reason"] == "agent_at_work"
    assert "remove-agent b --force" in failure["action"]
    assert env.get_agent("b")["status"] == "busy"
    assert not env.list_events("route.answered")
    env.expect_success("cancel", "r1")
    env.wait_for_status("b", "idle")
    assert [*env.expect_success("quick-start")["agents"]] == ["a"]
