"""Creates, updates and removes one worker's git worktree."""

import asyncio

from teamlog.domain.changes import worktree_usage
from teamlog.domain.changes.worktrees import build_update_request, record_update
from teamlog.domain.events.agents import LaunchRequested
from teamlog.domain.git.results import describe_command
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.coordinator.workspace_git import WorkspaceGit
from teamlog.infra.git import task_commits, worktrees
from teamlog.infra.git.repository import GitError

_MAX_SETUP_OUTPUT_CHARACTERS = 400


class WorktreeManager:
    """The agent's controller calls one method at a time."""

    def __init__(self, context: AgentContext, workspace_git: WorkspaceGit) -> None:
        self._context = context
        self._workspace_git = workspace_git

    async def ensure_worktree(self, launch: LaunchRequested) -> None:
        """Create and set up the worktree of `launch`. Raises `GitError` and `OSError`."""
        assert launch.worktree
        context = self._context
        definition = context.writer.stream.get_agent_definition(context.agent_id)
        target = context.writer.team.config.target
        git = await self._workspace_git.open_repository_or_default(context.agent_id)
        await asyncio.to_thread(
            worktrees.ensure_worktree,
            git.directory,
            launch.worktree,
            definition.worktree_copy or [],
            git.environment,
            definition.base or (f"refs/heads/{target}" if target else None),
        )
        (git.directory / launch.directory).mkdir(parents=True, exist_ok=True)
        if not definition.worktree_setup:
            return
        directory = git.directory / launch.worktree / definition.worktree_prefix
        failure = await self._workspace_git.run_while_needed(
            self._workspace_git.set_up_worktree(
                git, launch.worktree, directory, definition.worktree_setup
            ),
            is_needed=lambda: context.agent.launch == launch,
        )
        if failure:
            output = " ".join(failure.output[-_MAX_SETUP_OUTPUT_CHARACTERS:].split())
            raise GitError(f"{describe_command(failure)}: {output or 'it printed nothing'}")

    async def update_worktree(self, route_id: str) -> None:
        """Give the worktree the commits that the task `route_id` starts from."""
        context = self._context
        writer = context.writer
        worktree = context.agent.own_worktree
        assert worktree
        route = writer.team.ledger.routes[route_id]
        request = build_update_request(writer.stream, context.agent, route)
        git = await self._workspace_git.open_repository_or_default(context.agent_id)
        result = await asyncio.to_thread(task_commits.update_worktree, git, worktree, request)
        await writer.store_with_retry(
            lambda: record_update(writer.stream, context.agent_id, route_id, result)
        )

    async def release_worktree(self, worktree: str) -> str | None:
        """Remove `worktree` and return None, or return the reason why it is kept."""
        context = self._context
        if use := worktree_usage.find_worktree_use(context.writer.stream, worktree):
            return use
        git = await self._workspace_git.open_repository_or_default(context.agent_id)
        return await asyncio.to_thread(
            worktrees.release_worktree, git.directory, worktree, git.environment
        )
