"""The duration of CLI commands, including team start and restart."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks.measure import (
    TEAMLOG,
    Operation,
    Row,
    measure_duration_s,
    measure_medians_ms,
    prepare_process,
    wait_for_sdk_import,
    wait_until,
)

START_AGENT_COUNT = 16
_BASELINE_PROGRAM = "import click, orjson, socket"


class _CliCase(NamedTuple):
    label: str | None  # None for a cleanup command, which is not reported
    arguments: list[str]
    max_ratio: float | None = None


def measure_cli_commands() -> Iterator[Row]:
    with create_sandbox({f"w{index}": {} for index in range(8)}) as team:
        team.start()
        large_file = team.directory / "large"
        large_file.write_text("a line of text\n" * 69_000)
        wait_for_sdk_import()
        team.send_command("send", to="w0", content="hello", until="answered")
        cases_with_targets = [
            _CliCase("`send`", ["send", "w2", "hello"], max_ratio=1.3),
            _CliCase("`status --json`", ["status", "--json"], max_ratio=1.3),
            _CliCase("`status`", ["status"], max_ratio=2),
        ]
        other_cases = [
            _CliCase("`inbox`", ["inbox", "w0"]),
            _CliCase("`events --limit 50`", ["events", "--limit", "50"]),
            _CliCase("`why`", ["why", "w0"]),
            _CliCase("`teams`", ["teams"]),
            _CliCase("`peek`", ["peek", "w0"]),
            _CliCase("`send` of 1 MB", ["send", "w1", "--file", str(large_file)]),
        ]
        yield from _measure_cases(team, cases_with_targets, round_count=40)
        yield from _measure_cases(team, other_cases, round_count=7)


def _measure_cases(team: Sandbox, cases: list[_CliCase], round_count: int) -> Iterator[Row]:
    """Compare each case with a Python process that only imports the CLI's dependencies."""
    baseline_ms, *durations_ms = measure_medians_ms(
        round_count,
        prepare_process(sys.executable, "-c", _BASELINE_PROGRAM, team=team),
        *(prepare_process(TEAMLOG, *case.arguments, team=team) for case in cases),
    )
    for case, duration_ms in zip(cases, durations_ms, strict=True):
        if case.label:
            yield Row(f"CLI {case.label}", duration_ms, "floor", baseline_ms, "ms", case.max_ratio)


def measure_leader_claim() -> Iterator[Row]:
    """Two leaders claim the team alternately, so each claim also fences a live pane."""
    with create_sandbox({"w": {}}) as team, open_leader_panes(team, 2) as pane_environments:
        team.start()
        wait_for_sdk_import()
        claims = [
            prepare_process(TEAMLOG, "claim-leader", "--confirm", team=team, **variables)
            for variables in pane_environments
        ]
        send = prepare_process(TEAMLOG, "send", "w", "hello", team=team)
        *claims_ms, send_ms = measure_medians_ms(25, *claims, send)
        yield Row("CLI `claim-leader`", max(claims_ms), "`send`", send_ms, "ms", max_ratio=1.5)

        def prepare_delivery(to: str) -> Operation:
            return lambda: team.send_command("send", to=to, content="hello", until="delivered")

        leader_ms, worker_ms = measure_medians_ms(
            25, prepare_delivery("leader"), prepare_delivery("w")
        )
        yield Row("send until delivered, to a leader", leader_ms, "to a worker", worker_ms, "ms")


@contextmanager
def open_leader_panes(team: Sandbox, pane_count: int) -> Iterator[list[dict[str, str]]]:
    """Run fake agents in a separate tmux server, and yield each pane's environment variables."""
    socket_path = str(team.home_directory / "own.sock")
    tmux = ["tmux", "-f", "/dev/null", "-S", socket_path]
    try:
        for index in range(pane_count):
            command = prepare_standalone_agent(team, f"leader{index}")
            subprocess.run([*tmux, "new-session", "-d", *command], check=True, cwd=team.directory)
        yield [
            {"TMUX": f"{socket_path},0,0", "TMUX_PANE": f"%{index}"} for index in range(pane_count)
        ]
    finally:
        subprocess.run([*tmux, "kill-server"])


