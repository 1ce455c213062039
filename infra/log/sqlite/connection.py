"""A connection to one SQLite file.

This module does not import eventsourcing, which is slow to import and which only writers need.
"""

import os
import sqlite3
from collections.abc import Sequence
from functools import cached_property
from typing import Any

_URI_ESCAPES = str.maketrans({character: f"%{ord(character):02X}" for character in "%?#"})
# Small, because a coordinator fills the cache permanently, and the OS caches the same pages.
_CACHE_KB = 512


class Database:
    """A SQLite database that is opened on first use."""

    def __init__(self, path: str | None, writable: bool, durable: bool) -> None:
        """With no `path`, it is private and temporary. If `durable`, each commit is synced."""
        self._path = path
        self._writable = writable
        self._durable = durable

    @cached_property
    def connection(self) -> sqlite3.Connection:
        uri = ""
        if self._path:
            uri = f"file:{self._path.translate(_URI_ESCAPES)}?mode={self._get_mode()}"
        connection = _open_connection(uri)
        if not self._writable and self._path and _lacks_space_for_wal_index(connection):
            connection.close()
            # With `readonly_shm`, SQLite keeps the WAL index in memory.
            return _open_connection(f"{uri}&readonly_shm=1")
        if self._writable:
            try:
                self._configure_writer(connection)
            except sqlite3.Error:
                connection.close()  # its lock would make readers wait forever for WAL recovery
                raise
        return connection

    def _configure_writer(self, connection: sqlite3.Connection) -> None:
        # EXTRA is FULL, and also syncs the deletion of a rollback journal.
        connection.execute(f"PRAGMA synchronous = {'EXTRA' if self._durable else 'OFF'}")
        # On macOS, a plain fsync does not flush the drive's cache.
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute(f"PRAGMA journal_mode = {self._choose_journal_mode()}")
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KB}")

    def _get_mode(self) -> str:
        if self._writable:
            return "rwc"
        # A read-only connection fails on the rollback journal that a crashed writer leaves.
        return "rw" if os.path.exists(f"{self._path}-journal") else "ro"

    def _choose_journal_mode(self) -> str:
        # This imports psutil, which a reader does not need.
        from teamlog.infra.log.sqlite import file_systems

        if self._path and file_systems.is_on_network_file_system(self._path):
            return "DELETE"
        return "WAL"

    def checkpoint_wal(self) -> bool:
        """Copy the WAL into the database file. Return False if a reader prevented part of that."""
        ((is_busy, frame_count, copied_count),) = self.select("PRAGMA wal_checkpoint(PASSIVE)")
        return not is_busy and frame_count == copied_count

    def close(self) -> None:
        if "connection" in vars(self):  # only if it was opened
            self.connection.close()

    def open_cursor(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        return self.connection.execute(statement, parameters)

    def select(self, statement: str, *parameters: object) -> Sequence[Any]:
        return self.connection.execute(statement, parameters).fetchall()

    def execute_statements(self, *statements: str) -> None:
        """Execute statements that cannot be part of a transaction."""
        for statement in statements:
            self.select(statement)


def _open_connection(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, check_same_thread=False, isolation_level=None)


def _lacks_space_for_wal_index(connection: sqlite3.Connection) -> bool:
    """The first reader of a closed database creates the WAL index, which a full disk prevents."""
    try:
        connection.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_IOERR_SHMSIZE
    return False
