"""Ways to wait without blocking the dashboard's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


async def run_in_daemon_thread(function: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, whose threads would keep the process from exiting."""
    future: Future[T] = Future()

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return await asyncio.wrap_future(future)


class AutoResetEvent(asyncio.Event):
    """An event that wakes its waiter once, however often it was set."""

    async def wait_and_clear(self, timeout_s: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.wait()
        self.clear()
