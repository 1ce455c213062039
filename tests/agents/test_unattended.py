"""Logged usage and `interrupt`, with the real CLIs."""

from tests.agents.test_outcomes import BACKGROUND_SUBAGENT_CALLS, is_subagent
from tests.environment import wait_until

SUBAGENT_CALLS = BACKGROUND_SUBAGENT_CALLS | {
    "gemini": {"own": ["invoke_agent", {"agent_name": "generalist", "prompt": "SUBAGENT-TASK"}]}
}


def test_logged_tokens_include_subagents_and_agree_with_the_model_server(env, provider):
    first_responses = iter([SUBAGENT_CALLS[provider]])

    def choose_response(request):
        if not is_subagent(request):
            return next(first_responses, {})
        return {"own": ["complete_task", {"result": "ok"}]} if provider == "gemini" else {}

    env.model.script = choose_response
    env.start_team({"w": {"provider": provider}})
    env.expect_success("send", "w", "Delegate it")

    def approve_requests_until_answered():
        for approval in env.expect_success("approvals")["approvals"]:
            env.run_json("approve", approval["id"])
        return env.list_events("route.answered")

    wait_until(approve_requests_until_answered, timeout_s=90)
    assert any(map(is_subagent, env.model.requests))
    response_tokens = 50_001 if provider == "gemini" else 11
    usage = env.expect_success("summary")["usage"]["w"]
    assert usage["tokens"] == len(env.model.requests) * response_tokens
    assert all(event["model"] for event in env.list_events("usage.recorded"))


def test_an_interrupted_task_continues_with_the_correction(single_agent_env):
    env = single_agent_env
    env.deliver_message("w", "<<slow 120>>")
    wait_until(lambda: env.model.list_requests("w"))
    env.expect_success("interrupt", "w", '<<say "Corrected.">>')
    (result,) = env.expect_success("wait", "r1", "--timeout", "60")["results"]
    assert (result["status"], result["body"]) == ("done", "Corrected.")
