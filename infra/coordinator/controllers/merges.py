"""Runs the merge queue: builds each batch, checks it, and moves its target."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from teamlog.domain.changes import worktree_usage
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentLaunched
from teamlog.domain.events.base import Event
from teamlog.domain.events.changes import WorktreePruned
from teamlog.domain.events.hosts import HostEvent
from teamlog.domain.events.merges import BatchCheckStarted, LandingStarted, MergeRequested
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.git.worktree_names import MERGE_WORKTREE_NAME, format_scratch_worktree
from teamlog.domain.merges import fixes, queue
from teamlog.domain.state.merges import Merge
from teamlog.infra.coordinator.controllers.base import Controller
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.workspace_git import WorkspaceGit
from teamlog.infra.git import batches, landing, worktrees
from teamlog.infra.git.repository import Git, GitError

_FIRST_RETRY_DELAY_S = 0.1
_MAX_RETRY_DELAY_S = 5
# The user's own git commands hold locks briefly, so the first failures are not reported.
_UNREPORTED_FAILURE_COUNT = 3


class MergeController(Controller):
    """Advances the entries that were requested on this host, one batch at a time.

    Only the move of a target has an effect outside teamlog. Its intent is stored first, and is
    resolved by reading the target, so recovery from a crash is the ordinary loop.
    """

    event_types = (MergeRequested, RouteAnswered, TeamStarted, AgentLaunched, HostEvent)

    def __init__(self, writer: EventWriter, workspace_git: WorkspaceGit) -> None:
        super().__init__("a merge")
        self._writer = writer
        self._workspace_git = workspace_git
        self._failure_counts: Counter[str] = Counter()  # consecutive ones, by target
        self._merged_worktrees: set[str] = set()

    @property
    def _has_work(self) -> bool:
        merge_queue = self._writer.team.merge_queue
        return bool(merge_queue.merges or merge_queue.landings or self._merged_worktrees)

    def on_events(self, events: Sequence[Event]) -> None:
        if self._has_work:
            super().on_events(events)

    def on_reload(self) -> None:
        if self._has_work:
            super().on_reload()

    async def reconcile(self) -> float | None:
        """Take one step for each target. A target that is blocked is tried again after a delay."""
        writer = self._writer
        host = writer.host_name
        if not self._has_work or not writer.team.running or host is None:
            return None
        await writer.store_events(queue.advance_merges(writer.stream, host, datetime.now(UTC)))
        try:
            git = await self._workspace_git.open_repository()
        except TeamlogError as error:
            await self._block_all_entries(host, cause=f"{error.message} Run: {error.action}")
            return None  # a launch wakes the controller
        targets = queue.list_ready_targets(writer.team, host)
        if not targets:
            await self._release_merged_worktrees(git)
            return None
        return min([await self._try_step(git, host, target) for target in targets])

    async def _block_all_entries(self, host: str, cause: str) -> None:
        writer = self._writer
        for target in queue.list_ready_targets(writer.team, host):
            route_ids = queue.list_next_route_ids(writer.team, host, target)
            writer.stage_events(queue.block_entries(writer.team, route_ids, target, cause))
        await writer.store_events()

    async def _try_step(self, git: Git, host: str, target: str) -> float:
        """Return the delay until the next step for `target`."""
        writer = self._writer
        writer.commit_staged_events()  # an effect may follow only from stored events
        stored_landing = queue.find_landing(writer.team, host, target)
        merges = queue.select_batch(writer.team, host, target)
        route_ids = queue.list_next_route_ids(writer.team, host, target)
        try:
            if stored_landing:
                await self._land_batch(git, stored_landing)
            elif merges:
                await self._prepare_batch(git, host, target, merges)
        except (GitError, OSError) as error:
            self._failure_counts[target] += 1
            failure_count = self._failure_counts[target]
            if failure_count > _UNREPORTED_FAILURE_COUNT:
                events = queue.block_entries(writer.team, route_ids, target, cause=str(error))
                await writer.store_events(events)
            return float(min(_FIRST_RETRY_DELAY_S * failure_count**2, _MAX_RETRY_DELAY_S))
        del self._failure_counts[target]
        return 0

    async def _prepare_batch(self, git: Git, host: str, target: str, merges: list[Merge]) -> None:
        """Merge and check `merges`, and store the intent to land those that pass."""
        writer = self._writer
        inputs = [self._build_input(merge) for merge in merges]
        batch = await asyncio.to_thread(batches.build_batch, git, target, inputs)
        if not batch:
            route_ids = [merge.id for merge in merges]
            reason = f"The branch {target} no longer exists."
            await writer.store_events(fixes.fail_merges(writer.stream, route_ids, reason))
            return
        writer.stage_events(
            queue.reject_unmergeable_entries(writer.stream, batch, datetime.now(UTC))
        )
        command = writer.team.config.check
        if not batch.entries or not queue.are_all_open(writer.team, batch.route_ids):
            await writer.store_events()
        elif command and batch.commit != batch.previous_commit:
            await self._check_batch(git, host, batch, command)
        else:
            await writer.store_events([queue.start_landing(host, batch, checked_position=None)])

    def _build_input(self, merge: Merge) -> batches.BatchInput:
        assert merge.source
        return batches.BatchInput(
            route_id=merge.id,
            agent_id=merge.agent_id,
            commit=merge.source.commit,
            squash=merge.squash,
            message=queue.format_commit_message(self._writer.stream, merge),
        )

    async def _check_batch(self, git: Git, host: str, batch: queue.Batch, command: str) -> None:
        writer = self._writer
        route_ids = batch.route_ids
        started = BatchCheckStarted(route_ids=route_ids, target=batch.target, commit=batch.commit)
        await writer.store_events([started])

        def is_needed() -> bool:
            return writer.team.running and queue.are_all_open(writer.team, route_ids)

        worktree = format_scratch_worktree(writer.team.id, MERGE_WORKTREE_NAME)
        result = await self._workspace_git.run_while_needed(
            self._workspace_git.run_on_commit(git, worktree, batch.commit, command), is_needed
        )
        if result:
            await writer.store_with_retry(
                lambda: queue.conclude_check(writer.stream, host, batch, result, datetime.now(UTC))
            )

    async def _land_batch(self, git: Git, intent: LandingStarted) -> None:
        """Move the target, unless an entry has been canceled, and store what the target shows."""
        writer = self._writer
        source_worktrees = queue.list_source_worktrees(writer.stream, intent.route_ids)
        if queue.are_all_open(writer.team, intent.route_ids):
            has_moved = await asyncio.to_thread(
                landing.land_commit, git, intent.target, intent.previous_commit, intent.commit
            )
        else:
            has_moved = await asyncio.to_thread(
                landing.has_landed, git, intent.target, intent.commit
            )
        await writer.store_events(queue.end_landing(writer.stream, intent, has_moved))
        if has_moved:
            self._merged_worktrees.update(source_worktrees)

    async def _release_merged_worktrees(self, git: Git) -> None:
        """Remove the worktrees that executors left behind only for their unmerged commits."""
        writer = self._writer
        while self._merged_worktrees:
            worktree = min(self._merged_worktrees)
            self._merged_worktrees.remove(worktree)
            if worktree_usage.find_worktree_use(writer.stream, worktree):
                continue
            kept_reason = await asyncio.to_thread(
                worktrees.release_worktree, git.directory, worktree, git.environment
            )
            if not kept_reason:
                pruned = WorktreePruned(worktree=worktree, ignored_paths=[])
                await writer.store_events([pruned])
