"""A task's outcome on the real CLIs, when it takes more than one response or one turn."""

import json
import subprocess
import threading
import time
from datetime import datetime

import pytest

from tests.agents.user_hooks import REJECTED_WORD, REJECTION_REASON, install_user_hooks
from tests.environment import wait_until

OPTIONS = [{"label": "Red", "description": "warm"}, {"label": "Blue", "description": "cold"}]
QUESTION = {"question": "Which color?", "header": "Color", "options": OPTIONS}
COLOR_FIELD = {"color": {"type": "string", "enum": ["Red", "Blue"]}}
QUESTION_CALLS = {
    "claude": {"own": ["AskUserQuestion", {"questions": [QUESTION | {"multiSelect": False}]}]},
    "codex": {
        "function": [
            "functions",
            "request_user_input_async",
            {"questions": [{"title": "Which color?", "options": ["Red", "Blue"]}]},
        ]
    },
    "copilot": {
        "own": [
            "ask_user",
            {"message": "Which color?", "requestedSchema": {"properties": COLOR_FIELD}},
        ]
    },
    "gemini": {"own": ["ask_user", {"questions": [QUESTION | {"type": "choice"}]}]},
}
SUBAGENT = {"description": "Run the tests", "prompt": "SUBAGENT-TASK"}
BACKGROUND_SUBAGENT_CALLS = {
    "claude": {"own": ["Agent", SUBAGENT]},
    "codex": {
        "function": [
            "collaboration",
            "spawn_agent",
            {"task_name": "tests", "message": "SUBAGENT-TASK", "fork_turns": "none"},
        ]
    },
    "copilot": {
        "own": [
            "task",
            SUBAGENT | {"agent_type": "general-purpose", "name": "t", "mode": "background"},
        ]
    },
}


def create_background_call(provider, command):
    calls = {
        "claude": ["Bash", {"command": command, "run_in_background": True}],
        "codex": ["exec_command", {"cmd": command, "yield_time_ms": 250}],
        "copilot": ["bash", {"command": command, "description": "Run it", "mode": "async"}],
        "gemini": ["run_shell_command", {"command": command, "is_background": True}],
    }
    return {"own": calls[provider]}


def set_responses(env, *responses, default=None):
    """Make the model give `responses` in order, and then `default`."""
    remaining = iter(responses)
    env.model.script = lambda _: next(remaining, default or {"say": "Unexpected."})


def wait_for_result(env, route_id):
    return env.run_json("wait", route_id, "--timeout", "60")["results"][0]


def send_task(env, text, *options):
    return env.expect_success("send", "w", text, *options)["route_id"]


def list_progress(env):
    return [event["body"] for event in env.list_events("route.progressed")]


def is_subagent(request):
    return "SUBAGENT-TASK" in request.raw and "team-agent-token" not in request.raw


@pytest.mark.parametrize("provider", ["claude", "codex"])
@pytest.mark.parametrize("status", ["failed", "success"])
def test_a_plan_has_the_reported_outcome_after_a_subagent_and_a_usage_limit(env, provider, status):
    env.log_in_to_claude()
    env.start_team({"w": {"provider": provider}})
    subagent_may_finish = threading.Event()
    limit = {}
    summary = "3 tests fail, do not merge" if status == "failed" else "All tests pass"
    report = {"tool": ["report_result", {"status": status, "summary": summary}]}
    before_limit = iter([BACKGROUND_SUBAGENT_CALLS[provider], {"say": "I started a subagent"}])
    after_limit = iter([report])

    def script(request):
        if is_subagent(request):
            subagent_may_finish.wait(60)
            return {"say": summary}
        if response := next(before_limit, None):
            return response
        if time.time() < limit.setdefault("reset_time", int(time.time()) + 6):
            return {"limit": limit["reset_time"]}
        return next(after_limit, {"say": "Done."})

    env.model.script = script
    nodes = [
        {"id": "test", "agent": "w", "task": "Run the tests"},
        {"id": "merge", "agent": "w", "task": "MERGE-TASK", "after": "test"},
    ]
    env.expect_success("plan run", "-", stdin=json.dumps({"nodes": nodes}).encode())
    assert wait_until(lambda: list_progress(env)) == ["I started a subagent"]
    env.kill_coordinator()
    subagent_may_finish.set()
    (limited,) = wait_until(lambda: env.list_events("agent.rate_limited"))
    assert datetime.fromisoformat(limited["until"]).timestamp() == limit["reset_time"]
    env.kill_coordinator()

    plan = env.run_json("plan show", "j1", "--wait", "--timeout", "60")
    assert plan["status"] == ("failed" if status == "failed" else "done")
    assert summary in env.list_events("route.answered")[0]["body"]
    merges = [prompt for prompt in env.list_prompts("w") if "MERGE-TASK" in prompt]
    if status == "failed":
        assert summary in plan["result"]
        assert not merges
    else:
        assert len(merges) == 1
        assert summary in merges[0]
    assert sum("usage limit" in prompt for prompt in env.list_prompts("w")) == 1
    assert sum("usage limit" in message["content"] for message in env.list_inbox("operator")) == 1


