"""The interface between `EventLog` and a database. SQLite and PostgreSQL each implement it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from teamlog.infra.log.codec import EncodedRow

MAX_PAGE_EVENTS = 512
MAX_PAGE_BYTES = 1 << 22

KeyRow = tuple[str, str, int]  # a row of the table `keys`: team id, lookup key, position


class StoredEventRow(NamedTuple):
    """A row of `stored_events`: eventsourcing's `StoredEvent` as a tuple that a driver can bind."""

    originator_id: str  # the team id
    originator_version: int  # the position
    topic: str  # the wire name
    state: bytes  # the encoded event


class LogBackend(Protocol):
    """The tables of one log.

    Methods raise only `VersionConflictError`, `CorruptDatabaseError`, or a `StorageError` with
    the reason `storage_failed`.
    """

    name: str  # the path or URL, without a password

    def read_format_version(self) -> int:
        """Return the version of the log's format, or 0 if the tables do not exist yet."""

    def create_tables(self, format_version: int) -> None: ...

    def close(self) -> None: ...

    def select(self, statement: str, *parameters: object) -> Sequence[Any]:
        """Query `stored_events` or `keys`.

        `statement` must be valid in both databases, and uses `?` as its placeholder.
        """

    def read_page(self, team_id: str, condition: str, positions: Sequence[int]) -> list[EncodedRow]:
        """Return the first rows whose position satisfies `condition`, in order.

        `condition` is an SQL fragment such as `> ?`, and `positions` are its parameters. The page
        ends at `MAX_PAGE_EVENTS` rows, or with the row that exceeds `MAX_PAGE_BYTES`.
        """

    def append(self, events: Sequence[StoredEventRow], keys: Sequence[KeyRow]) -> None: ...

    def set_write_lock(self, is_held: bool) -> None:
        """Acquire or release a lock that makes other writers wait.

        The lock only reduces conflicts and is not needed for correctness, so this never raises.
        """

    def checkpoint_wal(self) -> bool:
        """Move committed events into the main file without blocking. False means retry later."""

    def atomic(self) -> AbstractContextManager[None]:
        """Return a context in which all appends form one transaction."""

    def purge_team(self, team_id: str) -> None: ...
