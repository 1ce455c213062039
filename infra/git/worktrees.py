"""Creates and removes an agent's git worktree and branch. Data with no other copy is kept."""

import os
import shutil
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from teamlog.domain.git.worktree_names import WORKTREES_DIRECTORY, get_worktree_branch
from teamlog.infra.git import setup_records
from teamlog.infra.git.repository import Git, GitError
from teamlog.infra.git.submodules import initialize_submodules
from teamlog.infra.git.worktree_audit import find_unique_commits, find_unique_data

# Concurrent `git worktree` commands read each other's partly written entries.
WORKTREE_LOCK = threading.Lock()


def get_workspace_prefix(workspace: Path) -> str:
    """Return the path of `workspace` within its repository.

    Raise `GitError` if there is no repository, or it has no commit to branch from.
    """
    return _get_prefix(Git(workspace, os.environ))


def _get_prefix(git: Git) -> str:
    git.run("rev-parse", "--verify", "HEAD")
    return git.run("rev-parse", "--show-prefix")


def create_worktrees_directory(workspace: Path) -> None:
    (workspace / WORKTREES_DIRECTORY).mkdir(parents=True, exist_ok=True)
    (workspace / WORKTREES_DIRECTORY / ".gitignore").write_text("*\n")


def ensure_worktree(
    workspace: Path,
    worktree: str,
    copy_patterns: list[str],
    environment: Mapping[str, str],
    start_revision: str | None = None,
) -> None:
    """Create `worktree`, a path relative to `workspace`, or reuse it with its contents.

    A new branch starts at `start_revision` if that exists, and else at HEAD. Untracked and ignored
    files that match `copy_patterns` are copied into the worktree. git, and so its hooks and
    filters, run in `environment`.
    """
    git = Git(workspace, environment)
    path = workspace / worktree
    branch = get_worktree_branch(worktree)
    with WORKTREE_LOCK:
        create_worktrees_directory(workspace)
        _restore_deleted_directory(git, path)
        if (path / ".git").exists():
            git.run("worktree", "repair", str(path))  # the workspace may have moved
        elif git.has_branch(branch):
            git.run("worktree", "add", str(path), branch)
        else:
            start_commit = git.find_commit(start_revision) if start_revision else None
            git.run("worktree", "add", str(path), "-b", branch, start_commit or "HEAD")
        initialize_submodules(git.with_directory(path), git.get_top_directory())
    copy_untracked_files(git, copy_patterns, path)


def copy_untracked_files(git: Git, patterns: list[str], worktree_path: Path) -> Path:
    """Copy each untracked file that matches `patterns`, unless the worktree has it.

    Return the worktree's counterpart of the workspace, which is `git.directory`.
    """
    target_directory = worktree_path / _get_prefix(git)
    target_directory.mkdir(parents=True, exist_ok=True)
    if not patterns:
        return target_directory
    relative_paths = git.list_records(
        "ls-files", "-z", "--others", "--", *patterns, f":(exclude){WORKTREES_DIRECTORY}"
    )
    copied_paths = []
    for relative_path in relative_paths:
        source = git.directory / relative_path
        target = target_directory / relative_path
        if not os.path.lexists(target) and source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target)
            copied_paths.append(str(target.relative_to(worktree_path)))
    if copied_paths:
        setup_records.record_copied_paths(worktree_path, copied_paths)
    return target_directory


def _restore_deleted_directory(git: Git, path: Path) -> None:
    """If git still lists a deleted worktree at `path`, check its files out from its index.

    Pruning the entry instead would delete that index, the reflog and the submodules.
    """
    git_file = path / ".git"
    if git_file.exists():
        return
    for link in git.get_common_directory().glob("worktrees/*/gitdir"):
        target = link.parent / os.fsdecode(link.read_bytes()).removesuffix("\n")
        if target.resolve() == git_file.resolve():
            path.mkdir(parents=True, exist_ok=True)
            git_file.write_bytes(os.fsencode(f"gitdir: {link.parent}\n"))
            worktree_git = git.with_directory(path)
            deleted_paths = worktree_git.run("ls-files", "-z", "--deleted")
            worktree_git.run(
                "checkout-index", "--quiet", "--index", "-z", "--stdin", stdin=deleted_paths
            )
            return


def find_reason_to_keep(git: Git, worktree: str, disposable_paths: Collection[str]) -> str | None:
    """Return what removing `worktree` and its branch would lose, other than `disposable_paths`."""
    path = git.directory / worktree
    _restore_deleted_directory(git, path)
    worktree_git = None
    if (path / ".git").exists():
        worktree_git = git.with_directory(path)
        if reason := find_unique_data(worktree_git, git.get_top_directory(), disposable_paths):
            return reason
    branch = get_worktree_branch(worktree)
    return find_unique_commits(checkout=git, branch=branch, worktree=worktree_git)


def release_worktree(
    workspace: Path,
    worktree: str,
    environment: Mapping[str, str],
    disposable_paths: Collection[str] = (),
) -> str | None:
    """Remove `worktree` and its branch, and return None; or return the reason they are kept.

    `disposable_paths`, which are relative to the worktree, are deleted although they have no copy.
    """
    git = Git(workspace, environment)
    path = workspace / worktree
    branch = get_worktree_branch(worktree)
    with WORKTREE_LOCK:
        try:
            if reason := find_reason_to_keep(git, worktree, disposable_paths):
                return reason
            if (path / ".git").exists():
                git.run("worktree", "remove", "--force", str(path))
            if git.has_branch(branch):
                git.run("branch", "-D", branch)
        except (GitError, OSError) as error:
            return str(error)
    with suppress(OSError):  # it fails if the team has other worktrees
        path.parent.rmdir()
    return None
