"""Events of the merge queue. Each entry of the queue is a route, and has that route's id."""

from typing import Any, Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event, Subject
from teamlog.domain.events.changes import CommandFinished, list_commit_subjects

ReturnReason = Literal["conflict", "check_failed", "uncommitted"]


class MergeEvent(Event):
    """Base class of the events of one entry."""

    route_id: str


class MergeRequested(MergeEvent, wire_name="merge.requested"):
    """A merge of an agent's commits into the branch `target` was requested."""

    agent_id: str
    host: str
    target: str
    squash: bool
    task_route_id: str | None  # the task whose commits it merges; None: the agent's whole branch

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.MERGE_REQUESTED}{self.route_id}",)


class MergeQueued(MergeEvent, wire_name="merge.queued"):
    """An entry joined the end of the queue, with the commit to merge."""

    agent_id: str  # the agent whose worktree has `commit`
    defined_at: int  # the position of that agent's definition
    worktree: str
    branch: str | None
    commit: str
    observed_at: int  # the position at which `commit` was the worktree's HEAD
    uncommitted: bool


class MergeReturned(MergeEvent, wire_name="merge.returned"):
    """An entry left the queue until an agent has answered the task `fix_route_id`."""

    reason: ReturnReason
    fix_route_id: str


class MergeLanded(MergeEvent, wire_name="merge.landed"):
    """An entry's commits are on its target."""

    agent_id: str
    target: str
    merge_commit: str | None  # None: the target already had its changes
    commits: list[str]  # the newest 1,000 that it brought, or that were squashed
    checked_at: int | None  # the position of the `merge.checked` that passed

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.MERGE_LANDED}{self.route_id}",)

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        if not self.merge_commit:
            return ()
        return list_commit_subjects([self.merge_commit, *self.commits])


class BatchEvent(Event):
    """Base class of the events of several entries that have the same target."""

    route_ids: list[str]
    target: str

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        return tuple(("route", route_id) for route_id in self.route_ids)


class BatchCheckStarted(BatchEvent, wire_name="merge.checking"):
    """The intent to run the team's check on `commit`, the target with these entries merged."""

    commit: str


class BatchChecked(CommandFinished, BatchEvent, wire_name="merge.checked"):
    """The check of a batch has ended. If it failed, the batch is bisected."""


class BatchBlocked(BatchEvent, wire_name="merge.blocked"):
    """These entries wait until what `detail` names, such as an uncommitted change, is gone."""

    detail: str


class LandingStarted(BatchEvent, wire_name="merge.landing"):
    """The intent to move `target` from `previous_commit` to `commit`."""

    host: str
    previous_commit: str
    commit: str
    entries: list[dict[str, Any]]  # the fields of a `MergedEntry` for each of `route_ids`
    checked_at: int | None


class LandingEnded(BatchEvent, wire_name="merge.landing_ended"):
    """The target was moved; or it was not, because it had changed or an entry was canceled."""

    host: str
    moved: bool
