"""The next steps of a running plan. They are derived from the state, so deciding is idempotent.

The statuses of a node:

waiting ─▶ running ─▶ done, through `review` if the node requests that
   │          └─▶ failed
   └─▶ skipped, once a prerequisite has failed or been skipped
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from teamlog.domain import jobs, limits, names, text
from teamlog.domain.agents import ephemeral, ephemeral_worktrees
from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.events.base import Event
from teamlog.domain.events.jobs import JobTaskDispatched, NodeEnded, PlanStarted
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import OutcomeStatus, RouteAnswered, RouteOpened
from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id, is_valid_id
from teamlog.domain.plans import merging
from teamlog.domain.plans.creation import Step
from teamlog.domain.routes import job_rules, ledger, legs, settlement
from teamlog.domain.routes.prerequisites import append_prerequisite_results
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.jobs import Job, Node, Plan
from teamlog.domain.state.teams import Team

# Takes a host and the digests of files by path. Returns the paths whose digests now differ, or
# None if that is not yet known.
ChangedFilesFinder = Callable[[str, dict[str, str]], list[str] | None]

_DEFAULT_EXECUTOR_LIMIT = 4  # concurrent executors, unless the plan has its own limit
_FAILURE_INSTRUCTION = 'If you cannot do this, call report_result with status "failed".'


def advance_plan(
    history: TeamHistory, job: Job, find_changed_files: ChangedFilesFinder, now: datetime
) -> Events:
    """End the answered nodes of the plan of `job`, start the ready ones, and close it when over."""
    plan = job.plan
    assert plan
    plan_route = history.find_route(plan.route_id)
    assert plan_route
    for node in plan.list_nodes("running"):
        yield from _end_node_if_answered(history, job, node)
    if plan_route.outcome:
        yield from jobs.archive_job(history.team, job, "canceled")
        return
    for node in plan.list_nodes("waiting"):
        yield from _advance_waiting_node(history, job, plan, node, find_changed_files, now)
    if plan.list_nodes("waiting", "running", "review"):
        return
    has_failed = bool(plan.list_nodes("failed", "skipped"))
    if plan.merge_target and not has_failed:
        yield from merging.request_plan_merges(history, job, plan)
    merge_answers = merging.list_merge_answers(history, plan)
    if merge_answers is None:
        return
    are_all_merged = all(answer.succeeded for answer in merge_answers)
    status: OutcomeStatus = "done" if are_all_merged and not has_failed else "failed"
    body = _format_plan_result(history, job, plan, merge_answers)
    yield from settlement.settle_route(history, plan_route, status=status, body=body)
    yield from jobs.archive_job(history.team, job, status)


def _find_first_answer(history: TeamHistory, node: Node) -> RouteAnswered | None:
    """Only the first answer counts, so that a late revision cannot change a node's status."""
    route = history.find_route(node.route_id)
    if not route or not route.first_outcome:
        return None
    return history.get_event(route.first_outcome.position, RouteAnswered)


def _end_node_if_answered(history: TeamHistory, job: Job, node: Node) -> Events:
    answer = _find_first_answer(history, node)
    if not answer:
        return
    if answer.succeeded:
        yield NodeEnded(job_id=job.id, node=node.id, status="review" if node.review else "done")
    else:
        excerpt = text.strip_markers(answer.body)[: limits.MAX_NOTE_CHARACTERS]
        cause = " ".join(excerpt.split())
        yield NodeEnded(job_id=job.id, node=node.id, status="failed", cause=cause)


def _advance_waiting_node(
    history: TeamHistory,
    job: Job,
    plan: Plan,
    node: Node,
    find_changed_files: ChangedFilesFinder,
    now: datetime,
) -> Events:
    """Start `node` if it is ready, or skip it if a prerequisite has failed or been skipped."""
    prerequisites = [plan.nodes[node_id] for node_id in node.after]
    are_all_done = all(prerequisite.status == "done" for prerequisite in prerequisites)
    is_ready = are_all_done and _has_capacity(history.team, plan, node)
    if is_ready:
        for prerequisite in prerequisites:
            error = _verify_accepted_files(history.team, prerequisite, find_changed_files)
            if error is None:
                is_ready = False
            elif error:
                yield NodeEnded(job_id=job.id, node=prerequisite.id, status="failed", cause=error)
    failed_ids = [
        prerequisite.id
        for prerequisite in prerequisites
        if prerequisite.status in ("failed", "skipped")
    ]
    if failed_ids:
        cause = f"It needs {', '.join(failed_ids)}."
        yield NodeEnded(job_id=job.id, node=node.id, status="skipped", cause=cause)
    elif is_ready:
        node_index = list(plan.nodes).index(node.id)
        step = Step(**history.get_event(plan.started_position, PlanStarted).nodes[node_index])
        if step.run:
            yield from _start_command(history, job, plan, step, prerequisites, now)
            return
        try:
            agent_id, spawn_events = _acquire_executor(history, job, plan, step, now)
        except TeamlogError as spawn_error:
            yield NodeEnded(job_id=job.id, node=node.id, status="failed", cause=spawn_error.message)
        else:
            yield from spawn_events
            yield from _dispatch_node(history, job, plan, step, agent_id, prerequisites, now)


