"""One team's events, together with its folded state and its history index."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

import orjson

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import Event, EventRecord
from teamlog.domain.history import TeamHistory, list_record_keys
from teamlog.domain.state.teams import Team
from teamlog.domain.times import format_timestamp
from teamlog.infra.log import codec
from teamlog.infra.log.backend import KeyRow, StoredEventRow
from teamlog.infra.log.index import HistoryIndex
from teamlog.infra.log.snapshots import (
    RETENTION_INTERVAL_EVENTS,
    InvalidSnapshotError,
    Snapshot,
    SnapshotStore,
)
from teamlog.infra.log.store import EventLog
from teamlog.infra.log.tail_cache import TailCache
from teamlog.projections import index_keys
from teamlog.projections.fold import FOLD_ERRORS, apply_record, find_cause_position
from teamlog.projections.views import messages as message_views

_MIN_SNAPSHOT_INTERVAL_EVENTS = 1000
_SAVEPOINT_INTERVAL_EVENTS = 32
_MAX_UNSAVED_READ_ONLY_EVENTS = 100_000
_MAX_BULK_BUFFER_BYTES = 1 << 23

# Takes a tuple of the fields, and runs in half the time of the class's own constructor.
_create_event_row = partial(tuple.__new__, StoredEventRow)


def compute_state_digest(team: Team) -> str:
    """Return a hash of the whole state. It is equal on every host that folds the same events."""
    return sha256(orjson.dumps(team, option=orjson.OPT_SORT_KEYS)).hexdigest()


class _Savepoint(NamedTuple):
    """A copy of a stored state in memory, from which `Stream.roll_back` folds forward."""

    version: int
    head_hash: str
    pickled_team: bytes


class Stream(TeamHistory):
    """A team's state and history. Staged events change `team` at once; `commit` stores them."""

    head_hash: str  # the hash of the last event, whether staged or stored

    def __init__(
        self,
        log: EventLog,
        snapshot_store: SnapshotStore,
        team_id: str,
        on_progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        """`on_progress` receives the number of events that were folded since its last call."""
        self.log = log
        self._snapshot_store = snapshot_store
        self.id = team_id
        self._on_progress = on_progress
        self.load()

    def load(self) -> None:
        """Discard the staged events, and rebuild the state from the newest snapshot and the log.

        If reading the log fails, the previous state is restored, so that commands in progress
        never see a partial one.
        """
        previous_attributes = dict(vars(self))
        try:
            self._load_state()
        except TeamlogError:
            vars(self).update(previous_attributes)
            raise

    def _load_state(self) -> None:
        self._clear_staged()
        self._tail_cache = TailCache()
        self._savepoint: _Savepoint | None = None
        snapshot = self._load_snapshot(max_version=None)
        if snapshot:
            self.team = snapshot.team
            self.head_hash = snapshot.head_hash
        else:
            self.team = Team(self.id)
            self.head_hash = codec.compute_genesis_hash(self.id)
        self.index = HistoryIndex(self._snapshot_store, self.id, snapshot)
        self.catch_up()
        self.save_snapshot_if_due()

    def _clear_staged(self) -> None:
        self._staged_records: dict[int, EventRecord] = {}  # by position
        self._staged_rows: list[StoredEventRow] = []
        self._staged_keys: dict[str, int] = {}  # the position for each lookup key
        self._last_command_id: str | None = None

    @property
    def stored_version(self) -> int:
        """The team's version without the staged events."""
        return self.team.version - len(self._staged_records)

    def roll_back(self) -> None:
        """Undo the staged events.

        This is frequent when hosts contend, and the last snapshot may be far back, so it folds
        forward from a savepoint if there is one that is no older than that snapshot.
        """
        stored_version = self.stored_version
        savepoint = self._savepoint
        if savepoint and savepoint.version < self.index.saved_version:
            savepoint = None
        if savepoint:
            team = pickle.loads(savepoint.pickled_team)
            head_hash = savepoint.head_hash
            records = self._fold_records(team, head_hash)
            for record in islice(records, stored_version - savepoint.version):
                head_hash = record.hash
        else:
            team = self.replay_state(stored_version)
            head_hash = self.log.get_hash(self.id, stored_version) or ""
        self.team = team
        self.head_hash = head_hash
        if not savepoint or stored_version - savepoint.version >= _SAVEPOINT_INTERVAL_EVENTS:
            self._savepoint = _Savepoint(
                version=stored_version, head_hash=head_hash, pickled_team=pickle.dumps(team)
            )
        self._clear_staged()
        self.index.discard_after(stored_version)

    def follow_log(self, version: int) -> list[EventRecord]:
        """Fold and return the few events that other writers have stored, up to `version`."""
        new_records = self._fold_and_index_records(self.head_hash)
        records = list(islice(new_records, version - self.team.version))
        self._tail_cache.add(records)
        return records

    def _fold_and_index_records(self, head_hash: str = "") -> Iterator[EventRecord]:
        """Advance this stream by one stored event for each record that is consumed."""
        for record in self._fold_records(self.team, head_hash):
            self.head_hash = record.hash
            self.index.add(record)
            yield record

    def _load_snapshot(self, max_version: int | None) -> Snapshot | None:
        """Raises `InvalidSnapshotError` if the snapshot was not made from this log."""
        snapshot = self._snapshot_store.load(self.id, max_version)
        if snapshot and snapshot.head_hash != self.log.get_hash(self.id, snapshot.team.version):
            raise InvalidSnapshotError
        return snapshot

    def catch_up(self) -> None:
        """Fold all stored events after the current version, saving snapshots on the way."""
        reported_position = self.team.version
        for record in self._fold_and_index_records():
            if not record.position % RETENTION_INTERVAL_EVENTS:
                self.save_snapshot_if_due()
                self._on_progress(record.position - reported_position)
                reported_position = record.position
                is_read_only = not self._snapshot_store.writable
                unsaved_count = record.position - self.index.saved_version
                if is_read_only and unsaved_count > _MAX_UNSAVED_READ_ONLY_EVENTS:
                    # The rebuild gives this reader a temporary file, which bounds its memory.
                    raise InvalidSnapshotError
        self._on_progress(self.team.version - reported_position)

    def _fold_records(self, team: Team, head_hash: str = "") -> Iterator[EventRecord]:
        """Apply each stored event after `team.version` to `team`, then yield its record."""
        for record in self.log.read_records(self.id, team.version, head_hash):
            try:
                apply_record(team, record)
            except FOLD_ERRORS as error:
                raise self.log.create_damage_error(repr(error), self.id, record.position) from None
            yield record

    def replay_state(self, position: int) -> Team:
        """Return a new `Team` as of `position`. Raises `StopIteration` if the log ends earlier."""
        snapshot = self._load_snapshot(max_version=position)
        team = snapshot.team if snapshot else Team(self.id)
        records = self._fold_records(team)
        while team.version < position:
            next(records)
        return team

    def stage_events(
        self,
        events: Iterable[Event],
        actor: str,
        command_id: str | None = None,
        appended_by: str | None = None,
        timestamp: str | None = None,
    ) -> None:
        """Stage `events`. Each is folded before the next is requested from the iterable."""
        timestamp = timestamp or format_timestamp(datetime.now(UTC))
        team = self.team
        for event in events:
            cause = find_cause_position(team, event)
            self.stage_record(
                (team.version + 1, timestamp, actor, cause, command_id, "", event, appended_by)
            )

    def stage_record(self, fields: codec.RecordFields) -> None:
        """Stage the next record. Its hash is computed anew, to extend this stream's chain."""
        record, wire_name, encoded = codec.encode_record(fields, self.head_hash)
        position = record.position
        apply_record(self.team, record)
        self.index.add(record)
        self._staged_records[position] = record
        self.head_hash = record.hash
        self._staged_rows.append(_create_event_row((self.id, position, wire_name, encoded)))
        for key in list_record_keys(record, self._last_command_id):
            self._staged_keys[key] = position
        self._last_command_id = record.command_id

    def commit(self) -> list[EventRecord]:
        """Store the staged events and return their records.

        After a failure the state is ahead of the log, and must be reloaded or rolled back.
        """
        records = list(self._staged_records.values())
        if records:
            key_rows: list[KeyRow] = [
                (self.id, key, position) for key, position in self._staged_keys.items()
            ]
            self.log.append(self._staged_rows, key_rows)
            self._tail_cache.add(records)
            self._staged_records = {}
            self._staged_rows = []
            self._staged_keys = {}
        return records

    @contextmanager
    def bulk_transaction(self) -> Iterator[None]:
        """Store all events that the block stages, or none. `flush_if_full` bounds their memory."""
        self._buffered_bytes = 0
        with self._snapshot_store.atomic(), self.log.atomic():
            yield
            self.commit()

    def flush_if_full(self) -> None:
        """Write the staged events into the open bulk transaction if they exceed its buffer.

        Call this once after each staged event.
        """
        rows = self._staged_rows
        if rows:
            self._buffered_bytes += len(rows[-1].state)
        if len(rows) >= RETENTION_INTERVAL_EVENTS or self._buffered_bytes > _MAX_BULK_BUFFER_BYTES:
            self.commit()
            self.save_snapshot_if_due()
            self._buffered_bytes = 0

    def save_snapshot_if_due(self) -> None:
        # A snapshot's cost grows with its queued messages and routes, so the interval does too.
        message_count = sum(len(inbox.waiting) for inbox in self.team.inboxes.values())
        route_count = len(self.team.ledger.routes)
        interval_events = max(_MIN_SNAPSHOT_INTERVAL_EVENTS, 4 * (message_count + route_count))
        if self.team.version - self.index.saved_version >= interval_events:
            self.save_snapshot()

    def save_snapshot(self) -> None:
        """Save a snapshot, unless events are staged, the store is read-only or nothing is new."""
        if self._staged_records or not self._snapshot_store.writable:
            return
        if self.team.version > self.index.saved_version:
            self.index.save(self.team, self.head_hash)

    def compute_digest(self) -> str:
        return compute_state_digest(self.team)

    def get_record(self, position: int) -> EventRecord:
        return (
            self._staged_records.get(position)
            or self._tail_cache.record_by_position.get(position)
            or self.log.get_record(self.id, position)
        )

    def find_position(self, key: str) -> int | None:
        if position := self._staged_keys.get(key) or self._tail_cache.position_by_key.get(key):
            return position
        position = self.log.find_position(self.id, key)
        # A later position was stored by another host, and is not folded here yet.
        return position if position and position <= self.stored_version else None

    def has_command(self, command_id: str) -> bool:
        """Return whether an event with `command_id` is staged or stored."""
        return self.find_command_position(command_id) is not None

    def list_command_events(self, command_id: str) -> list[Event]:
        """Return the events of the command `command_id`, or an empty list if it has not run."""
        first_position = self.find_command_position(command_id)
        if not first_position:
            return []
        events = []
        for position in range(first_position, self.team.version + 1):
            record = self.get_record(position)
            if record.command_id != command_id:
                break
            events.append(record.event)
        return events

    def build_message_view(self, message_id: str) -> message_views.MessageView:
        """Return the view of a message, built from its events from its acceptance on."""
        accepted_position = self.find_message_position(message_id) or 0
        positions = self.index.list_positions(
            index_keys.MESSAGE_PREFIX + message_id, accepted_position - 1
        )
        records = [
            self.get_record(position) for position in positions if position >= accepted_position
        ]
        return message_views.build_message_view(records)
