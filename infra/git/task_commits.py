"""Brings a worktree up to date before a task, and reads what the task changed."""

import re

from teamlog.domain.changes.worktrees import Revision, UpdateRequest, UpdateResult
from teamlog.domain.git.results import Changes, format_paths
from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.infra.git import merging
from teamlog.infra.git.repository import Git, GitError
from teamlog.infra.git.status import open_worktree, read_status


def update_worktree(git: Git, worktree: str, request: UpdateRequest) -> UpdateResult:
    """Merge the revisions of `request` into the worktree, or report why one was left out.

    The worktree changes in one checkout, which never leaves a conflict or overwrites a file.
    """
    try:
        worktree_git = open_worktree(git, worktree)
        status = read_status(worktree_git)
    except GitError as error:
        problem = f"teamlog could not update your worktree: {error}."
        return UpdateResult(commit=None, merge_commits=[], problems=[problem])

    branch = get_worktree_branch(worktree)
    if status.has_tracked_changes:
        cause = "it has uncommitted changes"
    elif status.branch != branch:
        cause = f"it is not on its branch, {branch}"
    else:
        try:
            result = combine_revisions(worktree_git, status.commit, request)
            if result.commit and result.commit != status.commit:
                options = ("--quiet", "--no-overwrite-ignore", "-B", branch)
                worktree_git.run("checkout", *options, result.commit, "--")
                _update_submodules(worktree_git)
            return result
        except GitError as error:
            cause = " ".join(str(error).split())
    required_revisions = list(request.inputs)
    if request.upstream and request.has_base:
        required_revisions.insert(0, request.upstream)
    problems = [
        f"This task needs {revision.label}, and your worktree was not updated: {cause}. "
        f"Run `git merge {revision.name}` first."
        for revision in required_revisions
    ]
    return UpdateResult(commit=status.commit, merge_commits=[], problems=problems)


def _update_submodules(worktree: Git) -> None:
    """Otherwise `git commit -a` would revert a submodule that the update has moved."""
    if (worktree.directory / ".gitmodules").exists():
        worktree.run("submodule", "--quiet", "update", "--checkout", "--recursive")


def combine_revisions(git: Git, head: str, request: UpdateRequest) -> UpdateResult:
    """Return a commit that has `head` and each revision of `request` that does not conflict."""
    tip = head
    merge_commits = []
    problems = []
    for revision in (request.upstream, *request.inputs):
        if not revision:
            continue
        commit = git.find_commit(revision.name)
        if not commit:
            if request.has_base or revision is not request.upstream:
                problems.append(f"This task needs {revision.label}, which git cannot find here.")
            continue
        if commit == tip:
            continue
        merge_base = git.find_merge_base(tip, commit)
        can_reset = revision is request.upstream and merge_base != tip
        if merge_base == tip or (can_reset and _is_merged(git, tip, request.target)):
            tip = commit
        elif merge_base != commit:
            merged = merging.merge_trees(git, tip, commit)
            if merged.conflicts:
                problems.append(_describe_conflict(revision, merged.conflicts))
            else:
                message = f"Merge {revision.label}"
                tip = merging.create_commit(git, merged.tree, [tip, commit], message)
                merge_commits.append(tip)
    return UpdateResult(commit=tip, merge_commits=merge_commits, problems=problems)


def merge_revisions(git: Git, revisions: list[Revision]) -> str:
    """Return a commit that has all of `revisions`. Raises `GitError` if they conflict."""
    first_revision, *other_revisions = revisions
    tip = first_revision.name
    for revision in other_revisions:
        merged = merging.merge_trees(git, tip, revision.name)
        if merged.conflicts:
            raise GitError(
                f"merging {revision.label} conflicts in {format_paths(merged.conflicts)}"
            )
        parents = [tip, revision.name]
        tip = merging.create_commit(git, merged.tree, parents, f"Merge {revision.label}")
    return tip


def _is_merged(git: Git, commit: str, target: str | None) -> bool:
    target_commit = git.find_commit(f"refs/heads/{target}") if target else None
    if not target_commit:
        return False
    if git.is_ancestor(commit, target_commit):
        return True
    return merging.is_squashed_into(git, commit, target_commit)


def _describe_conflict(revision: Revision, paths: list[str]) -> str:
    name = revision.name.removeprefix("refs/heads/")
    return (
        f"Merging {revision.label} conflicts in {format_paths(paths)}, so it was left out. "
        f"Run `git merge {name}`, resolve that, and commit."
    )


def read_changes(git: Git, worktree: str, start_commit: str | None, target: str | None) -> Changes:
    """Return what was committed in `worktree` since `start_commit`, other than `target`'s commits.

    Raises `GitError`.
    """
    worktree_git = open_worktree(git, worktree)
    status = read_status(worktree_git)
    base = status.commit
    commits = []
    commit_count = 0
    diffstat = ""
    if status.commit != start_commit:
        target_revision = f"refs/heads/{target}" if target else "HEAD"
        base = find_task_base(git, status.commit, start_commit, git.find_commit(target_revision))
        excluded_commits = [base, start_commit or base]
        commits = merging.list_commits(git, status.commit, excluded_commits)
        count_arguments = ("rev-list", "--count", status.commit, "--not", *excluded_commits, "--")
        commit_count = int(git.run(*count_arguments))
        diffstat = worktree_git.run("diff-tree", "-r", "-M", "--numstat", base, status.commit)
    line_counts = re.findall(r"^(\d+)\t(\d+)\t", diffstat, re.MULTILINE)  # none for a binary file
    return Changes(
        branch=status.branch,
        base=base,
        commit=status.commit,
        commits=commits,
        commit_count=commit_count,
        file_count=len(diffstat.splitlines()),
        insertions=sum(int(added) for added, _ in line_counts),
        deletions=sum(int(deleted) for _, deleted in line_counts),
        uncommitted=status.is_dirty,
    )


def find_task_base(git: Git, head: str, start_commit: str | None, target_commit: str | None) -> str:
    """Return the commit to compare `head` with.

    That is where the task started, unless it has since merged a newer commit of the target.
    """
    fork_commit = git.find_merge_base(head, target_commit) if target_commit else None
    start_base = git.find_merge_base(head, start_commit) if start_commit else None
    if not start_base:
        return fork_commit or head
    if not fork_commit or fork_commit == head:  # the target has merged the task, not the reverse
        return start_base
    return start_base if git.is_ancestor(fork_commit, start_base) else fork_commit
