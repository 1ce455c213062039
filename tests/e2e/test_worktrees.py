"""Per-agent worktrees, with real git."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.e2e.test_plans import build_node, run_plan, wait_for_node_status
from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules

WORKTREE_ROLE = {"provider": "fake", "worktree": True}


def run_git(env, *arguments, cwd=None):
    identity = "-c", "user.name=t", "-c", "user.email=t@example.com"
    argv = ["git", *identity, *arguments]
    return subprocess.check_output(argv, cwd=cwd or env.directory, env=env.variables, text=True)


@pytest.fixture
def git_env(env):
    """A running team in a git repository. Agent `a` has a worktree, and `b` has none."""
    (env.directory / ".gitignore").write_text(".env*\n*.log\n")
    (env.directory / ".env").write_text("KEY=1\n")
    (env.directory / "big.log").write_text("not listed\n")
    (env.directory / "code.py").write_text("x = 1\n")
    env.write_team({"a": WORKTREE_ROLE, "b": {}}, worktree_copy=[".env*"])
    run_git(env, "init", "-q", "-b", "main")
    run_git(env, "add", ".")
    run_git(env, "commit", "-qm", "first")
    env.expect_success("quick-start", "--yes")
    return env


def get_agent_cwd(env, name):
    return Path(psutil.Process(env.get_agent(name)["pid"]).cwd())


def get_worktree_state(env):
    """Return the count of linked worktrees, and the names of the `teamlog/*` branches."""
    branches = run_git(env, "branch", "--list", "teamlog/*", "--format=%(refname:short)").split()
    return len(run_git(env, "worktree", "list").splitlines()) - 1, branches


def test_worktree_has_its_own_branch_and_the_copied_files_and_is_removed_with_its_agent(git_env):
    worktree = get_agent_cwd(git_env, "a")
    assert worktree == git_env.directory / ".team/worktrees/current/a"
    assert get_agent_cwd(git_env, "b") == git_env.directory
    branch = run_git(git_env, "branch", "--show-current", cwd=worktree).strip()
    assert branch == git_env.get_agent("a")["branch"]
    assert (worktree / ".env").read_text() == "KEY=1\n"
    assert not (worktree / "big.log").exists()
    assert run_git(git_env, "status", "--porcelain") == ""
    assert git_env.expect_success("status", cwd=worktree)["workspace"] == str(git_env.directory)
    assert git_env.expect_success("remove-agent", "a")["worktree"]["kept"] is None
    assert get_worktree_state(git_env) == (0, [])
    assert not worktree.exists()


@pytest.mark.parametrize(
    ("file_name", "state"),
    [
        ("code.py", "uncommitted"),
        ("new.py", "uncommitted"),
        (".env", "uncommitted"),
        ("notes.log", "uncommitted"),
        ("code.py", "committed"),
        ("code.py", "detached"),
    ],
)
def test_unmerged_work_is_never_deleted(git_env, file_name, state):
    worktree = get_agent_cwd(git_env, "a")
    file = worktree / file_name
    file.write_text("precious\n")
    if state == "detached":
        run_git(git_env, "checkout", "-q", "--detach", cwd=worktree)
    if state != "uncommitted":
        run_git(git_env, "commit", "-qam", "mine", cwd=worktree)
    assert git_env.expect_success("remove-agent", "a", "--force")["worktree"]["kept"]
    run_git(git_env, "clean", "-qfdx", "-e", ".env")
    assert file.read_text() == "precious\n"
    git_env.expect_success("quick-start")
    assert get_agent_cwd(git_env, "a") == worktree
    assert file.read_text() == "precious\n"


def test_merged_worktree_is_removed_and_a_deleted_one_is_restored_from_its_branch(git_env):
    worktree = get_agent_cwd(git_env, "a")
    (worktree / "code.py").write_text("x = 2\n")
    run_git(git_env, "commit", "-qam", "mine", cwd=worktree)
    git_env.expect_success("shutdown")
    shutil.rmtree(worktree)
    git_env.expect_success("restart")
    assert (worktree / "code.py").read_text() == "x = 2\n"
    run_git(git_env, "merge", "-q", "teamlog/current/a")
    (git_env.team_directory / "agents/a.md").unlink()
    git_env.expect_success("quick-start")
    wait_until(lambda: get_worktree_state(git_env) == (0, []))


def test_worktree_is_kept_while_a_fork_uses_it(git_env):
    git_env.expect_success("send", "a", "one", "--until", "answered")
    git_env.expect_success("fork-agent", "a", "--as", "c")
    assert get_agent_cwd(git_env, "c") == get_agent_cwd(git_env, "a")
    assert git_env.expect_success("remove-agent", "a")["worktree"]["kept"] == "c works in it"


def test_concurrent_and_failed_spawns_leave_only_the_worktrees_of_completed_spawns(git_env):
    def spawn_agent(name):
        return git_env.send_command("add-agent", new_agent_id=name, worktree=True)["ok"]

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(spawn_agent, "cdef" * 4)) == 4
    expected_state = 5, [f"teamlog/current/{name}" for name in "acdef"]
    assert get_worktree_state(git_env) == expected_state
    role_path = git_env.root / "exiting.md"
    role_path.write_text("---\nprovider: fake\nworktree: true\nscript: {exit_at_start: bye}\n---\n")
    failure = git_env.expect_failure("add-agent", "--role-file", str(role_path))
    assert failure["reason"] == "agent_not_started"
    hook = git_env.directory / ".git/hooks/post-checkout"
    hook.write_text("#!/bin/sh\necho no >&2; exit 1\n")
    hook.chmod(0o755)
    assert "it got no worktree: " in git_env.expect_failure("add-agent", "g", "--worktree")["error"]
    assert get_worktree_state(git_env) == expected_state
    assert sorted(git_env.get_status()["agents"]) == git_env.list_windows() == [*"abcdef"]
    assert sorted(os.listdir(git_env.directory / ".team/worktrees/current")) == [*"acdef"]


def test_checkout_hooks_run_in_the_environment_of_the_team(git_env):
    hook = git_env.directory / ".git/hooks/post-checkout"
    hook.write_text('#!/bin/sh\necho "$USER_SETTING" > hook.log\n')
    hook.chmod(0o755)
    git_env.expect_success("remove-agent", "a")
    git_env.expect_success("quick-start", env={"USER_SETTING": "team", "GIT_DIR": "/nonexistent"})
    assert (get_agent_cwd(git_env, "a") / "hook.log").read_text() == "team\n"


def test_workspace_in_a_repository_subdirectory_maps_to_the_same_worktree_subdirectory(
    make_env, root
):
    (root / "top").mkdir()
    env = make_env(directory_name="top/service")
    (env.directory / ".env").write_text("KEY=1\n")
    run_git(env, "init", "-q", cwd=root / "top")
    run_git(env, "commit", "-q", "--allow-empty", "-m", "first")
    env.start_team({"a": WORKTREE_ROLE | {"worktree_copy": [".env"]}})
    assert get_agent_cwd(env, "a") == env.directory / ".team/worktrees/current/a/service"
    assert (get_agent_cwd(env, "a") / ".env").exists()
    assert env.expect_success("remove-agent", "a")["worktree"]["kept"] is None


def list_launches(env, name):
    return env.list_events("agent.launch_requested", agent_id=name)


def test_each_executor_has_its_own_branch_which_outlives_it(git_env):
    run_plan(
        git_env,
        build_node("first", like="a", review=True),
        build_node("second", None, "first"),
        wait=False,
    )
    wait_for_node_status(git_env, "first", "review")
    worktree = get_agent_cwd(git_env, "executor-1")
    branch = git_env.get_agent("executor-1")["branch"]
    assert worktree.parent == get_agent_cwd(git_env, "a").parent
    assert worktree != get_agent_cwd(git_env, "a")
    assert (worktree / ".env").exists()
    (worktree / "code.py").write_text("x = 2\n")
    run_git(git_env, "commit", "-qam", "first executor", cwd=worktree)
    git_env.expect_success("plan accept", "j1", "first")
    final_state = git_env.expect_success("plan show", "j1", "--wait")
    assert f"first: branch {branch}," in final_state["result"]
    assert branch in git_env.list_events("message.accepted", task_id="second")[0]["content"]
    wait_until(lambda: len(git_env.list_events("agent.worktree_released")) == 2)

    run_plan(git_env, build_node("third", review=True), wait=False)
    wait_until(lambda: git_env.list_events("plan.node_ended", node="third"))
    assert get_agent_cwd(git_env, "executor-1") not in (worktree, git_env.directory)
    assert (get_agent_cwd(git_env, "executor-1") / "code.py").read_text() == "x = 1\n"
    git_env.expect_success("plan accept", "j2", "third")
    wait_until(lambda: get_worktree_state(git_env) == (2, ["teamlog/current/a", branch]))
    assert run_git(git_env, "show", f"{branch}:code.py") == "x = 2\n"


def test_a_worktree_with_accepted_files_is_kept_for_the_dependents(git_env):
    git_env.write_team({"slow": build_rules(slow={"turn_ms": FOREVER_MS})})
    git_env.expect_success("quick-start")
    nodes = (
        build_node("first", review=True),
        build_node("slow", "slow"),
        build_node("last", "b", "first", "slow"),
    )
    run_plan(git_env, *nodes, wait=False)
    wait_for_node_status(git_env, "first", "review")
    file = get_agent_cwd(git_env, "executor-1") / "code.py"
    git_env.expect_success("plan accept", "j1", "first", "--file", str(file))
    (released,) = wait_until(lambda: git_env.list_events("agent.worktree_released"))
    assert released["kept"] == "j1 needs the accepted files in it"
    assert file.exists()


def test_each_run_of_a_schedule_has_its_own_worktree(make_env, root):
    (root / "top").mkdir()
    env = make_env(directory_name="top/service")
    (env.directory / "docs").mkdir()
    run_git(env, "init", "-q", cwd=root / "top")
    run_git(env, "commit", "-q", "--allow-empty", "-m", "first")
    env.start_team({"a": {"provider": "fake", "directory": "docs"}}, worktree=True)
    env.expect_success("schedule add", "check", "--every", "24h")
    for count in (1, 2):
        env.expect_success("schedule run", "s1")
        wait_until(lambda count=count: len(env.list_events("agent.worktree_released")) == count)
    first, second = list_launches(env, "operator-task-s1")
    assert first["worktree"] != second["worktree"]
    assert first["directory"] == f"{first['worktree']}/service"
    assert get_worktree_state(env) == (1, ["teamlog/current/a"])
