"""An in-memory git repository, in place of the git commands and checks that a coordinator runs.

A tree is a dict from a file's name to its content. The check fails if a tree has `BROKEN_FILE`.
"""

import asyncio
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

from teamlog.domain.git.results import Changes, CommandResult
from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.infra.git import batches, landing, merging, scratch, status, task_commits, worktrees
from teamlog.infra.git.repository import Git, GitError
from teamlog.infra.processes import shell
from tests.simulation.loop import get_current_machine

TARGET = "main"
BROKEN_FILE = "broken"


class Commit(NamedTuple):
    tree: dict
    parents: list
    ancestors: frozenset  # including itself


class FakeRepository:
    """`on_move(previous_commit, commit)` is called when a coordinator moves the target."""

    def __init__(self, timeline, on_move):
        self._timeline = timeline
        self._on_move = on_move
        self.commits = {}
        self.branches = {TARGET: self.create_commit(None, {}, [], "")}
        self.passed_commits = set()
        self.route_id_by_merge_commit = {}
        self.is_checkout_dirty = False
        self._scratch_commits = {}  # by directory

    def create_commit(self, git, tree, parents, message):
        commit = f"c{len(self.commits):05}"  # so the ids sort by age
        ancestors = frozenset([commit]).union(*(self.commits[key].ancestors for key in parents))
        self.commits[commit] = Commit(tree=tree, parents=parents, ancestors=ancestors)
        return commit

    def get_tree(self, git, commit):
        return self.commits[commit].tree

    def commit_file(self, branch, name, content):
        """A `content` of None deletes the file."""
        tip = self.branches[branch]
        files = self.commits[tip].tree | {name: content}
        tree = {key: value for key, value in files.items() if value is not None}
        self.branches[branch] = self.create_commit(None, tree, [tip], "")

    def resolve_conflicts(self, branch):
        parents = [self.branches[branch], self.branches[TARGET]]
        merged = self._merge_trees(None, *parents)
        self.branches[branch] = self.create_commit(None, merged.tree, parents, "")

    def list_first_parents(self):
        """Return the target's own line of commits."""
        commits = [self.branches[TARGET]]
        while parents := self.commits[commits[-1]].parents:
            commits.append(parents[0])
        return commits

    # Replacements of git commands

    def _find_commit(self, revision):
        if revision in self.commits:
            return revision
        return self.branches.get(TARGET if revision == "HEAD" else revision.split("/", 2)[-1])

    def _is_ancestor(self, ancestor, descendant):
        return ancestor in self.commits[descendant].ancestors

    def _find_merge_base(self, first, second):
        return max(self.commits[first].ancestors & self.commits[second].ancestors)

    def _merge_trees(self, git, our_commit, their_commit):
        base = self.commits[self._find_merge_base(our_commit, their_commit)].tree
        ours = self.commits[our_commit].tree
        theirs = self.commits[their_commit].tree
        tree = {}
        conflicts = []
        for name in sorted({*base, *ours, *theirs}):
            changed_contents = {ours.get(name), theirs.get(name)} - {base.get(name)}
            if len(changed_contents) > 1:
                conflicts.append(name)
            content = theirs.get(name) if ours.get(name) == base.get(name) else ours.get(name)
            if content is not None:
                tree[name] = content
        return merging.MergedTree(tree=tree, conflicts=conflicts)

    def _list_commits(self, git, tip, excluded_commits):
        excluded_ancestors = (self.commits[commit].ancestors for commit in excluded_commits)
        return sorted(self.commits[tip].ancestors.difference(*excluded_ancestors), reverse=True)

    def _create_squash_commit(self, git, tip, tree, entry):
        return self.create_commit(git, tree, [tip], entry.message)

    def _move_ref(self, git, ref, previous_commit, commit):
        host = get_current_machine()
        host.maybe_crash("before it moves the target")
        if self.is_checkout_dirty:
            raise GitError("it would overwrite uncommitted changes")
        self._on_move(previous_commit, commit)
        self.branches[TARGET] = commit
        if host.rng.random() < 0.3:
            host.kill_coordinator("is killed after it moves the target")

    def _ensure_worktree(self, workspace, worktree, copy_patterns, environment, start_revision):
        start_commit = self._find_commit(start_revision or "HEAD")
        self.branches.setdefault(get_worktree_branch(worktree), start_commit)

    def _read_status(self, worktree):
        branch = get_worktree_branch(worktree)
        if branch not in self.branches:
            raise GitError(f"{worktree} is not a git worktree")
        return status.WorktreeStatus(self.branches[branch], branch, False, [])

    def _update_worktree(self, git, worktree, request):
        branch = get_worktree_branch(worktree)
        result = task_commits.combine_revisions(git, self.branches[branch], request)
        self.branches[branch] = result.commit
        get_current_machine().maybe_crash("after it updates a worktree")
        return result

    def _read_changes(self, git, worktree, start_commit, target):
        head, branch, _, _ = self._read_status(worktree)
        base = task_commits.find_task_base(git, head, start_commit, self.branches[target])
        commits = self._list_commits(git, head, [base])
        return Changes(branch, base, head, commits, len(commits), 0, 0, 0, uncommitted=False)

    def _check_out_commit(self, git, worktree, commit, copy_patterns, setup_command):
        self._scratch_commits[git.directory / worktree] = commit
        return git.directory / worktree

    async def _run_check(self, command, directory, environment, timeout_s):
        """The result is for the files at the end of the run, which nothing may have changed."""
        await asyncio.sleep(self._timeline.rng.uniform(0, 0.5))
        branch = f"teamlog/{directory.parent.name}/{directory.name}"
        commit = self._scratch_commits.get(directory) or self.branches.get(branch)
        commit = commit or self.branches[TARGET]
        if BROKEN_FILE in self.commits[commit].tree:
            return CommandResult(command=command, exit_code=1)
        self.passed_commits.add(commit)
        return CommandResult(command=command, exit_code=0)

    @contextmanager
    def patch_git(self):
        merge_entry = batches._merge_entry

        def merge_and_record(git, tip, entry):
            merged_entry, conflicts = merge_entry(git, tip, entry)
            if merged_entry and merged_entry.merge_commit:
                self.route_id_by_merge_commit[merged_entry.merge_commit] = entry.route_id
            return merged_entry, conflicts

        replacements = [
            (Git, "find_commit", self._find_commit),
            (Git, "is_ancestor", self._is_ancestor),
            (Git, "find_merge_base", self._find_merge_base),
            (Git, "list_branches", self.branches.keys),
            (Git, "find_current_branch", lambda _: TARGET),
            (merging, "merge_trees", self._merge_trees),
            (merging, "create_commit", self.create_commit),
            (merging, "list_commits", self._list_commits),
            (merging, "get_tree", self.get_tree),
            (merging, "is_squashed_into", lambda *_: False),
            (batches, "_merge_entry", merge_and_record),
            (batches, "_create_squash_commit", self._create_squash_commit),
            (landing, "_move_ref", self._move_ref),
            (worktrees, "get_workspace_prefix", lambda _: ""),
            (worktrees, "ensure_worktree", self._ensure_worktree),
            (worktrees, "release_worktree", lambda *_: "it is simulated"),
            (status, "open_worktree", lambda git, worktree: worktree),
            (status, "read_status", self._read_status),
            (task_commits, "update_worktree", self._update_worktree),
            (task_commits, "read_changes", self._read_changes),
            (scratch, "check_out_commit", self._check_out_commit),
            (scratch, "remove_worktree", lambda *_: None),
            (shell, "run_shell_command", self._run_check),
        ]
        with ExitStack() as stack:
            for target, attribute, replacement in replacements:
                stack.enter_context(patch.object(target, attribute, replacement))
            yield
