"""The reducer of jobs and plans."""

from teamlog.domain.events.jobs import (
    JobAnswerRejected,
    JobClosed,
    JobEvent,
    JobOpened,
    JobTaskDispatched,
    NodeEnded,
    PlanStarted,
)
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.jobs import Job, Member, Node, Plan
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer

# For each `NodeEnded.status`, the statuses that the node may have before it.
_ALLOWED_PREVIOUS_STATUSES = {
    "review": ("running",),
    "done": ("running", "review"),
    "failed": ("waiting", "running", "review", "done"),
    "skipped": ("waiting",),
}


@register_reducer(JobEvent)
def _apply_job_event(team: Team, event: JobEvent, position: int, timestamp: str) -> None:
    work = team.work
    if isinstance(event, JobOpened):
        work.jobs[event.job_id] = _create_job(event, position)
        work.job_sequence += 1
    job = work.jobs[event.job_id]
    job.changed_position = position
    match event:
        case JobTaskDispatched():
            _record_dispatch(job, team.ledger.routes[event.route_id], event)
        case JobAnswerRejected():
            route = team.ledger.routes[event.route_id]
            route.was_answer_rejected = True
            for turn in team.get_agent(route.owner).turns.values():
                if turn.served_route_id == route.id:
                    turn.reported = True  # so that the turn's final text is ignored
        case PlanStarted():
            job.plan = _create_plan(event, position)
        case NodeEnded() if job.plan:
            _end_node(job.plan.nodes[event.node], event)
        case JobClosed():
            del work.jobs[job.id]
            for other_job in work.jobs.values():
                if other_job.parent == job.id:
                    other_job.parent = job.parent


def _create_job(event: JobOpened, position: int) -> Job:
    return Job(
        id=event.job_id,
        owner=event.owner,
        title=event.title,
        acceptance=event.acceptance,
        expected_count=event.expected,
        budget=event.budget,
        parent=event.parent,
        token_budget=event.token_budget,
        changed_position=position,
    )


def _create_plan(event: PlanStarted, position: int) -> Plan:
    kept_nodes = {node_id: Node(**fields) for node_id, fields in (event.kept or {}).items()}
    nodes = {}
    for step in event.nodes:
        agent_id = COORDINATOR if step.get("run") else step["agent"]
        node = Node(id=step["id"], agent=agent_id, after=step["after"], review=step["review"])
        nodes[node.id] = kept_nodes.get(node.id, node)
    return Plan(
        route_id=event.route_id,
        started_position=position,
        limit=event.limit,
        nodes=nodes,
        merge_target=event.merge_target,
        merge_host=event.merge_host,
    )


def _end_node(node: Node, event: NodeEnded) -> None:
    if node.status not in _ALLOWED_PREVIOUS_STATUSES[event.status]:
        raise ValueError(f"a node cannot be {event.status} after {node.status}")
    node.status = event.status
    node.cause = event.cause
    node.files = event.files
    node.host = event.host


def _record_dispatch(job: Job, route: Route, event: JobTaskDispatched) -> None:
    job.spent += 1
    route.job_id = job.id
    _assign_route_to_member(job, route_id=route.id, agent_id=event.agent_id, role=event.role)
    if not event.node or not job.plan:
        return
    nodes = job.plan.nodes
    node = nodes[event.node]
    if node.status != "waiting" or any(nodes[node_id].status != "done" for node_id in node.after):
        raise ValueError(f"the node {node.id} cannot start now")
    node.status = "running"
    node.agent = route.owner
    node.route_id = route.id
    node.worktree = event.worktree
    route.node_id = node.id
    route.is_internal = True


def _assign_route_to_member(job: Job, route_id: str, agent_id: str, role: str | None) -> None:
    member = job.members.setdefault(agent_id, Member(role="executor"))
    if role:
        member.role = role
    if route_id not in member.owed:
        member.owed = [*member.owed, route_id]


def record_member_outcome(team: Team, route: Route, answer: RouteAnswered, position: int) -> None:
    """Record the first outcome of `route` in its job, if it belongs to an open one."""
    job = team.work.jobs.get(route.job_id or "")
    if not job:
        return
    member = job.members[route.owner]
    member.owed.remove(route.id)
    is_reported_failure = answer.status == "done" and not answer.succeeded
    member.outcome = "failed" if is_reported_failure else answer.status
    job.changed_position = position


def transfer_membership(team: Team, route: Route, new_owner: str) -> None:
    """Move `route` to `new_owner` in its job's tally. Call this before `route.owner` changes."""
    job = team.work.jobs.get(route.job_id or "")
    if not job:
        return
    member = job.members[route.owner]
    member.owed.remove(route.id)
    if not (member.owed or member.outcome):
        del job.members[route.owner]
    role = None if new_owner in job.members else member.role
    _assign_route_to_member(job, route_id=route.id, agent_id=new_owner, role=role)
