"""Simulated time: a queue of scheduled actions, the random number generator, and the trace."""

import heapq
from itertools import count

_MAX_STEP_COUNT = 300_000


class ViolationError(KeyboardInterrupt):
    """An invariant is violated.

    Neither teamlog nor asyncio catches its base class, so it ends the run wherever it is raised.
    """


class Timeline:
    def __init__(self, rng):
        self.rng = rng  # the only source of randomness in a run
        self.now = 0.0  # monotonic, in seconds
        self.wall_offset_s = 1_900_000_000.0
        self.trace = []  # pairs of a time, and a text or an event record
        self._action_heap = []
        self._sequence_numbers = count()
        self._step_count = 0

    def get_wall_time(self):
        return self.now + self.wall_offset_s

    def log(self, entry):
        self.trace.append((self.now, entry))

    def call_later(self, delay_s, action, *arguments):
        """Schedule `action(*arguments)`. Actions that are due at the same time keep their order."""
        entry = (self.now + delay_s, next(self._sequence_numbers), action, arguments)
        heapq.heappush(self._action_heap, entry)

    def run_next_action(self):
        """Advance the clock to the earliest scheduled action, and call it."""
        self._step_count += 1
        if self._step_count > _MAX_STEP_COUNT:
            raise ViolationError(f"a coordinator is in a busy loop: over {_MAX_STEP_COUNT} steps")
        due_time, _, action, arguments = heapq.heappop(self._action_heap)
        self.now = max(self.now, due_time)
        action(*arguments)
