"""Replies to `merge`, `merges`, `diff` and `worktrees`, and to `why` for a commit."""

from typing import TypedDict

from teamlog.domain.replies import Reply
from teamlog.projections.views.changes import CheckView, WorktreeView
from teamlog.projections.views.merges import MergeView


class MergeListReply(Reply):
    merges: list[MergeView]


class DiffReply(Reply):
    agent_id: str
    route_id: str | None
    base: str
    commit: str | None  # None: the diff ends at the files in the worktree
    diff: str
    untracked: list[str]


class WorktreeListReply(Reply):
    worktrees: list[WorktreeView]


class CommitTask(TypedDict):
    route_id: str
    summary: str
    asked_by: str
    status: str
    check: CheckView | None


class CommitMerge(MergeView):
    check: CheckView | None


class CommitOrigin(TypedDict):
    """Where a commit came from, and how it reached its target."""

    agent: str
    task: CommitTask | None  # None: it was made outside any task that ended with an answer
    merge: CommitMerge | None
