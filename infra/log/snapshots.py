"""The projections file: each team's snapshots, and the rows of its history index.

The file is disposable. An error in it costs only time, because the log is then folded again.
"""

import os
import pickle
import sqlite3
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple

from teamlog import domain, projections
from teamlog.domain.state.teams import Team
from teamlog.infra.log.sqlite.connection import Database

# One snapshot is retained in each interval. A replay folds from the nearest earlier one.
RETENTION_INTERVAL_EVENTS = 5000

IndexRow = tuple[int, str, int, int, bytes]  # bucket, subject, first position, checksum, entries
BucketRow = tuple[int, int, bytes, bytes]  # first position, checksum, subject, entries


class InvalidSnapshotError(Exception):
    """The projections are damaged, stale or from another release, and must be rebuilt."""


class Snapshot(NamedTuple):
    """A team's state at the position `team.version`."""

    team: Team
    head_hash: str  # the hash of the event at that position
    checksums: "array[int]"  # one for each bucket of the history index


def _hash_source() -> bytes:
    """Identify the code that writes a snapshot: the state, the reducers and the index."""
    digest = sha256()
    for package_path in (*domain.__path__, *projections.__path__, os.path.dirname(__file__)):
        for directory, _, names in sorted(os.walk(package_path)):
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(f"{directory}/{name}", "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.digest()


# Read on import: later, an upgrade may have replaced the files that this process runs.
_SOURCE_HASH = _hash_source()


class SnapshotStore:
    """A projections file. With a `path` of None, it is private and temporary."""

    def __init__(self, path: str | None, writable: bool) -> None:
        self._path = path
        self.writable = writable
        try:
            self._open_database()
        except sqlite3.Error:
            self.reset()

    def _open_database(self) -> None:
        self._database = Database(self._path, writable=self.writable, durable=False)
        if self.writable:
            from teamlog.infra.log.sqlite.recorders import SnapshotRecorder

            self._recorder = SnapshotRecorder(self._database)
            self._recorder.create_table()

    def close(self) -> None:
        self._database.close()

    def reset(self, replacement_path: str | None = None) -> None:
        """Replace the file by an empty one, or by the file at `replacement_path`.

        A read-only store must not change the file, so it switches to a temporary one, as does a
        writable store that fails to replace it.
        """
        self.close()
        if self.writable and self._path:
            with suppress(sqlite3.Error, OSError):
                for suffix in ("-wal", "-shm", ""):
                    with suppress(FileNotFoundError):
                        os.unlink(self._path + suffix)
                if replacement_path:
                    os.replace(replacement_path, self._path)
                self._open_database()
                return
        self._path = None
        self.writable = True
        self._open_database()

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Make all saves in the block one transaction."""
        with _translate_sqlite_errors(), self._recorder.datastore.transaction(commit=True):
            yield

    def load(self, team_id: str, max_version: int | None = None) -> Snapshot | None:
        """Return the newest snapshot whose version is at most `max_version`, if there is one.

        Raises `InvalidSnapshotError` if it is damaged, or was written by other source code.
        """
        with _translate_sqlite_errors():
            rows = self._database.select(
                "SELECT originator_version, topic, state FROM snapshots WHERE originator_id = ? "
                "AND originator_version <= ? ORDER BY originator_version DESC LIMIT 1",
                team_id,
                sys.maxsize if max_version is None else max_version,
            )
        if not rows:
            return None
        version, state_hash, state = rows[0]
        if state_hash != _hash_state(state):
            raise InvalidSnapshotError
        snapshot = Snapshot._make(pickle.loads(state))
        if snapshot.team.id != team_id or snapshot.team.version != version:
            raise InvalidSnapshotError
        return snapshot

    def save(self, snapshot: Snapshot, rows: Sequence[IndexRow]) -> bool:
        """Store `snapshot` and its index rows. Return False if that fails.

        It replaces the earlier snapshots of the same retention interval.
        """
        team = snapshot.team
        state = pickle.dumps(tuple(snapshot))
        try:
            self._recorder.save_snapshot(
                team_id=team.id,
                version=team.version,
                state_hash=_hash_state(state),
                state=state,
                delete_from_version=team.version - team.version % RETENTION_INTERVAL_EVENTS,
                index_rows=rows,
            )
        except sqlite3.Error:
            return False
        return True

    def read_bucket(
        self, team_id: str, bucket: int, after: int, max_version: int
    ) -> Sequence[BucketRow]:
        """Return the rows of `bucket` up to `max_version`, oldest first.

        They start at the last snapshot that is known to end before the position `after`.
        """
        from_bucket = "FROM history WHERE team = ?1 AND bucket = ?2"
        containing_start = f"SELECT max(first) {from_bucket} AND first <= ?3"
        preceding_start = f"SELECT max(first) {from_bucket} AND first < ({containing_start})"
        with _translate_sqlite_errors():
            return self._database.select(
                "SELECT CAST(first AS INTEGER), CAST(ifnull(checksum, 0) AS INTEGER), "
                f"CAST(subject AS BLOB), CAST(ifnull(entries, '') AS BLOB) {from_bucket} "
                f"AND first BETWEEN ifnull(({preceding_start}), 0) AND ?4 ORDER BY first, subject",
                team_id,
                bucket,
                after,
                max_version,
            )


@contextmanager
def _translate_sqlite_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise InvalidSnapshotError from error


def _hash_state(state: object) -> str:
    """Hash a pickled snapshot together with the source code. A damaged row may hold any type."""
    return sha256(_SOURCE_HASH + state).hexdigest() if isinstance(state, bytes) else ""
