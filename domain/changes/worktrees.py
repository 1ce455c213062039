"""Which commits a task in a worktree starts from."""

from collections.abc import Iterator
from typing import NamedTuple

from teamlog.domain.events.agents import NoticePosted
from teamlog.domain.events.base import Event
from teamlog.domain.events.changes import ChangesRecorded, WorktreeUpdated
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.records import Frozen
from teamlog.domain.state.agents import Agent
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team


class Revision(NamedTuple):
    """A git revision to merge, and how to refer to it in a task."""

    name: str
    label: str


class UpdateRequest(Frozen):
    """What a worktree must contain before a task starts."""

    target: str | None  # a branch whose commits are all on this one may be reset
    upstream: Revision | None  # the task's base, or else the target
    has_base: bool  # `upstream` was requested, so the task is told if it is missing
    inputs: list[Revision]  # merged after `upstream`


class UpdateResult(Frozen):
    """See `WorktreeUpdated` for the fields."""

    commit: str | None
    merge_commits: list[str]
    problems: list[str]


def create_branch_revision(branch: str) -> Revision:
    return Revision(name=f"refs/heads/{branch}", label=branch)


def list_prerequisite_changes(history: TeamHistory, route: Route) -> list[ChangesRecorded]:
    """Return the changes of the prerequisites of `route`.

    A prerequisite that ran in no worktree passes on those of its own prerequisites.
    """
    changes = []
    routes = [route]
    seen_ids = {route.id}
    for dependent in routes:  # breadth-first: the list grows during the iteration
        for route_id in history.get_event(dependent.opened_position, RouteOpened).after or ():
            if route_id in seen_ids:
                continue
            seen_ids.add(route_id)
            prerequisite = history.find_route(route_id)
            assert prerequisite
            if prerequisite_changes := history.find_changes(prerequisite):
                changes.append(prerequisite_changes)
            else:
                routes.append(prerequisite)
    return changes


def list_prerequisite_revisions(history: TeamHistory, route: Route) -> list[Revision]:
    return [
        Revision(name=changes.commit, label=f"the work of {changes.route_id}")
        for changes in list_prerequisite_changes(history, route)
    ]


def build_update_request(history: TeamHistory, agent: Agent, route: Route) -> UpdateRequest:
    team = history.team
    target = team.config.target
    inputs = list_prerequisite_revisions(history, route)
    if merge := team.merge_queue.merges.get(route.parent or ""):  # `route` is its fix
        inputs.append(create_branch_revision(merge.target))
    base = history.get_event(route.opened_position, RouteOpened).base
    base = base or history.get_agent_definition(agent.id).base
    upstream = None
    if base:
        upstream = Revision(name=base, label=base.removeprefix("refs/heads/"))
    elif target and not _is_worktree_shared(team, agent):
        upstream = create_branch_revision(target)
    return UpdateRequest(target=target, upstream=upstream, has_base=bool(base), inputs=inputs)


def _is_worktree_shared(team: Team, agent: Agent) -> bool:
    """Return whether another agent, such as a fork of `agent`, is at work in its worktree."""
    return any(
        f"{other.session.directory}/".startswith(f"{agent.worktree}/")
        for other in team.agents.values()
        if other is not agent and other.session and other.is_working
    )


def record_update(
    history: TeamHistory, agent_id: str, route_id: str, result: UpdateResult
) -> Iterator[Event]:
    """Store `result`, and state its problems in the task, unless the task has ended meanwhile."""
    route = history.team.ledger.routes.get(route_id)
    if not route or route.outcome or route.owner != agent_id:
        return
    worktree = history.team.agents[agent_id].worktree
    problems = list(result.problems)
    for changes in list_prerequisite_changes(history, route):
        if changes.uncommitted and changes.worktree != worktree:
            problems.append(
                f"{changes.route_id} left uncommitted changes in {changes.worktree}, "
                "which your worktree does not have."
            )
    yield WorktreeUpdated(
        route_id=route_id,
        agent_id=agent_id,
        commit=result.commit,
        merge_commits=result.merge_commits,
        problems=problems,
    )
    if problems:
        yield NoticePosted(readers=[agent_id], text=" ".join(problems))
