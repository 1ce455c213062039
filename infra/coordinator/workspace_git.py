"""Runs git and shell commands for a team's controllers and handlers, off the event loop."""

import asyncio
import math
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.git.results import CommandResult
from teamlog.domain.teams import consent
from teamlog.infra.coordinator.environments import (
    Environment,
    Environments,
    decode_environment,
    remove_caller_variables,
)
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.git import scratch, setup_records, status
from teamlog.infra.git.repository import Git
from teamlog.infra.processes import shell
from teamlog.infra.workspace import Workspace

T = TypeVar("T")


class WorkspaceGit:
    """The repository of one team's workspace, in the environment that the team was started in."""

    def __init__(
        self, workspace: Workspace, writer: EventWriter, environments: Environments
    ) -> None:
        self._workspace = workspace
        self._writer = writer
        self._environments = environments

    async def open_repository(self, agent_id: str = "") -> Git:
        """Return a `Git` for the workspace that runs no hooks.

        Raises `StateError` if the environment went with the tmux server.
        """
        environment = decode_environment(await self._read_environment(agent_id))
        root, _ = self._workspace.read_identity()
        return Git(Path(root), remove_caller_variables(environment)).without_hooks()

    async def _read_environment(self, agent_id: str) -> Environment:
        """After a reboot, `start-agent` restores the environment of only its own agent."""
        with suppress(StateError):
            return await self._environments.get_for_agent(agent_id)
        launched_agents = self._writer.team.list_launched_agents()
        local_ids = [agent.id for agent in launched_agents if self._writer.is_local_agent(agent)]
        return await self._environments.get_for_agent(local_ids[0] if local_ids else agent_id)

    async def open_repository_or_default(self, agent_id: str = "") -> Git:
        """Like `open_repository`, with the coordinator's environment if the team's is gone."""
        try:
            return await self.open_repository(agent_id)
        except TeamlogError:
            root, _ = self._workspace.read_identity()
            return Git(Path(root), dict(os.environ)).without_hooks()

    async def run_command(
        self, git: Git, command: str, directory: Path, is_permitted: bool | None = None
    ) -> CommandResult:
        """Run `command` if it `is_permitted`; by default, if the log has consent to it."""
        team = self._writer.team
        if is_permitted is None:
            is_permitted = consent.is_command_granted(team, command)
        if not is_permitted:
            error = "was not run, because the operator has not agreed to it in this workspace"
            return CommandResult(command=command, exit_code=None, error=error)
        timeout_s = team.config.check_timeout_s
        return await shell.run_shell_command(command, directory, git.build_environment(), timeout_s)

    async def set_up_worktree(
        self, git: Git, worktree: str, directory: Path, command: str | None
    ) -> CommandResult | None:
        """Run `command` in `directory`, once for each worktree. Return its result if it fails."""
        if not command:
            return None
        worktree_git = await asyncio.to_thread(status.open_worktree, git, worktree)
        if setup_records.read_setup_record(worktree_git.directory).command:
            return None
        old_paths = await asyncio.to_thread(status.list_untracked_entries, worktree_git)
        result = await self.run_command(git, command, directory)
        if result.exit_code != 0:
            return result
        paths = await asyncio.to_thread(status.list_untracked_entries, worktree_git)
        created_paths = sorted(set(paths) - set(old_paths))
        setup_records.record_setup(worktree_git.directory, command, created_paths)
        return None

    async def run_on_commit(
        self, git: Git, worktree: str, commit: str, command: str, is_permitted: bool | None = None
    ) -> CommandResult:
        """Run `command` on a checkout of `commit` in the scratch worktree `worktree`.

        If `worktree_setup` fails, return its result instead. Raises `GitError` and `OSError`.
        """
        settings = self._writer.team.config
        setup_command = settings.worktree_setup
        copy_patterns = settings.worktree_copy or []
        directory = await asyncio.to_thread(
            scratch.check_out_commit, git, worktree, commit, copy_patterns, setup_command
        )
        setup_failure = await self.set_up_worktree(git, worktree, directory, setup_command)
        return setup_failure or await self.run_command(git, command, directory, is_permitted)

    async def run_while_needed(
        self, coroutine: Coroutine[Any, Any, T], is_needed: Callable[[], bool]
    ) -> T | None:
        """Return the result of `coroutine`; or cancel it and return None once it is not needed."""
        task = asyncio.create_task(coroutine)
        try:
            await self._writer.wait_until(lambda: not is_needed(), math.inf, task)
            return task.result() if task.done() else None
        finally:
            task.cancel()
