"""State records of the merge queue."""

from dataclasses import field
from typing import Literal

from teamlog.domain.events.merges import LandingStarted, MergeQueued
from teamlog.domain.records import mutable

# `waiting` and `fixing` await a task: the one to merge, or one that the entry was returned with.
MergeStatus = Literal["waiting", "queued", "checking", "fixing", "landing"]


@mutable
class Merge:
    """An entry of the merge queue. `id` is the id of its route."""

    id: str
    agent_id: str
    host: str
    target: str
    squash: bool
    awaited_route_id: str | None
    status: MergeStatus = "waiting"
    source: MergeQueued | None = None  # the latest commit to merge
    fix_count: int = 0
    is_suspect: bool = False  # it is in the smallest batch that is known to fail its check
    blocked_cause: str | None = None


@mutable
class MergeQueue:
    """A team's unsettled merges, and the moves of a target whose outcome is not yet stored."""

    merges: dict[str, Merge] = field(default_factory=dict)  # in the order queued
    landings: list[LandingStarted] = field(default_factory=list)
