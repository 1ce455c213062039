"""Moving a target and updating a worktree, against real git. Neither may lose a user's data."""

import os
import shutil
import subprocess

import pytest

from teamlog.domain.changes.worktrees import UpdateRequest, create_branch_revision
from teamlog.infra.git import landing, scratch, setup_records, task_commits, worktrees
from teamlog.infra.git.repository import Git, GitError
from tests.repositories import commit_file, create_repository, run_git

WORKTREE = ".team/worktrees/current/w"
UPDATE_TO_MAIN = UpdateRequest(
    target="main", upstream=create_branch_revision("main"), has_base=True, inputs=[]
)


@pytest.fixture
def git(env):
    create_repository(env)
    worktrees.ensure_worktree(env.directory, WORKTREE, [], env.variables)
    return Git(env.directory, env.variables).without_hooks()


def prepare_landing(env, path):
    """Return the commit of `main`, and a child of it that writes `path`."""
    (env.directory / WORKTREE / path).parent.mkdir(exist_ok=True)
    commit = commit_file(env, path, "merged", cwd=env.directory / WORKTREE)
    return run_git(env, "rev-parse", "main"), commit


def test_landing_can_be_repeated_and_does_not_move_a_target_that_has_changed(env, git):
    previous_commit, commit = prepare_landing(env, "shared")
    os.utime(env.directory / "shared", (1, 1))
    assert landing.land_commit(git, "main", previous_commit, commit)
    user_commit = commit_file(env, "user")
    assert landing.land_commit(git, "main", previous_commit, commit)
    _, later_commit = prepare_landing(env, "later")
    assert not landing.land_commit(git, "main", commit, later_commit)
    assert run_git(env, "rev-parse", "main") == user_commit
    assert (env.directory / "shared").read_text() == "merged\n"
    assert run_git(env, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("merged_path", "user_path"),
    [
        ("shared", "shared"),
        ("new", "new"),
        ("ignored.log", "ignored.log"),
        ("ignored.log/file", "ignored.log"),
        ("ignored.log", "ignored.log/file"),
    ],
)
def test_a_file_of_the_user_that_is_in_the_way_blocks_the_landing(env, git, merged_path, user_path):
    previous_commit, commit = prepare_landing(env, merged_path)
    user_file = env.directory / user_path
    user_file.parent.mkdir(exist_ok=True)
    user_file.write_text("the user's\n")
    with pytest.raises(GitError, match=f"would overwrite .*: {user_path}"):
        landing.land_commit(git, "main", previous_commit, commit)
    assert user_file.read_text() == "the user's\n"
    assert run_git(env, "rev-parse", "main") == previous_commit


def test_the_user_cannot_commit_between_the_update_of_the_files_and_of_the_ref(env, git):
    """A smudge filter runs in that interval, and tries to move the branch."""
    previous_commit, commit = prepare_landing(env, "new")
    side_commit = run_git(env, "commit-tree", "-p", "main", "-m", "side", "main^{tree}")
    result_path = env.root / "result"
    attempt = f"git update-ref refs/heads/main {side_commit} 2>{result_path}; cat"
    run_git(env, "config", "filter.race.smudge", attempt)
    (env.directory / ".git/info/attributes").write_text("new filter=race\n")
    assert landing.land_commit(git, "main", previous_commit, commit)
    assert "cannot lock ref" in result_path.read_text()


def test_a_target_that_is_being_rebased_is_not_moved(env, git):
    previous_commit, commit = prepare_landing(env, "new")
    rebase = ["git", "rebase", "--exec", "false", "HEAD~"]
    subprocess.run(rebase, cwd=env.directory, env=env.variables, capture_output=True)
    with pytest.raises(GitError, match="main is being rebased"):
        landing.land_commit(git, "main", previous_commit, commit)


def test_an_update_overwrites_no_ignored_file_and_runs_no_hook(env, git):
    hook_path = env.directory / ".git/hooks/post-checkout"
    hook_path.write_text(f"#!/bin/sh\ntouch {env.root}/hook-ran\n")
    hook_path.chmod(0o755)
    commit = commit_file(env, "ignored.log", "committed")
    agent_file = env.directory / WORKTREE / "ignored.log"
    agent_file.write_text("the agent's\n")
    (problem,) = task_commits.update_worktree(git, WORKTREE, UPDATE_TO_MAIN).problems
    assert "ignored.log" in problem
    assert agent_file.read_text() == "the agent's\n"
    agent_file.unlink()
    assert task_commits.update_worktree(git, WORKTREE, UPDATE_TO_MAIN).commit == commit
    assert not (env.root / "hook-ran").exists()


@pytest.mark.parametrize("link", [None, "gitdir: copy\n"])
def test_git_never_runs_in_a_worktree_whose_link_is_gone_or_redirected(env, git, link):
    link_path = env.directory / WORKTREE / ".git"
    shutil.copytree(env.directory / ".git", link_path.with_name("copy"))
    link_path.unlink()
    if link:
        link_path.write_text(link)
    assert task_commits.update_worktree(git, WORKTREE, UPDATE_TO_MAIN).commit is None
    with pytest.raises(GitError, match="is not a"):
        task_commits.read_changes(git, WORKTREE, None, "main")


def test_a_scratch_worktree_keeps_only_what_setup_made_and_survives_its_own_damage(env, git):
    def check_out_main():
        commit = run_git(env, "rev-parse", "main")
        return scratch.check_out_commit(git, f"{WORKTREE}2", commit, ["*.log"], "setup")

    (env.directory / "copied.log").touch()
    directory = check_out_main()
    for name in ("made [by] setup", "stale.log", "shared"):
        (directory / name).write_text("changed\n")
    setup_records.record_setup(directory, "setup", ["made [by] setup"])
    check_out_main()
    names = {path.name for path in directory.iterdir()}
    assert names == {".git", ".gitignore", "shared", "copied.log", "made [by] setup"}
    assert (directory / "shared").read_text() == "original\n"

    (directory / ".git").unlink()
    (env.directory / "shared").write_text("unsaved\n")
    assert (check_out_main() / ".git").exists()
    assert (env.directory / "shared").read_text() == "unsaved\n"
