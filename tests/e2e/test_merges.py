"""The merge queue, with fake agents and real git."""

from tests.e2e.test_plans import run_plan
from tests.environment import wait_until
from tests.repositories import (
    CHECK,
    RESOLVE_CONFLICT,
    assert_target_never_failed_the_check,
    build_commit_rule,
    commit_file,
    create_repository,
    get_worktree_path,
    list_files,
    list_target_commits,
    run_git,
    start_team_in_repository,
)
from tests.scripts import send_and_wait

CONFLICT_RULES = {"It conflicts": {"shell": RESOLVE_CONFLICT}}


def merge_and_wait(env, *arguments):
    return env.run_json("merge", *arguments, "--wait", "--timeout", "60")


def list_statuses(reply):
    return [merge["status"] for merge in reply["merges"]]


def test_conflicts_and_a_failed_check_go_back_to_their_agents_and_why_traces_each_commit(env):
    rename_rule = {"shell": "git mv right renamed; git commit -m rename"}
    rules_by_agent = {
        "a": {"write": {"shell": "echo a >shared; touch left; git add -A; git commit -m a"}},
        "b": {**CONFLICT_RULES, "write": build_commit_rule("shared", "b")},
        "c": {"On the merged tree": rename_rule, "write": build_commit_rule("right")},
    }
    start_team_in_repository(env, rules_by_agent, check=CHECK)
    commits = [send_and_wait(env, name, "write")["outcome"]["changes"]["commit"] for name in "abc"]
    assert list_files(env) == []
    assert "not been through the merge queue" in env.run_cli("why", commits[0]).stdout

    reply = merge_and_wait(env, "r1", "b", "r3")
    assert (reply["ok"], list_statuses(reply)) == (True, ["landed"] * 3)
    assert list_files(env) == ["left", "renamed"]
    assert (env.directory / "shared").read_text() == "resolved\n"
    assert run_git(env, "status", "--porcelain") == ""
    assert_target_never_failed_the_check(env)
    assert "It conflicts with main in: shared." in env.list_prompts("b")[1]
    assert "checking" in env.list_prompts("c")[1]
    assert env.expect_success("collect")["collected_results"] == []

    for index, merge in enumerate(reply["merges"]):
        for commit in (commits[index][:8], merge["commit"]):
            origin = env.expect_success("why", commit)["origin"]
            assert (origin["agent"], origin["task"]["route_id"]) == ("abc"[index], f"r{index + 1}")
            assert (origin["task"]["asked_by"], origin["merge"]["id"]) == ("operator", merge["id"])
            assert origin["task"]["check"]["passed"] and origin["merge"]["check"]["passed"]
    assert "No finished task" in env.expect_failure("why", list_target_commits(env)[-1])["error"]


def test_a_batch_is_checked_once_and_a_failed_one_is_bisected(env):
    names = "abcdef"
    start_team_in_repository(env, {name: {} for name in names}, check=CHECK)
    for name in names:
        commit_file(env, name, cwd=get_worktree_path(env, name))
    assert merge_and_wait(env, *names)["ok"]
    assert len(env.list_events("merge.checked")) == 1
    assert len(list_target_commits(env)) == 3

    for name in names:
        commit_file(env, "BROKEN" if name == "e" else f"{name}2", cwd=get_worktree_path(env, name))
    reply = merge_and_wait(env, *names)
    assert reply["reason"] == "not_merged"
    assert list_statuses(reply) == [*["landed"] * 4, "failed", "landed"]
    assert "returned to an agent 3 times" in reply["merges"][4]["detail"]
    assert_target_never_failed_the_check(env)
    assert list_statuses(env.expect_success("merges", "--limit", "2")) == ["failed", "landed"]


def test_the_users_uncommitted_changes_make_a_merge_wait_and_are_never_touched(env):
    start_team_in_repository(env, {"w": {}})
    commit_file(env, "notes", "first")
    commit_file(env, "shared", "merged", cwd=get_worktree_path(env, "w"))
    (env.directory / "shared").write_text("unsaved\n")
    (env.directory / "notes").write_text("staged\n")
    run_git(env, "add", "notes")
    result = env.run_cli("merge", "w", "--wait", "--timeout", "4")
    assert result.returncode == 1
    wait_until(lambda: list_statuses(env.expect_success("merges")) == ["blocked"])
    assert "uncommitted changes" in env.list_inbox("operator")[0]["content"]
    assert ": shared. Commit, stash" in env.expect_success("stuck-list")["routes"][0]["detail"]
    assert env.expect_failure("merge", "w")["reason"] == "already_queued"
    assert (env.directory / "shared").read_text() == "unsaved\n"

    run_git(env, "checkout", "shared")
    env.expect_success("wait", "r1")
    assert (env.directory / "shared").read_text() == "merged\n"
    assert run_git(env, "status", "--porcelain") == "M  notes"


def test_a_commit_of_the_user_during_the_check_is_kept_and_checked_with_the_merge(env):
    go_path = env.root / "go"
    check = f"while test ! -e {go_path}; do sleep 0.05; done"
    start_team_in_repository(env, {"w": {}, "canceled": {}}, check=check)
    for name in ("w", "canceled"):
        commit_file(env, name, cwd=get_worktree_path(env, name))
    env.expect_success("merge", "w", "canceled")
    wait_until(lambda: env.list_events("merge.checking"))
    env.expect_success("cancel", "r2")
    wait_until(lambda: len(env.list_events("merge.checking")) == 2)
    commit_file(env, "user")
    go_path.touch()
    env.expect_success("wait", "r1")
    assert list_files(env) == ["user", "w"]
    assert env.list_events("merge.checked")[-1]["commit"] == run_git(env, "rev-parse", "main")


