"""Verifies submitted answers, and runs the commands of plans' `run` nodes."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from teamlog.domain.changes import checks, verification, worktrees
from teamlog.domain.changes.verification import Findings
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentLaunched, TurnClosed
from teamlog.domain.events.base import Event
from teamlog.domain.events.changes import AnswerSubmitted
from teamlog.domain.events.hosts import HostEvent
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.git.results import CommandResult
from teamlog.domain.git.worktree_names import format_scratch_worktree
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.routes import Route
from teamlog.infra.coordinator.controllers.base import RETRY_DELAY_S, Controller
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.workspace_git import WorkspaceGit
from teamlog.infra.git import scratch, task_commits
from teamlog.infra.git.repository import Git, GitError


class CheckController(Controller):
    """Handles each route in a task of its own, so that a slow command delays no other route.

    A command that a crash or a shutdown interrupts is run again from its start.
    """

    event_types = (AnswerSubmitted, TurnClosed, RouteOpened, TeamStarted, AgentLaunched, HostEvent)

    def __init__(self, writer: EventWriter, workspace_git: WorkspaceGit) -> None:
        super().__init__("a check")
        self._writer = writer
        self._workspace_git = workspace_git
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by route id

    def on_events(self, events: Sequence[Event]) -> None:
        if self._writer.team.ledger.unverified:
            super().on_events(events)

    def on_reload(self) -> None:
        if self._writer.team.ledger.unverified:
            super().on_reload()

    def stop(self) -> None:
        super().stop()
        for task in self._tasks.values():
            task.cancel()

    async def reconcile(self) -> float | None:
        if not self._writer.team.ledger.unverified:
            return None
        self._writer.commit_staged_events()  # an effect may follow only from stored events
        ledger = self._writer.team.ledger
        for route_id in ledger.unverified:
            if route_id not in self._tasks and self._is_due_here(ledger.routes[route_id]):
                self._tasks[route_id] = asyncio.create_task(self._handle_route(route_id))
        return None

    def _is_due_here(self, route: Route) -> bool:
        team = self._writer.team
        if not team.running:
            return False
        if route.owner == COORDINATOR:
            return self._writer.host_name == team.default_host
        is_local = self._writer.is_local_agent(team.get_agent(route.owner))
        return is_local and verification.is_ready_for_verification(team, route)

    async def _handle_route(self, route_id: str) -> None:
        try:
            await self._verify_route(route_id)
        except Exception as error:
            if isinstance(error, TeamlogError) and error.reason == "no_environment":
                del self._tasks[route_id]
                return  # the next launch restores it
            logging.error("%s could not be checked, and will be tried again: %r", route_id, error)
            await asyncio.sleep(RETRY_DELAY_S)
        del self._tasks[route_id]
        self.wake()

    async def _verify_route(self, route_id: str) -> None:
        writer = self._writer
        route = writer.team.ledger.routes.get(route_id)
        if not route:
            return
        submission_position = route.work.submission_position

        def find_unchanged_route() -> Route | None:
            current = writer.team.ledger.routes.get(route_id)
            if not current or route_id not in writer.team.ledger.unverified:
                return None
            is_unchanged = current.work.submission_position == submission_position
            return current if is_unchanged and writer.team.running else None

        is_run_node = route.owner == COORDINATOR
        findings = await self._workspace_git.run_while_needed(
            self._run_node(route) if is_run_node else self._inspect_answer(route),
            is_needed=lambda: find_unchanged_route() is not None,
        )

        def decide_outcome() -> Iterable[Event]:
            current = find_unchanged_route()
            if not current or not findings:
                return ()
            if is_run_node:
                return verification.conclude_run(writer.stream, current, findings)
            return verification.conclude_verification(writer.stream, current, findings)

        await writer.store_with_retry(decide_outcome)

    async def _inspect_answer(self, route: Route) -> Findings:
        """Read the commits of the route's owner, and run the check in its directory."""
        history = self._writer.stream
        git = await self._workspace_git.open_repository(route.owner)
        owner = history.team.get_agent(route.owner)
        directory = git.directory / (owner.session.directory if owner.session else "")
        changes = None
        commit = None
        with suppress(GitError):  # the directory need not be in a repository
            if worktree := owner.own_worktree:
                target = history.team.config.target
                if merge := history.team.merge_queue.merges.get(route.parent or ""):
                    target = merge.target
                changes = await asyncio.to_thread(
                    task_commits.read_changes, git, worktree, route.work.start_commit, target
                )
                commit = changes.commit
            else:
                commit = await asyncio.to_thread(git.with_directory(directory).find_commit, "HEAD")
        command = verification.select_check(history, route, changes)
        if not command:
            return Findings(commit=commit, changes=changes)
        is_permitted = checks.is_command_permitted(history, route, command)
        result = await self._workspace_git.run_command(git, command, directory, is_permitted)
        return Findings(commit=commit, changes=changes, check=result)

    async def _run_node(self, route: Route) -> Findings:
        """Run the command on its prerequisites' commits, or else in the workspace."""
        history = self._writer.stream
        command = route.check
        assert command
        git = await self._workspace_git.open_repository()
        is_permitted = checks.is_command_permitted(history, route, command)
        revisions = worktrees.list_prerequisite_revisions(history, route)
        if not revisions:
            result = await self._workspace_git.run_command(
                git, command, git.directory, is_permitted
            )
            return Findings(check=result)
        try:
            return await self._run_on_revisions(git, route, revisions, is_permitted)
        except (GitError, OSError) as error:
            error_text = f"could not start: {str(error).rstrip('.')}"
            return Findings(check=CommandResult(command=command, exit_code=None, error=error_text))

    async def _run_on_revisions(
        self, git: Git, route: Route, revisions: list[worktrees.Revision], is_permitted: bool
    ) -> Findings:
        assert route.check
        commit = await asyncio.to_thread(task_commits.merge_revisions, git, revisions)
        worktree = format_scratch_worktree(self._writer.team.id, route.id)
        result = await self._workspace_git.run_on_commit(
            git, worktree, commit, route.check, is_permitted
        )
        await asyncio.to_thread(scratch.remove_worktree, git, worktree)
        return Findings(commit=commit, check=result)
