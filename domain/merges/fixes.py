"""Returns an entry of the merge queue to an agent, as a task, or fails it."""

from dataclasses import replace
from datetime import datetime

from teamlog.domain import limits
from teamlog.domain.agents import ephemeral, ephemeral_worktrees
from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.base import Event
from teamlog.domain.events.merges import MergeQueued, MergeReturned, ReturnReason
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.routes import ledger, legs, settlement
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.merges import Merge
from teamlog.domain.state.teams import Team

_INSTRUCTIONS: dict[ReturnReason, str] = {
    "conflict": "In your worktree, run `git merge {target}`, resolve the conflicts so that the "
    "intent of both sides is kept, and commit.",
    "check_failed": "{target} has been merged into your worktree. Fix the cause there, and commit.",
    "uncommitted": "Commit what belongs to the work, and delete the rest.",
}


def fail_merge(history: TeamHistory, merge: Merge, reason: str) -> Events:
    route = history.team.ledger.routes[merge.id]
    body = f"The work of {merge.agent_id} was not merged into {merge.target}. {reason}"
    return settlement.settle_route(history, route, status="failed", body=body)


def fail_merges(history: TeamHistory, route_ids: list[str], reason: str) -> Events:
    """Fail those of the entries `route_ids` that have not been canceled."""
    for route_id in route_ids:
        if merge := history.team.merge_queue.merges.get(route_id):
            yield from fail_merge(history, merge, reason)


def is_author_available(team: Team, source: MergeQueued) -> bool:
    """Return whether the agent that made `source` can fix it on its own branch.

    It cannot if that branch has, or is about to get, later commits: nobody asked to merge those.
    """
    agent = team.agents[source.agent_id]
    if agent.removed or agent.spawn.reserved_by or agent.status in ("dead", "stopped"):
        return False
    has_later_work = agent.commit_position > source.observed_at or agent.id in team.ledger.assigned
    return agent.own_worktree == source.worktree and not has_later_work


def return_merge(
    history: TeamHistory, merge: Merge, return_reason: ReturnReason, problem: str, now: datetime
) -> Events:
    """Send `problem` to the author of `merge`, or else to a new executor with the author's role."""
    source = merge.source
    assert source
    if merge.fix_count >= limits.MAX_MERGE_FIXES:
        reason = f"It was returned to an agent {merge.fix_count} times. {problem}"
        yield from fail_merge(history, merge, reason)
        return
    merge_route = history.team.ledger.routes[merge.id]
    fix_route_id = next(ledger.generate_route_ids(history, merge_route))
    agent_id = source.agent_id
    if not is_author_available(history.team, source):
        try:
            agent_id, spawn_events = _create_executor(history, merge, fix_route_id, now)
        except TeamlogError as error:
            reason = f"{problem}\nNo agent can be given that: {error.message}"
            yield from fail_merge(history, merge, reason)
            return
        yield from spawn_events

    instruction = _INSTRUCTIONS[return_reason].format(target=merge.target)
    message = MessageAccepted(
        message_id=derive_message_id(f"fix {fix_route_id}"),
        recipient=agent_id,
        sender=merge_route.receiver,
        content=f"The work of {merge.agent_id} cannot be merged into {merge.target}. {problem}\n\n"
        f"{instruction} Do not change {merge.target} itself: the merge is tried again when you "
        'answer. If you cannot do this, call report_result with status "failed".',
        kind="task",
    )
    request, opened = legs.create_route(
        message, route_id=fix_route_id, parent=merge_route, deadline=None
    )
    summary = f"Fix {merge.id}: {return_reason.replace('_', ' ')}"
    yield replace(opened, summary=summary, base=source.commit)
    yield MergeReturned(route_id=merge.id, reason=return_reason, fix_route_id=fix_route_id)
    yield request


def _create_executor(
    history: TeamHistory, merge: Merge, fix_route_id: str, now: datetime
) -> tuple[str, list[Event]]:
    team = history.team
    assert merge.source
    if not ephemeral.has_agent_capacity(team):
        raise StateError(
            reason="no_executor",
            message=f"The team has {limits.MAX_AGENTS} agents, which is the limit.",
            action="teamlog status",
        )
    template = history.get_event(merge.source.defined_at, AgentDefined)
    name = ephemeral.find_executor_name(team)
    definition = ephemeral_worktrees.move_to_new_worktree(
        replace(template, spawned=True, base=None),
        template=template,
        worktree_name=ephemeral_worktrees.format_worktree_name(name, fix_route_id, now),
    )
    return ephemeral.create_agent(team, name, (definition, [template]), reserved_by=merge.id)
