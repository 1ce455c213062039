"""Connections with timeouts on both ends: the client's on the server, and the server's on it."""

import os
import socket
import struct
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg import waiting
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict, timeout_from_conninfo

from teamlog.infra.postgres_url import PostgresUrl

T = TypeVar("T")

# The client abandons a statement after this long without network activity.
RESPONSE_TIMEOUT_S = 1.5
# The server ends an unresponsive session after this long, and releases its locks.
SESSION_TIMEOUT_S = 4

_CONNECT_TIMEOUT_S = 2
_POLL_INTERVAL_S = 0.1
_BACKEND_PID_SQL = "SELECT pg_backend_pid()"
# Settings are applied by a statement, because PgBouncer rejects the startup parameter `options`.
_CONFIGURE_SQL = (
    "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS s (name, value)"
)
_SESSION_SETTINGS = {
    "synchronous_commit": "on",
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    # Less than RESPONSE_TIMEOUT_S, so that waiting for another writer is not seen as an outage.
    "lock_timeout": "1s",
    "idle_in_transaction_session_timeout": f"{SESSION_TIMEOUT_S}s",
    "tcp_user_timeout": f"{SESSION_TIMEOUT_S}s",
    "tcp_keepalives_idle": str(SESSION_TIMEOUT_S - 2),
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": "2",
    # A plan that was prepared while the tables were small is kept as they grow.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}


class ResponseTimeoutError(psycopg.OperationalError):
    """The server did not respond in time."""

    def __str__(self) -> str:
        return "it does not answer"


def _build_connect_arguments(address: PostgresUrl) -> dict[str, Any]:
    """The URL's parameters override the defaults before them, but not the values after them."""
    url_parameters = conninfo_to_dict(address.libpq_url)
    return {
        "application_name": "teamlog",
        "keepalives_idle": 1,
        "keepalives_interval": 1,
        "keepalives_count": 2,
        "connect_timeout": _CONNECT_TIMEOUT_S,
        **url_parameters,
        **address.passwords,
        "client_encoding": "UTF8",
        "autocommit": True,
        "prepare_threshold": 1,
    }


def get_connect_timeout_s(address: PostgresUrl) -> int:
    """Raises `psycopg.ProgrammingError` if the URL's `connect_timeout` is not a number."""
    return timeout_from_conninfo(_build_connect_arguments(address))


def open_connection(address: PostgresUrl) -> "Connection":
    """Connect in autocommit mode, check that the session is not shared, and configure it."""
    connection = Connection.connect(**_build_connect_arguments(address))
    try:
        _require_own_session(connection, address)
        connection.execute(_CONFIGURE_SQL, _list_session_settings(address, overrides={}))
    except BaseException:
        connection.close()
        raise
    return connection


async def open_async_connection(
    address: PostgresUrl, overrides: dict[str, str]
) -> "AsyncConnection":
    """`overrides` are session settings. Call `open_connection` first: it checks the pooler."""
    connection = await AsyncConnection.connect(**_build_connect_arguments(address))
    try:
        await connection.execute(_CONFIGURE_SQL, _list_session_settings(address, overrides))
    except BaseException:
        await connection.close()
        raise
    return connection


def _list_session_settings(address: PostgresUrl, overrides: dict[str, str]) -> list[list[str]]:
    """Return the parameters of `_CONFIGURE_SQL`: the names, and the values."""
    settings = {**_SESSION_SETTINGS, "search_path": address.schema, **overrides}
    return [list(settings), list(settings.values())]


def _require_own_session(connection: "Connection", address: PostgresUrl) -> None:
    """Reject a pooler that shares backends, and so `search_path` and locks, between clients.

    A pooler reports a pid of its own at startup. In session mode, a second client never gets the
    first one's backend. In transaction mode it does, unless the backend of the first one changes.
    """
    backend_pid = connection.execute(_BACKEND_PID_SQL, prepare=False).fetchone()
    if backend_pid == (connection.info.backend_pid,):
        return
    with Connection.connect(**_build_connect_arguments(address)) as second_connection:
        second_connection.execute("BEGIN", prepare=False)  # holds its backend during the queries
        second_backend_pid = second_connection.execute(_BACKEND_PID_SQL, prepare=False).fetchone()
        later_backend_pid = connection.execute(_BACKEND_PID_SQL, prepare=False).fetchone()
    if second_backend_pid == backend_pid or later_backend_pid != backend_pid:
        raise psycopg.OperationalError("its connection pooler is not in session mode")


def get_commit_channel(address: PostgresUrl) -> str:
    """Return the channel that each commit notifies, with the payload `VERSION TEAM_ID`."""
    return f"teamlog_{address.schema}"


def summarize_error(error: Exception) -> str:
    """Return the first line of the message without its final period, or else the class name."""
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


class Connection(psycopg.Connection[Any]):
    """Raises `ResponseTimeoutError` after `response_timeout_s` without network activity."""

    response_timeout_s = RESPONSE_TIMEOUT_S

    def wait(self, gen: PQGen[T], *_: Any, **__: Any) -> T:
        operation = _add_response_timeout(self, gen, self.response_timeout_s)
        return waiting.wait(operation, self.pgconn.socket, _POLL_INTERVAL_S)


class AsyncConnection(psycopg.AsyncConnection[Any]):
    """Raises `ResponseTimeoutError` after `RESPONSE_TIMEOUT_S` without network activity."""

    async def wait(self, gen: PQGen[T], *_: Any, **__: Any) -> T:
        """On cancellation, psycopg's implementation would wait for the server for up to 10 s."""
        operation = _add_response_timeout(self, gen, RESPONSE_TIMEOUT_S)
        return await waiting.wait_async(operation, self.pgconn.socket, _POLL_INTERVAL_S)


def _add_response_timeout(
    connection: Connection | AsyncConnection, operation: PQGen[T], timeout_s: float
) -> PQGen[T]:
    """Wrap psycopg's generator `operation`, so that it raises `ResponseTimeoutError`.

    The timeout counts consecutive empty polls, not elapsed time, so neither a long transfer nor
    a suspension of this process triggers it.
    """
    try:
        awaited_events = next(operation)
        while True:
            empty_poll_count = 0
            while not (ready_events := (yield awaited_events)):
                empty_poll_count += 1
                if empty_poll_count >= round(timeout_s / _POLL_INTERVAL_S):
                    _discard_unsent_on_close(connection)
                    raise ResponseTimeoutError
            awaited_events = operation.send(ready_events)
    except StopIteration as stop:
        result: T = stop.value
        return result


def _discard_unsent_on_close(connection: Connection | AsyncConnection) -> None:
    """Otherwise the kernel sends the data when a network partition ends, long after the timeout."""
    with suppress(OSError), socket.socket(fileno=os.dup(connection.pgconn.socket)) as duplicate:
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
