"""Fakes of one host's `EventLog` and `SnapshotStore`."""

import pickle
from collections import defaultdict
from contextlib import suppress

from teamlog.infra.log.snapshots import Snapshot
from teamlog.infra.storage_errors import VersionConflictError, create_storage_error
from tests.simulation.database import TEAM_ID

_CALL_TIMEOUT_S = 2  # the longest that a call to an unreachable database blocks its process


class FakeEventLog:
    """A connection to the `FakeDatabase`. It injects crashes and faults into commits."""

    name = "of the simulator"

    def __init__(self, host):
        self.append_count = 0
        self._host = host
        self._database = host.environment.database
        self._has_timed_out = False

    def append(self, events, keys):
        host = self._host
        host.maybe_crash("before a commit")
        if self._connect().is_disk_full:
            raise self._create_error("the disk is full")
        if host.should_inject("late commit"):
            host.timeline.call_later(
                host.rng.uniform(0, 0.3), self._commit_late, list(events), keys
            )
            self._fail_with_unknown_outcome("a commit is delayed")
        self._database.append(events, keys, host)
        if host.should_inject("lost acknowledgement"):
            self._fail_with_unknown_outcome("an acknowledgement is lost")
        self.append_count += 1
        if host.should_inject("pause after a commit"):
            host.pause_coordinator()
        host.maybe_crash("after a commit")

    def set_write_lock(self, is_held):
        """Do nothing. Without the lock there are only more version conflicts."""

    def checkpoint_wal(self):
        return True

    def list_team_ids(self):
        return [TEAM_ID] if self._connect().records else []

    def get_last_position(self, team_id):
        return len(self._connect().records)

    def find_position(self, team_id, key):
        return self._connect().position_by_key.get(key)

    def get_hash(self, team_id, position):
        return self._connect().get_hash(position)

    def read_records(self, team_id, after=0, previous_hash=""):
        return iter(self._connect().records[after:])

    def read_records_at(self, team_id, positions):
        return (self.get_record(team_id, position) for position in positions)

    def get_record(self, team_id, position):
        return self._connect().records[position - 1]

    def close(self):
        pass

    def _connect(self):
        """Return the database, or raise `StorageError` if it is unreachable."""
        if not self._database.is_reachable_from(self._host):
            if self._host.runtime and not self._has_timed_out:
                self._host.coordinator.loop.stall(self._host.rng.uniform(0, _CALL_TIMEOUT_S))
            self._has_timed_out = True
            raise self._create_error("it does not answer")
        return self._database

    def _create_error(self, cause, maybe_stored=False):
        return create_storage_error(self.name, cause, "Try again.", maybe_stored)

    def _commit_late(self, events, keys):
        with suppress(VersionConflictError):
            if not self._database.is_down:
                self._database.append(events, keys, self._host, is_host_waiting=False)

    def _fail_with_unknown_outcome(self, cause):
        self._host.log(cause)
        if self._host.rng.random() < 0.5:
            self._host.environment.partition_host(self._host)
        raise self._create_error(cause, maybe_stored=True)


class FakeSnapshotStore:
    """Keeps the latest snapshot and all index rows in memory."""

    writable = True

    def __init__(self):
        self._pickled_snapshot = None
        self._rows_by_bucket = defaultdict(list)

    def load(self, team_id, max_version=None):
        if not self._pickled_snapshot:
            return None
        return Snapshot._make(pickle.loads(self._pickled_snapshot))

    def save(self, snapshot, rows):
        self._pickled_snapshot = pickle.dumps(tuple(snapshot))
        for bucket, subject, first_position, checksum, entries in rows:
            row = (first_position, checksum, subject.encode(), entries)
            self._rows_by_bucket[bucket].append(row)
        return True

    def read_bucket(self, team_id, bucket, after, max_version):
        return self._rows_by_bucket[bucket]

    def close(self):
        pass
