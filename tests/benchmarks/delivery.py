"""Message latency and throughput, and idle CPU usage. Times come from the agents' transcripts."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle
from statistics import median

import psutil

from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.workspace import Workspace
from teamlog.projections.replies.teams import StartTeamReply
from teamlog.tools.fake.mcp_client import McpClient
from teamlog.tools.sandbox import create_sandbox
from tests.benchmarks.commands import prepare_standalone_agent
from tests.benchmarks.measure import (
    Operation,
    Row,
    compute_column_medians,
    measure_cpu_percents,
    open_standalone_pane,
    read_turn_end_times,
    read_turn_start_times,
    wait_for_sdk_import,
    wait_until,
)

TURN_MS = 50
SEND_COUNT = 100
QUEUE_LENGTH = 25
EIGHT_AGENT_SCRIPTS = {f"w{index}": {"turn_ms": TURN_MS} for index in range(8)}
QUEUE_LABEL = f"{len(EIGHT_AGENT_SCRIPTS)} agents x {QUEUE_LENGTH} messages"
IDLE_CPU_LABEL = f"idle CPU, {len(EIGHT_AGENT_SCRIPTS)} agents, with tmux"
_BACKLOG_LENGTH = 50

Sender = Callable[[str], object]


@contextmanager
def open_mcp_client(workspace: Workspace) -> Iterator[McpClient]:
    relay_command = build_isolated_python_command("teamlog.infra.relay", workspace.directory)
    with closing(McpClient(relay_command)) as client:
        client.send_request("ping")  # the MCP SDK serves it, so the SDK is imported afterwards
        yield client


def _create_sender(client: McpClient, recipient: str) -> Sender:
    return lambda text: client.call_tool("send_message", to=recipient, content=text)


@contextmanager
def open_mcp_sender(workspace: Workspace, recipient: str) -> Iterator[Sender]:
    with open_mcp_client(workspace) as client:
        yield _create_sender(client, recipient)


def measure_submit_latency_ms(send: Sender, transcript_path: str) -> float:
    """Time one message until an idle agent receives it. Return once the agent is idle again."""
    turn_count = len(read_turn_end_times(transcript_path))
    send_time = time.time()
    send("hello")
    time.sleep(TURN_MS / 1000 + 0.03)  # polling now would compete with the delivery for CPU
    wait_until(lambda: len(read_turn_end_times(transcript_path)) > turn_count)
    return (read_turn_start_times(transcript_path)[turn_count] - send_time) * 1000


def measure_latency() -> Iterator[Row]:
    with create_sandbox({"w": {"turn_ms": TURN_MS}}) as team:
        transcript_path = team.start()["agents"]["w"]["transcript"]
        baseline_command = prepare_standalone_agent(team, "bare")
        baseline_transcript = f"{team.home_directory}/bare"
        environment = {"PATH": os.environ["PATH"]}
        with (
            open_standalone_pane(baseline_command, team.home_directory, environment) as pane,
            open_mcp_sender(team.workspace, "w") as send,
        ):
            rounds = [
                (
                    measure_submit_latency_ms(send, transcript_path),
                    measure_submit_latency_ms(pane.submit_line, baseline_transcript),
                )
                for _ in range(SEND_COUNT)
            ]
        latency_ms, baseline_ms = compute_column_medians(rounds)
        yield Row("MCP send until submitted", latency_ms, "raw paste", baseline_ms, "ms")

        for _ in range(_BACKLOG_LENGTH):
            team.send_command("send", to="w", content="hello")
        wait_until(
            lambda: len(read_turn_end_times(transcript_path)) == SEND_COUNT + _BACKLOG_LENGTH,
            poll_interval_s=0.5,
        )
        end_times = read_turn_end_times(transcript_path)[SEND_COUNT:-1]
        next_start_times = read_turn_start_times(transcript_path)[SEND_COUNT + 1 :]
        gaps_s = [start - end for end, start in zip(end_times, next_start_times, strict=True)]
        gap_ms = median(gaps_s) * 1000
        yield Row("idle until the next message", gap_ms, "the same", baseline_ms, "ms")


def measure_large_team_latency() -> Iterator[Row]:
    """Alternate between two running teams, and send to each team's agents round-robin."""
    with ExitStack() as stack:
        recipient_cycles = []
        for agent_count in (4, 64):
            scripts = {f"w{index}": {"turn_ms": TURN_MS} for index in range(agent_count)}
            team = stack.enter_context(create_sandbox(scripts))
            agents = team.start()["agents"]
            client = stack.enter_context(open_mcp_client(team.workspace))
            recipients = [
                (_create_sender(client, name), agent["transcript"])
                for name, agent in agents.items()
            ]
            recipient_cycles.append(cycle(recipients))
        rounds = [
            [measure_submit_latency_ms(*next(recipients)) for recipients in recipient_cycles]
            for _ in range(128)
        ]
    small_ms, large_ms = compute_column_medians(rounds)
    label = "MCP send until submitted, 64 agents"
    yield Row(label, large_ms, "4 agents", small_ms, "ms", max_ratio=1.5)


def measure_queue_drain() -> Iterator[Row]:
    durations_s = []
    for _ in range(3):
        with create_sandbox(EIGHT_AGENT_SCRIPTS) as team:
            broadcast = partial(team.send_command, "send", to="*", content="hello")
            durations_s.append(measure_drain_s([broadcast], list_transcript_paths(team.start())))
    ideal_s = QUEUE_LENGTH * TURN_MS / 1000
    yield Row(
        QUEUE_LABEL, median(durations_s), f"{QUEUE_LENGTH} turns", ideal_s, "s", max_ratio=1.5
    )


def list_transcript_paths(start_reply: StartTeamReply) -> list[str]:
    return [agent["transcript"] for agent in start_reply["agents"].values()]


def measure_drain_s(senders: list[Operation], transcript_paths: list[str]) -> float:
    """Run `senders` concurrently, and time from the first message until the last turn ends."""

    def read_all_end_times() -> list[float]:
        return [end_time for path in transcript_paths for end_time in read_turn_end_times(path)]

    def fill_queue(send: Operation) -> None:
        for _ in range(QUEUE_LENGTH):
            send()

    expected_turn_count = len(read_all_end_times()) + QUEUE_LENGTH * len(EIGHT_AGENT_SCRIPTS)
    start_time = time.time()
    with ThreadPoolExecutor(len(senders)) as executor:
        list(executor.map(fill_queue, senders))  # consuming the results propagates exceptions
    wait_until(lambda: len(read_all_end_times()) == expected_turn_count, poll_interval_s=0.5)
    return max(read_all_end_times()) - start_time


def find_root_processes(start_reply: StartTeamReply) -> list[psutil.Process]:
    """Return the supervisor and the tmux server, the ancestors of a team's other processes."""
    first_agent = next(iter(start_reply["agents"].values()))
    child_pids = [start_reply["coordinator"]["pid"], first_agent["pid"]]
    return [psutil.Process(psutil.Process(pid).ppid()) for pid in child_pids]


def measure_idle_cpu() -> Iterator[Row]:
    with create_sandbox(EIGHT_AGENT_SCRIPTS) as team:
        start_reply = team.start()
        team.send_command("send", to="*", content="hello", until="answered")
        wait_for_sdk_import()
        (cpu_percent,) = measure_cpu_percents(20, find_root_processes(start_reply))
        yield Row(IDLE_CPU_LABEL, cpu_percent, "limit", 0.3, "%", max_ratio=1)
