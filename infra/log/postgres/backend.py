"""The log's tables in one PostgreSQL schema."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors

from teamlog.infra.log import codec
from teamlog.infra.log.backend import MAX_PAGE_BYTES, MAX_PAGE_EVENTS, KeyRow, StoredEventRow
from teamlog.infra.log.postgres.connections import Connection, get_commit_channel, summarize_error
from teamlog.infra.log.postgres.session import OutcomePendingError, Session
from teamlog.infra.postgres_url import PostgresUrl
from teamlog.infra.storage_errors import (
    CorruptDatabaseError,
    VersionConflictError,
    create_storage_error,
)

_PURGE_TIMEOUT_S = 3600
_CONFLICT_ERRORS = (errors.UniqueViolation, errors.LockNotAvailable, errors.DeadlockDetected)

# One statement, so one round trip and one commit. The primary key rejects a writer that is behind.
# `follows` rejects one that is ahead, because the team was purged or the database was restored.
_APPEND_SQL = """
WITH follows AS (
    SELECT pg_advisory_xact_lock_shared('keys'::regclass::integer, 0)
    WHERE %(after)s::bigint = 0 OR EXISTS (
        SELECT FROM stored_events WHERE originator_id = %(team)s AND originator_version = %(after)s
    )
), events AS (
    INSERT INTO stored_events SELECT %(team)s, %(after)s + number, topic, state
    FROM follows, unnest(%(topics)b::text[], %(states)b::bytea[])
        WITH ORDINALITY AS given (topic, state, number)
), keyed AS (
    INSERT INTO keys SELECT %(team)s, key, position
    FROM follows, unnest(%(keys)b::text[], %(positions)b::bigint[]) AS given (key, position)
)
SELECT pg_notify(%(channel)s, %(payload)s) FROM follows
"""
# Every append takes this lock in shared mode. If the exclusive holder stalls or is disconnected,
# the idle timeout ends its session.
_ACQUIRE_WRITE_LOCK_SQL = """
SELECT pg_advisory_lock('keys'::regclass::integer, 0),
    set_config('idle_session_timeout', '250ms', false)
"""
_RELEASE_WRITE_LOCK_SQL = (
    "SELECT pg_advisory_unlock_all(), set_config('idle_session_timeout', '0', false)"
)
_PAGE_SQL_TEMPLATE = f"""
SELECT originator_version, coalesce(topic, ''), coalesce(state, '') FROM (
    SELECT *, sum(octet_length(state)) OVER (
        ORDER BY originator_version ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ) AS bytes_before
    FROM stored_events WHERE originator_id = ? AND originator_version {{}}
    ORDER BY originator_version LIMIT {MAX_PAGE_EVENTS}
) page WHERE coalesce(bytes_before, 0) <= {MAX_PAGE_BYTES} ORDER BY originator_version
"""
_PURGE_SQL = """
WITH events AS (DELETE FROM stored_events WHERE originator_id = %(team)s),
    keyed AS (DELETE FROM keys WHERE team = %(team)s)