def _verify_accepted_files(
    team: Team, node: Node, find_changed_files: ChangedFilesFinder
) -> str | None:
    """Return "" if the node's accepted files are unchanged, None if unknown, or else an error."""
    if not node.files:
        return ""
    if node.host and node.host not in team.hosts:
        return f"Its files are on {node.host}, which has been removed."
    changed_paths = find_changed_files(node.host or team.default_host, node.files)
    if changed_paths is None:
        return None
    if changed_paths:
        return f"{changed_paths[0]} has changed since its review."
    return ""


def _has_capacity(team: Team, plan: Plan, node: Node) -> bool:
    """Return whether the concurrency limits let `node` start.

    An agent is given one node at a time, so that a node's deadline excludes time spent on others.
    """
    plan_route = team.ledger.routes[plan.route_id]
    running_routes = [
        route
        for route in ledger.iter_children(team, plan_route)
        if route.node_id and not route.outcome
    ]
    if not team.running or len(running_routes) >= (plan.limit or limits.MAX_PLAN_NODES):
        return False
    if node.agent == COORDINATOR:  # a `run` node
        command_count = sum(route.owner == COORDINATOR for route in running_routes)
        return command_count < (plan.limit or _DEFAULT_EXECUTOR_LIMIT)
    if node.agent:
        return not any(
            route.owner == node.agent and route.status == "open" for route in running_routes
        )
    owners = [team.agents.get(route.owner) for route in running_routes]
    executor_count = sum(1 for owner in owners if owner and owner.spawn.reserved_by)
    if executor_count == 0:
        return True
    is_below_limit = executor_count < (plan.limit or _DEFAULT_EXECUTOR_LIMIT)
    return is_below_limit and ephemeral.has_agent_capacity(team)


def _acquire_executor(
    history: TeamHistory, job: Job, plan: Plan, step: Step, now: datetime
) -> tuple[str, list[Event]]:
    """Return the agent that is to run `step`, and the events that create it if it is ephemeral.

    Raise `TeamlogError` if there is none. The message is stored as the cause of the node's failure.
    """
    team = history.team
    if step.agent and team.has_participant(step.agent):
        return step.agent, []
    if step.agent or not ephemeral.has_agent_capacity(team):
        message = f"{step.agent} has left the team." if step.agent else "The team has no room."
        raise StateError(reason="no_executor", message=message, action="teamlog status")
    agent_id = ephemeral.find_executor_name(team)
    definition, templates = ephemeral.draft_definition(
        history, job.owner, template_id=step.like, provider=step.provider, model=step.model
    )
    route_id = next(ledger.generate_route_ids(history, history.find_route(plan.route_id)))
    worktree_name = ephemeral_worktrees.format_worktree_name(agent_id, route_id, now)
    definition = ephemeral_worktrees.assign_worktree(
        history, definition, job.owner, step.like, worktree_name
    )
    return ephemeral.create_agent(team, agent_id, (definition, templates), job.id)


