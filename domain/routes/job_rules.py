"""The rules that a job imposes on its routes (direction, budget, acceptance), and its progress."""

from collections.abc import Iterator
from typing import Any, TypedDict

from teamlog.domain import names, text
from teamlog.domain.errors import AuthorizationError, StateError, ValidationError
from teamlog.domain.events.jobs import JobTaskDispatched
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.jobs import Job
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

_ACCEPTANCE_REQUIREMENTS = {
    "result": "a line that starts RESULT: and gives the result",
    "artifact": "a RESULT: line, and an ARTIFACT: line with the path of what you made",
}


class OutcomeCounts(TypedDict):
    settled: int
    done: int
    total: int


def resolve_open_job(history: TeamHistory, job_id: str) -> Job:
    """Return the open job `job_id`, ignoring case. Raise `TeamlogError` if there is none."""
    job_id = job_id.strip().lower()
    if job := history.team.work.jobs.get(job_id):
        return job
    if history.find_job(job_id):
        raise StateError(
            reason="job_closed", message=f"{job_id} is closed.", action=f"teamlog job show {job_id}"
        )
    hint = names.format_suggestion(job_id, history.team.work.jobs)
    raise ValidationError(
        reason="unknown_job",
        message=f"There is no job {job_id[:64]!r}.{hint}",
        action="teamlog job show",
    )


def get_route_job(team: Team, route: Route | None) -> Job | None:
    """Return the open job that `route` belongs to, if any."""
    if not route:
        return None
    return team.work.jobs.get(route.job_id or "")


def find_dispatching_job(history: TeamHistory, route: Route | None) -> Job | None:
    """Return the open job of a route that may be evicted from memory."""
    if not route or route.opened_position >= history.team.version:
        return None
    # `JobTaskDispatched` immediately follows `RouteOpened` in the log.
    next_event = history.get_record(route.opened_position + 1).event
    if not isinstance(next_event, JobTaskDispatched):
        return None
    return history.team.work.jobs.get(next_event.job_id)


def find_job_by_route(history: TeamHistory, route: Route | None) -> Job | None:
    """Like `find_dispatching_job`, but return None for a job that runs a plan."""
    job = find_dispatching_job(history, route)
    return job if job and not job.plan else None


def iter_job_and_ancestors(team: Team, job: Job | None) -> Iterator[Job]:
    """Yield `job`, its parent, and so on up to the root. Yield nothing if `job` is None."""
    while job:
        yield job
        job = team.work.jobs.get(job.parent or "")


def require_owner(job: Job, caller: str, operation: str) -> None:
    """Raise `AuthorizationError`, naming `operation`, unless `caller` is the owner or operator."""
    if caller not in (job.owner, OPERATOR):
        raise AuthorizationError(
            reason="not_job_owner",
            message=f"Only {job.owner}, who owns {job.id}, may {operation}.",
            action=f"Ask {job.owner}, or open a job of your own.",
        )


def check_budget(job: Job, dispatch_count: int) -> None:
    """Raise `StateError` if `dispatch_count` more dispatches would exceed the job's budget.

    Each waiting node of the job's plan has reserved one dispatch.
    """
    if job.budget is None:
        return
    reserved_count = len(job.plan.list_nodes("waiting")) if job.plan else 0
    remaining_count = job.budget - job.spent - reserved_count
    if dispatch_count > remaining_count:
        raise StateError(
            reason="budget_exceeded",
            message=f"{job.id} has {remaining_count} of its budget of {job.budget} left, "
            f"and this takes {dispatch_count}.",
            action="Close it, and open one with a larger budget.",
        )


def check_direction(team: Team, sender: str, recipient: str) -> None:
    """Raise `StateError` if a job forbids a new task from `sender` to `recipient`.

    The operator may send a task to any agent.
    """
    if sender == OPERATOR:
        return
    for job in team.work.jobs.values():
        if recipient not in job.members or sender == job.owner:
            continue
        if sender in job.members and not job.plan:
            raise StateError(
                reason="wrong_direction",
                message=f"You and {recipient} are both members of {job.id}.",
                action=f"End with NEED:, so that {job.owner} decides.",
            )
        owned_ancestors = [
            ancestor for ancestor in iter_job_and_ancestors(team, job) if ancestor.owner == sender
        ]
        is_direct_member = any(recipient in ancestor.members for ancestor in owned_ancestors)
        if owned_ancestors and not is_direct_member:
            raise StateError(
                reason="wrong_direction",
                message=f"{recipient} works for {job.owner}, in {job.id}.",
                action=f"Send it to {job.owner}.",
            )


def find_unmet_requirement(
    team: Team, route: Route, body: str, envelope: dict[str, Any] | None
) -> str | None:
    """Return what the route's job requires and the answer lacks, or None to accept the answer."""
    job = get_route_job(team, route)
    if (
        not job
        or job.acceptance == "none"
        or route.node_id
        or route.was_answer_rejected
        or route.outcome
    ):
        return None
    if envelope:
        has_result = True
        has_artifact = bool(envelope["artifacts"])
    else:
        has_result = bool(text.list_marker_values(body, "RESULT"))
        has_artifact = bool(text.list_marker_values(body, "ARTIFACT"))
    if has_result and (has_artifact or job.acceptance == "result"):
        return None
    return _ACCEPTANCE_REQUIREMENTS[job.acceptance]


def count_outcomes(job: Job) -> OutcomeCounts:
    """Count the settled, done and total members of `job`, or its nodes if it has a plan."""
    if job.plan:
        statuses = [node.status for node in job.plan.list_nodes("done", "failed", "skipped")]
        total_count = len(job.plan.nodes)
        return {"settled": len(statuses), "done": statuses.count("done"), "total": total_count}
    outcomes = [member.outcome for member in job.members.values() if not member.owed]
    total_count = max(len(job.members), job.expected_count)
    return {"settled": len(outcomes), "done": outcomes.count("done"), "total": total_count}


def format_outcome_counts(counts: OutcomeCounts) -> str:
    """Format the result of `count_outcomes`."""
    description = f"{counts['settled']} of {counts['total']} settled"
    failed_count = counts["settled"] - counts["done"]
    if failed_count:
        description += f", {failed_count} not done"
    return description
