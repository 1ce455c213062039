"""Routes between the real CLIs: tasks, answers, priorities and interrupts."""

import json
import os
import signal
import time
from contextlib import suppress

import pytest

from tests.agents.test_leader import launch_leader, submit_in_pane
from tests.environment import wait_until
from tests.scripts import send_and_wait
from tests.user_tmux import UserTmux


def build_tool_call(tool, **arguments):
    return {"tool": [tool, arguments]}


def select_delegation_step(request):
    """Return the directives for the request's agent and prompt. A tool result ends the turn."""
    if request.tool_results:
        return {"say": "On its way."}
    steps = {
        ("leader", "build it"): build_tool_call(
            "send_message", to="codex", content="Build the thing"
        ),
        ("codex", "Build the thing"): build_tool_call(
            "send_message", to="claude", kind="task", content="Do a part"
        ),
        ("claude", "Do a part"): {"say": "NEED: which colour?"},
        ("codex", "which colour?"): build_tool_call(
            "send_message", to="claude", re="r1.1", content="Blue"
        ),
        ("claude", "Blue"): {"say": "The part is blue."},
        ("codex", "The part is blue."): {"say": "RESULT: Built, with a blue part."},
        ("leader", "Built, with a blue part."): {"say": "It is built."},
    }
    prompt_lines = "\n".join(request.new_texts).split("\n")
    return next(
        step
        for (agent, trigger_line), step in steps.items()
        if agent == request.agent and trigger_line in prompt_lines
    )


@pytest.mark.parametrize("failure_mode", [None, "killed in each turn", "down as each turn ends"])
def test_an_answer_propagates_from_claude_through_codex_to_the_leader(env, failure_mode):
    env.trust_directory()
    env.start_team({"codex": {"provider": "codex"}, "claude": {"provider": "claude"}})
    leader = launch_leader(env, UserTmux(env), "exec teamlog claude")
    pids = {name: env.get_agent(name)["pid"] for name in ("codex", "claude")}
    stopped_pids = []

    def script(request):
        directives = select_delegation_step(request)
        if failure_mode == "killed in each turn":
            with suppress(ProcessLookupError):  # another agent's turn has just killed it
                os.kill(env.send_command("status")["coordinator"]["pid"], signal.SIGKILL)
        elif failure_mode and "say" in directives and not stopped_pids:
            stopped_pids.append(env.send_command("status")["coordinator"]["pid"])
            os.kill(stopped_pids[0], signal.SIGSTOP)
        return directives

    def poll_leader():
        """Kill a stopped coordinator. Return whether the leader has received the answer."""
        if stopped_pids:
            time.sleep(1.5)  # the turn ends, and its hooks are never read
            os.kill(stopped_pids.pop(), signal.SIGKILL)
        return any("Built" in text for text in env.list_prompts("leader"))

    env.model.script = script
    submit_in_pane(leader, "build it")
    wait_until(poll_leader, 120)
    time.sleep(0.5)
    poll_leader()
    wait_until(lambda: not env.expect_success("routes")["routes"])
    env.wait_until_idle()
    typed_prompt, receipt = env.list_prompts("leader")
    assert typed_prompt == "build it"
    assert "Route r1 by codex: done" in receipt
    assert "RESULT" not in receipt
    assert [len(env.list_prompts(name)) for name in pids] == [3, 2]
    assert [event["route_id"] for event in env.list_events("route.answered")] == ["r1.1", "r1"]
    assert pids == {name: env.get_agent(name)["pid"] for name in pids}


def run_task(env, text, *options):
    """Send a task to agent `w`, and return its outcome."""
    return send_and_wait(env, "w", text, *options)["outcome"]


def test_a_final_text_a_report_and_an_error_each_become_the_outcome(single_agent_env):
    text = "Line one\n\n日本語 `code`\nARTIFACT: a.txt"
    outcome = run_task(single_agent_env, f"<<say {json.dumps(text)}>>")
    assert outcome["body"] == text.replace("ARTIFACT", "Artifact")
    report = [
        "report_result",
        {"summary": "reported", "tests": [{"command": "make", "status": "passed"}]},
    ]
    outcome = run_task(single_agent_env, f"<<tool {json.dumps(report)}>>")
    assert outcome["envelope"]["summary"] == "reported"
    failed = run_task(single_agent_env, "<<fail 400>>")
    assert failed["status"] == "error"
    assert "scripted failure" in failed["body"]
    assert run_task(single_agent_env, "try again", "--re", "w")["body"] == "Done."
    assert len(single_agent_env.list_events("route.answered")) == 3


