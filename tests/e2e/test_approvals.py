"""Permission requests, with an agent that runs its permission hook while it shows its dialog."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from teamlog.infra.processes.tree import read_argv
from teamlog.tools.mcp.catalog import TOOLS
from tests.environment import wait_until
from tests.scripts import build_rules
from tests.user_tmux import UserTmux

PERMISSION_SCRIPT = build_rules(risky={"then": "permission"})


def wait_for_approval(env):
    (approval,) = wait_until(lambda: env.expect_success("approvals")["approvals"])
    return approval


def list_decisions(env, name="w"):
    return [
        record["allowed"] for record in env.read_transcript(name) if record["type"] == "permission"
    ]


@pytest.fixture
def approval(env):
    env.start_team({"w": PERMISSION_SCRIPT, "peer": {}})
    env.send_message("w", "risky business")
    return wait_for_approval(env)


def test_request_is_listed_and_allowed_once(env, approval):
    assert approval["agent"] == "w"
    assert approval["tool"] == "Bash"
    assert approval["detail"] == "$ risky business"
    assert env.get_agent("w")["action"] == "teamlog approvals"
    assert "│ $ risky business" in env.run_cli("approvals").stdout
    assert not env.expect_success("approvals", "peer")["approvals"]
    assert env.expect_success("approve", approval["id"].upper())["status"] == "allowed"
    assert env.expect_success("wait", "r1")["results"][0]["body"] == "Done: risky business"
    late_denial = env.expect_failure("deny", approval["id"])
    assert (late_denial["reason"], late_denial["standing"]) == ("already_decided", "allow")
    assert list_decisions(env) == [True]
    assert env.expect_success("why", approval["id"])["status"] == "allow"
    assert not [record for record in env.read_transcript("w") if record["type"] == "dialog_key"]


def test_denial_reaches_the_agent_with_its_reason(env, approval):
    assert env.expect_success("deny", approval["id"], "Use", "staging.")["status"] == "denied"
    assert env.expect_failure("approve", approval["id"])["standing"] == "deny"
    assert "Use staging." in env.expect_success("wait", "r1")["results"][0]["body"]
    assert list_decisions(env) == [False]


def test_answer_in_the_pane_is_final_and_terminates_the_hook(env, approval):
    env.run_pane_command("w", "send-keys", "Down", "Enter")
    wait_until(lambda: not env.expect_success("approvals")["approvals"])
    assert env.expect_failure("approve", approval["id"])["standing"] == "answered_in_pane"
    assert list_decisions(env) == [False]
    wait_until(lambda: not list_hook_processes(env))


def list_hook_processes(env):
    children = psutil.Process(env.get_agent("w")["pid"]).children()
    return [child for child in children if "permission_hook" in " ".join(read_argv(child.pid))]


def test_request_survives_coordinator_restarts_and_is_logged_once(env, approval):
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        env.kill_coordinator(signal_number)
        assert wait_for_approval(env) == approval
        assert list_decisions(env) == []
    env.expect_success("approve", approval["id"])
    wait_until(lambda: list_decisions(env) == [True])
    assert len(env.list_events("approval.requested")) == 1


def test_killed_hook_withdraws_the_request_and_leaves_the_dialog_open(env, approval):
    os.kill(list_hook_processes(env)[0].pid, signal.SIGKILL)
    wait_until(lambda: not env.expect_success("approvals")["approvals"])
    assert env.expect_failure("approve", approval["id"])["standing"] == "withdrawn"
    assert env.get_agent("w")["reason"] == "dialog"
    assert list_decisions(env) == []


def test_request_is_withdrawn_when_its_agent_stops(env, approval):
    env.expect_success("stop-agent", "w")
    assert env.expect_failure("approve", approval["id"])["standing"] == "withdrawn"
    assert env.expect_failure("approve", "a0")["reason"] == "unknown_approval"


def test_no_agent_can_decide_a_request(env, approval):
    assert not {"decide", "ask-permission"} & {tool.command for tool in TOOLS.values()}
    user_tmux = UserTmux(env)
    panes = [user_tmux.start_unmanaged_cli(), user_tmux.launch_leader()]
    for pane in panes:
        assert pane.run_cli("approve", approval["id"])["reason"] == "people_only"
    for token in (env.get_agent_variables("peer")["TEAMLOG_TOKEN"], "another:workspace"):
        failure = env.expect_failure("approve", approval["id"], env={"TEAMLOG_TOKEN": token})
        assert failure["reason"] == "people_only"
    decision = {"approval_id": approval["id"], "agent_id": "w", "choice": "allow", "by": "me"}
    append_failure = env.expect_failure(
        "append", "approval.decided", "--data", json.dumps(decision)
    )
    assert "only it can store one" in append_failure["error"]
    assert wait_for_approval(env) == approval
    assert list_decisions(env) == []


def test_exactly_one_concurrent_decision_succeeds(env, approval):
    processes = [
        subprocess.Popen(
            [env.executable, verb, approval["id"]],
            cwd=env.directory,
            env=env.variables,
            stderr=subprocess.DEVNULL,
        )
        for verb in ("approve", "deny") * 3
    ]
    assert sorted(process.wait() for process in processes) == [0, 1, 1, 1, 1, 1]
    (decision_event,) = env.list_events("approval.decided")
    assert wait_until(lambda: list_decisions(env)) == [decision_event["choice"] == "allow"]


def test_leader_request_is_decided_like_a_worker_request(env):
    env.start_team({"w": {}})
    leader = UserTmux(env).launch_leader(**PERMISSION_SCRIPT)
    env.wait_for_status("leader", "idle")
    env.send_message("leader", "risky")
    assert env.expect_success("approve", wait_for_approval(env)["id"])["agent"] == "leader"
    leader.wait_for_text("Done: risky")


def test_secrets_in_a_request_are_masked(env):
    env.variables["DEPLOY_TOKEN"] = "correct-horse-battery"
    env.start_team({"w": PERMISSION_SCRIPT})
    env.run_pane_command(
        "w", "send-keys", "risky correct-horse-battery PASSWORD=hunter2 ok", "Enter"
    )
    assert wait_for_approval(env)["detail"] == "$ risky *** PASSWORD=*** ok"
    assert "horse" not in json.dumps(env.list_events())


def test_approvals_also_lists_pending_questions(env):
    question_rule = {"calls": [{"tool": "request_human", "question": "Which port?"}]}
    env.start_team(
        {"a": build_rules(go=question_rule), "b": build_rules(go={"reply": "NEED: which file?"})}
    )
    env.expect_success("send", "a,b", "go")
    wait_until(lambda: len(env.expect_success("approvals")["questions"]) == 2)
    questions = {
        question["agent"]: question for question in env.expect_success("approvals")["questions"]
    }
    assert [(questions[name]["kind"], questions[name]["text"]) for name in "ab"] == [
        ("ask", "Which port?"),
        ("need", "which file?"),
    ]
    env.expect_success("answer", questions["a"]["id"], "8080")
    env.expect_success("send", "b", "--re", questions["b"]["id"], "that one")
    assert env.run_cli("approvals").stdout == "Nothing waits for you.\n"
