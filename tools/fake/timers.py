"""The fake agent's timers."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Timer(NamedTuple):
    """A callback that is due at the monotonic time `due_time`."""

    due_time: float
    turn_id: str | None  # if set, the callback runs only while this turn is open
    callback: Callable[[], object]


class TimerQueue:
    """Timers in the order in which they are due."""

    def __init__(self) -> None:
        self._timers: list[Timer] = []

    def add_timer(
        self, delay_ms: float, callback: Callable[[], object], turn_id: str | None = None
    ) -> None:
        due_time = time.monotonic() + delay_ms / 1000
        self._timers.append(Timer(due_time=due_time, turn_id=turn_id, callback=callback))
        self._timers.sort(key=lambda timer: timer.due_time)

    def get_next_delay_s(self) -> float | None:
        """Return the time until the first timer is due, or None if there is no timer."""
        if not self._timers:
            return None
        return max(0, self._timers[0].due_time - time.monotonic())

    def pop_due_timers(self) -> Iterator[Timer]:
        while self._timers and self._timers[0].due_time <= time.monotonic():
            yield self._timers.pop(0)
