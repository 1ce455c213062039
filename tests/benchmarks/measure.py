"""Timing and resource measurement, the raw-paste baseline, and the Markdown report."""

import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import orjson
import psutil

from teamlog.infra.processes.tree import is_alive
from teamlog.infra.tmux.server import require_tmux
from teamlog.tools.sandbox import Sandbox

TEAMLOG = str(Path(sys.executable).with_name("teamlog"))
MACHINE_LINE_PREFIX = "Measured on "
_TABLE_HEADER = "| Work | teamlog | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|"
_WAIT_TIMEOUT_S = 120

Operation = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """One table row. `max_ratio` or `min_ratio` is the target for `value / baseline_value`."""

    label: str
    value: float
    baseline_label: str
    baseline_value: float
    unit: str
    max_ratio: float | None = None
    min_ratio: float | None = None

    def __str__(self) -> str:
        # A baseline that is a difference of times can be negative, which would invert the ratio.
        ratio = f"{self.value / self.baseline_value:.3g}" if self.baseline_value > 0 else ""
        target = ""
        verdict = ""
        if self.max_ratio:
            target = f"≤ {self.max_ratio:.3g}"
            verdict = "yes" if self.value <= self.max_ratio * self.baseline_value else "NO"
        elif self.min_ratio:
            target = f"≥ {self.min_ratio:.3g}"
            verdict = "yes" if self.value >= self.min_ratio * self.baseline_value else "NO"
        value = f"{_format_number(self.value)} {self.unit}"
        baseline = f"{self.baseline_label}: {_format_number(self.baseline_value)} {self.unit}"
        return f"| {self.label} | {value} | {baseline} | {ratio} | {target} | {verdict} |"


def print_report(sections: Mapping[str, Callable[[], Iterator[Row]]], names: list[str]) -> None:
    """Run the sections in `names`, or all if it is empty, and print one table for each."""
    if unknown_names := set(names) - sections.keys():
        sys.exit(f"Unknown section: {', '.join(unknown_names)}. Choose from: {', '.join(sections)}")
    hardware = f"{os.cpu_count()} cores of {_read_processor_name()}"
    software = f"Python {platform.python_version()} and {require_tmux()}"
    print(f"{MACHINE_LINE_PREFIX}{hardware}, with {software}.")
    for name in names or sections:
        start_time = time.monotonic()
        print(f"\n## `{name}`\n\n{_TABLE_HEADER}", flush=True)
        for row in sections[name]():
            print(row, flush=True)
        print(f"\nIt took {time.monotonic() - start_time:.0f} s.")


def _read_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def compute_p95(values: Iterable[float]) -> float:
    return quantiles(values, n=20)[-1]


def compute_column_medians(rows: Iterable[Iterable[float]]) -> list[float]:
    return [median(column) for column in zip(*rows, strict=True)]


def measure_duration_s(operation: Operation) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def measure_medians_ms(round_count: int, *operations: Operation) -> list[float]:
    """Return each operation's median duration. They are interleaved to share any system noise."""
    factories = [repeat(operation).__next__ for operation in operations]
    return measure_prepared_medians_ms(round_count, *factories)


def measure_prepared_medians_ms(
    round_count: int, *factories: Callable[[], Operation]
) -> list[float]:
    """Like `measure_medians_ms`, but an untimed factory prepares the operation of each round."""

    def measure_after_pause_s(operation: Operation) -> float:
        time.sleep(0.02)  # lets the previous operation's background work finish
        return measure_duration_s(operation)

    rounds = [
        [measure_after_pause_s(prepare()) for prepare in factories] for _ in range(round_count)
    ]
    return [median_s * 1000 for median_s in compute_column_medians(rounds)]


