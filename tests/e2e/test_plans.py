"""Plan execution, with fake agents."""

import json
from pathlib import Path

import pytest

from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules
from tests.user_tmux import UserTmux

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "docs/examples"
FAILURE_RULE = {"calls": [{"tool": "report_result", "summary": "no luck", "status": "failed"}]}


def build_node(name, agent=None, *after, **fields):
    return {"id": name, "task": f"do {name}", "agent": agent, "after": after, **fields}


def run_plan(env, *nodes, wait=True, **settings):
    text = json.dumps({"nodes": nodes, **settings})
    options = ["--wait", "--timeout", "60"] if wait else []
    return env.run_json("plan run", "-", *options, stdin=text.encode())


def get_node_statuses(reply):
    return {entry["id"]: entry["status"] for entry in reply["nodes"]}


def list_received_node_ids(env, name):
    """Return the node id in the header of each prompt that the agent `name` received."""
    return [prompt.split(" for ")[1].partition(":")[0] for prompt in env.list_prompts(name)]


def wait_for_node_status(env, name, status):
    wait_until(lambda: get_node_statuses(env.expect_success("plan show", "j1"))[name] == status)


def test_diamond_graph_runs_each_node_once_despite_coordinator_crashes(env):
    env.start_team({name: {"turn_ms": 400, "reply": f"made by {name}"} for name in "ab"})
    diamond = (
        build_node("top", "a"),
        build_node("left", "A", "top"),
        build_node("right", "b", "TOP"),
    )
    run_plan(env, build_node("end", "b", "left", "right"), *diamond, wait=False)
    for _ in range(3):
        env.kill_coordinator()
    final_state = env.expect_success("plan show", "j1", "--wait")
    assert final_state["result"].endswith("end, by b:\nmade by b")
    assert final_state["spent"] == 4
    assert list_received_node_ids(env, "a") == ["top", "left"]
    assert list_received_node_ids(env, "b") == ["right", "end"]
    assert "made by a" in env.list_prompts("b")[1]
    assert "made by b" in env.list_prompts("b")[1]
    (receipt,) = env.list_inbox("operator")
    assert receipt["route_id"] == final_state["route_id"]
    assert not env.expect_success("routes")["routes"]
    graph = env.run_cli("plan", "show", "j1").stdout
    assert "╰─○" not in graph
    assert "╰─●" in graph
    dispatch_position = env.list_events("job.dispatched")[0]["position"]
    (past_job,) = env.expect_success("replay", "--at", str(dispatch_position))["jobs"]
    assert get_node_statuses(past_job)["top"] == "running"
    assert "◐" in env.run_cli("replay", "--at", str(dispatch_position)).stdout
    event_names = [step["event"] for step in env.expect_success("why", "j1")["steps"]]
    assert event_names.count("plan.node_ended") == 4


def test_a_failure_skips_its_dependents_and_a_retry_runs_only_those(env):
    env.start_team({"a": build_rules(**{"do flaky": FAILURE_RULE}), "b": {}})
    nodes = (
        build_node("first", "b"),
        build_node("flaky", "a", "first"),
        build_node("last", "b", "flaky"),
    )
    failed = run_plan(env, *nodes, build_node("apart", "b"))
    assert (failed["reason"], failed["action"]) == ("failed", "teamlog plan retry j1")
    assert get_node_statuses(failed) == {
        "first": "done",
        "flaky": "failed",
        "last": "skipped",
        "apart": "done",
    }
    assert "flaky has failed: Status: failed no luck" in failed["result"]
    assert 'cause="It needs flaky."' in env.run_cli("events", "--type", "plan.node_ended").stdout
    env.write_team({"a": {}})
    env.expect_success("reset-agent", "a")
    retried = env.expect_success("plan retry", "j1", "--wait")
    assert set(get_node_statuses(retried).values()) == {"done"}
    assert list_received_node_ids(env, "a") == ["flaky"] * 2
    assert list_received_node_ids(env, "b") == ["first", "apart", "last"]
    assert "Done: do first" in env.list_prompts("a")[1]
    assert env.expect_failure("plan retry", "j1")["reason"] == "already_retried"
    assert env.expect_failure("plan retry", "j2")["reason"] == "nothing_to_retry"


