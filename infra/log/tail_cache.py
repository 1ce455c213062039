"""A cache of a stream's last records: they are read most, and a PostgreSQL read is a round trip."""

from collections import deque
from collections.abc import Sequence

import orjson

from teamlog.domain.events.base import EventRecord
from teamlog.domain.history import list_event_keys

_MAX_RECORDS = 256
_MAX_BYTES = 4 << 20


class TailCache:
    """Holds only stored records. Those are immutable, so no entry can become stale."""

    def __init__(self) -> None:
        self.record_by_position: dict[int, EventRecord] = {}
        self.position_by_key: dict[str, int] = {}
        self._eviction_queue: deque[tuple[int, int]] = deque()  # position, size in bytes
        self._total_bytes = 0

    def add(self, records: Sequence[EventRecord]) -> None:
        """Cache `records`, and evict the oldest entries that exceed the limits."""
        if len(records) > _MAX_RECORDS:
            return  # a bulk append is not read again
        for record in records:
            position = record.position
            size_bytes = len(orjson.dumps(vars(record.event)))
            self.record_by_position[position] = record
            self.position_by_key.update(dict.fromkeys(list_event_keys(record.event), position))
            self._eviction_queue.append((position, size_bytes))
            self._total_bytes += size_bytes
        while len(self._eviction_queue) > _MAX_RECORDS or self._total_bytes > _MAX_BYTES:
            position, size_bytes = self._eviction_queue.popleft()
            self._total_bytes -= size_bytes
            for key in list_event_keys(self.record_by_position.pop(position).event):
                self.position_by_key.pop(key, None)
