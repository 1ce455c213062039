"""The last step of a plan that has `merge: true`: its nodes' commits go to the merge queue."""

from collections.abc import Iterator

from teamlog.domain.events.base import Event
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.history import TeamHistory
from teamlog.domain.merges.requests import MergeSource, request_merge
from teamlog.domain.state.jobs import Job, Node, Plan


def request_plan_merges(history: TeamHistory, job: Job, plan: Plan) -> Iterator[Event]:
    """Queue the last nodes that changed code, and once those have landed, the others.

    A node's branch has the commits of its prerequisites, so the others usually add nothing.
    Queued together, each of them would be returned for the same conflict.
    """
    assert plan.merge_target
    answers = list_merge_answers(history, plan)
    if answers is None or not all(answer.succeeded for answer in answers):
        return
    changed_nodes = _list_changed_nodes(history, plan)
    nodes = changed_nodes if plan.merge_ids else _select_last_nodes(plan, changed_nodes)
    for node in nodes:
        if node.route_id not in plan.merge_ids:
            yield from request_merge(
                history,
                MergeSource(agent_id=str(node.agent), task_route_id=node.route_id),
                receiver=job.owner,
                parent=history.find_route(plan.route_id),
                host=plan.merge_host,
                target=plan.merge_target,
                squash=False,
            )


def list_merge_answers(history: TeamHistory, plan: Plan) -> list[RouteAnswered] | None:
    """Return the result of each merge that the plan has requested, or None if one is pending."""
    if any(merge_id in history.team.merge_queue.merges for merge_id in plan.merge_ids.values()):
        return None
    routes = [history.find_route(merge_id) for merge_id in plan.merge_ids.values()]
    return [history.get_answer(route) for route in routes if route]


def _list_changed_nodes(history: TeamHistory, plan: Plan) -> list[Node]:
    nodes = []
    for node in plan.nodes.values():
        route = history.find_route(node.route_id) if node.worktree else None
        changes = history.find_changes(route) if route else None
        if changes and (changes.commit_count or changes.uncommitted):
            nodes.append(node)
    return nodes


def _select_last_nodes(plan: Plan, changed_nodes: list[Node]) -> list[Node]:
    """Return those of `changed_nodes` that no other depends on, even indirectly."""
    changed_ids = {node.id for node in changed_nodes}
    ancestor_ids: set[str] = set()
    for node in reversed(plan.nodes.values()):  # they are in topological order
        if node.id in changed_ids or node.id in ancestor_ids:
            ancestor_ids.update(node.after)
    return [node for node in changed_nodes if node.id not in ancestor_ids]
