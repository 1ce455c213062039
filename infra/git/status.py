"""Opens a worktree safely, and reads its HEAD and its uncommitted changes."""

from pathlib import Path
from typing import NamedTuple

from teamlog.infra.git import setup_records
from teamlog.infra.git.repository import Git, GitError


class WorktreeStatus(NamedTuple):
    commit: str
    branch: str | None  # None: HEAD is detached
    has_tracked_changes: bool
    untracked_paths: list[str]  # without ignored files, and those that setup made

    @property
    def is_dirty(self) -> bool:
        return self.has_tracked_changes or bool(self.untracked_paths)


_common_directories: dict[Path, Path] = {}  # by workspace


def open_worktree(git: Git, worktree: str) -> Git:
    """Return a `Git` for `worktree`, a path relative to the workspace `git.directory`.

    Raise `GitError` unless it is a worktree of that repository. Without its `.git` file, git would
    act on the user's checkout; with one that an agent has redirected, it would obey that agent's
    configuration, outside its sandbox.
    """
    path = git.directory / worktree
    try:
        git_directory = setup_records.read_git_directory(path)
    except OSError as error:
        raise GitError(f"{worktree} is not a git worktree: {error.strerror}") from None
    if git.directory not in _common_directories:
        _common_directories[git.directory] = git.get_common_directory()
    if git_directory.parent != _common_directories[git.directory] / "worktrees":
        raise GitError(f"{worktree} is not a worktree of the workspace's repository")
    return git.with_directory(path)


def read_status(worktree: Git) -> WorktreeStatus:
    """Run `git status`, which takes no lock and so never gets in an agent's way."""
    records = worktree.list_records(
        *("--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"),
        *("--no-renames", "--untracked-files=all", "--ignore-submodules=dirty", "-z"),
    )
    headers = {}
    has_tracked_changes = False
    untracked_paths = []
    for record in records:
        if record.startswith("# "):
            name, _, value = record.removeprefix("# ").partition(" ")
            headers[name] = value
        elif record.startswith("? "):
            untracked_paths.append(record.removeprefix("? "))
        else:
            has_tracked_changes = True
    if headers["branch.oid"] == "(initial)":
        raise GitError(f"the branch {headers['branch.head']} has no commit")
    if untracked_paths:
        setup_record = setup_records.read_setup_record(worktree.directory)
        untracked_paths = [path for path in untracked_paths if not setup_record.has_path(path)]
    return WorktreeStatus(
        commit=headers["branch.oid"],
        branch=None if headers["branch.head"] == "(detached)" else headers["branch.head"],
        has_tracked_changes=has_tracked_changes,
        untracked_paths=untracked_paths,
    )


def list_untracked_entries(worktree: Git, only_ignored: bool = False) -> list[str]:
    """Return the untracked files, and with a final slash each directory that has only those."""
    options = ("--ignored", "--exclude-standard") if only_ignored else ()
    return worktree.list_records("ls-files", "-z", "--others", "--directory", *options)
