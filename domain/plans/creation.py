"""Validating, starting and retrying a plan: a graph of tasks in one job.

A plan has a route of its own, whose owner is the coordinator and whose receiver is the plan's
owner. So it can be waited for and canceled like any task, and its one receipt is the plan's result.
The route of each node is a child of that route.
"""

from datetime import datetime
from typing import Any

from teamlog.domain import jobs
from teamlog.domain.agents import ephemeral
from teamlog.domain.commands.jobs import OpenJob
from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.errors import AuthorizationError, StateError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.jobs import PlanStarted
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.records import Frozen
from teamlog.domain.routes import job_rules, ledger, sending
from teamlog.domain.routes.dispatch import find_parent_route
from teamlog.domain.state.agents import COORDINATOR, OPERATOR
from teamlog.domain.state.jobs import Job, Node, Plan


class Step(Frozen):
    """The definition of a node in a plan file. `PlanStarted` stores these fields."""

    id: str
    task: str
    after: list[str]
    agent: str | None = None  # None: create an executor from `like`, `provider` and `model`
    like: str | None = None
    provider: str | None = None
    model: str | None = None
    review: bool = False
    deadline_s: float | None = None
    run: str | None = None  # a shell command, in place of `task` and an agent
    check: str | None = None
    retries: int | None = None


class PlanDefinition(Frozen):
    """A plan that has been parsed and not yet started."""

    title: str
    steps: list[Step]  # in topological order
    limit: int | None  # the maximum number of nodes that run concurrently
    budget: int | None
    token_budget: int | None = None
    retry_of: str | None = None  # the id of the job that this plan retries
    kept: dict[str, Any] | None = None  # the views of that job's `done` nodes, by node id
    merge: bool = False
    merge_target: str | None = None  # if `merge` is set, it is resolved before the plan starts
    merge_host: str = ""


def check_step(history: TeamHistory, step: Step, owner: str, now: datetime) -> None:
    """Raise the `TeamlogError` that dispatching `step` would raise later."""
    if step.run:
        return
    if step.agent == owner:
        raise ValidationError(
            reason="send_to_self",
            message="You cannot give a node to yourself.",
            action="Leave `agent` out.",
        )
    if step.like not in (None, owner) and owner in history.team.agents:
        raise AuthorizationError(
            reason="not_yourself",
            message="In a worker's plan, `like` can only name that worker.",
            action="Leave it out.",
        )
    if not step.agent:  # called only for the errors that it raises
        ephemeral.draft_definition(
            history, owner, template_id=step.like, provider=step.provider, model=step.model
        )
    command = SendMessage(to=step.agent or "its executor", content=step.task, kind="task")
    sending.validate_future_task(history, command, owner, now)


def _prepare_job(
    history: TeamHistory, definition: PlanDefinition, requested_job_id: str | None, owner: str
) -> tuple[str, list[Event]]:
    """Return the id of the plan's job, and the event that opens it if no job was requested."""
    if not requested_job_id:
        command = OpenJob(
            title=definition.title, budget=definition.budget, token_budget=definition.token_budget
        )
        opened = jobs.open_job(history, command, owner)
        return opened.job_id, [opened]
    job = job_rules.resolve_open_job(history, requested_job_id)
    if job.owner != owner or job.spent or job.plan:
        raise StateError(
            reason="job_not_empty",
            message=f"A plan needs an empty job of your own, and {job.id} is not one.",
            action="Leave the job out, and it gets its own.",
        )
    if definition.token_budget not in (None, job.token_budget):
        raise ValidationError(
            reason="bad_plan",
            message=f"The plan has a `token_budget` that its job, {job.id}, does not have.",
            action="Leave the job out, or open it with that token budget.",
        )
    job_rules.check_budget(job, len(definition.steps))
    return job.id, []


