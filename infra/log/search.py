"""Finds events through the history index, reading few events other than the matches."""

import heapq
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby, islice

from teamlog.domain.events.base import EVENT_TYPES, EventRecord, get_event_name
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.records import Frozen
from teamlog.domain.times import LogPoint
from teamlog.infra.log.stream import Stream
from teamlog.projections import index_keys

# The positions that pass one filter: the union of several ascending lists.
_PositionUnion = list[Sequence[int]]

_RECENT_EVENT_COUNT = 5000
_MAX_BUFFERED_RECORDS = 250
# Reading this many index entries costs as much as reading one event.
_INDEX_ENTRIES_PER_EVENT_READ = 1000


class EventQuery(Frozen):
    """Event filters. An event must match every non-empty filter, by any one of its values."""

    types: Sequence[str] = ()  # globs
    agents: Sequence[str] = ()
    messages: Sequence[str] = ()
    routes: Sequence[str] = ()
    epochs: Sequence[int] = ()
    since: LogPoint | None = None
    until: LogPoint | None = None


class _Search:
    """One evaluation of a query over the events after the position `after`.

    The constructor reads the index, and may raise `InvalidSnapshotError`. The results read only
    the log, so they can be consumed outside `TeamRepository.retry_after_rebuild`.
    """

    def __init__(self, stream: Stream, query: EventQuery, after: int) -> None:
        self._stream = stream
        self._query = query
        self._after = after
        version = stream.team.version

        self._first_position = after + 1
        self._last_position = version
        if isinstance(query.since, int):
            self._first_position = max(self._first_position, query.since)
        if isinstance(query.until, int):
            self._last_position = min(self._last_position, query.until)
        self._earliest_time = query.since if isinstance(query.since, str) else ""
        # "~" sorts after every timestamp.
        self._latest_time = query.until if isinstance(query.until, str) else "~"

        self._filters = [self._read_positions(subjects) for subjects in self._list_subject_groups()]
        # A busy agent is the subject of most events. If another filter leaves few candidates,
        # reading those is faster than reading the agent's index entries.
        self._agent_subjects = [index_keys.AGENT_PREFIX + name for name in query.agents]
        if self._agent_subjects:
            break_even_count = (version - after) // _INDEX_ENTRIES_PER_EVENT_READ
            if all(_count_positions(union) >= break_even_count for union in self._filters):
                self._filters.append(self._read_positions(self._agent_subjects))
        if isinstance(query.since, str) or isinstance(query.until, str):
            self._add_time_filter()

    def _list_subject_groups(self) -> list[set[str]]:
        """Return the index subjects of each non-empty filter, except those by agent and time."""
        query = self._query
        type_subjects: set[str] = set()
        for glob in query.types:
            type_subjects.update(_list_type_subjects(glob))
        message_subjects = {index_keys.MESSAGE_PREFIX + message_id for message_id in query.messages}
        route_subjects: set[str] = set()
        for route_id in query.routes:
            route_subjects.update(self._list_route_subjects(route_id))
        epoch_subjects = {f"{index_keys.EPOCH_PREFIX}{epoch}" for epoch in query.epochs}
        groups = (type_subjects, message_subjects, route_subjects, epoch_subjects)
        return [subjects for subjects in groups if subjects]

    def _list_route_subjects(self, route_id: str) -> list[str]:
        """Return the subjects of the route and of its messages, which are part of its history."""
        stream = self._stream
        route_subject = index_keys.ROUTE_PREFIX + route_id
        subjects = [route_subject]
        for record in stream.log.read_records_at(
            stream.id, stream.index.list_positions(route_subject)
        ):
            if type(record.event) is MessageAccepted:
                subjects.append(index_keys.MESSAGE_PREFIX + record.event.message_id)
        return subjects

    def _read_positions(self, subjects: Iterable[str]) -> _PositionUnion:
        return [
            self._stream.index.list_positions(subject, self._after) for subject in set(subjects)
        ]

    def _add_time_filter(self) -> None:
        """Restrict the search to the spans that overlap the query's time range."""
        ranges: list[range] = []
        for first, last, earliest, latest in self._stream.index.list_time_spans(self._after):
            if latest >= self._earliest_time and earliest <= self._latest_time:
                start = first
                if ranges and ranges[-1].stop == first:  # merge adjacent spans
                    start = ranges.pop().start
                ranges.append(range(start, last + 1))
        if ranges:
            self._first_position = max(self._first_position, ranges[0][0])
            self._last_position = min(self._last_position, ranges[-1][-1])
        self._filters.append(list(ranges))

    def read_newest(self, limit: int | None) -> Iterator[EventRecord]:
        """Return the newest `limit` matches, or all if `limit` is None, oldest first."""
        first_position = self._first_position
        if not self._filters:
            if limit is not None:
                first_position = max(first_position, self._last_position - limit + 1)
            record_count = max(0, self._last_position - first_position + 1)
            return islice(
                self._stream.log.read_records(self._stream.id, first_position - 1), record_count
            )
        if limit is not None:
            newest_matches = islice(self._read_matches(first_position, newest_first=True), limit)
            first_position = min(
                (record.position for record in newest_matches), default=self._last_position + 1
            )
        return self._read_matches(first_position, newest_first=False)

    def _read_matches(self, first_position: int, newest_first: bool) -> Iterator[EventRecord]:
        """Iterate over the smallest filter's positions, and read those that pass every filter."""
        unions = [
            _clip_positions(union, first=first_position, last=self._last_position)
            for union in self._filters
        ]
        smallest_union, *other_unions = sorted(unions, key=_count_positions)
        if newest_first:
            merged = heapq.merge(*map(reversed, smallest_union), reverse=True)
        else:
            merged = heapq.merge(*smallest_union)
        candidates = (
            position
            for position, _ in groupby(merged)  # drops duplicates
            if all(_contains_position(union, position) for union in other_unions)
        )
        return filter(self._is_match, self._stream.log.read_records_at(self._stream.id, candidates))

    def _is_match(self, record: EventRecord) -> bool:
        """Apply the filters that the index only approximates, or that were not read from it."""
        agent_subjects = self._agent_subjects
        if agent_subjects and index_keys.get_event_subjects(record.event).isdisjoint(
            agent_subjects
        ):
            return False
        name = get_event_name(record.event)
        globs = self._query.types
        if globs and not any(fnmatchcase(name, glob) for glob in globs):
            return False
        return self._earliest_time <= record.ts <= self._latest_time


