"""State records of jobs and plans."""

from dataclasses import field
from typing import Literal

from teamlog.domain.records import mutable
from teamlog.domain.state.schedules import Schedule

NodeStatus = Literal["waiting", "running", "review", "done", "failed", "skipped"]


@mutable
class Member:
    """An agent's part in a job. The fields are stored in `JobClosed`."""

    role: str
    owed: list[str] = field(default_factory=list)  # the ids of its unsettled routes
    outcome: str | None = None  # of its most recently settled route


@mutable
class Node:
    """A task of a plan. The fields are stored in `JobClosed` and `PlanStarted`."""

    id: str
    agent: str | None  # None: it has no executor yet
    after: list[str]
    review: bool
    status: NodeStatus = "waiting"
    route_id: str | None = None
    cause: str | None = None
    files: dict[str, str] | None = None
    host: str = ""  # the host that has `files`
    worktree: str | None = None


@mutable
class Plan:
    """A job's graph of tasks."""

    route_id: str
    started_position: int
    limit: int | None
    nodes: dict[str, Node]
    merge_target: str | None = None
    merge_host: str = ""
    merge_ids: dict[str, str] = field(default_factory=dict)  # by the route id of a node

    def list_nodes(self, *statuses: NodeStatus) -> list[Node]:
        """Return the nodes whose status is one of `statuses`."""
        return [node for node in self.nodes.values() if node.status in statuses]


@mutable
class Job:
    """An open job: a set of tasks that is tracked for its owner."""

    id: str
    owner: str
    title: str
    acceptance: str
    expected_count: int
    budget: int | None
    parent: str | None
    changed_position: int
    spent: int = 0  # the units of `budget` that are used
    token_budget: int | None = None
    spent_tokens: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    plan: Plan | None = None


@mutable
class Work:
    """A team's open jobs and its schedules, with the counters for their ids."""

    jobs: dict[str, Job] = field(default_factory=dict)
    job_sequence: int = 0
    schedules: dict[str, Schedule] = field(default_factory=dict)
    schedule_sequence: int = 0