def prepare_standalone_agent(team: Sandbox, name: str) -> list[str]:
    """Write the configuration of a fake agent outside the team, and return its command line."""
    config = {
        "name": name,
        "script": {},
        "session_id": name,
        "transcript": f"{team.home_directory}/{name}",
    }
    config_path = team.home_directory / f"{name}.json"
    config_path.write_text(json.dumps(config))
    return build_isolated_python_command("teamlog.tools.fake.agent", str(config_path))


def measure_team_start() -> Iterator[Row]:
    starts_s = []
    baselines_s = []
    warm_restarts_s = []
    cold_restarts_s = []
    for round_index in range(11):
        with create_sandbox({f"w{index}": {} for index in range(START_AGENT_COUNT)}) as team:
            baselines_s.append(_measure_standalone_start_s(team))
            quick_start = prepare_process(TEAMLOG, "quick-start", "--yes", team=team)
            starts_s.append(measure_duration_s(quick_start))
            if round_index % 5 != 0:
                continue  # restarts are well within their target, and slow to set up
            team.send_command("send", to="*", content="hello", until="answered")
            wait_for_sdk_import()
            restart = prepare_process(TEAMLOG, "restart", team=team)
            warm_restarts_s.append(measure_duration_s(restart))
            team.stop()
            cold_restarts_s.append(measure_duration_s(restart))
    start_s = median(starts_s)
    label = f"start {START_AGENT_COUNT} agents"
    yield Row(label, start_s, "bare tmux", median(baselines_s), "s", max_ratio=3)
    for state, restarts_s in (("that run", warm_restarts_s), ("after a shutdown", cold_restarts_s)):
        label = f"restart {START_AGENT_COUNT} agents {state}"
        yield Row(label, median(restarts_s), "their first start", start_s, "s", max_ratio=1.5)


def _measure_standalone_start_s(team: Sandbox) -> float:
    """Time the same agents in plain tmux, with no MCP server, until each shows its input field."""
    tmux = ["tmux", "-f", "/dev/null", "-S", str(team.home_directory / "bare.sock")]
    agent_command = prepare_standalone_agent(team, "w")
    new_windows = [";", "new-window", "-d", *agent_command] * (START_AGENT_COUNT - 1)

    def are_all_agents_ready() -> bool:
        cursor_columns = subprocess.check_output([*tmux, "list-panes", "-a", "-F", "#{cursor_x}"])
        return cursor_columns.split() == [b"2"] * START_AGENT_COUNT

    def start_agents() -> None:
        subprocess.run([*tmux, "new-session", "-d", *agent_command, *new_windows], check=True)
        wait_until(are_all_agents_ready, poll_interval_s=0.02)

    try:
        return measure_duration_s(start_agents)
    finally:
        subprocess.run([*tmux, "kill-server"])


def measure_lifecycle_commands() -> Iterator[Row]:
    with create_sandbox({f"w{index}": {} for index in range(8)}) as team:
        team.start()
        team.send_command("send", to="*", content="hello", until="answered")
        wait_for_sdk_import()
        cases = [
            _CliCase("`add-agent`", ["add-agent", "new"]),
            _CliCase("`remove-agent`", ["remove-agent", "new"]),
            _CliCase("`fork-agent`", ["fork-agent", "w0", "--as", "twin"]),
            _CliCase("`stop-agent`", ["stop-agent", "twin"]),
            _CliCase("`start-agent`", ["start-agent", "twin"]),
            _CliCase("`handoff`", ["handoff", "w1"]),
            _CliCase(None, ["remove-agent", "twin"]),
        ]
        yield from _measure_cases(team, cases, round_count=7)
