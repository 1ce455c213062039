"""The event log: one append-only stream per team, in one file or schema per workspace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from typing import Any

from teamlog.domain.errors import StorageError
from teamlog.domain.events.base import EventRecord
from teamlog.infra.log import codec
from teamlog.infra.log.backend import KeyRow, LogBackend, StoredEventRow
from teamlog.infra.log.sqlite.backend import SqliteBackend
from teamlog.infra.storage_errors import CorruptDatabaseError

FORMAT_VERSION = 1

_MAX_POSITIONS_PER_QUERY = 128


def _open_backend(location: str, writable: bool) -> LogBackend:
    if not location.startswith(("postgresql://", "postgres://")):
        return SqliteBackend(location, writable)
    try:
        from teamlog.infra.log.postgres.backend import PostgresBackend
    except ImportError:
        raise StorageError(
            reason="extra_missing",
            message="A log on PostgreSQL needs psycopg, which is not installed.",
            action="Install teamlog[postgres].",
        ) from None
    return PostgresBackend(location)


class EventLog:
    """Appends and reads events. Every event that is read is verified against the hash chain.

    Methods raise `StorageError` if the log is unavailable, damaged or from a newer release.
    """

    def __init__(self, location: str, writable: bool) -> None:
        """`location` is the path of a SQLite file, or a PostgreSQL URL."""
        self.backend = _open_backend(location, writable)
        self.name = self.backend.name
        self.append_count = 0
        with self._translate_corruption():
            self._format_version = self.backend.read_format_version()
            if self._format_version > FORMAT_VERSION:
                raise self._create_too_new_error(f"has format {self._format_version}")
            if writable and not self._format_version:
                self.backend.create_tables(FORMAT_VERSION)
                self._format_version = FORMAT_VERSION

    def close(self) -> None:
        self.backend.close()

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Make all appends in the block one transaction."""
        with self._translate_corruption(), self.backend.atomic():
            yield

    def append(self, events: Sequence[StoredEventRow], keys: Sequence[KeyRow]) -> None:
        """Store all or none of a team's next events. On return they are on disk.

        Raises `VersionConflictError` if another writer has taken one of their positions.
        """
        with self._translate_corruption():
            self.backend.append(events, keys)
        self.append_count += 1

    def set_write_lock(self, is_held: bool) -> None:
        """Acquire or release the lock that makes other writers wait. This never raises."""
        self.backend.set_write_lock(is_held)

    def checkpoint_wal(self) -> bool:
        """Move committed events into the main file without blocking. False means retry later."""
        return self.backend.checkpoint_wal()

    def list_team_ids(self) -> list[str]:
        """Return the ids of all teams in order, with one index lookup for each."""
        if not self._format_version:
            return []
        select_next_id = "SELECT min(originator_id) FROM stored_events WHERE originator_id > ?"
        team_ids = []
        team_id = ""
        while team_id := self._select_rows(select_next_id, team_id)[0][0]:
            team_ids.append(team_id)
        return team_ids

    def find_position(self, team_id: str, key: str) -> int | None:
        """Return the position of the event that was stored with the lookup key `key`."""
        rows = self._select_rows(
            "SELECT position FROM keys WHERE team = ? AND key = ?", team_id, key
        )
        return rows[0][0] if rows else None

    def get_hash(self, team_id: str, position: int) -> str | None:
        """Return the stored hash at `position`, unverified, or None if there is no such event."""
        if position == 0:
            return codec.compute_genesis_hash(team_id)
        row = self._read_row(team_id, position)
        return codec.extract_hash(row[2]) if row else None

    def read_rows(
        self, team_id: str, after: int = 0, previous_hash: str = ""
    ) -> Iterator[tuple[codec.EncodedRow, EventRecord]]:
        """Yield each event after the position `after`, both encoded and decoded.

        `previous_hash` is the hash at `after`. Passing it saves one query.
        """
        previous_hash = previous_hash or self.get_hash(team_id, after) or ""
        position = after
        while rows := self._read_page(team_id, "> ?", [position], first_position=position + 1):
            for row in rows:
                position += 1
                record = self._decode_row(team_id, position, row, previous_hash)
                previous_hash = record.hash
                yield row, record

    def read_records(
        self, team_id: str, after: int = 0, previous_hash: str = ""
    ) -> Iterator[EventRecord]:
        """Like `read_rows`, but return only the decoded records."""
        return map(itemgetter(1), self.read_rows(team_id, after, previous_hash))

    def read_records_at(self, team_id: str, positions: Iterable[int]) -> Iterator[EventRecord]:
        """Yield the records at `positions` in that order, each verified against its predecessor."""
        remaining_positions = iter(positions)
        while batch := list(islice(remaining_positions, _MAX_POSITIONS_PER_QUERY)):
            predecessors = (position - 1 for position in batch)
            needed_positions = sorted({*batch, *predecessors})
            condition = f"IN ({','.join('?' * len(needed_positions))})"
            page = self._read_page(team_id, condition, needed_positions, first_position=batch[0])
            row_by_position = {row[0]: row for row in page}
            for position in batch:
                # A page of very large events ends early, so a row may need its own query.
                row = row_by_position.get(position) or self._read_row(team_id, position)
                previous_row = row_by_position.get(position - 1) or self._read_row(
                    team_id, position - 1
                )
                if previous_row:
                    previous_hash = codec.extract_hash(previous_row[2])
                else:
                    previous_hash = codec.compute_genesis_hash(team_id)
                yield self._decode_row(team_id, position, row, previous_hash)

    def get_record(self, team_id: str, position: int) -> EventRecord:
        return next(self.read_records_at(team_id, [position]))

    def get_last_position(self, team_id: str) -> int:
        """Return the position of the team's last event, or 0 if it has none."""
        statement = "SELECT max(originator_version) FROM stored_events WHERE originator_id = ?"
        return int(self._select_rows(statement, team_id)[0][0] or 0)

    def get_last_keyed_position(self, team_id: str) -> int:
        """Return the highest position that the team's lookup keys refer to, or 0."""
        statement = "SELECT max(position) FROM keys WHERE team = ?"
        return int(self._select_rows(statement, team_id)[0][0] or 0)

    def purge_team(self, team_id: str) -> None:
        """Delete the team's events and lookup keys."""
        with self._translate_corruption():
            self.backend.purge_team(team_id)

    def _decode_row(
        self, team_id: str, position: int, row: codec.EncodedRow | None, previous_hash: str
    ) -> EventRecord:
        try:
            if not row or row[0] != position:
                raise codec.DamagedEventError("it is missing")
            return codec.decode_record(row, previous_hash)
        except codec.DamagedEventError as error:
            raise self.create_damage_error(error, team_id, position) from None
        except codec.UnsupportedEventError as error:
            raise self._create_too_new_error(f"holds {error} at position {position}") from None

    def _read_row(self, team_id: str, position: int) -> codec.EncodedRow | None:
        rows = self._read_page(team_id, "= ?", [position], first_position=position)
        return rows[0] if rows else None

    def _read_page(
        self, team_id: str, condition: str, parameters: list[int], first_position: int
    ) -> list[codec.EncodedRow]:
        """`first_position` is the position to report if the database is corrupt."""
        try:
            return self.backend.read_page(team_id, condition, parameters)
        except CorruptDatabaseError as error:
            raise self.create_damage_error(error, team_id, first_position) from None

    def _select_rows(self, statement: str, *parameters: object) -> Sequence[Any]:
        try:
            return self.backend.select(statement, *parameters)
        except CorruptDatabaseError as error:
            raise self.create_damage_error(error) from None

    @contextmanager
    def _translate_corruption(self) -> Iterator[None]:
        try:
            yield
        except CorruptDatabaseError as error:
            raise self.create_damage_error(error) from None

    def create_damage_error(
        self, cause: object, team_id: str | None = None, position: int | None = None
    ) -> StorageError:
        """Return a `log_damaged` error, which names `team_id` and `position` if they are known."""
        location = f" at position {position} of team {team_id}" if position else ""
        return StorageError(
            reason="log_damaged",
            message=f"The log {self.name} is damaged{location}: {cause}. It was left untouched.",
            action=(
                "Restore a backup, or copy the intact events to a new log: "
                "teamlog rebuild --salvage"
            ),
            position=position,
            log=self.name,
        )

    def _create_too_new_error(self, finding: str) -> StorageError:
        return StorageError(
            reason="log_too_new",
            message=f"The log {self.name} {finding}, from a newer teamlog. It was left untouched.",
            action="Upgrade teamlog.",
            log=self.name,
        )
