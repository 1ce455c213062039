"""Opening, closing and viewing jobs. A job tracks the routes that its owner opens for one goal."""

from typing import NotRequired, TypedDict, cast

from teamlog.domain import limits, text
from teamlog.domain.commands.jobs import OpenJob
from teamlog.domain.errors import ValidationError, create_argument_error
from teamlog.domain.events.agents import EpisodeArchived
from teamlog.domain.events.jobs import JobClosed, JobClosing, JobOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes import job_rules, ledger, settlement
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.jobs import Job, Member, Node
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

# The status that an unfinished node has in the summary of a closed job.
_CLOSED_NODE_STATUSES = {"waiting": "skipped", "running": "canceled", "review": "canceled"}


class MemberView(TypedDict):
    role: str
    owed: list[str]
    outcome: str | None


class NodeView(TypedDict):
    id: str
    agent: str | None
    after: list[str]
    review: bool
    status: str
    route_id: str | None
    cause: str | None
    files: dict[str, str] | None
    host: str
    worktree: str | None
    # Added by `explain_job_view`, and never stored:
    detail: NotRequired[str | None]
    action: NotRequired[str | None]


class JobView(TypedDict):
    """The JSON form of a job. It is a stored format: the `summary` of `JobClosed`."""

    id: str
    owner: str
    title: str
    acceptance: str
    budget: int | None
    spent: int
    parent: str | None
    status: str
    tally: job_rules.OutcomeCounts
    members: dict[str, MemberView]
    # Only if the job has a plan:
    route_id: NotRequired[str]
    nodes: NotRequired[list[NodeView]]


def open_job(history: TeamHistory, command: OpenJob, owner: str) -> JobOpened:
    """Open a job, nested in the job that the current turn of `owner` works for, if any.

    Raise `ValidationError` if `command` is invalid or a limit is reached.
    """
    team = history.team
    parent = _find_enclosing_job(history, owner)
    title = text.summarize_text(command.title)
    if not title:
        raise create_argument_error("a job needs a title")
    is_budget_too_small = command.budget is not None and command.budget < max(1, command.expected)
    if command.expected < 0 or is_budget_too_small:
        raise create_argument_error("`budget` must be at least 1, and at least `expected`")
    if command.token_budget is not None and command.token_budget < 1:
        raise create_argument_error("`token_budget` must be at least 1")
    ancestor_ids = [job.id for job in job_rules.iter_job_and_ancestors(team, parent)]
    if len(ancestor_ids) >= limits.MAX_JOB_DEPTH:
        raise ValidationError(
            reason="too_deep",
            message=f"This job would be nested in {', '.join(ancestor_ids)}; "
            f"the limit is {limits.MAX_JOB_DEPTH} levels.",
            action="Give out the tasks with no job, or do them yourself.",
        )
    if len(team.work.jobs) >= limits.MAX_JOBS:
        raise ValidationError(
            reason="too_many_jobs",
            message=f"{limits.MAX_JOBS:,} jobs are open, which is the limit.",
            action="teamlog job close JOB",
        )
    return JobOpened(
        job_id=f"j{team.work.job_sequence + 1}",
        owner=owner,
        title=title,
        acceptance=command.acceptance,
        expected=command.expected,
        budget=command.budget,
        parent=parent.id if parent else None,
        token_budget=command.token_budget,
    )


def _find_enclosing_job(history: TeamHistory, agent_id: str) -> Job | None:
    """Return the job of the route that the agent's turn serves, or of the nearest ancestor."""
    turn = history.team.find_turn(agent_id)
    if not turn:
        return None
    for route in ledger.iter_route_and_ancestors(history, history.find_route(turn.served_route_id)):
        if job := job_rules.get_route_job(history.team, route):
            return job
    return None


def close_job(history: TeamHistory, job_id: str, mode: JobClosing, caller: str) -> Events:
    """Close a job and those nested in it.

    The mode `cancel` cancels all of its routes. `accept` cancels only the held ones, so the others
    still run and are answered. Raise `AuthorizationError` unless `caller` is the operator, or owns
    the job or one of its ancestors.
    """
    job = job_rules.resolve_open_job(history, job_id)
    owners = [ancestor.owner for ancestor in job_rules.iter_job_and_ancestors(history.team, job)]
    if caller not in owners:
        job_rules.require_owner(job, caller, operation="close it")
    return _close_job_tree(history, job, mode, caller)


