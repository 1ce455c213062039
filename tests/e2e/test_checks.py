"""A task that has a check is done only once teamlog itself has seen the check pass."""

import json

import pytest

from tests.e2e.test_plans import get_node_statuses, run_plan
from tests.environment import is_running, wait_until
from tests.repositories import (
    CHECK,
    build_commit_rule,
    get_worktree_path,
    run_git,
    start_team_in_repository,
)
from tests.scripts import build_rules, send_and_wait

REPAIR_RULE = {"shell": "git rm BROKEN; git commit -m repair", "reply": "Repaired."}


def build_call_rule(tool, **arguments):
    return {"calls": [{"tool": tool, **arguments}], "reply": "RESULT: {results}"}


def test_a_failed_check_goes_back_to_the_agent_and_the_answer_has_the_commits(env):
    rules = {"is not done": REPAIR_RULE, "break": build_commit_rule("BROKEN")}
    start_team_in_repository(env, {"w": rules}, check=CHECK)
    start_commit = run_git(env, "rev-parse", "main")
    outcome = send_and_wait(env, "w", "break it")["outcome"]

    head = run_git(env, "rev-parse", "teamlog/current/w")
    assert (outcome["status"], outcome["body"]) == ("done", "Repaired.")
    assert (outcome["check"]["passed"], outcome["check"]["commit"]) == (True, head)
    changes = outcome["changes"]
    assert (changes["base"], changes["commit"], changes["commit_count"]) == (start_commit, head, 2)
    assert (changes["branch"], changes["uncommitted"]) == ("teamlog/current/w", False)
    checks = env.list_events("check.finished")
    assert [(check["exit_code"], check["output"]) for check in checks] == [
        (1, "checking"),
        (0, "checking"),
    ]
    assert "failed with exit code 1" in env.list_prompts("w")[1]
    receipt = env.list_inbox("operator")[-1]["content"]
    assert f"2 commits, {start_commit[:10]}..{head[:10]}, 0 files, +0 -0" in receipt
    assert "passed in" in receipt

    assert "check" not in send_and_wait(env, "w", "change nothing")["outcome"]


@pytest.mark.parametrize(("options", "attempt_count"), [((), 3), (("--retries", "0"), 1)])
def test_a_check_that_keeps_failing_fails_the_task_and_cancels_its_dependents(
    env, options, attempt_count
):
    env.start_team({"w": {}})
    check = "while test ! -e go; do sleep 0.05; done; echo wrong; exit 3"
    env.expect_success("send", "w", "work", "--check", check, *options)
    env.expect_success("send", "w", "then this", "--after", "r1")
    (env.directory / "go").touch()
    first, second = env.expect_failure("wait", "r1", "r2")["results"]
    assert (first["status"], second["status"]) == ("failed", "canceled")
    assert "exit code 3" in first["body"]
    assert "wrong" in first["body"]
    assert len(env.list_events("check.finished")) == len(env.list_prompts("w")) == attempt_count


def test_a_report_is_checked_after_its_turn_and_cannot_be_revised_past_the_check(env):
    report = {"tool": "report_result", "summary": "All tests pass."}
    rules = build_rules(
        report={"calls": [report]},
        insist=build_call_rule("report_result", summary="They do pass.", route="r1"),
    )
    env.start_team({"w": rules})
    outcome = send_and_wait(env, "w", "report", "--check", "exit 1", "--retries", "0")["outcome"]
    assert (outcome["status"], outcome["envelope"]["status"]) == ("failed", "failed")
    names = [event["event"] for event in env.list_events()]
    assert (
        names.index("route.submitted") < names.index("turn.ended") < names.index("check.finished")
    )

    send_and_wait(env, "w", "insist")
    revision = env.list_events("route.answered", route_id="r1")[-1]
    assert (revision["revision"], revision["status"]) == (2, "partial")


def test_the_next_task_waits_for_the_check_and_for_its_retry(env):
    env.start_team({"w": {}})
    check = "while test ! -e go; do sleep 0.05; done; test -e once || { touch once; exit 1; }"
    env.expect_success("send", "w", "first", "--check", check)
    second_id = env.send_message("w", "second")
    env.wait_for_reason(second_id, "verifying")
    assert env.expect_success("routes")["routes"][0]["waiting_for"] == "check"
    assert env.expect_success("stuck-list")["routes"] == []
    (env.directory / "go").touch()
    env.expect_success("wait")
    _, retry, second = env.list_prompts("w")
    assert "is not done" in retry
    assert "second" in second


