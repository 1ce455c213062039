"""Requests to merge. Each opens a route that the coordinator owns.

So a merge can be waited for and canceled like any task, and its one receipt is its result.
"""

from collections.abc import Iterator
from typing import NamedTuple

from teamlog.domain import limits
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.merges import MergeQueued, MergeRequested
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.merges import fixes
from teamlog.domain.routes import ledger
from teamlog.domain.state.agents import COORDINATOR, OPERATOR, Agent
from teamlog.domain.state.merges import Merge
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team


class WorktreeHead(NamedTuple):
    """A worktree's HEAD, and whether it has changes that are not committed."""

    branch: str | None
    commit: str
    uncommitted: bool


class MergeSource(NamedTuple):
    """What to merge: the commits of a task, which may still be open, or an idle agent's branch."""

    agent_id: str
    task_route_id: str | None = None
    worktree: str | None = None  # set if there is no task
    head: WorktreeHead | None = None  # of `worktree`, once it is read


def get_local_host(team: Team, host: str) -> str:
    """Return the name of `host`. It is "" in events from before the team had hosts."""
    return host if host in team.hosts else team.default_host


def resolve_source(history: TeamHistory, reference: str, caller: str, host: str) -> MergeSource:
    """Return the source that a route id or an agent's name stands for.

    An agent that has open tasks stands for the last of them. Raise `TeamlogError` if there is
    nothing that `host` could merge.
    """
    team = history.team
    route = history.find_route(reference.strip().lower())
    if route and route.outcome:
        if route.outcome.status != "done":
            raise StateError(
                reason="not_done",
                message=f"{route.id} ended as {route.outcome.status}, so it is not merged.",
                action=f"To merge its agent's branch all the same: teamlog merge {route.owner}",
            )
        changes = history.find_changes(route)
        if not changes:
            raise _create_no_worktree_error(f"{route.id} did not run in a worktree")
        _require_local_host(team, route.id, source_host=changes.host, host=host)
        return MergeSource(agent_id=changes.agent_id, task_route_id=route.id)

    agent_id = route.owner if route else ledger.resolve_owner_name(team, caller, reference)
    agent = team.agents.get(agent_id)
    if not agent or not history.get_agent_definition(agent_id).worktree:
        raise _create_no_worktree_error(f"{agent_id} has no worktree of its own")
    _require_local_host(team, agent_id, source_host=agent.host, host=host)
    if task := route or _find_last_open_task(team, agent):
        return MergeSource(agent_id=agent_id, task_route_id=task.id)
    if not agent.own_worktree:
        raise _create_no_worktree_error(f"{agent_id} has not worked in its worktree")
    return MergeSource(agent_id=agent_id, worktree=agent.own_worktree)


def _find_last_open_task(team: Team, agent: Agent) -> Route | None:
    tasks = [route for route in ledger.iter_assigned_routes(team, agent.id) if route.kind == "task"]
    return tasks[-1] if tasks else None


def _create_no_worktree_error(problem: str) -> ValidationError:
    return ValidationError(
        reason="no_worktree",
        message=f"{problem}, so there is no branch to merge.",
        action="Set `worktree: true` in the agent's role file.",
    )


def describe_remote_source(team: Team, subject: str, source_host: str, host: str) -> str | None:
    """Return why `host` cannot merge the commits of `subject`, or None if it has them."""
    if get_local_host(team, source_host) == get_local_host(team, host):
        return None
    return (
        f"The commits of {subject} are in the repository on {get_local_host(team, source_host)}, "
        "and teamlog neither fetches nor pushes."
    )


def _require_local_host(team: Team, subject: str, source_host: str, host: str) -> None:
    if problem := describe_remote_source(team, subject, source_host, host):
        raise StateError(
            reason="remote_branch",
            message=problem,
            action=f"Run the command on {get_local_host(team, source_host)}.",
        )


def check_new_merges(team: Team, sources: list[MergeSource], target: str) -> None:
    """Raise `TeamlogError` if the queue cannot take `sources`, or already has one of them."""
    if not team.running:
        raise StateError(
            reason="team_stopped", message="The team is stopped.", action="teamlog restart"
        )
    merges = team.merge_queue.merges
    if len(merges) + len(sources) > limits.MAX_MERGES:
        raise ValidationError(
            reason="too_many_merges",
            message=f"The queue would have over {limits.MAX_MERGES:,} merges, which is the limit.",
            action="teamlog merges",
        )
    for merge in merges.values():
        queued_commit = merge.source.commit if merge.source else None
        for source in sources:
            is_same_task = source.task_route_id and source.task_route_id == merge.awaited_route_id
            is_same_commit = source.head and source.head.commit == queued_commit
            is_same_work = is_same_task or (is_same_commit and source.agent_id == merge.agent_id)
            if is_same_work and merge.target == target:
                raise StateError(
                    reason="already_queued",
                    message=f"This work of {source.agent_id} is already queued, as {merge.id}.",
                    action=f"teamlog wait {merge.id}",
                )


def request_merge(
    history: TeamHistory,
    source: MergeSource,
    receiver: str,
    parent: Route | None,
    host: str,
    target: str,
    squash: bool,
) -> Iterator[Event]:
    """Open the route of one merge. The caller must apply each event before it takes the next."""
    route_id = next(ledger.generate_route_ids(history, parent))
    yield RouteOpened(
        route_id=route_id,
        owner=COORDINATOR,
        receiver=receiver,
        parent=parent.id if parent else None,
        kind="merge",
        request_id=route_id,
        task_id=None,
        summary=f"Merge {source.task_route_id or source.agent_id} into {target}",
        asker=parent.asker if parent else OPERATOR,
    )
    yield MergeRequested(
        route_id=route_id,
        agent_id=source.agent_id,
        host=host,
        target=target,
        squash=squash,
        task_route_id=source.task_route_id,
    )
    if source.worktree and source.head:
        agent = history.team.agents[source.agent_id]
        yield MergeQueued(
            route_id=route_id,
            agent_id=agent.id,
            defined_at=agent.defined_position,
            worktree=source.worktree,
            branch=source.head.branch,
            commit=source.head.commit,
            observed_at=history.team.version,
            uncommitted=source.head.uncommitted,
        )
    else:
        yield from queue_if_answered(history, history.team.merge_queue.merges[route_id])


def queue_if_answered(history: TeamHistory, merge: Merge) -> Iterator[Event]:
    """Queue the commits of the task that `merge` awaits, or fail `merge` if there are none."""
    task = history.find_route(merge.awaited_route_id)
    assert task
    if not task.outcome:
        return
    changes = history.find_changes(task)
    if task.outcome.status != "done":
        answer = history.get_answer(task)
        reason = f"{task.id} ({task.summary}) ended as {task.outcome.status}:\n{answer.body}"
        yield from fixes.fail_merge(history, merge, reason)
    elif not changes:
        yield from fixes.fail_merge(history, merge, f"{task.id} has no recorded commits.")
    elif problem := describe_remote_source(history.team, task.id, changes.host, merge.host):
        yield from fixes.fail_merge(history, merge, problem)
    else:
        assert task.work.changes_position
        yield MergeQueued(
            route_id=merge.id,
            agent_id=changes.agent_id,
            defined_at=changes.defined_at,
            worktree=changes.worktree,
            branch=changes.branch,
            commit=changes.commit,
            observed_at=task.work.changes_position,
            uncommitted=changes.uncommitted,
        )
