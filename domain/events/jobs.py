"""Events of jobs and plans."""

from typing import Any, Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event

Acceptance = Literal["none", "result", "artifact"]
MemberRole = Literal["lead", "executor", "reviewer"]
JobClosing = Literal["accept", "cancel"]
NodeEnding = Literal["review", "done", "failed", "skipped"]


class JobEvent(Event):
    """Base class of the events of one job, or of its plan."""

    job_id: str


class JobOpened(JobEvent, wire_name="job.opened"):
    """A job was opened, to track a set of tasks for its owner."""

    owner: str
    title: str
    acceptance: Acceptance
    expected: int
    budget: int | None
    parent: str | None
    token_budget: int | None = None

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.JOB_OPENED}{self.job_id}",)


class JobTaskDispatched(JobEvent, wire_name="job.dispatched"):
    """A task or a follow-up was sent, and used one unit of a job's budget."""

    route_id: str
    agent_id: str
    role: MemberRole | None
    node: str | None = None  # the plan node that this task starts
    worktree: str | None = None  # the worktree in which `node` runs


class JobAnswerRejected(JobEvent, wire_name="job.bounced"):
    """An answer failed the job's acceptance rule and was returned. This happens once a route."""

    route_id: str
    body: str


class JobClosed(JobEvent, wire_name="job.closed"):
    """A job was closed. `summary` is the output of `job show`."""

    summary: dict[str, Any]

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.JOB_CLOSED}{self.job_id}",)


class PlanStarted(JobEvent, wire_name="plan.started"):
    """A graph of tasks was started. Its result is the outcome of the route `route_id`."""

    route_id: str
    nodes: list[dict[str, Any]]  # in topological order
    limit: int | None
    retry_of: str | None = None
    kept: dict[str, Any] | None = None  # the nodes done before a retry, in the format of `job show`
    merge_target: str | None = None  # the branch to merge into once every node is done
    merge_host: str = ""

    def list_lookup_keys(self) -> tuple[str, ...]:
        plan_key = f"{key_prefixes.PLAN_STARTED}{self.job_id}"
        if self.retry_of:
            return (plan_key, f"{key_prefixes.PLAN_RETRIED}{self.retry_of}")
        return (plan_key,)


class NodeEnded(JobEvent, wire_name="plan.node_ended"):
    """A plan's node ended, or awaits its owner's review."""

    node: str
    status: NodeEnding
    cause: str | None = None
    files: dict[str, str] | None = None  # the SHA-256 of each accepted file, by path
    host: str = ""  # the host that has `files`
