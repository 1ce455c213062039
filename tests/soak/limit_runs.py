"""Measures time and memory at a quarter of each limit, just below it and just above it."""

import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import psutil

from tests.soak import limits, resource_usage
from tests.soak.report import Row
from tests.soak.trials import run_trial

MAX_MEMORY_MB = 300
MAX_REJECTION_DURATION_S = 3

_MAX_DURATION_RATIO = 8  # at 4 times the size: twice linear growth, and half of quadratic growth
_DURATION_TOLERANCE_S = 1
_SAMPLE_INTERVAL_S = 0.05


class Measurement(NamedTuple):
    reply: dict
    duration_s: float
    peak_memory_mb: float  # of the largest of the coordinator, the tmux server and the command


def measure_limits(names, timeout_s):
    """Return the rows of the limits whose name contains one of `names`; by default, of all."""
    rows = [Row("limit", "at a quarter → just below → just above")]
    for limit in (*limits.FAST_LIMITS, *limits.SLOW_LIMITS):
        if names and not any(name in limit.name for name in names):
            continue
        limit_row, *cleanup_rows = run_trial(partial(_measure_limit, limit=limit), timeout_s)
        rows.append(limit_row._replace(label=f"{limit.name}, {limit.size:,}"))
        rows.extend(row for row in cleanup_rows if not row.passed)
    return rows


def _measure_limit(env, limit):
    limits.start_team(env)
    call_tool = limits.prepare_tool_call(env, metadata=None)
    call_tool()  # loads the MCP SDK before the measurements
    quarter = _measure_request(env, limit, limit.accepted_size // 4)
    below = _measure_request(env, limit, limit.accepted_size)
    version = limits.wait_for_stable_version(env)
    above = _measure_request(env, limit, limit.rejected_size)

    failures = []
    if not (quarter.reply["ok"] and below.reply["ok"]):
        failures.append(f"rejected below the limit: {below.reply.get('error')}")
    if not limit.is_named_in_error(above.reply):
        failures.append("no error names the limit")
    if env.send_command("status")["version"] != version:
        failures.append("stored an event above the limit")
    if above.duration_s >= MAX_REJECTION_DURATION_S:
        failures.append("rejected too slowly")
    if below.duration_s >= _MAX_DURATION_RATIO * quarter.duration_s + _DURATION_TOLERANCE_S:
        failures.append("duration grows too fast")
    if max(below.peak_memory_mb, above.peak_memory_mb) >= MAX_MEMORY_MB:
        failures.append("too much memory")
    summary = " → ".join(
        f"{measurement.duration_s:5.2f} s {measurement.peak_memory_mb:3.0f} MB"
        for measurement in (quarter, below, above)
    )
    return [Row(limit.name, "; ".join([summary, *failures]), passed=not failures)]


def _measure_request(env, limit, size):
    send_request = limit.prepare_request(env, size)
    coordinator = resource_usage.get_coordinator_process(env)
    tmux_server = resource_usage.get_tmux_server_process(env)
    finished = threading.Event()
    rss_samples = []

    def sample_memory():
        while not finished.wait(_SAMPLE_INTERVAL_S):
            for process in (coordinator, tmux_server, *psutil.Process().children()):
                with suppress(psutil.NoSuchProcess):
                    rss_samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    started_at = time.monotonic()
    sampler.start()
    try:
        reply = send_request()
        duration_s = time.monotonic() - started_at
    finally:
        finished.set()
        sampler.join()
    rss_samples.append(coordinator.memory_info().rss)
    return Measurement(reply, duration_s, peak_memory_mb=max(rss_samples) / limits.MIB)
