"""`provider: command`, with programs that have no teamlog integration."""

import sys

import pytest

from tests.environment import wait_until
from tests.hostile import HOSTILE_BODIES
from tests.scripts import send_and_wait

PROGRAM = """
import os, sys, time
if "readline" in sys.argv:
    import readline
print("charter:", open(os.environ["TEAMLOG_CHARTER_FILE"]).read().split()[2], *sys.argv[1:])
while True:
    line = input("agent> ")
    print(line, file=open("inputs", "a"))
    if "slow" in line:
        print("thinking")
        time.sleep(4)
    if "confirm" in line:
        print(input("Really? [y/n] "), file=open("inputs", "a"))
    numbers = range(300) if "much" in line else []
    print(*numbers, sep="\\n")
    print("RESULT: read", len(line))
"""


@pytest.fixture(params=["plain", "readline"])
def single_agent_env(env, request):
    (env.directory / "agent.py").write_text(PROGRAM)
    command = [sys.executable, "agent.py", request.param, "{session_id}"]
    env.write_team({"w": {"provider": "command", "command": command}})
    assert "agent.py" in env.expect_failure("quick-start")["grants"][0]
    assert env.expect_success("quick-start", "--yes")["agents"]["w"]["status"] == "idle"
    return env


def read_inputs(env):
    return (env.directory / "inputs").read_text().split("\n")[:-1]


def test_each_message_is_one_input_and_the_output_is_the_answer(single_agent_env):
    env = single_agent_env
    bodies = ["slow\nand in two lines", "much", "é" * 50_000, *HOSTILE_BODIES]
    message_ids = [env.send_message("w", body) for body in bodies]
    results = env.expect_success("wait", "--timeout", "100")["results"]
    expected_tokens = [f"[team-agent-token:{message_id}]" for message_id in message_ids]
    assert [line.split()[-1] for line in read_inputs(env)] == expected_tokens
    assert results[0]["body"] == f"thinking\n\nread {len(read_inputs(env)[0])}"
    assert results[1]["body"].split()[:-2] == [str(number) for number in range(300)]
    assert f"teamlog inbox w --message={message_ids[2]}" in read_inputs(env)[2]
    assert {event["evidence"] for event in env.list_events("message.delivered")} == {"screen"}
    session_id = env.get_agent("w")["session_id"]
    assert env.expect_success("restart")["agents"]["w"]["resumed"]
    assert "charter: w" in env.read_screen("w")
    assert session_id in env.read_screen("w")


def test_no_message_is_typed_into_a_draft_or_a_confirmation_prompt(single_agent_env):
    env = single_agent_env
    env.run_pane_command("w", "send-keys", "-l", "my draft")
    wait_until(lambda: "my draft" in env.read_screen("w"))
    env.wait_for_reason(env.send_message("w", "confirm"), "draft")
    env.run_pane_command("w", "send-keys", "C-u")
    wait_until(lambda: "Really?" in env.read_screen("w"))
    assert env.expect_failure("send", "w", "next", "--until", "delivered", "--timeout", "4.5")
    env.run_pane_command("w", "send-keys", "y", "Enter")
    env.expect_success("wait")
    first, answer, second = read_inputs(env)
    assert first.startswith("Team Agent")
    assert answer == "y"
    assert "next" in second


def test_sessionless_command_needs_allow_fresh_to_restart_and_a_shell_is_rejected(env):
    (env.directory / "agent.py").write_text(PROGRAM)
    env.start_team({"a": {}})
    assert "shell" in env.expect_failure("add-agent", "--command", "/bin/bash -i", "--yes")["error"]
    add_arguments = "add-agent", "w", "--command", f"{sys.executable} agent.py"
    assert env.expect_failure(*add_arguments)["reason"] == "consent_required"
    env.expect_success(*add_arguments, "--yes")
    assert send_and_wait(env, "w", "hello")["ok"]
    assert env.expect_failure("restart")["unresumable"] == ["w"]
    assert env.expect_failure("handoff", "w")["reason"] == "handoff_unsupported"
    env.expect_success("restart", "--allow-fresh")
