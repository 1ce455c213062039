"""One process's event loop. The timeline schedules its iterations, so several can interleave."""

import asyncio
from contextlib import contextmanager

_ITERATION_DELAY_S = 2e-5  # not zero, so that external actions can run between any two iterations


def get_current_machine():
    """Return the machine whose event loop is running."""
    return asyncio.get_running_loop().machine


class SimulatedEventLoop(asyncio.BaseEventLoop):
    """An event loop on simulated time, with no I/O and no threads."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine
        self.stalled_until = 0
        self._timeline = machine.timeline
        self._selector = self
        self._is_iteration_scheduled = False

    # Overrides of `BaseEventLoop`, and its selector's `select`

    def time(self):
        return self._timeline.now

    def select(self, timeout):
        pass

    def _process_events(self, event_list):
        pass

    def call_soon(self, *arguments, **options):
        self._schedule_iteration()
        return super().call_soon(*arguments, **options)

    def call_at(self, when, *arguments, **options):
        timer = super().call_at(when, *arguments, **options)
        self._timeline.call_later(when - self.time(), self._on_timer_due, timer)
        return timer

    def run_forever(self):
        while not self._stopping:
            self._timeline.run_next_action()
        self._stopping = False

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def run_function():
            if not self.is_closed() and not future.done():
                with self._set_running():
                    try:
                        future.set_result(function(*arguments))
                    except Exception as error:
                        future.set_exception(error)

        self._timeline.call_later(self._timeline.rng.uniform(0.001, 0.02), run_function)
        return future

    # Faults

    def stall(self, duration_s):
        """Run no further iteration for `duration_s`."""
        self.stalled_until = max(self.stalled_until, self.time() + duration_s)

    def abort(self):
        """Discard all tasks and close the loop, as when its process is killed."""
        self.set_exception_handler(lambda *_: None)
        with self._set_running():
            for task in asyncio.all_tasks(self):
                task.get_coro().close()
        self.close()

    # Iterations

    def _on_timer_due(self, timer):
        if not timer.cancelled():
            self._schedule_iteration()

    def _schedule_iteration(self):
        if not self._is_iteration_scheduled:
            self._is_iteration_scheduled = True
            self._timeline.call_later(_ITERATION_DELAY_S, self._run_iteration)

    def _run_iteration(self):
        if self.time() < self.stalled_until:
            delay_s = self.stalled_until - self.time() + _ITERATION_DELAY_S
            self._timeline.call_later(delay_s, self._run_iteration)
        elif not self.is_closed():
            self._is_iteration_scheduled = False
            with self._set_running():
                self._run_once()

    @contextmanager
    def _set_running(self):
        previous_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(previous_loop)
