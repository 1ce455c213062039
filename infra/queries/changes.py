"""The queries behind `diff`, `merges` and `worktrees`. They need no coordinator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain.changes import worktree_usage
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.merges import MergeRequested
from teamlog.domain.merges.requests import describe_remote_source
from teamlog.domain.routes import ledger
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.routes import Route
from teamlog.infra.git import status, task_commits, worktree_inventory
from teamlog.infra.git.repository import Git, GitError, format_path
from teamlog.infra.log.stream import Stream
from teamlog.projections.index_keys import TYPE_PREFIX
from teamlog.projections.views.merges import build_merge_view

if TYPE_CHECKING:
    from teamlog.projections.replies.merges import DiffReply, MergeListReply, WorktreeListReply


def list_merges(stream: Stream, limit: int) -> MergeListReply:
    """List the last `limit` merges that were requested, and any earlier one that is unsettled."""
    positions = stream.index.list_positions(TYPE_PREFIX + MergeRequested.wire_name)[-limit:]
    recent_ids = [stream.get_event(position, MergeRequested).route_id for position in positions]
    earlier_ids = [key for key in stream.team.merge_queue.merges if key not in recent_ids]
    views = [build_merge_view(stream, route_id) for route_id in (*earlier_ids, *recent_ids)]
    return {"ok": True, "merges": views}


def list_worktrees(stream: Stream, git: Git) -> WorktreeListReply:
    try:
        worktrees = worktree_inventory.list_worktrees(git, stream.id)
    except GitError as error:
        raise _create_git_error(error) from None
    views = []
    for worktree in worktrees:
        if use := worktree_usage.find_worktree_use(stream, worktree):
            views.append(worktree_inventory.build_view(worktree, "used", use))
        else:
            views.append(worktree_inventory.inspect_unused_worktree(git, worktree))
    return {"ok": True, "worktrees": views}


def read_diff(stream: Stream, git: Git, host: str, reference: str, is_stat: bool) -> DiffReply:
    """Return what a route changed, or what an agent's worktree has that the target lacks."""
    route = stream.find_route(reference.strip().lower())
    options = ["--stat=100"] if is_stat else []
    try:
        if route and route.outcome:
            return _read_recorded_diff(stream, git, host, route, options)
        owner = (
            route.owner if route else ledger.resolve_owner_name(stream.team, OPERATOR, reference)
        )
        return _read_worktree_diff(stream, git, host, owner, route, options)
    except GitError as error:
        raise _create_git_error(error) from None


def _read_recorded_diff(
    stream: Stream, git: Git, host: str, route: Route, options: list[str]
) -> DiffReply:
    if changes := stream.find_changes(route):
        _require_local(stream, route.id, source_host=changes.host, host=host)
        agent_id = changes.agent_id
        base = changes.base
        commit = changes.commit
    elif (landed := stream.find_landed_merge(route.id)) and landed.merge_commit:
        agent_id = landed.agent_id
        base = f"{landed.merge_commit}^"
        commit = landed.merge_commit
    else:
        raise ValidationError(
            reason="no_worktree",
            message=f"{route.id} has no recorded commits: it was not answered from a worktree.",
            action=f"teamlog why {route.id}",
        )
    return {
        "ok": True,
        "agent_id": agent_id,
        "route_id": route.id,
        "base": base,
        "commit": commit,
        "diff": _run_diff(git, *options, base, commit),
        "untracked": [],
    }


def _read_worktree_diff(
    stream: Stream, git: Git, host: str, agent_id: str, route: Route | None, options: list[str]
) -> DiffReply:
    agent = stream.team.agents.get(agent_id)
    if not agent or not agent.own_worktree:
        raise ValidationError(
            reason="no_worktree",
            message=f"{agent_id} has no worktree of its own.",
            action="git diff",
        )
    if route and not route.delivered_count:
        raise StateError(
            reason="not_started",
            message=f"{agent_id} has not begun {route.id}.",
            action=f"teamlog diff {agent_id}",
        )
    _require_local(stream, agent_id, source_host=agent.host, host=host)
    worktree = status.open_worktree(git, agent.own_worktree)
    worktree_status = status.read_status(worktree)
    target = stream.team.config.target
    base = task_commits.find_task_base(
        git,
        head=worktree_status.commit,
        start_commit=route.work.start_commit if route else None,
        target_commit=git.find_commit(f"refs/heads/{target}" if target else "HEAD"),
    )
    return {
        "ok": True,
        "agent_id": agent_id,
        "route_id": route.id if route else None,
        "base": base,
        "commit": None,
        "diff": _run_diff(worktree, *options, base),
        "untracked": [format_path(path) for path in worktree_status.untracked_paths],
    }


def _run_diff(git: Git, *arguments: str) -> str:
    options = ("--no-color", "--no-ext-diff", "--no-relative")
    output = git.run_binary("--no-optional-locks", "diff", *options, *arguments, "--")
    return output.decode(errors="replace")


def _require_local(stream: Stream, subject: str, source_host: str, host: str) -> None:
    if problem := describe_remote_source(stream.team, subject, source_host, host):
        raise StateError(reason="remote_branch", message=problem, action="Run the command there.")


def _create_git_error(error: GitError) -> StateError:
    return StateError(reason="git_failed", message=f"git failed: {error}", action="git status")
