"""Only the time that an agent is busy counts as silence."""

import time

from teamlog.domain.observations import Screen
from teamlog.infra.coordinator.controllers.agents.screen_monitor import ScreenMonitor
from teamlog.infra.coordinator.controllers.agents.transcript_monitor import TranscriptMonitor
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.transcript import TranscriptReader
from teamlog.infra.tmux.panes import Capture


def test_an_idle_period_is_not_silence_and_a_spinner_is_not_output(tmp_path, monkeypatch):
    transcript_monitor = TranscriptMonitor(str(tmp_path))
    transcript_monitor.transcript = TranscriptReader(PROVIDERS["claude"], str(tmp_path / "t"), 0)
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    monitor = ScreenMonitor(transcript_monitor)

    def measure_silence(now, is_busy):
        monkeypatch.setattr(time, "monotonic", lambda: now)
        capture = Capture(lines=[f"spinner {now}", ""], cursor_x=0, cursor_y=1)
        return monitor.observe_screen(capture, Screen(kind="box", busy=is_busy), True).silent_s

    assert measure_silence(10, is_busy=False) == 0
    assert measure_silence(5000, is_busy=False) == 0
    assert measure_silence(5001, is_busy=True) == 1
    assert measure_silence(6000, is_busy=True) == 1000
