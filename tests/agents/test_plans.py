"""Plans and notes on the real CLIs."""

import json

from tests.environment import wait_until


def test_a_diamond_plan_runs_on_claude_and_codex_across_coordinator_kills(env):
    env.start_team({name: {"provider": name} for name in ("claude", "codex")})
    env.model.script = lambda request: {
        "slow": 1,
        "say": f"RESULT-OF-{len(env.model.requests)}",
    }
    nodes = [
        {"id": "top", "agent": "claude"},
        {"id": "left", "agent": "claude", "after": "top"},
        {"id": "right", "agent": "codex", "after": "top"},
        {"id": "end", "like": "codex", "after": ["left", "right"]},
    ]
    plan = {"nodes": [{**node, "task": f"TASK-{node['id']}"} for node in nodes]}
    env.expect_success("plan run", "-", stdin=json.dumps(plan).encode())
    for count in (1, 3, 4):
        wait_until(lambda count=count: len(env.model.requests) >= count, 60)
        env.kill_coordinator()
    reply = env.expect_success("plan show", "j1", "--wait", "--timeout", "60")
    assert "RESULT-OF-4" in reply["result"]
    prompts = [text for request in env.model.requests for text in request.new_texts]
    tasks = [prompt.split("\n")[2] for prompt in prompts]
    assert tasks[0] == "TASK-top"
    assert sorted(tasks[1:3]) == ["TASK-left", "TASK-right"]
    assert tasks[3:] == ["TASK-end"]
    assert "RESULT-OF-1" in prompts[1]
    assert prompts[3].count("RESULT-OF-") == 2
    wait_until(lambda: env.list_windows() == ["claude", "codex"])


def test_a_note_is_in_the_system_prompt_of_the_next_conversation(single_agent_env):
    call = json.dumps(["note", {"action": "add", "text": "THE-PORT-IS-8080"}])
    single_agent_env.expect_success("send", "w", f"<<tool {call}>>", "--until", "answered")
    single_agent_env.expect_success("reset-agent", "w", "--discard-session")
    single_agent_env.expect_success("send", "w", "hello", "--until", "answered")
    request = single_agent_env.model.list_requests("w")[-1]
    assert len(request.user_texts) == 1
    assert "THE-PORT-IS-8080" in request.raw