def test_a_squash_lands_once_and_the_branch_then_restarts_from_the_target(env):
    rules = {"one": build_commit_rule("shared", "one"), "two": build_commit_rule("shared", "two")}
    start_team_in_repository(env, {"w": rules})
    run_git(env, "branch", "release")
    send_and_wait(env, "w", "write one")
    assert merge_and_wait(env, "r1", "--squash")["ok"]
    assert run_git(env, "log", "-1", "--format=%B") == "write one\n\n* Write shared"
    assert run_git(env, "rev-list", "--count", "main") == "3"
    assert merge_and_wait(env, "r1", "--squash")["merges"][0]["commit"] is None

    send_and_wait(env, "w", "write two")
    assert merge_and_wait(env, "w", "--squash", "--into", "release")["ok"]
    assert run_git(env, "show", "release:shared") == "two"
    assert (env.directory / "shared").read_text() == "one\n"
    assert merge_and_wait(env, "w", "--squash")["ok"]
    assert env.list_events("merge.returned") == []


def test_a_merge_waits_for_an_open_task_and_asks_for_uncommitted_changes(env):
    rules = {
        "uncommitted changes": {"shell": "git add -A; git commit -m late"},
        "write": {"shell": f"while test ! -e {env.root}/go; do sleep 0.05; done; touch draft"},
        "fail": {"then": "exit"},
    }
    start_team_in_repository(env, {"w": rules})
    env.deliver_message("w", "write")
    assert list_statuses(env.expect_success("merge", "w")) == ["waiting"]
    (env.root / "go").touch()
    env.expect_success("wait", "r2")
    assert list_files(env) == ["draft"]

    failed_id = env.expect_success("send", "w", "fail")["route_id"]
    assert "ended as dead" in merge_and_wait(env, failed_id)["merges"][0]["detail"]
    assert env.expect_failure("merge", failed_id)["reason"] == "not_done"


def test_later_commits_of_an_agent_do_not_land_with_the_fix_of_an_earlier_task(env):
    rules = {
        **CONFLICT_RULES,
        "first": build_commit_rule("shared", "first"),
        "second": build_commit_rule("unrequested"),
    }
    start_team_in_repository(env, {"w": rules})
    send_and_wait(env, "w", "first")
    send_and_wait(env, "w", "second")
    commit_file(env, "shared", "the user's")
    assert merge_and_wait(env, "r1")["ok"]
    assert (list_files(env), (env.directory / "shared").read_text()) == ([], "resolved\n")
    assert env.list_events("route.opened")[-1]["owner"] == "executor-1"


def test_a_plan_merges_only_if_every_node_is_done_and_leaves_no_worktree(env):
    rules = {
        **CONFLICT_RULES,
        "uncommitted changes": {"shell": "git add -A; git commit -m late"},
        "write tests": {"shell": "touch tests"},
        "write one": build_commit_rule("shared", "one"),
        "write two": build_commit_rule("shared", "two"),
    }
    start_team_in_repository(env, {"w": rules}, check=CHECK)
    failed = run_plan(
        env,
        {"id": "one", "task": "write one"},
        {"id": "two", "task": "write two"},
        {"id": "tests", "task": "write tests", "after": "one"},
        {"id": "gate", "run": f"test -e {env.root}/go", "after": "tests"},
        merge=True,
    )
    assert (failed["reason"], len(list_target_commits(env))) == ("failed", 2)

    (env.root / "go").touch()
    plan = env.expect_success("plan retry", "j1", "--wait")
    assert "Merged" in plan["result"]
    assert (list_files(env), (env.directory / "shared").read_text()) == (["tests"], "resolved\n")
    assert len(env.list_events("merge.returned")) == 1
    assert len(env.list_inbox("operator")) == 2
    wait_until(lambda: "executor" not in run_git(env, "branch"))


def test_canceling_a_plan_cancels_its_merges(env):
    start_team_in_repository(env, {"w": {"write": build_commit_rule("w")}}, check="sleep 600")
    (env.directory / "plan.yaml").write_text(
        "merge: true\nnodes: [{id: n, task: write, agent: w, check: exit 0}]"
    )
    env.expect_success("plan run", "plan.yaml")
    wait_until(lambda: env.list_events("merge.checking"))
    env.expect_success("plan cancel", "j1")
    assert list_statuses(env.expect_success("merges")) == ["canceled"]
    assert env.expect_success("routes")["routes"] == []


def test_a_request_that_cannot_be_merged_is_refused_with_its_cause(env):
    call = {"calls": [{"tool": "merge", "sources": ["w"]}], "reply": "RESULT: {results}"}
    env.start_team({"plain": {"rules": [{"match": "merge", **call}]}})
    assert env.expect_failure("merge", "plain")["reason"] == "not_a_repository"
    assert "is a worker" in send_and_wait(env, "plain", "merge")["outcome"]["body"]
    create_repository(env)
    run_git(env, "checkout", "-q", "--detach")
    env.expect_success("add-agent", "w", "--worktree")
    assert env.expect_failure("merge", "w")["reason"] == "detached_head"
    failure = env.expect_failure("merge", "w", "--into", "mian")
    assert (failure["reason"], "Did you mean main?" in failure["error"]) == ("unknown_branch", True)
    assert env.expect_failure("merge", "w", "plain", "--into", "main")["reason"] == "no_worktree"
    assert env.expect_failure("merge", "r9", "--into", "main")["reason"] == "unknown_route"
    run_git(env, "checkout", "-q", "--detach", cwd=get_worktree_path(env, "w"))
    assert env.expect_failure("merge", "w", "--into", "main")["reason"] == "detached_head"
    assert env.expect_success("merges")["merges"] == []
