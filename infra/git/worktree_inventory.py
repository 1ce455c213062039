"""Lists a team's worktrees, and tells which of them can be removed."""

from collections.abc import Sequence
from pathlib import PurePath

from teamlog.domain.git.worktree_names import (
    WORKTREES_DIRECTORY,
    format_worktree,
    get_worktree_branch,
)
from teamlog.infra.git import scratch, status, worktrees
from teamlog.infra.git.repository import Git, GitError, format_path
from teamlog.projections.views.changes import WorktreeView


def list_worktrees(git: Git, team_id: str) -> list[str]:
    """Return the team's worktrees, including those of which only the branch is left."""
    team_directory = format_worktree(team_id, name="")
    names = {path.name for path in (git.directory / team_directory).glob("*") if path.is_dir()}
    if (git.directory / WORKTREES_DIRECTORY).exists():
        branch_prefix = get_worktree_branch(team_directory)
        for branch in git.list_branches():
            name = branch.removeprefix(branch_prefix)
            if name != branch and "/" not in name:
                names.add(name)
    return [format_worktree(team_id, name) for name in sorted(names)]


def _is_scratch(worktree: str) -> bool:
    return PurePath(worktree).name.startswith(".")


def build_view(
    worktree: str, worktree_status: str, detail: str, ignored_paths: Sequence[str] = ()
) -> WorktreeView:
    return {
        "path": worktree,
        "branch": None if _is_scratch(worktree) else get_worktree_branch(worktree),
        "status": worktree_status,
        "detail": format_path(detail),
        "ignored_paths": [format_path(path) for path in ignored_paths],
    }


def inspect_unused_worktree(git: Git, worktree: str) -> WorktreeView:
    """Return what removing `worktree` would lose."""
    if _is_scratch(worktree):
        return build_view(worktree, "removable", "teamlog ran its checks in it")
    try:
        if not worktrees.find_reason_to_keep(git, worktree, disposable_paths=()):
            return build_view(worktree, "removable", "all its work is merged")
        ignored_paths = []
        if (git.directory / worktree / ".git").exists():
            worktree_git = status.open_worktree(git, worktree)
            ignored_paths = status.list_untracked_entries(worktree_git, only_ignored=True)
        if reason := worktrees.find_reason_to_keep(git, worktree, _strip_slashes(ignored_paths)):
            return build_view(worktree, "kept", reason)
    except (GitError, OSError) as error:
        return build_view(worktree, "kept", str(error))
    detail = "all its work is merged, but it has ignored files"
    return build_view(worktree, "ignored_files", detail, ignored_paths)


def remove_worktree(git: Git, worktree: str, ignored_paths: list[str]) -> str | None:
    """Remove `worktree`, with `ignored_paths`, and return None; or return why it is kept."""
    if _is_scratch(worktree):
        scratch.remove_worktree(git, worktree)
        return None
    disposable_paths = _strip_slashes(ignored_paths)
    return worktrees.release_worktree(git.directory, worktree, git.environment, disposable_paths)


def _strip_slashes(paths: list[str]) -> set[str]:
    return {path.removesuffix("/") for path in paths}
