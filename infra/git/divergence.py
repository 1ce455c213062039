"""How the agents' branches differ from the target and from each other. Read only on request."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from teamlog.domain.git.worktree_names import get_branch_worktree
from teamlog.infra.git import merging
from teamlog.infra.git.repository import Git, GitError
from teamlog.infra.git.status import open_worktree, read_status

if TYPE_CHECKING:
    from teamlog.projections.views.changes import DivergenceView


class _Branch(NamedTuple):
    commit: str
    changed_paths: set[str]  # since it left the target
    view: DivergenceView


def read_divergence(
    git: Git, branch_by_agent: Mapping[str, str], target: str | None
) -> dict[str, DivergenceView]:
    """Return a view for each agent whose worktree git can read. `target` defaults to HEAD."""
    try:
        target_commit = git.find_commit(f"refs/heads/{target}" if target else "HEAD")
    except GitError:
        return {}
    if not target_commit:
        return {}

    def read_branch(branch: str) -> _Branch | None:
        try:
            return _read_branch(git, get_branch_worktree(branch), target or "HEAD", target_commit)
        except GitError:
            return None

    def has_conflict(agent_ids: tuple[str, str]) -> bool:
        first, second = (branches[agent_id] for agent_id in agent_ids)
        return _has_conflict(git, first.commit, second.commit)

    with ThreadPoolExecutor() as pool:
        results = zip(branch_by_agent, pool.map(read_branch, branch_by_agent.values()), strict=True)
        branches = {agent_id: branch for agent_id, branch in results if branch}
        overlapping_pairs = [
            (first_id, second_id)
            for first_id, second_id in combinations(branches, 2)
            if not branches[first_id].changed_paths.isdisjoint(branches[second_id].changed_paths)
        ]
        for (first_id, second_id), is_conflict in zip(
            overlapping_pairs, pool.map(has_conflict, overlapping_pairs), strict=True
        ):
            if is_conflict:
                branches[first_id].view["conflicts"].append(second_id)
                branches[second_id].view["conflicts"].append(first_id)
    return {agent_id: branch.view for agent_id, branch in branches.items()}


def _read_branch(git: Git, worktree: str, target: str, target_commit: str) -> _Branch:
    worktree_git = open_worktree(git, worktree)
    status = read_status(worktree_git)
    ahead_count = 0
    behind_count = 0
    changed_paths = []
    commit_range = f"{target_commit}...{status.commit}"
    if status.commit != target_commit:
        counts = git.run("rev-list", "--left-right", "--count", commit_range, "--")
        behind_count, ahead_count = map(int, counts.split())
    if ahead_count:
        diff_options = ("--name-only", "--no-renames", "-z")
        changed_paths = worktree_git.list_records("diff", *diff_options, commit_range, "--")
    has_diverged = bool(ahead_count and behind_count)
    view: DivergenceView = {
        "target": target,
        "ahead": ahead_count,
        "behind": behind_count,
        "dirty": status.is_dirty,
        "conflicts_with_target": has_diverged and _has_conflict(git, target_commit, status.commit),
        "conflicts": [],
    }
    return _Branch(commit=status.commit, changed_paths=set(changed_paths), view=view)


def _has_conflict(git: Git, first_commit: str, second_commit: str) -> bool:
    try:
        return bool(merging.merge_trees(git, first_commit, second_commit).conflicts)
    except GitError:  # such as in a sandbox, where git cannot write the merged tree
        return False