def find_records(
    stream: Stream, query: EventQuery, limit: int | None, after: int = 0
) -> Iterator[EventRecord]:
    """Return the newest `limit` matches after the position `after`, oldest first.

    The newest matches are usually recent, so recent events are searched first. If they have
    enough matches, the older part of the index is not read.
    """
    recent_start = stream.team.version - _RECENT_EVENT_COUNT
    if limit and limit <= _MAX_BUFFERED_RECORDS and recent_start > after:
        records = list(_Search(stream, query, after=recent_start).read_newest(limit))
        if len(records) == limit:
            return iter(records)
    return _Search(stream, query, after=after).read_newest(limit)


def _list_type_subjects(glob: str) -> list[str]:
    """Return index subjects that cover every event type that `glob` can match."""
    literal_prefix = re.split(r"[*?[]", glob)[0]
    if literal_prefix == glob:
        return [index_keys.TYPE_PREFIX + glob]
    built_in_subjects = [
        index_keys.TYPE_PREFIX + name for name in EVENT_TYPES if fnmatchcase(name, glob)
    ]
    return [*built_in_subjects, index_keys.list_family_subjects(literal_prefix)[-1]]


def _count_positions(union: _PositionUnion) -> int:
    return sum(map(len, union))


def _clip_positions(union: _PositionUnion, first: int, last: int) -> _PositionUnion:
    return [
        positions[bisect_left(positions, first) : bisect_right(positions, last)]
        for positions in union
    ]


def _contains_position(union: _PositionUnion, position: int) -> bool:
    return any(
        bisect_right(positions, position) > bisect_left(positions, position) for positions in union
    )


def find_last_position(stream: Stream, point: LogPoint) -> int:
    """Return the last position stored at or before `point`, or 0 if there is none."""
    records = find_records(stream, EventQuery(until=point), limit=1)
    return next((record.position for record in records), 0)


def find_first_position(stream: Stream, since: str) -> int:
    """Return the first position stored at or after the timestamp `since`, or the next position."""
    records = find_records(stream, EventQuery(since=since), limit=None)
    return next((record.position for record in records), stream.team.version + 1)


def convert_to_timestamp(stream: Stream, log_point: LogPoint) -> str:
    """Return `log_point` if it is a timestamp, else the time of the event at that position."""
    if isinstance(log_point, str):
        return log_point
    position = max(1, min(log_point, stream.team.version))
    return stream.get_record(position).ts
