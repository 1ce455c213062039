"""The log's tables in one SQLite file."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from teamlog.infra.log.backend import MAX_PAGE_BYTES, MAX_PAGE_EVENTS, KeyRow, StoredEventRow
from teamlog.infra.log.codec import EncodedRow
from teamlog.infra.log.sqlite.connection import Database
from teamlog.infra.storage_errors import (
    CorruptDatabaseError,
    VersionConflictError,
    create_storage_error,
)

if TYPE_CHECKING:
    from teamlog.infra.log.sqlite.recorders import LogRecorder


class SqliteBackend:
    """Implements `LogBackend` on the file at `path`."""

    def __init__(self, path: str, writable: bool) -> None:
        self.name = path
        self._can_open = writable or os.path.exists(path)
        self.database = Database(path, writable=writable, durable=True)

    @cached_property
    def _recorder(self) -> "LogRecorder":
        from teamlog.infra.log.sqlite.recorders import LogRecorder  # slow to import

        return LogRecorder(self.database)

    def read_format_version(self) -> int:
        return self.select("PRAGMA user_version")[0][0] if self._can_open else 0

    def create_tables(self, format_version: int) -> None:
        with self._translate_errors():
            self._recorder.create_tables(format_version)

    def close(self) -> None:
        self.database.close()

    def select(self, statement: str, *parameters: object) -> Sequence[Any]:
        try:
            return self.database.select(statement, *parameters)
        except sqlite3.Error as error:
            raise self._convert_error(error) from None

    def read_page(self, team_id: str, condition: str, positions: Sequence[int]) -> list[EncodedRow]:
        rows: list[EncodedRow] = []
        remaining_bytes = MAX_PAGE_BYTES
        statement = (
            "SELECT originator_version, CAST(ifnull(topic, '') AS BLOB), "
            "CAST(ifnull(state, '') AS BLOB) FROM stored_events "
            f"WHERE originator_id = ? AND originator_version {condition} "
            f"ORDER BY originator_version LIMIT {MAX_PAGE_EVENTS}"
        )
        try:
            with closing(self.database.open_cursor(statement, team_id, *positions)) as cursor:
                for position, wire_name, encoded in cursor:
                    rows.append((position, wire_name.decode(errors="replace"), encoded))
                    remaining_bytes -= len(encoded)
                    if remaining_bytes < 0:
                        break
        except sqlite3.Error as error:
            # After a partial page, the next page hits the error, and reports a closer position.
            if not rows:
                raise self._convert_error(error) from None
        return rows

    def append(self, events: Sequence[StoredEventRow], keys: Sequence[KeyRow]) -> None:
        try:
            self._recorder.append(events, keys)
        except sqlite3.Error as error:
            raise self._convert_error(error) from None

    @contextmanager
    def atomic(self) -> Iterator[None]:
        with self._translate_errors(), self._recorder.datastore.transaction(commit=True):
            yield

    def set_write_lock(self, is_held: bool) -> None:
        """Do nothing: only one coordinator writes to a file."""

    def checkpoint_wal(self) -> bool:
        try:
            return self.database.checkpoint_wal()
        except sqlite3.Error:
            return False  # the WAL still has every event

    def purge_team(self, team_id: str) -> None:
        """Delete the team's rows, and leave none of their content in the file or the WAL."""
        with self._translate_errors():
            self.database.execute_statements("PRAGMA secure_delete = ON")
            self._recorder.purge_team(team_id)
            self.database.execute_statements("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: sqlite3.Error) -> Exception:
        if isinstance(error, sqlite3.OperationalError):
            action = "Check the disk's free space and the file's permissions, then try again."
            return create_storage_error(self.name, cause=error, action=action)
        if isinstance(error, sqlite3.IntegrityError):
            return VersionConflictError()
        return CorruptDatabaseError(error)
