"""The contract that every controller follows, and the loop that runs it."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import Event
from teamlog.infra.storage_errors import VersionConflictError

RETRY_DELAY_S = 1.0
# The longest wait for a wall-clock time. The monotonic clock stops while the machine sleeps.
MAX_WALL_CLOCK_WAIT_S = 60
_REPEATED_ERROR_DELAY_S = 4


class Controller(ABC):
    """Runs `reconcile` in its own task, from construction until `stop`.

    `reconcile` runs once at the start, after the delay that it last returned, whenever the
    controller is woken, and after any exception. Two runs never overlap.
    """

    event_types: ClassVar[tuple[type[Event], ...]] = ()  # the stored events that wake it

    def __init__(self, subject: str) -> None:
        """`subject` names what the controller acts on, in log messages."""
        self._subject = subject
        self._wake_signal = asyncio.Event()
        self._wake_timer: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run_loop())

    @abstractmethod
    async def reconcile(self) -> float | None:
        """Do the work that the current state requires.

        Returns the delay in seconds until the next run. 0 runs it again at once, without yielding
        to the event loop. None waits until the controller is woken.
        """

    def on_events(self, events: Sequence[Event]) -> None:
        """Handle the events of one commit."""
        if any(isinstance(event, self.event_types) for event in events):
            self.wake()

    def on_reload(self) -> None:
        """Handle a change whose events are unknown: a reload of the state, or a change of hosts."""
        self.wake()

    def wake(self, delay_s: float = 0) -> None:
        """Request a run in `delay_s` seconds. Of several delayed requests, the earliest is kept."""
        if not delay_s:
            self._wake_signal.set()
            return
        loop = asyncio.get_running_loop()
        if self._wake_timer:
            now = loop.time()
            if now < self._wake_timer.when() <= now + delay_s:
                return
            self._wake_timer.cancel()
        self._wake_timer = loop.call_later(delay_s, self._wake_signal.set)

    def stop(self) -> None:
        """Cancel the controller's task, even in the middle of a run."""
        self.task.cancel()

    async def _run_loop(self) -> None:
        # An error that repeats, such as a full disk, is logged once and retried less often.
        previous_error: str | None = None
        while True:
            self._wake_signal.clear()
            try:
                delay_s = await self.reconcile()
            except VersionConflictError:
                continue
            except Exception as error:
                if repr(error) == previous_error:
                    await asyncio.sleep(_REPEATED_ERROR_DELAY_S)
                else:
                    previous_error = repr(error)
                    logging.error(
                        f"an effect for {self._subject} failed, and will be tried again: {error}",
                        exc_info=not isinstance(error, TeamlogError),
                    )
                    await asyncio.sleep(RETRY_DELAY_S)
                continue
            if delay_s == 0:
                continue
            previous_error = None
            if delay_s is not None:
                self.wake(delay_s)
            await self._wake_signal.wait()