def test_executors_are_fresh_reserved_limited_and_removed_afterwards(env):
    rules = {
        "do hold": {"turn_ms": FOREVER_MS},
        "do die": {"then": "exit"},
        "do err": {"then": "api_error"},
    }
    env.start_team({"a": build_rules(**rules)})
    run_plan(
        env,
        build_node("hold"),
        build_node("die"),
        build_node("err"),
        build_node("fine"),
        limit=2,
        wait=False,
    )
    wait_for_node_status(env, "fine", "done")
    executor = env.get_agent("executor-1")
    agent_variables = {"TEAMLOG_TOKEN": env.get_agent_variables("a")["TEAMLOG_TOKEN"]}
    failure = env.expect_failure(
        "send", "executor-1", "mine", "--kind", "task", env=agent_variables
    )
    assert failure["reason"] == "reserved"
    assert env.expect_failure("handoff", "executor-1")["reason"] == "reserved"
    assert executor["reserved_by"] == "j1"
    assert env.expect_failure("plan cancel", "j1", env=agent_variables)["reason"] == "not_job_owner"
    final_state = env.expect_success("plan cancel", "j1")
    assert get_node_statuses(final_state) == {
        "hold": "canceled",
        "die": "failed",
        "err": "failed",
        "fine": "done",
    }
    wait_until(lambda: env.list_windows() == ["a"] and [*env.get_status()["agents"]] == ["a"])
    launches = env.list_events("agent.launch_requested")[1:]
    assert len(launches) == 4
    assert not any(launch["resume"] for launch in launches)
    running_count = 0
    peak_running_count = 0
    for event in env.list_events():
        peak_running_count = max(peak_running_count, running_count)
        if event["event"] == "job.dispatched":
            running_count += 1
        elif event["event"] == "plan.node_ended":
            running_count -= 1
    assert peak_running_count == 2


def test_review_blocks_its_dependents_and_pins_its_files(env):
    env.start_team(
        {
            "a": {"reply": "RESULT: made\nARTIFACT: out.txt"},
            "b": build_rules(**{"do slow": {"turn_ms": 3000}}),
        }
    )
    reviewed_nodes = [build_node(name, "a", review=True) for name in ("good", "bad", "changed")]
    dependent_nodes = (
        build_node("one", "b", "good"),
        build_node("two", "b", "bad"),
        build_node("slow", "b", "one"),
    )
    run_plan(
        env,
        *reviewed_nodes,
        *dependent_nodes,
        build_node("three", "b", "changed", "slow"),
        wait=False,
    )
    wait_for_node_status(env, "changed", "review")
    reviews = env.expect_success("approvals")["reviews"]
    assert [review["node"] for review in reviews] == ["good", "bad", "changed"]
    assert env.expect_failure("plan accept", "j1", "good")["reason"] == "bad_artifact"
    assert not env.list_received_ids("b")
    (env.directory / "out.txt").write_text("one")
    env.expect_success("plan reject", "j1", "bad", "sloppy")
    env.expect_success("plan accept", "j1", "changed")
    env.expect_success("plan accept", "j1", "good")
    (env.directory / "out.txt").write_text("two")
    final_state = env.expect_failure("plan show", "j1", "--wait")
    done_ids = [name for name, status in get_node_statuses(final_state).items() if status == "done"]
    assert done_ids == ["good", "one", "slow"]
    assert "sloppy" in final_state["result"]
    assert "out.txt has changed since its review" in final_state["result"]


def test_waiting_command_reports_a_review_and_a_question_once(env):
    env.start_team({"a": build_rules(**{"do ask": {"reply": "NEED: which?"}})})
    run_plan(
        env, build_node("one", "a") | {"review": True}, build_node("ask", "a", "one"), wait=False
    )
    wait_for_node_status(env, "one", "review")
    timed_out = env.run_cli("plan", "show", "j1", "--wait", "--timeout", "2.5")
    assert timed_out.returncode == 1
    assert timed_out.stderr.count("teamlog plan accept j1 one") == 1
    env.expect_success("plan accept", "j1", "one")
    wait_until(lambda: env.expect_success("approvals")["questions"])
    timed_out = env.run_cli("plan", "show", "j1", "--wait", "--timeout", "2.5")
    assert timed_out.stderr.count("teamlog send a --re r1.2") == 1


