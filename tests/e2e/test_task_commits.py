"""Code follows the task, and `status`, `diff` and `worktrees` show where it is."""

from tests.e2e.test_plans import run_plan
from tests.repositories import (
    build_commit_rule,
    commit_file,
    create_repository,
    get_worktree_path,
    list_files,
    run_git,
    start_team_in_repository,
)
from tests.scripts import send_and_wait


def test_a_task_starts_from_its_prerequisites_and_is_told_of_a_conflict(env):
    rules_by_agent = {
        "a": {"write": build_commit_rule("a")},
        "b": {"write": build_commit_rule("shared", "b")},
        "c": {"write": build_commit_rule("shared", "c")},
        "qa": {},
    }
    start_team_in_repository(env, rules_by_agent)
    nodes = [{"id": name, "task": "write", "agent": name} for name in "abc"]
    qa_node = {"id": "qa", "task": "test", "agent": "qa", "after": ["a", "b", "c"]}
    assert run_plan(env, *nodes, qa_node)["ok"]

    qa_path = get_worktree_path(env, "qa")
    assert (qa_path / "a").exists()
    assert (qa_path / "shared").read_text() == "b\n"
    assert run_git(env, "status", "--porcelain", cwd=qa_path) == ""
    conflicting_commit = run_git(env, "rev-parse", "teamlog/current/c")
    (prompt,) = env.list_prompts("qa")
    assert (
        f"conflicts in shared, so it was left out. Run `git merge {conflicting_commit}`" in prompt
    )
    assert env.expect_success("why", "teamlog/current/qa")["origin"]["task"]["route_id"] == "r1.4"

    commit_file(env, "shared", "the user's")
    (get_worktree_path(env, "a") / "draft").touch()
    agents = env.expect_success("status")["agents"]
    assert agents["a"]["git"] == {
        "target": "main",
        "ahead": 1,
        "behind": 1,
        "dirty": True,
        "conflicts_with_target": False,
        "conflicts": [],
    }
    assert agents["c"]["git"]["conflicts"] == ["b", "qa"]
    assert "1 ahead, 1 behind, conflicts with main and c" in env.run_cli("status").stdout


def test_a_clean_worktree_follows_the_target_and_a_dirty_one_is_left_alone(env):
    start_team_in_repository(env, {"clean": {}, "dirty": {}})
    (get_worktree_path(env, "dirty") / "shared").write_text("unsaved work\n")
    commit = commit_file(env, "new")
    run_git(env, "switch", "-qc", "private")
    commit_file(env, "private")
    clean_changes = send_and_wait(env, "clean", "work")["outcome"]["changes"]
    dirty_changes = send_and_wait(env, "dirty", "work")["outcome"]["changes"]
    assert (clean_changes["commit"], clean_changes["commit_count"]) == (commit, 0)
    assert dirty_changes["uncommitted"]
    assert list_files(env, "teamlog/current/dirty") == []
    assert (get_worktree_path(env, "dirty") / "shared").read_text() == "unsaved work\n"


def test_base_selects_the_commit_of_a_task_or_of_an_agent(env):
    start_team_in_repository(env, {"a": {"write": build_commit_rule("a")}, "b": {}})
    run_git(env, "branch", "release")
    commit_file(env, "newer")
    send_and_wait(env, "a", "write")
    send_and_wait(env, "b", "review", "--base", "A")
    assert list_files(env, "teamlog/current/b") == ["a", "newer"]

    env.expect_success("add-agent", "old", "--base", "release", "--task", "patch")
    env.expect_success("wait")
    assert list_files(env, "teamlog/current/old") == []

    failure = env.expect_failure("send", "b", "review", "--base", "relase")
    assert (failure["reason"], "Did you mean release?" in failure["error"]) == (
        "unknown_base",
        True,
    )
    assert env.expect_failure("send", "b", "x", "--base=--all")["reason"] == "unknown_base"
    env.expect_success("add-agent", "plain", "--no-worktree")
    assert env.expect_failure("send", "plain", "x", "--base", "a")["reason"] == "no_worktree"


def test_diff_shows_a_task_or_an_agent_and_escapes_control_characters(env):
    rules = {"one": build_commit_rule("one"), "two": build_commit_rule("two")}
    start_team_in_repository(env, {"w": rules})
    send_and_wait(env, "w", "one")
    commit_file(env, "unrelated")
    changes = send_and_wait(env, "w", "two")["outcome"]["changes"]
    assert (changes["commit_count"], changes["file_count"], changes["insertions"]) == (1, 1, 1)
    (get_worktree_path(env, "w") / "shared").write_text("\x1b[2J\n")
    (get_worktree_path(env, "w") / "draft").touch()

    def list_diff_paths(reference):
        lines = env.expect_success("diff", reference, "--stat")["diff"].splitlines()
        return [line.split()[0] for line in lines[:-1]]

    assert list_diff_paths("r1") == ["one"]
    assert list_diff_paths("r2") == ["two"]
    assert list_diff_paths("w") == ["one", "shared", "two"]
    result = env.run_cli("diff", "w")
    assert "+␛[2J" in result.stdout
    assert "draft" in result.stderr
    assert env.expect_failure("diff", "nobody")["reason"] == "unknown_route"


def test_worktree_setup_runs_once_and_its_files_are_no_uncommitted_work(env):
    start_team_in_repository(env, {"w": {}}, worktree_setup="mkdir tools && echo ran >>tools/runs")
    env.expect_success("restart")
    assert (get_worktree_path(env, "w") / "tools/runs").read_text() == "ran\n"
    assert not send_and_wait(env, "w", "work")["outcome"]["changes"]["uncommitted"]


def test_a_failed_worktree_setup_is_the_cause_of_the_failed_start(env):
    create_repository(env)
    env.write_team({"w": {}}, worktree=True, worktree_setup="echo no such package; exit 2")
    error = env.expect_failure("quick-start", "--yes")["error"]
    assert "failed with exit code 2: no such package" in error


def test_prune_removes_merged_worktrees_and_asks_before_it_deletes_ignored_files(env):
    names = ("squashed", "ignored", "unmerged", "used")
    start_team_in_repository(env, {name: {} for name in names})
    commit_file(env, "shared", "squashed", cwd=get_worktree_path(env, "squashed"))
    commit_file(env, "work", cwd=get_worktree_path(env, "unmerged"))
    cache_directory = get_worktree_path(env, "ignored") / "__pycache__"
    cache_directory.mkdir()
    (cache_directory / "module.pyc").touch()
    for name in names[:3]:
        assert env.expect_success("remove-agent", name)["worktree"]["kept"]
    run_git(env, "merge", "--squash", "teamlog/current/squashed")
    run_git(env, "commit", "-qm", "Squash")
    commit_file(env, "shared", "changed again")

    def get_statuses(*arguments):
        worktrees = env.expect_success("worktrees", *arguments)["worktrees"]
        return {view["path"].rpartition("/")[2]: view["status"] for view in worktrees}

    kept = {"unmerged": "kept", "used": "used"}
    assert get_statuses() == {**kept, "squashed": "removable", "ignored": "ignored_files"}
    assert "ignored files: __pycache__/" in env.run_cli("worktrees").stdout
    assert get_statuses("prune") == {**kept, "squashed": "removed", "ignored": "ignored_files"}
    assert cache_directory.exists()
    assert get_statuses("prune", "--yes") == {**kept, "ignored": "removed"}
    assert get_statuses() == kept
    assert list_files(env, "teamlog/current/unmerged") == ["work"]