SELECT pg_notify(%(channel)s, '0 ' || %(team)s)
"""
_VACUUM_SQL = "VACUUM (SKIP_LOCKED, TRUNCATE false) stored_events, keys"


class PostgresBackend:
    """Implements `LogBackend` on the schema that `url` names."""

    def __init__(self, url: str) -> None:
        self._address = PostgresUrl(url)
        self._session = Session(url)
        self.name = str(self._address)
        self._last_appended: StoredEventRow | None = None  # in the open transaction

    def read_format_version(self) -> int:
        has_tables = self.select("SELECT to_regclass('log_format') IS NOT NULL")[0][0]
        return self.select("SELECT format FROM log_format")[0][0] if has_tables else 0

    def create_tables(self, format_version: int) -> None:
        from teamlog.infra.log.postgres.recorder import LogRecorder  # slow to import

        recorder = LogRecorder(self._address.schema)
        with self.atomic():
            self._session.run(lambda connection: recorder.create_tables(connection, format_version))

    def close(self) -> None:
        self._session.close()

    def select(self, statement: str, *parameters: object) -> list[Any]:
        statement = statement.replace("?", "%s")
        values = [_replace_nul(value) if isinstance(value, str) else value for value in parameters]
        try:
            return self._session.run(
                lambda connection: connection.execute(statement, values, binary=True).fetchall()
            )
        except psycopg.Error as error:
            raise self._convert_error(error) from None

    def read_page(
        self, team_id: str, condition: str, positions: Sequence[int]
    ) -> list[codec.EncodedRow]:
        return self.select(_PAGE_SQL_TEMPLATE.format(condition), team_id, *positions)

    def append(self, events: Sequence[StoredEventRow], keys: Sequence[KeyRow]) -> None:
        """Store `events` and `keys`. An attempt that is not acknowledged is sent again.

        The primary key admits at most one attempt, and blocks the second while the first is still
        committing. The stored hash then shows whether this writer or another took the position.
        """
        last_event = events[-1]
        unacknowledged_count = 0
        values = {
            "team": last_event.originator_id,
            "after": events[0].originator_version - 1,
            "topics": [event.topic for event in events],
            "states": [event.state for event in events],
            "keys": [_replace_nul(key) for _, key, _ in keys],
            "positions": [position for _, _, position in keys],
            "channel": get_commit_channel(self._address),
            "payload": f"{last_event.originator_version} {last_event.originator_id}",
        }

        def try_append(connection: Connection) -> bool:
            nonlocal unacknowledged_count
            unacknowledged_count += 1
            try:
                return bool(connection.execute(_APPEND_SQL, values).rowcount)
            except psycopg.Error as error:
                if error.diag.severity_nonlocalized == "ERROR":  # this attempt was rolled back
                    unacknowledged_count -= 1
                if not unacknowledged_count or not isinstance(error, _CONFLICT_ERRORS):
                    raise
                # The conflict may be with an earlier attempt of this append.
                if not isinstance(error, errors.UniqueViolation):
                    raise OutcomePendingError("an earlier attempt is still committing") from None
                return _is_stored(connection, last_event)

        try:
            if not self._session.run(try_append):
                raise VersionConflictError
        except _CONFLICT_ERRORS:
            raise VersionConflictError from None
        except psycopg.Error as error:
            maybe_stored = bool(unacknowledged_count) and not self._session.in_transaction
            raise self._convert_error(error, maybe_stored=maybe_stored) from None
        self._last_appended = last_event

    def set_write_lock(self, is_held: bool) -> None:
        statement = _ACQUIRE_WRITE_LOCK_SQL if is_held else _RELEASE_WRITE_LOCK_SQL
        with suppress(psycopg.Error):
            self._session.run(lambda connection: connection.execute(statement))

    def checkpoint_wal(self) -> bool:
        """Do nothing: the server schedules its own checkpoints."""
        return True

    @contextmanager
    def atomic(self) -> Iterator[None]:
        # The transaction holds this lock, so a session that acquires it knows that it has ended.
        lock_statement = f"SELECT pg_advisory_xact_lock({int.from_bytes(os.urandom(7))})"
        session = self._session
        self._last_appended = None
        try:
            session.run(
                lambda connection: connection.execute(f"BEGIN; {lock_statement}", prepare=False)
            )
            session.in_transaction = True
            yield
        except BaseException as error:
            session.in_transaction = False
            session.close()  # rolls back without waiting for the server
            if isinstance(error, psycopg.Error):
                raise self._convert_error(error) from None
            raise
        self._commit_transaction(lock_statement)

    def _commit_transaction(self, lock_statement: str) -> None:
        """Commit. If that fails, wait for the transaction's lock and check whether it committed."""

        def commit(connection: Connection) -> None:
            # COMMIT of a failed transaction rolls it back, and libpq reports no error.
            if connection.execute("COMMIT").statusmessage != "COMMIT":
                raise errors.InFailedSqlTransaction("the transaction was rolled back")

        def was_committed(connection: Connection) -> bool:
            try:
                connection.execute(lock_statement)
            except errors.LockNotAvailable:
                raise OutcomePendingError("it is still committing") from None
            return self._last_appended is not None and _is_stored(connection, self._last_appended)

        commit_error: Exception
        try:
            self._session.run(commit)
            return
        except _CONFLICT_ERRORS:
            commit_error = VersionConflictError()
        except psycopg.Error as error:
            commit_error = self._convert_error(error)
        finally:
            self._session.in_transaction = False
        try:
            is_committed = self._session.run(was_committed)
        except psycopg.Error as error:
            raise self._convert_error(error, maybe_stored=True) from None
        if not is_committed:
            raise commit_error

    def purge_team(self, team_id: str) -> None:
        """Delete the team's rows and vacuum: autovacuum is all but off on eventsourcing's table."""
        values = {"team": team_id, "channel": get_commit_channel(self._address)}
        try:
            self._session.run(
                lambda connection: connection.execute(_PURGE_SQL, values),
                response_timeout_s=_PURGE_TIMEOUT_S,
            )
            self._session.run(
                lambda connection: connection.execute(_VACUUM_SQL),
                response_timeout_s=_PURGE_TIMEOUT_S,
            )
        except psycopg.Error as error:
            raise self._convert_error(error, maybe_stored=True) from None

    def _convert_error(self, error: psycopg.Error, maybe_stored: bool = False) -> Exception:
        if isinstance(error, errors.DataCorrupted | errors.IndexCorrupted):
            return CorruptDatabaseError(summarize_error(error))
        return create_storage_error(
            self.name,
            cause=summarize_error(error),
            action="Check the database, the network and the URL in TEAMLOG_STORE, then try again.",
            maybe_stored=maybe_stored,
        )


def _is_stored(connection: Connection, event: StoredEventRow) -> bool:
    """Compare the hash at the end of `event`, which also covers all earlier events."""
    cursor = connection.execute(
        "SELECT FROM stored_events WHERE originator_id = %s AND originator_version = %s "
        "AND substring(state FROM octet_length(state) - 65 FOR 64) = %s",
        [event.originator_id, event.originator_version, codec.extract_hash(event.state).encode()],
    )
    return bool(cursor.rowcount)


def _replace_nul(value: str) -> str:
    """PostgreSQL's `text` cannot hold a NUL character, but an id from a caller can."""
    return value.replace("\0", "\ufffd")