def test_leader_submits_a_plan_answers_its_question_and_receives_one_result(env):
    env.start_team({"a": build_rules(**{"do next": {}, "do ask": {"reply": "NEED: which?"}})})
    plan = {
        "tool": "plan",
        "action": "run",
        "yaml": json.dumps({"nodes": [build_node("ask", "a"), build_node("next", "a", "ask")]}),
    }
    answer = {"tool": "send_message", "to": "a", "content": "that one"}
    script = build_rules(
        **{
            "nodes are done": {"reply": "all done"},
            "which?": {"calls": [answer]},
            "go": {"calls": [plan]},
        }
    )
    leader = UserTmux(env).launch_leader(**script)
    env.wait_for_status("leader", "idle")
    reply = env.expect_success("send", "leader", "go", "--until", "answered")
    assert reply["outcome"]["body"] == "all done"
    assert len(leader.list_prompts()) == 3
    assert env.expect_success("job show", "j1")["spent"] == 2


def test_plan_continues_after_a_shutdown(env):
    env.start_team({"a": build_rules(**{"still owe": {}, "do one": {"turn_ms": FOREVER_MS}})})
    run_plan(env, build_node("one"), build_node("two", None, "one"), wait=False)
    wait_until(lambda: env.list_events("message.confirmed"))
    env.expect_success("shutdown")
    env.expect_success("restart")
    assert env.expect_success("plan show", "j1", "--wait")["tally"]["done"] == 2


@pytest.mark.parametrize(
    ("text", "line", "expected_error"),
    [
        ("- {id: a, task: t, after: b}\n- {id: b, task: t, after: [a]}", 2, "a → b → a"),
        ("- {id: a, task: t, after: a}", 2, "a → a"),
        ("- {id: build, task: t}\n- id: b\n  task: t\n  after: biuld", 5, "Did you mean build?"),
        ("- {id: a, task: t}\n- {id: A, task: t}", 3, "another node has the id"),
        ("- {id: a, task: t, afer: b}", 2, "Did you mean after?"),
        ("- {id: a, task: t, agent: codr}", 2, "Did you mean coder?"),
        ("- {id: a}", 2, "needs one"),
        ("- {id: a, task: t}\n- {id: b, task: t}\nbudget: 1", 4, "2 nodes exceed a budget of 1"),
        ("- just text", 2, "field: value"),
        ("", 1, "1 to 1,000 nodes"),
    ],
)
def test_invalid_plan_is_rejected_with_its_line_number_and_nothing_starts(
    env, text, line, expected_error
):
    env.start_team({"coder": {}})
    (env.directory / "plan.yaml").write_text(f"nodes:\n{text}\n")
    failure = env.expect_failure("plan run", "plan.yaml")
    assert f"plan.yaml:{line}:" in failure["error"]
    assert expected_error in failure["error"]
    assert not env.list_events("job.opened")


def test_plan_file_tolerates_bom_crlf_mixed_case_and_numeric_ids(env):
    env.start_team({"coder": {}})
    plan_text = "\ufeff---\r\n\r\nNodes:\r\n- ID: 007\r\n  Task: no\r\n  Agent: Coder \r\n"
    plan_text += "- {id: 2, task: t, after: 007}\r\n"
    (env.directory / "plan.yaml").write_bytes(plan_text.encode())
    dry_run = env.expect_success("plan run", "plan.yaml", "--dry-run")
    assert [(entry["id"], entry["agent"], entry["after"]) for entry in dry_run["nodes"]] == [
        ("007", "coder", []),
        ("2", None, ["007"]),
    ]
    env.expect_success("job open", "small", "--budget", "1")
    assert env.expect_failure("plan run", "plan.yaml", "--job", "j1")["reason"] == "budget_exceeded"
    assert not env.list_events("plan.started")


@pytest.fixture
def template_env(env):
    """An environment that runs the team which `teamlog init` generates."""
    env.expect_success("init", "--provider", "fake")
    env.expect_success("quick-start", "--yes")
    return env


def test_the_parallel_review_example_runs(template_env):
    final_state = template_env.expect_success(
        "plan run", str(EXAMPLES_DIRECTORY / "parallel-review.yaml"), "--wait"
    )
    assert len({entry["agent"] for entry in final_state["nodes"]}) == 4
    assert template_env.list_prompts("reviewer")[0].count("The result of") == 3


def test_the_build_test_fix_example_runs(template_env):
    template_env.expect_success("plan run", str(EXAMPLES_DIRECTORY / "build-test-fix.yaml"))
    wait_for_node_status(template_env, "fix", "review")
    template_env.expect_success("plan accept", "j1", "fix")
    assert template_env.expect_success("plan show", "j1", "--wait")["status"] == "done"
    assert list_received_node_ids(template_env, "coder") == ["build", "fix"]
    assert list_received_node_ids(template_env, "reviewer") == ["test"]
