"""One connection that is reopened as needed, and never blocks its caller for long."""

import select
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from threading import Lock, Thread
from typing import TypeVar

import psycopg

from teamlog.infra.log.postgres.connections import (
    RESPONSE_TIMEOUT_S,
    Connection,
    ResponseTimeoutError,
    get_connect_timeout_s,
    open_connection,
)
from teamlog.infra.postgres_url import PostgresUrl

T = TypeVar("T")

_CALL_TIMEOUT_S = 2
_MIN_RETRY_WINDOW_S = 0.7  # for a call whose connection fails shortly before its deadline
_RETRY_INTERVAL_S = 0.1
_OUTAGE_DURATION_S = 5  # an outage is assumed for this long after the last failed call
_OUTAGE_CONNECT_TIMEOUT_S = 0.1


class OutcomePendingError(psycopg.OperationalError):
    """An earlier attempt is still in progress. `Session.run` retries until its deadline."""


class _Connector:
    """Connects in a thread, because libpq's timeout is per address and excludes DNS lookups.

    During an outage a call waits only briefly, and a later call takes the attempt's result.
    """

    def __init__(self, url: str) -> None:
        self._address = PostgresUrl(url)
        self._lock = Lock()
        self._attempt: Future[Connection] | None = None
        self._outage_end_time = 0.0

    @property
    def in_outage(self) -> bool:
        return time.monotonic() < self._outage_end_time

    def record_outage(self) -> None:
        self._outage_end_time = time.monotonic() + _OUTAGE_DURATION_S

    def connect(self, deadline: float) -> Connection:
        """Return a new connection, or raise `ResponseTimeoutError` at the monotonic `deadline`.

        A `connect_timeout` in the URL that exceeds the default extends `deadline`.
        """
        deadline += max(get_connect_timeout_s(self._address) - _CALL_TIMEOUT_S, 0)
        with self._lock:
            attempt = self._attempt
            outage_timeout_s = 0.0
            if not attempt or (attempt.done() and attempt.exception()):
                attempt = Future()
                self._attempt = attempt
                Thread(target=self._run_attempt, args=[attempt], daemon=True).start()
                outage_timeout_s = _OUTAGE_CONNECT_TIMEOUT_S
            timeout_s = outage_timeout_s if self.in_outage else deadline - time.monotonic()
            if not wait([attempt], timeout_s).done:
                raise ResponseTimeoutError
            self._attempt = None
            connection = attempt.result()
            self._outage_end_time = 0
            return connection

    def _run_attempt(self, attempt: Future[Connection]) -> None:
        try:
            attempt.set_result(open_connection(self._address))
        except Exception as error:
            attempt.set_exception(error)


# One for each URL, so that a process detects an outage once, however often it opens the log.
_get_connector = cache(_Connector)


class Session:
    """Runs operations on one connection, and reconnects and retries if that connection fails."""

    def __init__(self, url: str) -> None:
        self._connector = _get_connector(url)
        self._connection: Connection | None = None
        self.in_transaction = False  # if so, an operation cannot be retried on a new connection
        # After a transaction loses its connection, a call before this time counts as its retry.
        self._recovery_deadline = 0.0

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def run(
        self, operation: Callable[[Connection], T], response_timeout_s: float = RESPONSE_TIMEOUT_S
    ) -> T:
        """Return `operation(connection)`, or raise `psycopg.Error`.

        If the connection fails, `operation` runs again on a new one, so it must be idempotent.
        """
        is_retry = not self._connection and time.monotonic() < self._recovery_deadline
        deadline = self._recovery_deadline if is_retry else time.monotonic() + _CALL_TIMEOUT_S
        if not self.in_transaction and self._connection and _is_closed_by_server(self._connection):
            self.close()
            is_retry = True  # the server may be restarting, so keep trying to connect
        while True:
            if not self._connection and self.in_transaction:
                raise psycopg.OperationalError("the connection was lost")
            connection = None
            try:
                connection = self._connection or self._connector.connect(deadline)
                self._connection = connection
                connection.response_timeout_s = response_timeout_s
                if is_retry:
                    remaining_s = max(deadline - time.monotonic(), _MIN_RETRY_WINDOW_S)
                    connection.response_timeout_s = min(response_timeout_s, remaining_s)
                return operation(connection)
            except psycopg.Error as error:
                is_retryable = isinstance(error, ResponseTimeoutError | OutcomePendingError)
                if connection and not connection.closed and not is_retryable:
                    raise  # the statement failed, not the connection
                self.close()
                if self.in_transaction:
                    self._recovery_deadline = time.monotonic() + _MIN_RETRY_WINDOW_S
                    raise
                if connection and not is_retry:  # the first failure of a connection: retry at once
                    deadline = max(deadline, time.monotonic() + _MIN_RETRY_WINDOW_S)
                    is_retry = True
                    continue
                is_out_of_time = time.monotonic() > deadline - _RETRY_INTERVAL_S
                if not is_retry or self._connector.in_outage or is_out_of_time:
                    self._connector.record_outage()
                    raise
                time.sleep(_RETRY_INTERVAL_S)


def _is_closed_by_server(connection: Connection) -> bool:
    """Return whether an idle connection is readable: only a shutdown notice arrives unrequested.

    Detecting that before a write is sent avoids a write whose outcome is unknown.
    """
    poll = select.poll()
    poll.register(connection.pgconn.socket, select.POLLIN)
    return bool(poll.poll(0))
