"""Tracks how a pane's screen changes over time."""

import time
from dataclasses import replace
from datetime import UTC, datetime

from teamlog.domain.observations import PaneObservation, Screen
from teamlog.infra.coordinator.controllers.agents.transcript_monitor import TranscriptMonitor
from teamlog.infra.tmux.panes import Capture

# After this, a CLI counts as listening without a relay: the user's settings can keep teamlog's MCP
# server from starting.
_RELAY_CONNECT_TIMEOUT_S = 10
_STATIC_SCREEN_TIMEOUT_S = 3


class ScreenMonitor:
    """Measures, on the monotonic clock, the durations in the observations of one launch."""

    def __init__(self, transcript_monitor: TranscriptMonitor) -> None:
        self._transcript_monitor = transcript_monitor
        self.last_screen: list[str] = []
        self._screen_kind = "unknown"
        self._content: list[object] = []
        now = time.monotonic()
        self._kind_change_time = now
        self._content_change_time = now
        self._activity_time = now
        self._key_press_time = now
        self._output_time = now
        self._transcript_offset = 0

    def record_output(self, age_s: float) -> None:
        """Record output from `age_s` seconds ago that the screen and the transcript do not show."""
        self._output_time = max(self._output_time, time.monotonic() - max(age_s, 0))

    def record_key_press(self) -> None:
        self._key_press_time = time.monotonic()

    def record_activity(self) -> None:
        self._activity_time = time.monotonic()

    @property
    def inactive_s(self) -> float:
        """The time since the controller last acted, or the pane was last busy or held."""
        return time.monotonic() - self._activity_time

    def observe_screen(
        self, capture: Capture, screen: Screen, is_listening: bool
    ) -> PaneObservation:
        """Record `capture` and its parsed `screen`, and return the observation of them."""
        now = time.monotonic()
        monitor = self._transcript_monitor
        if screen.kind != self._screen_kind:
            self._kind_change_time = now
        if screen.kind == "box" and not screen.busy:
            monitor.record_idle_screen()
        # The lines from the cursor down are ignored: a status line there may contain a clock.
        content = [monitor.is_turn_open, screen, capture.title, *capture.lines[: capture.cursor_y]]
        if content != self._content:
            self._content = content
            self._content_change_time = now
        elif now - self._content_change_time > _STATIC_SCREEN_TIMEOUT_S and screen.kind == "box":
            # A working CLI changes its screen. If the hooks and a static screen disagree, the CLI
            # is idle.
            if not screen.busy:
                monitor.end_turn()  # no event ends a prompt that another hook blocked
            elif not monitor.is_turn_open:
                screen = replace(screen, busy=False)  # the spinner is stale
        if screen.busy or capture.hold_reason or monitor.is_turn_open:
            self._activity_time = now
        transcript_offset = monitor.transcript.offset if monitor.transcript else 0
        # A CLI's spinner changes its screen, so only a program with no transcript has output there.
        is_idle = screen.kind != "output" and not (screen.busy or monitor.is_turn_open)
        if is_idle or transcript_offset != self._transcript_offset:
            self._output_time = now
        elif not monitor.transcript:
            self._output_time = max(self._output_time, self._content_change_time)
        self._transcript_offset = transcript_offset
        self._screen_kind = screen.kind
        self.last_screen = capture.lines
        shown_s = now - self._kind_change_time
        is_ready = is_listening and not monitor.is_starting
        return PaneObservation(
            now=datetime.now(UTC),
            screen=screen,
            input_block_reason=capture.hold_reason,
            is_reading_input=is_ready or shown_s > _RELAY_CONNECT_TIMEOUT_S,
            is_turn_open=monitor.is_turn_open,
            transcript_offset=transcript_offset,
            silent_s=now - self._output_time,
            screen_age_s=shown_s,
            waited_s=self.inactive_s,
            since_key_s=now - self._key_press_time,
            question=monitor.turns.question,
            reset_time=monitor.turns.reset_time,
        )