def test_background_commands_delay_the_answer_until_they_exit_or_a_result_marker(env, provider):
    agent = {"provider": provider, "dangerously_skip_permissions": True}
    env.start_team_as_non_root({"w": agent}, background_wait_sec=6)
    command = "while [ ! -e finish ]; do sleep 0.1; done"
    set_responses(
        env,
        create_background_call(provider, command),
        {"say": "It has started."},
        {"say": "It has passed."},
        create_background_call(provider, "sleep 600"),
        {"say": "The server is up."},
        {"say": "RESULT: The server is up, and stays up."},
        {"say": "The next task is done."},
    )
    finite_route_id = send_task(env, "test")
    endless_route_id = send_task(env, "serve")
    last_route_id = send_task(env, "next")
    assert wait_until(lambda: list_progress(env)) == ["It has started."]
    (env.directory / "finish").touch()
    assert wait_for_result(env, finite_route_id)["body"] == "It has passed."
    assert wait_for_result(env, endless_route_id)["body"] == "The server is up, and stays up."
    assert wait_for_result(env, last_route_id)["body"] == "The next task is done."
    assert "is still running" in env.list_prompts("w")[-2]


@pytest.mark.parametrize("provider", ["copilot"])
def test_a_background_subagent_of_copilot_answers_in_a_later_turn(single_agent_env, provider):
    responses = iter([BACKGROUND_SUBAGENT_CALLS[provider], {"say": "It has started."}])

    def script(request):
        if is_subagent(request):
            wait_until(lambda: list_progress(single_agent_env))
            return {}
        return next(responses, {"say": "It has passed."})

    single_agent_env.model.script = script
    route_id = send_task(single_agent_env, "go")
    assert wait_for_result(single_agent_env, route_id)["body"] == "It has passed."
    assert len(single_agent_env.list_events("message.accepted", recipient="w")) == 1


def test_the_users_hooks_reject_one_message_and_extend_one_answer(env, provider):
    continuation_flag = install_user_hooks(env)
    env.start_team({"w": {"provider": provider}})
    for body in (REJECTED_WORD, f"{REJECTED_WORD}\n" + "a long body\n" * 200):
        rejected = wait_for_result(env, send_task(env, body))
        assert rejected["status"] == "failed"
        assert REJECTION_REASON in rejected["body"]
    continuation_flag.touch()
    set_responses(env, {"say": "RESULT: 42"}, {"tool": ["routes", {}]}, {"say": "Lint is clean."})
    assert wait_for_result(env, send_task(env, "go"))["body"] == "42\nLint is clean."
    assert REJECTED_WORD not in env.model.requests[-1].raw


def test_a_question_is_a_need_and_a_correction_after_an_interrupt_is_the_answer(
    single_agent_env, provider
):
    set_responses(single_agent_env, QUESTION_CALLS[provider], default={"say": "I will wait."})
    route_id = send_task(single_agent_env, "Paint it")
    result = wait_for_result(single_agent_env, route_id)
    assert result["status"] == "need"
    assert "Which color?" in result["body"]
    assert "- Blue" in result["body"]
    assert "Which color?" in single_agent_env.expect_success("approvals")["questions"][0]["text"]
    single_agent_env.model.script = lambda request: {
        "say": "It is blue." if "Blue, please" in request.raw else "?"
    }
    send_task(single_agent_env, "Blue, please", "--re", route_id)
    assert wait_for_result(single_agent_env, route_id)["body"] == "It is blue."

    set_responses(
        single_agent_env, {"tool": ["routes", {}]}, {"slow": 300}, {"say": "RESULT: corrected"}
    )
    request_count = len(single_agent_env.model.requests)
    route_id = send_task(single_agent_env, "Do it")
    wait_until(lambda: len(single_agent_env.model.requests) == request_count + 2)
    interrupt_key = "C-c" if provider == "copilot" else "Escape"
    single_agent_env.run_pane_command("w", "send-keys", interrupt_key)
    wait_until(lambda: single_agent_env.list_events("task.phase_changed", phase="interrupted"))
    single_agent_env.submit_prompt("w", "No, the other way")
    assert wait_for_result(single_agent_env, route_id)["body"] == "corrected"


