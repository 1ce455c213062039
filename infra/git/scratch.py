"""teamlog's own worktrees, in which it runs a check on a commit. They hold nobody's work."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from teamlog.infra.git import setup_records, worktrees
from teamlog.infra.git.repository import Git, GitError
from teamlog.infra.git.status import open_worktree
from teamlog.infra.git.submodules import initialize_submodules


def check_out_commit(
    git: Git, worktree: str, commit: str, copy_patterns: list[str], setup_command: str | None
) -> Path:
    """Make `worktree` a clean checkout of `commit`, and return its counterpart of the workspace.

    Of an earlier checkout's untracked and ignored files, only those that `setup_command` made are
    kept, so that no stale build output decides a check.
    """
    path = git.directory / worktree
    if _is_reusable(git, worktree, setup_command):
        scratch = git.with_directory(path)
        kept_paths = setup_records.read_setup_record(path).created_paths
        scratch.run("checkout", "--quiet", "--force", "--detach", commit, "--")
        scratch.run("clean", "-qffdx", *(f"--exclude=/{_escape_glob(kept)}" for kept in kept_paths))
    else:
        remove_worktree(git, worktree)
        with worktrees.WORKTREE_LOCK:
            worktrees.create_worktrees_directory(git.directory)
            git.run("worktree", "add", "--quiet", "--force", "--detach", str(path), commit)
    if (path / ".gitmodules").exists():
        initialize_submodules(git.with_directory(path), git.get_top_directory())
    return worktrees.copy_untracked_files(git, copy_patterns, path)


def _is_reusable(git: Git, worktree: str, setup_command: str | None) -> bool:
    """A worktree is made anew if it has submodules, whose clones lack newer commits."""
    try:
        scratch = open_worktree(git, worktree)
    except GitError:
        return False
    git_directory = setup_records.read_git_directory(scratch.directory)
    is_intact = (git_directory / "index").exists() and not (git_directory / "index.lock").exists()
    if not is_intact or (scratch.directory / ".gitmodules").exists():
        return False
    return setup_records.read_setup_record(scratch.directory).command == setup_command


def _escape_glob(path: str) -> str:
    return re.sub(r"([\\*?\[ ])", r"\\\1", path)


def remove_worktree(git: Git, worktree: str) -> None:
    """Delete the scratch worktree `worktree`, whatever state it is in."""
    path = git.directory / worktree
    if not path.exists():
        return
    with worktrees.WORKTREE_LOCK:
        with suppress(GitError):
            git.run("worktree", "remove", "--force", "--force", str(path))
        if path.exists():
            shutil.rmtree(path)
