"""Builds the commits of a batch of the merge queue."""

from dataclasses import replace
from typing import NamedTuple

from teamlog.domain.merges.queue import Batch, MergedEntry
from teamlog.infra.git import merging
from teamlog.infra.git.repository import Git, GitError


class BatchInput(NamedTuple):
    """One entry to merge."""

    route_id: str
    agent_id: str
    commit: str
    squash: bool
    message: str


def build_batch(git: Git, target: str, inputs: list[BatchInput]) -> Batch | None:
    """Merge `inputs` in order onto the branch `target`. Return None if there is no such branch."""
    previous_commit = git.find_commit(f"refs/heads/{target}")
    if not previous_commit:
        return None
    tip = previous_commit
    entries = []
    conflicts = {}
    errors = {}
    for entry in inputs:
        try:
            merged_entry, conflicting_paths = _merge_entry(git, tip, entry)
        except GitError as error:
            errors[entry.route_id] = f"git failed: {error}"
            continue
        if merged_entry:
            entries.append(merged_entry)
            tip = merged_entry.merge_commit or tip
        elif tip == previous_commit:
            conflicts[entry.route_id] = conflicting_paths
    return Batch(
        target=target,
        previous_commit=previous_commit,
        commit=tip,
        entries=entries,
        conflicts=conflicts,
        errors=errors,
    )


def _merge_entry(git: Git, tip: str, entry: BatchInput) -> tuple[MergedEntry | None, list[str]]:
    """Return the merge of `entry` onto `tip`, or None and the paths that conflict."""
    commits = merging.list_commits(git, entry.commit, [tip])
    merge_commit = None
    if commits:
        merged = merging.merge_trees(git, tip, entry.commit)
        if merged.conflicts:
            return None, merged.conflicts
        if not entry.squash:
            parents = [tip, entry.commit]
            merge_commit = merging.create_commit(git, merged.tree, parents, entry.message)
        elif merged.tree != merging.get_tree(git, tip):
            merge_commit = _create_squash_commit(git, tip, merged.tree, entry)
    merged_entry = MergedEntry(
        route_id=entry.route_id, agent_id=entry.agent_id, merge_commit=merge_commit, commits=commits
    )
    return merged_entry, []


def _create_squash_commit(git: Git, tip: str, tree: str, entry: BatchInput) -> str:
    """The commit has the author of the entry's last commit, and lists the subjects of all."""
    log_command = ("log", "--no-show-signature")
    author = git.run(*log_command, "-1", "--format=%an%n%ae", entry.commit, "--")
    name, _, email = author.partition("\n")
    subjects = git.run(
        *log_command, "--reverse", "--no-merges", "--format=* %s", f"{tip}..{entry.commit}", "--"
    )
    environment = {**git.environment, "GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email}
    author_git = replace(git, environment=environment)
    return merging.create_commit(author_git, tree, [tip], f"{entry.message}\n\n{subjects}")
