"""Group commit: the events that are staged in one event loop iteration are written together."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import Event
from teamlog.domain.state.agents import COORDINATOR, Agent
from teamlog.domain.state.teams import Team
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.storage_errors import VersionConflictError

_CONFLICTS_BEFORE_WRITE_LOCK = 2
_WRITE_LOCK_TIMEOUT_S = 0.02  # the time to decide again, which may produce no events
_WAL_CHECKPOINT_DELAY_S = 0.25  # after the last commit
_WAL_CHECKPOINT_RETRY_S = 1

CommitFuture = asyncio.Future[Exception | None]  # its result is the commit's error, or None


class EventWriter:
    """Stages and commits one team's events, and notifies those who wait for its state."""

    def __init__(
        self,
        repository: TeamRepository,
        team_id: str,
        on_stored: Callable[[Sequence[Event] | None], None],
    ) -> None:
        """`on_stored` is called with each commit's events, or with None after a reload."""
        self._repository = repository
        self.stream = repository.get_stream(team_id)
        self._on_stored = on_stored
        self._notified_version = self.stream.stored_version
        # The error of the latest commit. While it is set, the state may be outdated.
        self.commit_error: TeamlogError | None = None
        self._conflict_count = 0
        self._write_lock_timer: asyncio.TimerHandle | None = None
        self._pending_commit: CommitFuture | None = None
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._wal_timer: asyncio.TimerHandle | None = None
        self._schedule_wal_checkpoint(_WAL_CHECKPOINT_DELAY_S)  # a killed coordinator leaves a WAL

    @property
    def team(self) -> Team:
        """The current state. Do not keep it across an await: a failed commit replaces it."""
        return self.stream.team

    @property
    def host_name(self) -> str | None:
        """This host's name in the team, or None if it is not one of the team's hosts."""
        return self.team.find_host_by_key(self._repository.workspace_key)

    def is_local_agent(self, agent: Agent) -> bool:
        """Return whether `agent` is placed on this host."""
        return self.team.get_agent_host(agent) == self.host_name

    # Writing

    def stage_events(
        self, events: Iterable[Event], actor: str = COORDINATOR, command_id: str | None = None
    ) -> None:
        """Apply `events` to the state now, and commit them in the next event loop iteration."""
        self._require_valid_state()
        remaining_events = iter(events)
        first_event = next(remaining_events, None)
        if not first_event:
            return
        if not self._pending_commit:
            loop = asyncio.get_running_loop()
            self._pending_commit = loop.create_future()
            loop.call_soon(self.flush)
        try:
            self.stream.stage_events(chain([first_event], remaining_events), actor, command_id)
        except Exception:
            self._finish_commit(VersionConflictError())  # all others in this commit decide again
            raise

    async def store_events(
        self, events: Iterable[Event] = (), actor: str = COORDINATOR, command_id: str | None = None
    ) -> None:
        """Stage `events`, and return once they and all earlier staged events are durable.

        Raises `VersionConflictError` if the caller must decide again, and `TeamlogError` if the
        log cannot be written.
        """
        self.stage_events(events, actor, command_id)
        if self._pending_commit:
            error = await asyncio.shield(self._pending_commit)
            if error:
                raise error

    async def store_with_retry(
        self, decide: Callable[[], Iterable[Event]], actor: str = COORDINATOR
    ) -> None:
        """Store the events of `decide`, and call it again after each version conflict."""
        while True:
            with suppress(VersionConflictError):
                return await self.store_events(decide(), actor)

    def add_conflict_callback(self, callback: Callable[[], object]) -> None:
        """Register a callback for a version conflict of the pending commit.

        This is for callers that stage events and do not wait for the commit.
        """

        def check_result(commit: CommitFuture) -> None:
            if isinstance(commit.result(), VersionConflictError):
                callback()

        if self._pending_commit:
            self._pending_commit.add_done_callback(check_result)

    def flush(self) -> None:
        """Commit the staged events now. An error goes to those who wait for the commit."""
        if not self._pending_commit:
            return
        if self._repository.load_error:
            self._finish_commit(self._repository.load_error)
            return
        try:
            records = self.stream.commit()
        except VersionConflictError:
            self._handle_version_conflict()
        except TeamlogError as error:
            self.commit_error = error
            self._finish_commit(error)
        else:
            self.commit_error = None
            self._conflict_count = 0
            self._release_write_lock()
            self._finish_commit(None, [record.event for record in records])

    def commit_staged_events(self) -> None:
        """Flush, so that the state contains only stored events. Raise if the state is invalid."""
        self.flush()
        self._require_valid_state()

    def _require_valid_state(self) -> None:
        if self._repository.load_error:
            raise self._repository.load_error.with_traceback(None)

    def _pop_pending_commit(self) -> CommitFuture:
        commit = self._pending_commit
        assert commit
        self._pending_commit = None
        return commit

    def _finish_commit(
        self, error: Exception | None, events: Sequence[Event] | None = None
    ) -> None:
        """Resolve the pending commit. After an `error`, reload the state from the log."""
        commit = self._pop_pending_commit()
        if error and not self._repository.load_error:
            self._repository.reload_stream(self.stream)
        if load_error := self._repository.load_error:
            # Never report a version conflict: nobody may decide again on an invalid state.
            commit.set_result(error if isinstance(error, TeamlogError) else load_error)
            return
        commit.set_result(error)
        if not error:
            self.stream.save_snapshot_if_due()
        self.notify_listeners(events)

    # Commits of other hosts

    def catch_up(self, version: int | None = None) -> None:
        """Apply the events that other hosts have stored, up to `version` if that is known."""
        if self._repository.load_error or (version and version <= self._notified_version):
            return
        if not self._pending_commit:
            self._apply_remote_events(version)
        elif version is not None:  # otherwise the pending commit detects a conflict itself
            self._handle_version_conflict()

    def _apply_remote_events(self, version: int | None) -> None:
        events = self._repository.follow_log(self.stream, version)
        if self._repository.load_error:
            return
        if events is None or self.stream.stored_version != self._notified_version:
            self.stream.save_snapshot_if_due()
            self.notify_listeners(events)

    def _handle_version_conflict(self) -> None:
        """Discard the staged events, apply another host's, and fail the pending commit."""
        commit = self._pop_pending_commit()
        self._record_conflict()
        events = self._repository.follow_log(self.stream, None)
        commit.set_result(self._repository.load_error or VersionConflictError())
        if not self._repository.load_error:
            self.notify_listeners(events)

    def _record_conflict(self) -> None:
        """Take the write lock after repeated conflicts, so a busy host cannot starve this one."""
        self._conflict_count += 1
        if self._conflict_count >= _CONFLICTS_BEFORE_WRITE_LOCK and not self._write_lock_timer:
            self._repository.log.set_write_lock(True)
            self._write_lock_timer = asyncio.get_running_loop().call_later(
                _WRITE_LOCK_TIMEOUT_S, self._release_write_lock
            )

    def _release_write_lock(self) -> None:
        if self._write_lock_timer:
            self._write_lock_timer.cancel()
            self._write_lock_timer = None
            self._repository.log.set_write_lock(False)

    # Notification and waiting

    def notify_listeners(self, events: Sequence[Event] | None) -> None:
        """Call `on_stored` and wake the waiters whose condition holds.

        Code that writes to the log without this writer must call it too.
        """
        self._schedule_wal_checkpoint(_WAL_CHECKPOINT_DELAY_S)
        previous_version = self._notified_version
        self._notified_version = self.stream.stored_version
        if events is not None and previous_version + len(events) == self._notified_version:
            self._on_stored(events)
        else:
            self._on_stored(None)  # a reload can include other hosts' events
        for waiter, condition in self._waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)

    async def wait_until(
        self, condition: Callable[[], bool], timeout_s: float, *stop_futures: asyncio.Future[Any]
    ) -> None:
        """Wait until the stored state meets `condition`.

        Also returns, without an error, after `timeout_s` or once one of `stop_futures` is done.
        """
        self.commit_staged_events()
        if condition():
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = condition
        try:
            await asyncio.wait(
                [waiter, *stop_futures], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            del self._waiters[waiter]
        self.commit_staged_events()

    async def wait_for_stored_effect(self, is_stored: Callable[[], bool], timeout_s: float) -> None:
        """Like `wait_until`, but raise at once if the log cannot store the effect."""
        await self.wait_until(lambda: is_stored() or self.commit_error is not None, timeout_s)
        if self.commit_error and not is_stored():
            raise self.commit_error.with_traceback(None)

    # The write-ahead log

    def _schedule_wal_checkpoint(self, delay_s: float) -> None:
        """Once the team is idle, a copy of log.db without its WAL must have every event."""
        if self._wal_timer:
            self._wal_timer.cancel()
        self._wal_timer = asyncio.get_running_loop().call_later(delay_s, self._checkpoint_wal)

    def _checkpoint_wal(self) -> None:
        if not self._repository.load_error and not self._repository.log.checkpoint_wal():
            self._schedule_wal_checkpoint(_WAL_CHECKPOINT_RETRY_S)
