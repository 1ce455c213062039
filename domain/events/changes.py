"""Events of a task's code: its worktree, its commits and its check."""

from typing import Any

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event, Subject
from teamlog.domain.events.routes import OutcomeStatus, RouteEvent


def list_commit_subjects(commits: list[str]) -> tuple[Subject, ...]:
    """Return the index subjects by which `why` finds `commits`."""
    return tuple(("commit", commit) for commit in commits)


class WorktreeUpdated(RouteEvent, wire_name="worktree.updated"):
    """A worktree was brought up to date for a task, which starts from `commit`."""

    agent_id: str
    commit: str | None  # None: git failed
    merge_commits: list[str]  # those that the update created
    problems: list[str]  # what could not be merged, as stated in the task

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        return list_commit_subjects(self.merge_commits)


class AnswerSubmitted(RouteEvent, wire_name="route.submitted"):
    """A route's owner has answered. The answer is held until its commits and check are recorded."""

    owner: str
    status: OutcomeStatus
    body: str
    envelope: dict[str, Any] | None = None


class CommitRequested(RouteEvent, wire_name="route.commit_requested"):
    """An answer was returned, because its plan merges and its worktree has uncommitted changes."""


class CommandFinished(Event):
    """Base class of the events that record a run of a shell command."""

    command: str
    commit: str | None  # the commit that was checked out
    exit_code: int | None  # None: see `error`
    duration_s: float
    output: str  # the end of stdout and stderr, with secrets masked
    error: str | None  # why it could not start, or was killed

    @property
    def has_passed(self) -> bool:
        return self.exit_code == 0


class CheckFinished(CommandFinished, RouteEvent, wire_name="check.finished"):
    """A task's check, or the command of a plan's `run` node, has ended."""

    owner: str
    attempt: int

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.CHECK_FINISHED}{self.route_id}:{self.attempt}",)


class ChangesRecorded(RouteEvent, wire_name="worktree.changed"):
    """A task ended in a worktree. Its commits are `base..commit`."""

    agent_id: str
    defined_at: int  # the position of that agent's definition
    host: str
    worktree: str
    branch: str | None  # None: HEAD is detached
    base: str
    commit: str
    commits: list[str]  # the newest 1,000
    commit_count: int
    file_count: int
    insertions: int
    deletions: int
    uncommitted: bool

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.CHANGES_RECORDED}{self.route_id}",)

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        return list_commit_subjects(self.commits)


class WorktreePruned(Event, wire_name="worktree.pruned"):
    """A worktree that no agent used was removed, with its branch."""

    worktree: str
    ignored_paths: list[str]  # the ignored files that the operator agreed to delete
