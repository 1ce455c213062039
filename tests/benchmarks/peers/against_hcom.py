"""Compares three real Claude Code processes: standalone, under hcom, and under teamlog.

A message counts as delivered when the mock model server receives a request that contains it.
"""

import json
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from itertools import permutations
from statistics import median
from uuid import uuid4

from tests.agents.conftest import RealCliEnvironment
from tests.agents.model_server import ModelServer
from tests.benchmarks.delivery import open_mcp_sender
from tests.benchmarks.measure import (
    Row,
    compute_column_medians,
    measure_duration_s,
    measure_rss_mb,
    open_standalone_pane,
)
from tests.benchmarks.peers.environments import (
    PEER_BIN_DIRECTORY,
    create_environment,
    wait_for_relay_process,
)
from tests.environment import wait_until

ROUNDS_PER_PERMUTATION = 10
TURN_END_DELAY_S = 0.35  # long enough for a turn to end, including its hooks and rendering


def compare_with_hcom():
    with (
        ModelServer() as model,
        start_standalone_claude(model) as send_raw_paste,
        start_claude_under_hcom(model) as (send_hcom, list_hcom_processes),
        start_claude_under_teamlog(model) as (send_teamlog_mcp, send_teamlog_cli, relay),
    ):
        senders = [send_raw_paste, send_hcom, send_teamlog_mcp]
        for send in senders:
            measure_model_latency_ms(model, send)  # warm-up: the first turn loads a lot of code
        samples_ms = {send: [] for send in senders}
        for order in list(permutations(senders)) * ROUNDS_PER_PERMUTATION:
            for send in order:
                samples_ms[send].append(measure_model_latency_ms(model, send))
        paste_ms, hcom_ms, teamlog_ms = (median(samples_ms[send]) for send in senders)
        label = "send until the model gets it, Claude Code"
        yield Row(label, teamlog_ms, "raw paste", paste_ms, "ms")
        label = "send until the model gets it, above the raw paste"
        yield Row(label, teamlog_ms - paste_ms, "hcom", hcom_ms - paste_ms, "ms", max_ratio=1 / 2)

        hcom_mb = measure_rss_mb(*list_hcom_processes())
        yield Row("memory: for each Claude Code", measure_rss_mb(relay), "hcom", hcom_mb, "MB")

        teamlog_cli_ms, hcom_cli_ms = compute_column_medians(
            (measure_send_call_ms(send_teamlog_cli), measure_send_call_ms(send_hcom))
            for _ in range(7)
        )
        yield Row("CLI `send` returns", teamlog_cli_ms, "hcom", hcom_cli_ms, "ms")
        model.shutdown()


def measure_model_latency_ms(model, send):
    text = f"hello {uuid4().hex}"

    def find_request():
        # hcom delivers the text as hook context, not as the prompt, so search the raw request.
        return next((request for request in model.requests if text in request.raw), None)

    model.requests.clear()
    send_time = time.time()
    send(text)
    request = wait_until(find_request)
    time.sleep(TURN_END_DELAY_S)
    return (request.at - send_time) * 1000


def measure_send_call_ms(send):
    time.sleep(TURN_END_DELAY_S)
    return measure_duration_s(lambda: send("hello")) * 1000


@contextmanager
def create_claude_environment(model):
    with create_environment(RealCliEnvironment, model=model) as env:
        env.trust_directory()
        env.variables["DISABLE_AUTOUPDATER"] = "1"  # the updater would run npm during measurements
        yield env


@contextmanager
def start_standalone_claude(model):
    with (
        create_claude_environment(model) as env,
        open_standalone_pane(["claude"], env.directory, env.variables) as pane,
    ):
        sessions_directory = env.home_directory / ".claude/sessions"

        def is_idle():
            return any('"idle"' in path.read_text() for path in sessions_directory.glob("*.json"))

        wait_until(is_idle)
        yield pane.submit_line


@contextmanager
def start_claude_under_hcom(model):
    """Yield a function that sends a message, and one that lists hcom's processes."""
    with (
        create_claude_environment(model) as env,
        open_standalone_pane(["hcom", "claude"], env.directory, env.variables) as pane,
    ):

        def run_hcom(*arguments):
            command = [PEER_BIN_DIRECTORY / "hcom", *arguments]
            return subprocess.check_output(command, cwd=env.directory, env=env.variables)

        def list_listening_agents():
            return [
                agent["name"]
                for agent in json.loads(run_hcom("list", "--json"))
                if agent["status"] == "listening" and agent["hooks_bound"]
            ]

        def list_hcom_processes():
            descendants = pane.server.children(recursive=True)
            return [process for process in descendants if process.name() == "hcom"]

        wait_until(list_hcom_processes)
        (name,) = wait_until(list_listening_agents)
        yield partial(run_hcom, "send", "-b", f"@{name}", "--"), list_hcom_processes


@contextmanager
def start_claude_under_teamlog(model):
    """Yield functions that send a message by MCP and by the CLI, and the agent's relay process."""
    with create_claude_environment(model) as env:
        agent = env.start_team({"w": {"provider": "claude"}}, transport="paste")["agents"]["w"]
        with open_mcp_sender(env.workspace, "w") as send:
            yield send, partial(env.send_message, "w"), wait_for_relay_process(agent)
