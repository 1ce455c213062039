"""An in-memory database server: the log that all hosts share, and their sessions.

It has one team, whose events are encoded exactly as in a real log.
"""

from teamlog.infra.log import codec
from teamlog.infra.storage_errors import VersionConflictError

TEAM_ID = "current"


class FakeDatabase:
    def __init__(self, on_commit):
        self.records = []
        self.position_by_key = {}
        self.is_disk_full = False
        self.is_down = False
        self.partitioned_hosts = []  # a host is listed once for each overlapping partition
        self._on_commit = on_commit
        self._sessions = []
        self._primary_session = None

    @property
    def is_healthy(self):
        return not (self.is_disk_full or self.is_down or self.partitioned_hosts)

    def is_reachable_from(self, host):
        return not self.is_down and host not in self.partitioned_hosts

    def stop(self):
        self.is_down = True
        self._broadcast("shutdown")
        for session in self._sessions:
            session.is_closed = True

    # The log

    def get_hash(self, position):
        if position == 0:
            return codec.compute_genesis_hash(TEAM_ID)
        return self.records[position - 1].hash

    def append(self, events, keys, host, is_host_waiting=True):
        """Commit `events`. `is_host_waiting` is false if `host` has already been sent an error."""
        previous_version = len(self.records)
        if events[0].originator_version <= previous_version:
            raise VersionConflictError
        for event in events:
            assert event.originator_version == len(self.records) + 1
            row = (event.originator_version, event.topic, event.state)
            self.records.append(codec.decode_record(row, self.get_hash(len(self.records))))
        for _, key, position in keys:
            stored_position = self.position_by_key.setdefault(key, position)
            assert stored_position == position, f"{key} is stored twice"
        self._on_commit(self.records[previous_version:], host, is_host_waiting)
        self._broadcast("commit", TEAM_ID, len(self.records))

    # Sessions

    def add_session(self, session):
        self._sessions = [*self._list_live_sessions(), session]
        self._broadcast("host_connected")

    def get_present_host_keys(self):
        return {session.host_key for session in self._list_live_sessions()}

    def try_acquire_primary_lock(self, session):
        """Return whether `session` holds the lock, which is free once its holder has ended."""
        if not (self._primary_session and self._primary_session.is_alive):
            self._primary_session = session
        return self._primary_session is session

    def notify_host(self, host_key, *notification):
        """Send `notification` to the newest live session of `host_key`, if it has one."""
        for session in reversed(self._list_live_sessions()):
            if session.host_key == host_key:
                session.notify(*notification)
                return

    def _list_live_sessions(self):
        return [session for session in self._sessions if session.is_alive]

    def _broadcast(self, *notification):
        for session in self._list_live_sessions():
            session.notify(*notification)
