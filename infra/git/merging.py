"""Merges commits in git's object store. No file, index or ref changes."""

import os
from typing import NamedTuple

from teamlog.domain import limits
from teamlog.infra.git.repository import Git, GitError, format_path

_USAGE_STATUS = 129


class MergedTree(NamedTuple):
    tree: str
    conflicts: list[str]  # paths


def merge_trees(git: Git, our_commit: str, their_commit: str) -> MergedTree:
    """Merge two commits as `git merge` would. Raises `GitError` if they have no common ancestor."""
    result = git.run_process(
        *("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z"),
        *(our_commit, their_commit),
        max_status=_USAGE_STATUS,
    )
    if not result.stdout:
        error = result.stderr.decode(errors="replace").strip()
        is_unsupported = result.returncode == _USAGE_STATUS
        raise GitError("merging needs git 2.39 or newer" if is_unsupported else error)
    tree, *paths = os.fsdecode(result.stdout).split("\0")[:-1]
    conflicts = [format_path(path) for path in paths]
    if result.returncode and not conflicts:  # such as a conflict between renamed directories
        conflicts = ["a directory"]
    return MergedTree(tree=tree, conflicts=conflicts)


def create_commit(git: Git, tree: str, parents: list[str], message: str) -> str:
    arguments = ["commit-tree", tree]
    for parent in parents:
        arguments += ["-p", parent]
    return git.run(*arguments, stdin=f"{message}\n")


def list_commits(git: Git, tip: str, excluded_revisions: list[str]) -> list[str]:
    """Return the newest commits of `tip` that none of `excluded_revisions` has."""
    max_count = f"--max-count={limits.MAX_RECORDED_COMMITS}"
    return git.run("rev-list", max_count, tip, "--not", *excluded_revisions, "--").split()


def get_tree(git: Git, commit: str) -> str:
    return git.run("rev-parse", f"{commit}^{{tree}}")


def is_squashed_into(git: Git, commit: str, target: str) -> bool:
    """Return whether `commit` has changes, and `target` has them all as commits of its own."""
    base = git.find_merge_base(commit, target)
    if not base or get_tree(git, base) == get_tree(git, commit):
        return False
    merged = merge_trees(git, target, commit)
    if not merged.conflicts:
        return merged.tree == get_tree(git, target)
    # The target may have changed the same lines since. Look for one commit with the same patch.
    patch = git.run_binary("diff-tree", "--patch", "--binary", base, commit)
    target_commits = "\n".join(list_commits(git, target, [base])) + "\n"
    target_patches = git.run_binary(
        "diff-tree", "--stdin", "--patch", "--binary", stdin=target_commits.encode()
    )
    return bool(_list_patch_ids(git, patch) & _list_patch_ids(git, target_patches))


def _list_patch_ids(git: Git, patches: bytes) -> set[bytes]:
    lines = git.run_binary("patch-id", "--verbatim", stdin=patches).splitlines()
    return {line.split()[0] for line in lines}