def _describe_worktrees(nodes: list[Node]) -> str:
    """Return a paragraph that locates the changes of `nodes`, or "" if none had a worktree."""
    lines = [
        f"{node.id}: branch {get_worktree_branch(node.worktree)}, worktree {node.worktree}"
        for node in nodes
        if node.worktree
    ]
    if not lines:
        return ""
    listing = text.truncate_text("\n".join(lines), limits.MAX_FINAL_TEXT_CHARACTERS // 10)
    return f"These nodes ran in git worktrees, which hold any unmerged changes:\n{listing}"


def _get_deadline(step: Step, now: datetime) -> str | None:
    return (now + timedelta(seconds=step.deadline_s)).isoformat() if step.deadline_s else None


def _start_command(
    history: TeamHistory, job: Job, plan: Plan, step: Step, prerequisites: list[Node], now: datetime
) -> Events:
    """Open the route of a `run` node. The coordinator owns it, and answers it with the result."""
    plan_route = history.team.ledger.routes[plan.route_id]
    route_id = next(ledger.generate_route_ids(history, plan_route))
    yield RouteOpened(
        route_id=route_id,
        owner=COORDINATOR,
        receiver=job.owner,
        parent=plan_route.id,
        kind="run",
        request_id=route_id,
        task_id=step.id if is_valid_id(step.id) else None,
        summary=text.summarize_text(f"{step.id}: {step.run}"),
        asker=plan_route.asker,
        deadline=_get_deadline(step, now),
        after=[str(node.route_id) for node in prerequisites] or None,
        check=step.run,
    )
    yield JobTaskDispatched(
        job_id=job.id, route_id=route_id, agent_id=COORDINATOR, role="executor", node=step.id
    )


def _dispatch_node(
    history: TeamHistory,
    job: Job,
    plan: Plan,
    step: Step,
    agent_id: str,
    prerequisites: list[Node],
    now: datetime,
) -> Events:
    """Open the route of `step`, and send its task with the results of `prerequisites`."""
    plan_route = history.find_route(plan.route_id)
    route_id = next(ledger.generate_route_ids(history, plan_route))
    worktree = (
        history.get_agent_definition(agent_id).worktree if agent_id in history.team.agents else None
    )
    locations = _describe_worktrees([node for node in prerequisites if node.worktree != worktree])
    paragraphs = [step.task, locations, _FAILURE_INSTRUCTION]
    message = MessageAccepted(
        message_id=derive_message_id(f"node {route_id}"),
        recipient=agent_id,
        sender=job.owner,
        content="\n\n".join(paragraph for paragraph in paragraphs if paragraph),
        kind="task",
        task_id=step.id if is_valid_id(step.id) else None,
    )
    request, opened = legs.create_route(
        message, route_id=route_id, parent=plan_route, deadline=_get_deadline(step, now)
    )
    prerequisite_ids = [str(node.route_id) for node in prerequisites]
    summary = text.summarize_text(f"{step.id}: {step.task}")
    yield replace(
        opened,
        summary=summary,
        after=prerequisite_ids or None,
        check=step.check,
        retries=step.retries,
    )
    yield JobTaskDispatched(
        job_id=job.id,
        route_id=route_id,
        agent_id=agent_id,
        role="executor",
        node=step.id,
        worktree=worktree,
    )
    yield append_prerequisite_results(history, request, prerequisite_ids)


def _format_plan_result(
    history: TeamHistory, job: Job, plan: Plan, merge_answers: list[RouteAnswered]
) -> str:
    """List the failed and skipped nodes, and the answers of nodes that no other depends on."""
    prerequisite_ids = {node_id for node in plan.nodes.values() for node_id in node.after}
    done_nodes = plan.list_nodes("done")
    leaf_nodes = [node for node in done_nodes if node.id not in prerequisite_ids]
    paragraphs = [f"{job.id}: {len(done_nodes)} of {len(plan.nodes)} nodes are done."]
    for node in plan.list_nodes("failed"):
        paragraphs.append(f"{node.id} has failed: {node.cause}")
    if skipped_ids := [node.id for node in plan.list_nodes("skipped")]:
        paragraphs.append(f"Skipped: {', '.join(skipped_ids)}.")
    if merge_answers:
        merge_results = "\n".join(f"{answer.route_id}: {answer.body}" for answer in merge_answers)
        paragraphs.append(text.truncate_text(merge_results, limits.MAX_FINAL_TEXT_CHARACTERS // 10))
    is_merged = merge_answers and all(answer.succeeded for answer in merge_answers)
    if not is_merged and (locations := _describe_worktrees(list(plan.nodes.values()))):
        paragraphs.append(locations)
    for node in leaf_nodes:
        answer = _find_first_answer(history, node)
        assert answer
        max_characters = limits.MAX_FINAL_TEXT_CHARACTERS // 10 // len(leaf_nodes)
        excerpt = text.truncate_text(text.strip_markers(answer.body), max_characters)
        paragraphs.append(f"{node.id}, by {node.agent}:\n{excerpt}")
    return "\n\n".join(paragraphs)


def resolve_node_under_review(
    history: TeamHistory, job_name: str, node_name: str, caller: str
) -> tuple[Job, Node]:
    """Return a job and its node that awaits review by `caller`, or raise `TeamlogError`."""
    job = job_rules.resolve_open_job(history, job_name)
    job_rules.require_owner(job, caller, operation="review its nodes")
    review_nodes = job.plan.list_nodes("review") if job.plan else []
    for node in review_nodes:
        if names.normalize_name(node.id) == names.normalize_name(node_name.strip()):
            return job, node
    listing = ", ".join(node.id for node in review_nodes) or "none"
    raise StateError(
        reason="not_in_review",
        message=f"{job.id} has no node {node_name[:64]!r} under review.",
        action=f"Under review: {listing}.",
    )


def list_artifact_paths(history: TeamHistory, node: Node) -> list[str]:
    """Return the paths of the artifacts in the answer of `node`, which must have one."""
    answer = _find_first_answer(history, node)
    assert answer
    if answer.envelope:
        return [artifact["path"] for artifact in answer.envelope["artifacts"]]
    return [line.strip("`") for line in text.list_marker_values(answer.body, "ARTIFACT")]
