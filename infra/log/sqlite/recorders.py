"""Creates and writes SQLite's tables, through eventsourcing's recorders."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from eventsourcing.persistence import PersistenceError, StoredEvent
from eventsourcing.sqlite import (
    SQLiteAggregateRecorder,
    SQLiteApplicationRecorder,
    SQLiteConnection,
    SQLiteCursor,
    SQLiteDatastore,
)

from teamlog.infra.log.sqlite.connection import Database

_ROWS_PER_INSERT = 100

_Rows = Sequence[Sequence[object]]


class _Datastore(SQLiteDatastore):
    """Uses the connection of `database`: pooled connections cache only one prepared statement."""

    def __init__(self, database: Database) -> None:
        super().__init__("", originator_id_type="text")
        self._database = database
        self._transaction_cursor: SQLiteCursor | None = None

    @contextmanager
    def transaction(self, *, commit: bool) -> Iterator[SQLiteCursor]:
        """A nested transaction joins the outer one. Raises `sqlite3.Error`, as a read does."""
        if self._transaction_cursor:
            yield self._transaction_cursor
            return
        connection = SQLiteConnection(self._database.connection, max_age=None)
        try:
            with connection.transaction(commit=commit) as cursor:
                self._transaction_cursor = cursor
                yield cursor
        except PersistenceError as error:
            self._database.connection.rollback()  # a failed commit may leave the transaction open
            raise error.__cause__ or sqlite3.Error(error) from None
        finally:
            self._transaction_cursor = None


def _insert_rows(cursor: SQLiteCursor, insert_clause: str, rows: _Rows) -> None:
    """Insert many rows per statement, because executing one costs as much as storing a row."""
    if not rows:
        return
    row_placeholders = f"({','.join('?' * len(rows[0]))})"
    batched_count = len(rows) - len(rows) % _ROWS_PER_INSERT
    for start in range(0, batched_count, _ROWS_PER_INSERT):
        batch_placeholders = ",".join([row_placeholders] * _ROWS_PER_INSERT)
        values = list(chain.from_iterable(rows[start : start + _ROWS_PER_INSERT]))
        cursor.execute(f"{insert_clause} VALUES {batch_placeholders}", values)
    cursor.executemany(f"{insert_clause} VALUES {row_placeholders}", rows[batched_count:])


class LogRecorder(SQLiteApplicationRecorder):
    """Writes events and, in the same transaction, the keys that make commands idempotent."""

    def __init__(self, database: Database) -> None:
        super().__init__(_Datastore(database))
        self.create_table_statements += [
            "CREATE TABLE IF NOT EXISTS keys (team TEXT, key TEXT, position INTEGER, "
            "PRIMARY KEY (team, key)) WITHOUT ROWID",
        ]

    def create_tables(self, format_version: int) -> None:
        self.create_table_statements.append(f"PRAGMA user_version = {format_version}")
        self.create_table()

    def append(self, events: _Rows, keys: _Rows) -> None:
        with self.datastore.transaction(commit=True) as cursor:
            _insert_rows(cursor, "INSERT INTO stored_events", events)
            _insert_rows(cursor, "INSERT INTO keys", keys)

    def purge_team(self, team_id: str) -> None:
        with self.datastore.transaction(commit=True) as cursor:
            cursor.execute("DELETE FROM stored_events WHERE originator_id = ?", [team_id])
            cursor.execute("DELETE FROM keys WHERE team = ?", [team_id])


class SnapshotRecorder(SQLiteAggregateRecorder):
    """Writes snapshots and the rows of the history index."""

    def __init__(self, database: Database) -> None:
        super().__init__(_Datastore(database), "snapshots")
        self.create_table_statements += [
            "CREATE TABLE IF NOT EXISTS history (team TEXT, bucket INTEGER, subject TEXT, "
            "first INTEGER, checksum INTEGER, entries BLOB, "
            "PRIMARY KEY (team, bucket, first, subject)) WITHOUT ROWID",
        ]

    def save_snapshot(
        self,
        *,
        team_id: str,
        version: int,
        state_hash: str,
        state: bytes,
        delete_from_version: int,
        index_rows: _Rows,
    ) -> None:
        """Replace the team's snapshots from `delete_from_version` on, in one transaction."""
        snapshot = StoredEvent(
            originator_id=team_id, originator_version=version, topic=state_hash, state=state
        )
        with self.datastore.transaction(commit=True) as cursor:
            cursor.execute(
                "DELETE FROM snapshots WHERE originator_id = ? AND originator_version >= ?",
                [team_id, delete_from_version],
            )
            self._insert_events(cursor, [snapshot])
            history_rows = [(team_id, *row) for row in index_rows]
            _insert_rows(cursor, "INSERT OR REPLACE INTO history", history_rows)