def test_a_usage_limit_holds_the_queue_and_each_task_is_answered_after_it(env, provider):
    env.log_in_to_claude()
    env.start_team({"w": {"provider": provider}}, api_retry_sec=4)
    # Copilot reports no reset time and Gemini only its minute, so both use `api_retry_sec`.
    reset_time = int(time.time()) + (4000 if provider == "copilot" else 10)
    response = {"limit": None if provider == "gemini" else reset_time}
    set_responses(env, response, default={"say": "Done after the reset."})
    route_ids = [send_task(env, f"task {number}") for number in range(3)]
    wait_output = env.run_cli("wait", "--timeout", "60")
    assert wait_output.returncode == 0
    assert wait_output.stdout.count("Done after the reset.") == 3
    assert wait_output.stderr.count("w is at a usage limit until") == 1
    assert [event["route_id"] for event in env.list_events("route.answered")] == route_ids
    assert len(env.model.list_requests("w")) == 4
    assert "task 0" in env.list_prompts("w")[1]
    assert env.list_events("message.deferred", reason="rate_limited")


@pytest.mark.parametrize("provider", ["claude"])
def test_a_transient_api_error_is_retried(env, provider):
    env.variables["CLAUDE_CODE_MAX_RETRIES"] = "0"
    env.start_team({"w": {"provider": provider}}, api_retry_sec=0.2)
    set_responses(env, {"fail": 503}, {"fail": 500}, {"say": "Done at last."})
    assert wait_for_result(env, send_task(env, "go"))["body"] == "Done at last."
    assert len(env.list_events("task.phase_changed", phase="retrying")) == 2


@pytest.mark.parametrize("provider", ["claude"])
def test_claude_answers_and_resumes_after_it_enters_a_worktree(single_agent_env, provider):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    commit = ["git", *identity, "commit", "-q", "--allow-empty", "-m", "First"]
    subprocess.run(
        commit, cwd=single_agent_env.directory, env=single_agent_env.variables, check=True
    )
    original_transcript = single_agent_env.get_agent("w")["transcript"]
    set_responses(
        single_agent_env,
        {"own": ["ToolSearch", {"query": "select:EnterWorktree"}]},
        {"own": ["EnterWorktree", {"name": "feature"}]},
        {"say": "Part one", "truncate": True},
        {"say": "Part two"},
        default={"say": "Still here."},
    )
    route_id = send_task(single_agent_env, "FIRST-TASK")
    assert wait_for_result(single_agent_env, route_id)["body"] == "Part one\nPart two"
    assert single_agent_env.get_agent("w")["transcript"] != original_transcript
    single_agent_env.expect_success("restart")
    route_id = send_task(single_agent_env, "again")
    assert wait_for_result(single_agent_env, route_id)["body"] == "Still here."
    assert "FIRST-TASK" in single_agent_env.model.requests[-1].raw


def test_approving_exit_plan_mode_lets_claude_continue(env):
    env.write_claude_settings(permissions={"defaultMode": "plan"})
    env.start_team({"w": {"provider": "claude"}})
    search = {"own": ["ToolSearch", {"query": "select:ExitPlanMode"}]}
    set_responses(env, search, {"own": ["ExitPlanMode", {}]}, {"say": "Carried out."})
    route_id = send_task(env, "go")
    (request,) = wait_until(lambda: env.expect_success("approvals")["approvals"])
    assert env.expect_success("approve", request["id"])["status"] == "allowed"
    assert wait_for_result(env, route_id)["body"] == "Carried out."


def test_cancel_ends_a_turn_that_waits_at_a_permission_dialog(single_agent_env):
    set_responses(single_agent_env, {"run": "touch unasked"}, default={"slow": 300})
    route_id = send_task(single_agent_env, "go")
    wait_until(lambda: single_agent_env.expect_success("approvals")["approvals"])
    single_agent_env.expect_success("cancel", route_id)
    assert single_agent_env.list_events("turn.ended")
    assert not (single_agent_env.directory / "unasked").exists()
