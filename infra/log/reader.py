"""Read access to one team's stream for a long-running process."""

from collections.abc import Callable
from threading import Lock
from typing import TypeVar

from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.workspace import Workspace

T = TypeVar("T")

_MAX_EVENTS_BETWEEN_LOADS = 20_000


class TeamReader:
    """A thread-safe, read-only stream that stays up to date in bounded memory."""

    def __init__(
        self, workspace: Workspace, requested_team: str | None, must_be_started: bool = True
    ) -> None:
        self.repository = TeamRepository(workspace, writable=False)
        self.stream = self.repository.select_stream(requested_team, must_be_started)
        self._loaded_version = self.stream.team.version
        self._lock = Lock()

    def run_query(self, query: Callable[[], T]) -> T:
        """Catch up with the log, then return the result of `query()`, which runs under the lock."""
        with self._lock:
            self.repository.retry_after_rebuild(self._catch_up)
            return self.repository.retry_after_rebuild(query)

    def _catch_up(self) -> None:
        """Fold the new events, or reload if there are many or the team was purged.

        A reader cannot save its index. Loading a newer snapshot frees that memory, and skips most
        of a burst of events.
        """
        stream = self.stream
        unsaved_count = stream.log.get_last_position(stream.id) - self._loaded_version
        was_purged = stream.log.get_hash(stream.id, stream.team.version) != stream.head_hash
        if was_purged or unsaved_count > _MAX_EVENTS_BETWEEN_LOADS:
            stream.load()
            self._loaded_version = stream.team.version
        else:
            stream.catch_up()