@pytest.mark.parametrize("interruption", ["cancel", "shutdown", "kill"])
def test_an_interrupted_check_is_killed_and_runs_again_unless_it_was_canceled(env, interruption):
    env.start_team({"w": {}})
    pid_path = env.directory / "pid"
    env.expect_success(
        "send", "w", "work", "--check", "test -e pid || { sleep 600 & echo $! >pid; wait; }"
    )
    pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
    if interruption == "cancel":
        env.expect_success("cancel", "r1")
    elif interruption == "shutdown":
        env.expect_success("shutdown")
        env.expect_success("restart")
    else:
        env.kill_coordinator()
    wait_until(lambda: not is_running(pid))
    expected_status = "canceled" if interruption == "cancel" else "done"
    assert env.run_json("wait", "r1")["results"][0]["status"] == expected_status
    assert len(env.list_prompts("w")) == 1


def test_an_agent_can_select_a_configured_check_and_cannot_supply_one(env):
    def build_send_rule(check):
        return build_call_rule("send_message", to="b", content="work", check=check)

    plan = "nodes: [{id: n, run: touch supplied}]"
    rules = build_rules(
        select=build_send_rule("lint"),
        supply=build_send_rule("touch supplied"),
        plan=build_call_rule("plan", action="run", yaml=plan),
    )
    env.start_team({"a": rules, "b": {}}, checks={"lint": "touch selected"})
    supply_reply = json.loads(send_and_wait(env, "a", "supply")["outcome"]["body"])
    assert supply_reply["reason"] == "check_not_configured"
    assert "`lint`" in supply_reply["error"]
    assert "Only the operator" in send_and_wait(env, "a", "plan")["outcome"]["body"]
    send_and_wait(env, "a", "select")
    wait_until((env.directory / "selected").exists)
    assert not (env.directory / "supplied").exists()


def test_a_configured_command_needs_consent_and_a_restart_neither_changes_nor_removes_it(env):
    start_team_in_repository(env, {"w": {}}, check="touch agreed")
    for settings in ({"check": "touch new"}, {"worktree_setup": "touch new"}):
        env.write_team({}, worktree=True, **settings)
        for command in (["quick-start"], ["reset-agent", "w"], ["add-agent", "x"]):
            failure = env.expect_failure(*command)
            assert (failure["reason"], "touch new" in failure["error"]) == (
                "consent_required",
                True,
            )
    env.expect_success("restart")
    assert env.list_events("agent.defined")[-1]["check"] == "touch agreed"
    assert not (get_worktree_path(env, "w") / "new").exists()


def test_a_command_of_an_imported_log_does_not_run(env, make_env):
    env.start_team({"w": {}})
    env.expect_success("send", "w", "work", "--check", "touch ran; sleep 600", "--retries", "0")
    wait_until((env.directory / "ran").exists)
    env.expect_success("shutdown")
    export_path = env.root / "log.jsonl"
    env.expect_success("export", str(export_path))
    other = make_env(directory_name="other")
    other.expect_success("import", str(export_path))
    other.expect_success("restart", "--allow-fresh")
    assert "was not run" in other.expect_failure("wait", "r1")["results"][0]["body"]
    assert not (other.directory / "ran").exists()


def test_run_nodes_have_no_agent_and_see_their_prerequisites_commits(env):
    rules_by_agent = {name: {"write": build_commit_rule(name)} for name in "ab"}
    start_team_in_repository(env, rules_by_agent, check=CHECK)
    plan = run_plan(
        env,
        {"id": "in place", "run": "test -d .team && echo here"},
        {"id": "a", "task": "write", "agent": "a", "after": "in place"},
        {"id": "b", "task": "write", "agent": "b", "check": "test -e b"},
        {"id": "both", "run": "cat a b", "after": ["a", "b"]},
        {"id": "broken", "run": "test -e a && exit 7", "after": "both"},
        {"id": "never", "run": "touch never", "after": "broken"},
    )
    assert list(get_node_statuses(plan).values()) == [*["done"] * 4, "failed", "skipped"]
    assert "failed with exit code 7" in plan["result"]
    outputs = {check["command"]: check["output"] for check in env.list_events("check.finished")}
    assert outputs["cat a b"] == "content\ncontent"
    assert "here" in env.list_prompts("a")[0]
    assert len(run_git(env, "worktree", "list").splitlines()) == 3