def draft_plan_job(
    history: TeamHistory, definition: PlanDefinition, requested_job_id: str | None, owner: str
) -> Job:
    """Return the job of a dry run. Raise `TeamlogError` if the plan's job cannot be used."""
    _prepare_job(history, definition, requested_job_id, owner)
    nodes = {
        step.id: Node(
            id=step.id,
            agent=COORDINATOR if step.run else step.agent,
            after=step.after,
            review=step.review,
        )
        for step in definition.steps
    }
    plan = Plan(route_id="", started_position=0, limit=definition.limit, nodes=nodes)
    return Job(
        id="",
        owner=owner,
        title=definition.title,
        acceptance="none",
        expected_count=0,
        budget=definition.budget,
        parent=None,
        changed_position=0,
        plan=plan,
    )


def start_plan(
    history: TeamHistory,
    definition: PlanDefinition,
    requested_job_id: str | None,
    owner: str,
    now: datetime,
) -> list[Event]:
    """Start a plan in the empty job `requested_job_id`, or in a new job if that is None."""
    if not history.team.running:
        raise StateError(
            reason="team_stopped", message="The team is stopped.", action="teamlog restart"
        )
    job_id, job_events = _prepare_job(history, definition, requested_job_id, owner)
    parent = find_parent_route(history, owner, now)
    route_id = next(ledger.generate_route_ids(history, parent))
    opened = RouteOpened(
        route_id=route_id,
        owner=COORDINATOR,
        receiver=owner,
        parent=parent.id if parent else None,
        kind="plan",
        request_id=job_id,
        task_id=None,
        summary=f"{job_id}: {definition.title}",
        asker=parent.asker if parent else OPERATOR,
    )
    started = PlanStarted(
        job_id=job_id,
        route_id=route_id,
        nodes=[step.to_dict() for step in definition.steps],
        limit=definition.limit,
        retry_of=definition.retry_of,
        kept=definition.kept,
        merge_target=definition.merge_target,
        merge_host=definition.merge_host,
    )
    return [*job_events, opened, started]


def _require_local_commands(history: TeamHistory, started: PlanStarted) -> None:
    """Raise `AuthorizationError` if a retry would run a command that came with an imported log."""
    opened_position = history.find_route_position(started.route_id)
    has_commands = any(node.get("run") or node.get("check") for node in started.nodes)
    if has_commands and opened_position and opened_position < history.team.imported_position:
        raise AuthorizationError(
            reason="consent_required",
            message=f"{started.job_id} was imported, and has shell commands.",
            action="teamlog plan run FILE",
        )


def retry_plan(history: TeamHistory, job_reference: str, caller: str, now: datetime) -> list[Event]:
    """Start a copy of a failed or canceled plan, in which the `done` nodes do not run again."""
    job_view = jobs.load_job_view(history, job_reference)
    job_id = job_view["id"]
    plan_started = history.find_plan(job_id)
    if not plan_started:
        raise ValidationError(
            reason="not_a_plan",
            message=f"{job_id} has no plan.",
            action=f"teamlog job show {job_id}",
        )
    if caller not in (job_view["owner"], OPERATOR):
        raise AuthorizationError(
            reason="not_job_owner",
            message=f"Job {job_id} is owned by {job_view['owner']}.",
            action="Ask them to retry it.",
        )
    if retry_started := history.find_plan_retry(job_id):
        retry_job_id = retry_started.job_id
        raise StateError(
            reason="already_retried",
            message=f"{job_id} has been retried, as {retry_job_id}.",
            action=f"teamlog plan show {retry_job_id}",
        )
    if job_view["status"] in ("running", "done"):
        raise StateError(
            reason="nothing_to_retry",
            message=f"{job_id} is {job_view['status']}, so there is nothing to retry.",
            action=f"teamlog plan show {job_id}",
        )
    started = plan_started
    _require_local_commands(history, started)
    opened = history.find_job(job_view["id"])
    assert opened
    definition = PlanDefinition(
        title=job_view["title"],
        steps=[Step(**node) for node in started.nodes],
        limit=started.limit,
        budget=job_view["budget"],
        token_budget=opened.token_budget,
        retry_of=job_id,
        merge_target=started.merge_target,
        merge_host=started.merge_host,
        kept={node["id"]: node for node in job_view["nodes"] if node["status"] == "done"},
    )
    return start_plan(history, definition, requested_job_id=None, owner=caller, now=now)
