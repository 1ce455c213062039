import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from teamlog.tools.top.app import DashboardApp
from teamlog.tools.top.data_source import DataSource


@pytest.fixture
def anyio_backend():
    return "asyncio"


class DashboardDriver:
    """Operates the dashboard through Textual's pilot, and reads its screen."""

    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app
        self.press_keys = pilot.press

    @property
    def is_dialog_open(self):
        return self.app.screen is not self.app.dashboard

    def read_text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def find_line(self, text):
        """Return the first line on the screen that contains `text`, or an empty string."""
        return next((line for line in self.read_text().split("\n") if text in line), "")

    async def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.read_text()
            await asyncio.sleep(0.02)

    async def wait_for_text(self, *texts):
        """Wait until the screen contains all of `texts` at once."""
        await self.wait_until(lambda: all(text in self.read_text() for text in texts))

    async def wait_until_absent(self, text):
        await self.wait_until(lambda: text not in self.read_text())

    async def wait_until_dialog_closes(self):
        await self.wait_until(lambda: not self.is_dialog_open)


@pytest.fixture
def open_dashboard(env, monkeypatch):
    for name in ("NO_COLOR", "TMUX", "TMUX_PANE"):
        monkeypatch.delenv(name, raising=False)

    @asynccontextmanager
    async def run_app(size=(160, 48)):
        app = DashboardApp(DataSource(env.workspace, None))
        async with app.run_test(size=size, notifications=True) as pilot:
            driver = DashboardDriver(pilot)
            await driver.wait_for_text("q quit")
            yield driver

    return run_app
