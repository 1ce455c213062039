"""A team's history index: the positions of the events about each subject, and their time ranges.

Subjects are hashed into buckets, and the snapshot holds a running checksum of each bucket. A lookup
reads its bucket to the end, so a changed or missing row is always detected.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import orjson

from teamlog.domain.events.base import EventRecord
from teamlog.domain.state.teams import Team
from teamlog.infra.log.snapshots import IndexRow, InvalidSnapshotError, Snapshot, SnapshotStore
from teamlog.projections import index_keys

# Event types and agents have long position lists. Separate buckets keep them out of id lookups.
_ID_BUCKET_COUNT = 1024
_OTHER_BUCKET_COUNT = 256
_BUCKET_COUNT = _ID_BUCKET_COUNT + _OTHER_BUCKET_COUNT
_ID_PREFIXES = (index_keys.MESSAGE_PREFIX, index_keys.ROUTE_PREFIX)
_TIME_SPANS_SUBJECT = "times"
_EVENTS_PER_SPAN = 256

# [first position, last position, earliest timestamp, latest timestamp]. The timestamps need not
# be those of the first and last event, because a clock can go back.
TimeSpan = list[Any]


def _compute_bucket(subject: str) -> int:
    subject_hash = crc32(subject.encode())
    if subject.startswith(_ID_PREFIXES):
        return subject_hash % _ID_BUCKET_COUNT
    return _ID_BUCKET_COUNT + subject_hash % _OTHER_BUCKET_COUNT


def _extend_checksum(checksum: int, first_position: int, subject: bytes, entries: bytes) -> int:
    return crc32(entries, crc32(b"%d %b" % (first_position, subject), checksum))


class HistoryIndex:
    """Entries up to the last saved snapshot are in the snapshot store; later ones are in memory.

    A method that reads the store raises `InvalidSnapshotError` if a checksum does not match.
    """

    def __init__(
        self, snapshot_store: SnapshotStore, team_id: str, snapshot: Snapshot | None
    ) -> None:
        self._snapshot_store = snapshot_store
        self._team_id = team_id
        self.saved_version = snapshot.team.version if snapshot else 0
        self._checksums = snapshot.checksums if snapshot else array("I", bytes(4 * _BUCKET_COUNT))
        self._unsaved_positions: defaultdict[str, list[int]] = defaultdict(list)
        self._unsaved_spans: list[TimeSpan] = []

    def add(self, record: EventRecord) -> None:
        position = record.position
        timestamp = record.ts
        positions_by_subject = self._unsaved_positions
        for subject in index_keys.get_event_subjects(record.event):
            positions_by_subject[subject].append(position)
        if not self._unsaved_spans or not position % _EVENTS_PER_SPAN:
            self._unsaved_spans.append([position, position, timestamp, timestamp])
        span = self._unsaved_spans[-1]
        span[1] = position
        if timestamp > span[3]:
            span[3] = timestamp
        elif timestamp < span[2]:
            span[2] = timestamp

    def discard_after(self, position: int) -> None:
        """Remove the entries of events after `position`, which were staged but never stored.

        The time range of the last span may remain wider than necessary.
        """
        for positions in self._unsaved_positions.values():
            while positions and positions[-1] > position:
                positions.pop()
        self._unsaved_spans = [
            [first, min(last, position), earliest, latest]
            for first, last, earliest, latest in self._unsaved_spans
            if first <= position
        ]

    def save(self, team: Team, head_hash: str) -> None:
        """Store a snapshot of `team` with the unsaved entries. On failure they stay in memory."""
        entries_by_subject = {
            subject: array("I", positions).tobytes()
            for subject, positions in self._unsaved_positions.items()
        }
        entries_by_subject[_TIME_SPANS_SUBJECT] = orjson.dumps(self._unsaved_spans)
        first_position = self.saved_version + 1
        checksums = array("I", self._checksums)
        rows: list[IndexRow] = []
        # Sorted as `SnapshotStore` returns them, because the checksum depends on the order.
        row_keys = sorted((_compute_bucket(subject), subject) for subject in entries_by_subject)
        for bucket, subject in row_keys:
            entries = entries_by_subject[subject]
            rows.append((bucket, subject, first_position, checksums[bucket], entries))
            checksums[bucket] = _extend_checksum(
                checksums[bucket], first_position, subject.encode(), entries
            )
        snapshot = Snapshot(team=team, head_hash=head_hash, checksums=checksums)
        if self._snapshot_store.save(snapshot, rows):
            self.saved_version = team.version
            self._checksums = checksums
            self._unsaved_spans = []
            self._unsaved_positions.clear()

    def list_positions(self, subject: str, after: int = 0) -> Sequence[int]:
        """Return the positions of the events about `subject`, in ascending order.

        Positions up to `after` may be omitted. Slicing the result copies nothing.
        """
        unsaved = array("I", self._unsaved_positions.get(subject, ()))
        saved_entries = self._read_entries(subject, after)
        return memoryview(b"".join([*saved_entries, unsaved])).cast("I")

    def list_time_spans(self, after: int) -> list[TimeSpan]:
        """Return the spans in order of position. Those that end by `after` may be omitted."""
        spans: list[TimeSpan] = []
        for entries in self._read_entries(_TIME_SPANS_SUBJECT, after):
            spans += orjson.loads(entries)
        return spans + self._unsaved_spans

    def verify_checksums(self) -> None:
        for bucket in range(_BUCKET_COUNT):
            self._read_bucket(bucket, subject=b"", after=0)

    def _read_entries(self, subject: str, after: int) -> list[bytes]:
        if after >= self.saved_version:
            return []
        return self._read_bucket(_compute_bucket(subject), subject.encode(), after)

    def _read_bucket(self, bucket: int, subject: bytes, after: int) -> list[bytes]:
        """Verify the checksum of `bucket`, and return its entries for `subject`."""
        rows = self._snapshot_store.read_bucket(self._team_id, bucket, after, self.saved_version)
        # The first row's stored checksum is a valid start only if that row's snapshot ends before
        # `after`, so that nothing earlier matters. Otherwise `rows` must be the whole bucket.
        early_starts = {first_position for first_position, *_ in rows if first_position <= after}
        checksum = rows[0][1] & 0xFFFFFFFF if len(early_starts) > 1 else 0
        for first_position, _, row_subject, entries in rows:
            checksum = _extend_checksum(checksum, first_position, row_subject, entries)
        if checksum != self._checksums[bucket]:
            raise InvalidSnapshotError
        return [entries for _, _, row_subject, entries in rows if row_subject == subject]
