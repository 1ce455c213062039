"""Resolves the arguments that name a check, a base or a target, for several commands."""

import asyncio

from teamlog.domain import names
from teamlog.domain.agents import spawning
from teamlog.domain.changes import checks
from teamlog.domain.errors import AuthorizationError, StateError, ValidationError
from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.git.repository import Git, GitError


async def is_from_operator(context: CommandContext) -> bool:
    """Return whether a person sent the command: not an agent, even one of no or another team."""
    try:
        await context.authorize_operator("supply a command")
    except AuthorizationError:
        return False
    return True


async def resolve_check(context: CommandContext, reference: str) -> str:
    return checks.resolve_check(context.history, reference, await is_from_operator(context))


async def resolve_base(context: CommandContext, reference: str) -> str:
    """Return the ref of the agent or the branch `reference`, or else the id of that commit."""
    agent = spawning.find_agent_by_name(context.team, reference.strip())
    if agent and not agent.removed:
        worktree = context.history.get_agent_definition(agent.id).worktree
        if not worktree:
            raise ValidationError(
                reason="no_worktree",
                message=f"{agent.id} has no worktree of its own, and so no branch to start from.",
                action="Name a branch or a commit.",
            )
        return f"refs/heads/{get_worktree_branch(worktree)}"
    git = await context.team_runtime.workspace_git.open_repository_or_default()
    return await asyncio.to_thread(_resolve_revision, git, reference.strip())


def _resolve_revision(git: Git, revision: str) -> str:
    branches = _list_branches(git)
    if revision in branches:
        return f"refs/heads/{revision}"
    if revision.isprintable() and (commit := git.find_commit(revision)):
        return commit
    raise ValidationError(
        reason="unknown_base",
        message=f"There is no agent, branch or commit {revision[:140]!r}."
        + names.format_suggestion(revision, branches),
        action="git branch",
    )


async def resolve_target(context: CommandContext, requested_branch: str | None) -> str:
    """Return `requested_branch`, the team's target, or the branch that is checked out."""
    git = await context.team_runtime.workspace_git.open_repository_or_default()
    if requested_branch is None:
        requested_branch = context.team.config.target
    return await asyncio.to_thread(_resolve_branch, git, requested_branch)


def _resolve_branch(git: Git, requested_branch: str | None) -> str:
    branches = _list_branches(git)
    branch = git.find_current_branch() if requested_branch is None else requested_branch.strip()
    if branch is None:
        raise StateError(
            reason="detached_head",
            message=f"HEAD is detached in {git.directory}, so there is no branch to merge into.",
            action="Name one with --into, or with `target` in TEAM.md.",
        )
    if branch not in branches:
        raise ValidationError(
            reason="unknown_branch",
            message=f"There is no local branch {branch[:140]!r}."
            + names.format_suggestion(branch, branches),
            action="Name another with --into, or create it: git branch NAME",
        )
    return branch


def _list_branches(git: Git) -> list[str]:
    try:
        return git.list_branches()
    except GitError as error:
        raise StateError(
            reason="not_a_repository",
            message=f"git cannot use {git.directory}: {error}",
            action="Run the team in a git repository.",
        ) from None
