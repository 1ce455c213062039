"""Latency, CPU and memory of `teamlog top`, run as a process on a 160 x 48 pseudo-terminal."""

import os
import pty
import select
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import orjson
import psutil

from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks import histories
from tests.benchmarks.measure import (
    TEAMLOG,
    Operation,
    Row,
    compute_p95,
    kill_process_tree,
    measure_cpu_percents,
    measure_duration_s,
    measure_rss_mb,
    prepare_process,
    wait_for_sdk_import,
)

_SLOW_AGENTS = [f"slow{index}" for index in range(7)]
_SCRIPTS = {"w": {}, **{name: {"turn_ms": 3_600_000} for name in _SLOW_AGENTS}}
_ROUND_COUNT = 100
_BURST_EVENT_COUNT = 50_000
_IDLE_DURATION_S = 30
_OUTPUT_TIMEOUT_S = 120
_READ_SIZE = 65_536


class _Dashboard:
    """A running `teamlog top`, and the master side of its pseudo-terminal."""

    def __init__(self, master_fd: int, process: psutil.Process) -> None:
        self._master_fd = master_fd
        self.process = process

    def wait_for_text(self, text: str) -> None:
        output = b""
        while text.encode() not in output:
            if not select.select([self._master_fd], [], [], _OUTPUT_TIMEOUT_S)[0]:
                raise TimeoutError(f"no output for {_OUTPUT_TIMEOUT_S} s; expected {text!r}")
            output = output[-len(text) :] + os.read(self._master_fd, _READ_SIZE)

    def discard_output(self, duration_s: float) -> None:
        """Keep reading for `duration_s`, because a full terminal buffer blocks the dashboard."""
        deadline = time.monotonic() + duration_s
        while (remaining_s := deadline - time.monotonic()) > 0:
            if select.select([self._master_fd], [], [], remaining_s)[0]:
                os.read(self._master_fd, _READ_SIZE)

    def measure_idle_cpu_percent(self) -> float:
        self.discard_output(6)
        with ThreadPoolExecutor() as executor:
            future = executor.submit(measure_cpu_percents, _IDLE_DURATION_S, [self.process])
            self.discard_output(_IDLE_DURATION_S)
        return future.result()[0]


@contextmanager
def _open_dashboard(team: Sandbox) -> Iterator[_Dashboard]:
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (48, 160))
    environment = {
        "PATH": os.environ["PATH"],
        "TEAMLOG_HOME": str(team.home_directory),
        "LANG": "C.UTF-8",
        "TERM": "xterm-256color",
    }
    with subprocess.Popen(
        [TEAMLOG, "top"],
        cwd=team.directory,
        env=environment,
        stdin=slave_fd,
        stdout=slave_fd,
        stderr=slave_fd,
    ) as process:
        dashboard = _Dashboard(master_fd, psutil.Process(process.pid))
        try:
            dashboard.wait_for_text("Timeline")
            yield dashboard
        finally:
            kill_process_tree(dashboard.process)
            os.close(master_fd)
            os.close(slave_fd)


def _prepare_append(team: Sandbox, event_count: int) -> tuple[Operation, str]:
    """Return an operation that appends `event_count` events, and a marker unique to the last."""
    last_marker = f"m{os.urandom(4).hex()}"
    markers = ["filler"] * (event_count - 1) + [last_marker]
    lines = [orjson.dumps({"event": "x.b", "mark": marker}) for marker in markers]
    path = team.directory / "events.jsonl"
    path.write_bytes(b"\n".join(lines))
    return lambda: team.send_command("append", path=str(path)), last_marker


def _measure_event_latency(team: Sandbox, dashboard: _Dashboard, scenario: str) -> Iterator[Row]:
    def measure_one_event_ms() -> float:
        dashboard.discard_output(0.15)
        append_event, marker = _prepare_append(team, 1)
        append_s = measure_duration_s(append_event)
        render_s = measure_duration_s(lambda: dashboard.wait_for_text(marker))
        return (append_s + render_s) * 1000

    latencies_ms = [measure_one_event_ms() for _ in range(_ROUND_COUNT)]
    label = f"an event appears, {scenario}"
    yield Row(label, median(latencies_ms), "limit", 100, "ms", max_ratio=1)
    yield Row(f"{label}, p95", compute_p95(latencies_ms), "limit", 100, "ms", max_ratio=1)


def _measure_burst_latency_ms(team: Sandbox, dashboard: _Dashboard) -> float:
    append_events, marker = _prepare_append(team, _BURST_EVENT_COUNT)
    append_events()
    return measure_duration_s(lambda: dashboard.wait_for_text(marker)) * 1000


def _measure_bursts(team: Sandbox, dashboard: _Dashboard) -> Iterator[Row]:
    latencies_ms = [_measure_burst_latency_ms(team, dashboard)]
    before_mb = measure_rss_mb(dashboard.process)
    latencies_ms += [_measure_burst_latency_ms(team, dashboard) for _ in range(4)]
    yield Row("the last of 50,000 events appears", median(latencies_ms), "limit for one", 100, "ms")
    after_mb = measure_rss_mb(dashboard.process)
    label = "memory after 200,000 more events"
    yield Row(label, after_mb, "before", before_mb, "MB", max_ratio=1.2)


def measure_dashboard() -> Iterator[Row]:
    with create_sandbox(_SCRIPTS) as team:
        histories.populate_log(team, 1_000_000)
        team.send_command("restart", environment={}, allow_fresh=True)
        wait_for_sdk_import()
        import_textual = prepare_process(sys.executable, "-c", "import textual.app", team=team)
        baseline_s = measure_duration_s(import_textual)
        start_time = time.perf_counter()
        with _open_dashboard(team) as dashboard:
            startup_s = time.perf_counter() - start_time
            yield Row("first screen", startup_s, "importing Textual", baseline_s, "s")
            yield from _measure_event_latency(team, dashboard, "1,000,000 events")
            cpu_percent = dashboard.measure_idle_cpu_percent()
            yield Row("idle CPU, 1,000,000 events", cpu_percent, "limit", 1, "%", max_ratio=1)
            yield from _measure_bursts(team, dashboard)

            for _ in range(10_000 // len(_SLOW_AGENTS) + 1):
                team.send_command("send", to=_SLOW_AGENTS, content="a long job")
                dashboard.discard_output(0.001)
            yield from _measure_event_latency(team, dashboard, "10,000 routes wait")
            cpu_percent = dashboard.measure_idle_cpu_percent()
            yield Row("CPU, 10,000 routes wait", cpu_percent, "limit at rest", 1, "%")
