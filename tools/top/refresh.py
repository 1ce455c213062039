"""The loops that keep the dashboard's view and its pane preview up to date."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from teamlog.domain.errors import TeamlogError
from teamlog.domain.state.agents import Agent
from teamlog.infra.queries.screens import read_agent_screen
from teamlog.tools.formatting.terminal import escape_control_characters
from teamlog.tools.top.background import AutoResetEvent, run_in_daemon_thread
from teamlog.tools.top.data_source import DataSource

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import AgentUsage

_WATCH_TIMEOUT_S = 5  # also the interval at which ages are updated
_MIN_REFRESH_INTERVAL_S = 0.03  # a burst of events must leave time for drawing and for keys
_RETRY_INTERVAL_S = 1
_USAGE_INTERVAL_S = 2
_MIN_GIT_INTERVAL_S = 2
_GIT_PAUSE_FACTOR = 10  # so that git uses at most a tenth of the time, in any repository
_MIN_PREVIEW_INTERVAL_S = 0.1
_BUSY_PREVIEW_INTERVAL_S = 1
_IDLE_PREVIEW_INTERVAL_S = 5


class Refresher:
    """Holds the latest view, and calls `on_view` and `on_preview` after each refresh."""

    def __init__(
        self,
        data_source: DataSource,
        on_view: Callable[[], None],
        on_preview: Callable[[str, str], None],
    ) -> None:
        self.data_source = data_source
        self._on_view = on_view
        self._on_preview = on_preview
        self.view = data_source.read_view(None, {})
        self.has_coordinator = True
        self.error_message: str | None = None
        self._history_position: int | None = None  # None: the current state
        self._previewed_agent_id: str | None = None
        self._usage: Mapping[str, AgentUsage] = {}
        self._view_invalidated = AutoResetEvent()
        self._preview_invalidated = AutoResetEvent()
        self._worktrees_invalidated = AutoResetEvent()
        self._refresh_lock = asyncio.Lock()

    def create_loops(self) -> list[Coroutine[None, None, None]]:
        return [
            self._follow_log(),
            self._refresh_on_invalidation(),
            self._poll_usage(),
            self._follow_worktrees(),
            self._poll_preview(),
        ]

    @property
    def is_in_history(self) -> bool:
        """True from a request for an earlier position until the current state is shown again."""
        return bool(self._history_position or self.view.history_timestamp)

    def show_position(self, position: int | None) -> None:
        """None, or a position past the end of the log, shows the current state."""
        if position is not None and position <= self.view.latest_version:
            self._history_position = max(1, position)
        else:
            self._history_position = None
        self._view_invalidated.set()

    def move_position(self, event_count: int) -> None:
        self.show_position((self._history_position or self.view.latest_version) + event_count)

    def preview_agent(self, agent_id: str | None) -> None:
        if agent_id != self._previewed_agent_id:
            self._previewed_agent_id = agent_id
            self._worktrees_invalidated.set()
            self._preview_invalidated.set()

    async def _follow_log(self) -> None:
        while True:
            timeout_s = _WATCH_TIMEOUT_S if self.has_coordinator else 0
            self.has_coordinator = await run_in_daemon_thread(
                self.data_source.wait_for_events, self.view.latest_version, timeout_s
            )
            await self._refresh_view()
            is_healthy = self.has_coordinator and not self.error_message
            await asyncio.sleep(_MIN_REFRESH_INTERVAL_S if is_healthy else _RETRY_INTERVAL_S)

    async def _refresh_on_invalidation(self) -> None:
        while True:
            await self._view_invalidated.wait_and_clear()
            await self._refresh_view()

    async def _refresh_view(self) -> None:
        async with self._refresh_lock:
            previous = (self.view.version, self.view.history_timestamp)
            try:
                self.view = await run_in_daemon_thread(
                    self.data_source.read_view, self._history_position, self._usage
                )
                self.error_message = None
            except TeamlogError as error:
                self.error_message = error.message
            if previous != (self.view.version, self.view.history_timestamp):
                self._preview_invalidated.set()
                self._worktrees_invalidated.set()
            self._on_view()

    async def _poll_usage(self) -> None:
        """Token counts come from the transcripts, which grow without any event."""
        while True:
            with suppress(TeamlogError):  # the header already shows an error of the log
                usage = await run_in_daemon_thread(self.data_source.read_usage)
                if usage != self._usage:
                    self._usage = usage
                    self._view_invalidated.set()
            await asyncio.sleep(_USAGE_INTERVAL_S)

    async def _follow_worktrees(self) -> None:
        """Run git after an event or a selection, and while an agent is busy; never when idle."""
        while True:
            start_time = time.monotonic()
            if await run_in_daemon_thread(self.data_source.refresh_divergence):
                self._view_invalidated.set()
            duration_s = time.monotonic() - start_time
            await asyncio.sleep(max(_MIN_GIT_INTERVAL_S, duration_s * _GIT_PAUSE_FACTOR))
            agents = list(self.data_source.current_team.agents.values())
            if not any(agent.worktree and agent.status == "busy" for agent in agents):
                await self._worktrees_invalidated.wait_and_clear()

    async def _poll_preview(self) -> None:
        """A screen also changes without any event."""
        while True:
            agent = None
            caption = ""
            if self.view.history_timestamp:
                screen = "The log keeps no screens."
            elif agent := self.data_source.find_agent(self._previewed_agent_id):
                caption = self._format_caption(agent)
                screen = await self._read_screen(agent)
            else:
                screen = "Select a row to see its agent's screen."
            self._on_preview(caption, escape_control_characters(screen))
            await asyncio.sleep(_MIN_PREVIEW_INTERVAL_S)
            is_busy = agent and agent.status in ("busy", "starting")
            interval_s = _BUSY_PREVIEW_INTERVAL_S if is_busy else _IDLE_PREVIEW_INTERVAL_S
            await self._preview_invalidated.wait_and_clear(interval_s)

    def _format_caption(self, agent: Agent) -> str:
        caption = f"· {agent.id} · {agent.provider}"
        if host := self.data_source.current_team.get_agent_host(agent):
            caption += f" on {host}"
        return caption

    async def _read_screen(self, agent: Agent) -> str:
        """Return the agent's screen, or the message of the error that prevents reading it."""
        workspace = self.data_source.workspace
        team = self.data_source.current_team
        try:
            return await run_in_daemon_thread(read_agent_screen, workspace, team, agent)
        except TeamlogError as error:
            return error.message
