"""Handlers that queue merges and prune worktrees."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from teamlog.domain import authorization, hosts, limits
from teamlog.domain.changes import worktree_usage
from teamlog.domain.commands.merges import MergeWork, PruneWorktrees
from teamlog.domain.errors import StateError, create_argument_error
from teamlog.domain.events.base import Event
from teamlog.domain.events.changes import WorktreePruned
from teamlog.domain.events.merges import MergeRequested
from teamlog.domain.merges import requests
from teamlog.domain.merges.requests import MergeSource, WorktreeHead
from teamlog.domain.routes import waiting
from teamlog.domain.routes.dispatch import find_parent_route
from teamlog.domain.routes.waiting import WaitTarget
from teamlog.domain.state.agents import COORDINATOR
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.results import wait_with_progress
from teamlog.infra.coordinator.revisions import resolve_target
from teamlog.infra.git import status, worktree_inventory
from teamlog.infra.git.repository import Git, GitError
from teamlog.projections.views.merges import build_merge_view

if TYPE_CHECKING:
    from teamlog.projections.replies.merges import MergeListReply, WorktreeListReply
    from teamlog.projections.views.changes import WorktreeView


@register_handler(MergeWork)
async def merge_work(context: CommandContext, command: MergeWork) -> MergeListReply:
    """Queue a merge for each source. With `wait`, succeed only once all of them have landed."""
    caller = await context.authorize_member()
    authorization.require_leader_or_operator(context.team, caller, "merge")
    hosts.require_joined_host(context.team, context.workspace.key)
    if not 1 <= len(command.sources) <= limits.MAX_MERGES:
        raise create_argument_error(f"name 1 to {limits.MAX_MERGES:,} agents or routes to merge")
    target = ""
    sources: list[MergeSource] = []
    if not context.is_retry:
        target = await resolve_target(context, command.into)
        sources = await _read_sources(context, command.sources)

    def decide_events() -> Iterator[Event]:
        history = context.history
        requests.check_new_merges(context.team, sources, target)
        parent = find_parent_route(history, caller, context.now)
        for source in sources:
            yield from requests.request_merge(
                history,
                source,
                receiver=caller,
                parent=parent,
                host=context.writer.host_name or "",
                target=target,
                squash=command.squash,
            )

    events = await context.execute(decide_events)
    route_ids = [event.route_id for event in events if isinstance(event, MergeRequested)]
    if command.wait:
        return await _wait_for_merges(context, route_ids, command.timeout_s)
    views = [build_merge_view(context.history, route_id) for route_id in route_ids]
    return {"ok": True, "status": "queued", "merges": views}


async def _read_sources(context: CommandContext, references: list[str]) -> list[MergeSource]:
    """Resolve `references`, and read the HEAD of each agent that has no open task."""

    def resolve_sources() -> list[MergeSource]:
        host = context.writer.host_name or ""
        sources = [
            requests.resolve_source(context.history, reference, context.caller, host)
            for reference in references
        ]
        return list(dict.fromkeys(sources))

    async def add_head(source: MergeSource) -> MergeSource:
        if not source.worktree:
            return source
        head = await asyncio.to_thread(_read_head, git, source.agent_id, source.worktree)
        return source._replace(head=head)

    git = await context.team_runtime.workspace_git.open_repository_or_default()
    while True:  # an agent may get a task, or be removed, while git runs
        sources = resolve_sources()
        sources_with_heads = await asyncio.gather(*map(add_head, sources))
        if resolve_sources() == sources:
            return sources_with_heads


def _read_head(git: Git, agent_id: str, worktree: str) -> WorktreeHead:
    try:
        worktree_status = status.read_status(status.open_worktree(git, worktree))
    except GitError as error:
        raise StateError(
            reason="git_failed",
            message=f"The worktree of {agent_id} cannot be read: {error}",
            action=f"teamlog start-agent {agent_id} --force",
        ) from None
    if not worktree_status.branch:
        raise StateError(
            reason="detached_head",
            message=f"HEAD is detached in the worktree of {agent_id}, as during a rebase.",
            action=f'teamlog send {agent_id} "Finish on your branch"',
        )
    return WorktreeHead(
        branch=worktree_status.branch,
        commit=worktree_status.commit,
        uncommitted=worktree_status.is_dirty,
    )


async def _wait_for_merges(
    context: CommandContext, route_ids: list[str], timeout_s: float
) -> MergeListReply:
    targets = [WaitTarget(route_id=route_id, owner=COORDINATOR) for route_id in route_ids]

    def are_all_settled() -> bool:
        return context.team.merge_queue.merges.keys().isdisjoint(route_ids)

    def take_receipts() -> Iterable[Event]:
        return waiting.take_receipts(context.history, context.caller, targets)

    await wait_with_progress(context, lambda: targets, are_all_settled, timeout_s)
    await context.create_step("take").execute(take_receipts)
    views = [build_merge_view(context.history, route_id) for route_id in route_ids]
    reply: MergeListReply = {"ok": True, "status": "landed", "merges": views}
    unlanded_ids = [view["id"] for view in views if view["status"] != "landed"]
    if not unlanded_ids:
        return reply
    if are_all_settled():
        reason = "not_merged"
        error = f"{len(unlanded_ids):,} of {len(views):,} merges did not land."
        action = f"teamlog why {unlanded_ids[0]}"
    else:
        reason = "timeout"
        error = f"Timed out after {timeout_s:g} s. The merges continue."
        action = "teamlog merges"
    return {
        **reply,
        "ok": False,
        "status": reason,
        "reason": reason,
        "error": error,
        "action": action,
    }


@register_handler(PruneWorktrees)
async def prune_worktrees(context: CommandContext, command: PruneWorktrees) -> WorktreeListReply:
    """Remove each of the worktrees that is still unused, and has only the files agreed to."""
    await context.authorize_leader_or_operator("prune worktrees")
    if any(command.ignored_paths.values()):
        await context.authorize_operator("delete ignored files")
    git = await context.team_runtime.workspace_git.open_repository_or_default()
    existing_worktrees = await asyncio.to_thread(
        worktree_inventory.list_worktrees, git, context.team.id
    )
    views: list[WorktreeView] = []
    for worktree in existing_worktrees:
        ignored_paths = command.ignored_paths.get(worktree)
        if ignored_paths is None:
            continue
        kept_reason = worktree_usage.find_worktree_use(context.history, worktree)
        if not kept_reason:
            kept_reason = await asyncio.to_thread(
                worktree_inventory.remove_worktree, git, worktree, ignored_paths
            )
        if not kept_reason:
            events = [WorktreePruned(worktree=worktree, ignored_paths=ignored_paths)]
            await context.writer.store_with_retry(events.copy, context.caller)
        worktree_status = "kept" if kept_reason else "removed"
        views.append(worktree_inventory.build_view(worktree, worktree_status, kept_reason or ""))
    return {"ok": True, "worktrees": views}