def test_cancel_and_urgent_interrupt_a_running_turn(single_agent_env):
    single_agent_env.deliver_message("w", "<<slow 300>>")
    wait_until(lambda: single_agent_env.model.list_requests("w"))
    single_agent_env.expect_success("cancel", "w")
    single_agent_env.deliver_message("w", "again <<slow 300>>" + "\nand a longer body" * 20)
    wait_until(lambda: len(single_agent_env.model.list_requests("w")) == 2)
    assert (
        run_task(single_agent_env, '<<say "at once">>', "--priority", "urgent")["body"] == "at once"
    )
    assert single_agent_env.list_prompts("w")[-1].count("team-agent-token") == 1
    assert single_agent_env.expect_failure("wait", "r2")["results"][0]["status"] == "stale"
    endings = [event["ending"] for event in single_agent_env.list_events("turn.ended")]
    assert endings == ["interrupted", "interrupted", "final"]


def test_priority_now_joins_claudes_turn_and_is_queued_first_for_other_clis(
    single_agent_env, provider
):
    single_agent_env.deliver_message("w", f"<<slow 3>> <<tool {json.dumps(['routes', {}])}>>")
    normal_id = single_agent_env.send_message("w", "later")
    now_id = single_agent_env.expect_success(
        "send", "w", "by the way", "--priority", "now", "--kind", "fyi"
    )["message_id"]
    results = single_agent_env.expect_success("wait")["results"]
    assert [result["status"] for result in results] == ["done", "done"]
    delivered = single_agent_env.list_events("message.delivered")[1:]
    assert [(event["message_id"], event["joined"]) for event in delivered] == [
        (now_id, provider == "claude"),
        (normal_id, False),
    ]
    assert single_agent_env.model.list_requests("w")[-1].raw.count("by the way") == 1


def test_an_agent_waits_for_an_answer_within_its_turn(env, provider):
    env.start_team({"w": {"provider": provider}, "part": {"turn_ms": 3000, "reply": "forty-two"}})
    steps = iter(
        [
            build_tool_call("assign_task", task={"assignee": "part", "title": "count"}),
            build_tool_call("wait"),
        ]
    )
    env.model.script = lambda request: next(steps, {"say": "".join(request.tool_results)})
    assert "forty-two" in run_task(env, "go")["body"]
    env.wait_until_idle()
    assert len(env.list_prompts("w")) == 1


def test_a_worker_killed_in_mid_task_is_resumed_and_one_that_is_quit_is_not(single_agent_env):
    env = single_agent_env
    responses = iter([{"slow": 300}])
    env.model.script = lambda _: next(responses, {"say": "Resumed."})
    env.deliver_message("w", "work")
    wait_until(lambda: env.list_events("message.confirmed") and env.model.requests)
    os.kill(env.get_agent("w")["pid"], signal.SIGKILL)
    assert env.expect_success("wait", "r1", "--timeout", "90")["results"][0]["body"] == "Resumed."
    env.wait_until_idle()
    env.submit_prompt("w", "/exit")
    env.wait_for_status("w", "dead")
    assert len(env.list_events("agent.summoned", reason="crashed")) == 1


def test_after_a_compaction_the_next_message_lists_the_assigned_routes(single_agent_env, provider):
    for _ in range(3):  # a CLI does not compact a short conversation
        run_task(single_agent_env, " ".join(map(str, range(300))))
    assert run_task(single_agent_env, '<<say "NEED: more">>')["status"] == "need"
    single_agent_env.wait_until_idle()
    single_agent_env.submit_prompt("w", "/compress" if provider == "gemini" else "/compact")
    wait_until(lambda: single_agent_env.list_events("agent.compacted"))
    single_agent_env.deliver_message("w", "hello")
    wait_until(lambda: any("you owe: r4" in text for text in single_agent_env.list_prompts("w")))


def test_a_turn_with_a_prompt_longer_than_the_screen_is_interrupted_too(env, provider):
    env.start_team({"w": {"provider": provider}})

    def script(request):
        if "next" in "".join(request.new_texts):
            return {}
        return {"slow": 300} if request.tool_results else {"slow": 1, **build_tool_call("routes")}

    env.model.script = script
    env.deliver_message("w", "a long body\n" * 300)
    wait_until(lambda: env.model.list_requests("w"))
    env.expect_success("cancel", "w")
    assert run_task(env, "next")["body"] == "Done."


SUBAGENT_CALLS = {
    "copilot": ["task", {"agent_type": "general-purpose", "name": "a", "description": "A part"}],
    "gemini": ["invoke_agent", {"agent_name": "generalist"}],
}


@pytest.mark.parametrize("provider", SUBAGENT_CALLS)
def test_a_subagents_session_and_answer_are_not_attributed_to_its_parent(
    single_agent_env, provider
):
    def script(request):
        if "team-agent-token" not in request.raw:
            return {"say": "The subagent's."}
        tool, arguments = SUBAGENT_CALLS[provider]
        delegate = {"own": [tool, {**arguments, "prompt": "Do a part"}]}
        return {"say": "Its own."} if request.tool_results else delegate

    single_agent_env.model.script = script
    session_id = single_agent_env.get_agent("w")["session_id"]
    assert run_task(single_agent_env, "go")["body"] == "Its own."
    assert any("team-agent-token" not in request.raw for request in single_agent_env.model.requests)
    events = single_agent_env.list_events("agent.session_seen")
    assert {event["session_id"] for event in events} <= {session_id}