def prepare_process(*argv: str, team: Sandbox, **variables: str) -> Operation:
    """Return an operation that runs `argv` in `team`'s workspace and raises if it fails."""
    environment = {
        "PATH": os.environ["PATH"],
        "TEAMLOG_HOME": str(team.home_directory),
        **variables,
    }

    def run_process() -> None:
        result = subprocess.run(
            argv, cwd=team.directory, env=environment, input=b"", capture_output=True
        )
        if result.returncode:
            output = result.stderr or result.stdout
            raise RuntimeError(f"{shlex.join(argv)[:200]} failed: {output!r}")

    return run_process


def wait_until(condition: Callable[[], object], poll_interval_s: float = 0.002) -> None:
    deadline = time.monotonic() + _WAIT_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition!r} was still false after {_WAIT_TIMEOUT_S} s")
        time.sleep(poll_interval_s)


def read_turn_start_times(transcript_path: str) -> list[float]:
    """Return the times at which a fake agent received each prompt, by the agent's clock."""
    return _read_record_times(transcript_path, "user")


def read_turn_end_times(transcript_path: str) -> list[float]:
    """Return the times at which a fake agent became idle, by the agent's clock."""
    return _read_record_times(transcript_path, "system")


def _read_record_times(transcript_path: str, record_type: str) -> list[float]:
    if not os.path.exists(transcript_path):
        return []
    complete_lines = Path(transcript_path).read_bytes().split(b"\n")[:-1]
    records: list[dict[str, Any]] = [orjson.loads(line) for line in complete_lines]
    return [record["at"] for record in records if record["type"] == record_type]


def wait_for_sdk_import() -> None:
    """A coordinator imports the MCP SDK 2 s after an agent starts, which distorts a timing."""
    time.sleep(3.5)


def measure_rss_mb(*processes: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def measure_cpu_percents(duration_s: float, *groups: list[psutil.Process]) -> list[float]:
    """Return each group's CPU usage, including descendants, as a percentage of one core."""
    trees = [
        {process for root in group for process in (root, *root.children(recursive=True))}
        for group in groups
    ]

    def read_cpu_time_s(tree: set[psutil.Process]) -> float:
        total_s = 0.0
        for process in tree:
            with suppress(psutil.NoSuchProcess):  # its parent's child times now include it
                total_s += sum(process.cpu_times()[:4])
        return total_s

    initial_times_s = [read_cpu_time_s(tree) for tree in trees]
    time.sleep(duration_s)
    return [
        (read_cpu_time_s(tree) - initial_s) / duration_s * 100
        for tree, initial_s in zip(trees, initial_times_s, strict=True)
    ]


def kill_process_tree(root: psutil.Process) -> None:
    """Kill `root` and its descendants, and wait so that their directory can be deleted safely."""
    tree = [root, *root.children(recursive=True)]
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(is_alive(process.pid) for process in tree))


@dataclass(frozen=True)
class StandalonePane:
    """A tmux pane that teamlog does not manage."""

    server: psutil.Process
    submit_line: Callable[[str], object]  # pastes one line and presses Enter


@contextmanager
def open_standalone_pane(
    argv: list[str], directory: Path, environment: dict[str, str]
) -> Iterator[StandalonePane]:
    """Run `argv` in a new tmux server. A client stays attached, so a paste spawns no process."""
    tmux = ["tmux", "-f", "/dev/null", "-S", f"{directory}/bare.sock"]
    # The size equals that of teamlog's panes, because rendering is part of the measured time.
    new_session = ["new-session", "-d", "-x", "160", "-y", "48", "-P", "-F", "#{pid}", *argv]
    server_pid = subprocess.check_output([*tmux, *new_session], cwd=directory, env=environment)
    server = psutil.Process(int(server_pid))
    attach_command = [*tmux, "-C", "attach", "-f", "no-output,ignore-size"]
    with subprocess.Popen(
        attach_command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as client:

        def submit_line(line: str) -> None:
            assert client.stdin
            commands = f"set-buffer {shlex.quote(line)} ; paste-buffer -dp ; send-keys Enter\n"
            os.write(client.stdin.fileno(), commands.encode())

        try:
            yield StandalonePane(server, submit_line)
        finally:
            kill_process_tree(server)
            client.kill()  # it can outlive a server that was killed