def _close_job_tree(history: TeamHistory, job: Job, mode: JobClosing, caller: str) -> Events:
    team = history.team
    children = [child for child in team.work.jobs.values() if child.parent == job.id]
    for child in children:
        yield from _close_job_tree(history, child, mode, caller)
    for route in _list_member_routes(team, job):
        if not route.outcome and (mode == "cancel" or route.status == "held"):
            yield from settlement.cancel_subtree(history, route, caller)
    plan_route = history.find_route(job.plan.route_id) if job.plan else None
    if plan_route and not plan_route.outcome:
        for child_route in list(ledger.iter_children(team, plan_route)):
            if child_route.kind == "merge" and not child_route.outcome:
                yield from settlement.cancel_subtree(history, child_route, caller)
        yield from settlement.settle_route(
            history,
            plan_route,
            status="canceled",
            body=f"{caller} closed {job.id}.",
            needs_receipt=lambda route: route.receiver != caller,
        )
    status = "canceled" if mode == "cancel" or job.plan else "closed"
    yield from archive_job(team, job, status)


def _list_member_routes(team: Team, job: Job) -> list[Route]:
    """Return the unsettled routes that are assigned to the members of `job`."""
    return [
        team.ledger.routes[route_id] for member in job.members.values() for route_id in member.owed
    ]


def archive_job(team: Team, job: Job, status: str) -> Events:
    """Store the last view of `job` with `status`, and archive an episode for each of its agents."""
    summary = build_job_view(job)
    summary["status"] = status
    for node_view in summary.get("nodes", ()):
        node_view["status"] = _CLOSED_NODE_STATUSES.get(node_view["status"], node_view["status"])
    yield JobClosed(job_id=job.id, summary=dict(summary))
    closed_position = team.version
    for agent_id in dict.fromkeys([job.owner, *job.members]):
        if agent_id == OPERATOR or not team.has_participant(agent_id):
            continue
        agent = team.get_agent(agent_id)
        if not agent.spawn.reserved_by:
            yield EpisodeArchived(
                agent_id=agent_id,
                brief_at=closed_position,
                old_session_id=agent.session.id if agent.session else None,
                new_session_id=None,
            )


def build_job_view(job: Job) -> JobView:
    """Return the JSON form of an open job. It shares no mutable value with `job`."""
    job_view: JobView = {
        "id": job.id,
        "owner": job.owner,
        "title": job.title,
        "acceptance": job.acceptance,
        "budget": job.budget,
        "spent": job.spent,
        "parent": job.parent,
        "status": "running" if job.plan else "open",
        "tally": job_rules.count_outcomes(job),
        "members": {name: _build_member_view(member) for name, member in job.members.items()},
    }
    if job.plan:
        job_view["route_id"] = job.plan.route_id
        job_view["nodes"] = [_build_node_view(node) for node in job.plan.nodes.values()]
    return job_view


def _build_member_view(member: Member) -> MemberView:
    return {"role": member.role, "owed": list(member.owed), "outcome": member.outcome}


def _build_node_view(node: Node) -> NodeView:
    return {
        "id": node.id,
        "agent": node.agent,
        "after": list(node.after),
        "review": node.review,
        "status": node.status,
        "route_id": node.route_id,
        "cause": node.cause,
        "files": None if node.files is None else dict(node.files),
        "host": node.host,
        "worktree": node.worktree,
    }


def format_job_summary(job_view: JobView) -> str:
    """Return one line with the job's title, status, progress and budget."""
    progress = job_rules.format_outcome_counts(job_view["tally"])
    summary = f"{job_view['id']} {job_view['title']}: {job_view['status']}, {progress}"
    if job_view["budget"]:
        summary += f"; {job_view['spent']} of a budget of {job_view['budget']} spent"
    return summary


def get_closed_job_view(closure: JobClosed) -> JobView:
    """Return the view that `archive_job` stored in `closure`."""
    return cast(JobView, closure.summary)


def load_job_view(history: TeamHistory, job_id: str) -> JobView:
    """Return the view of an open or closed job. Raise `ValidationError` if it is unknown."""
    if closure := history.find_job_closure(job_id.strip().lower()):
        return get_closed_job_view(closure)
    return build_job_view(job_rules.resolve_open_job(history, job_id))
