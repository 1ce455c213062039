"""Compares teamlog with CAO. Each delivers to a fake agent, whose transcript gives the times."""

import time
from contextlib import contextmanager
from functools import partial
from statistics import median, quantiles

import psutil

from tests.benchmarks import delivery
from tests.benchmarks.commands import START_AGENT_COUNT
from tests.benchmarks.delivery import TURN_MS, measure_submit_latency_ms, open_mcp_sender
from tests.benchmarks.measure import (
    Row,
    compute_column_medians,
    measure_cpu_percents,
    measure_duration_s,
    measure_medians_ms,
    measure_rss_mb,
    read_turn_end_times,
    read_turn_start_times,
    wait_for_sdk_import,
)
from tests.benchmarks.peers.cao import find_tmux_server, start_cao_orchestrator, start_cao_session
from tests.benchmarks.peers.environments import (
    Orchestrator,
    create_environment,
    wait_for_relay_process,
)
from tests.environment import wait_until

SEND_ROUND_COUNT = 20
TEAMLOG_SENDS_PER_ROUND = 10  # a p99 needs many samples; one CAO send takes almost a second
TURN_GAP_ROUND_COUNT = 7
# CAO's send returns only after a second Enter, 500 ms into the turn. A shorter turn would end
# before the next message could be queued, and that delay would count against CAO.
LONG_TURN_MS = 1000
SCRIPT = {"turn_ms": TURN_MS, "rules": [{"match": "take long", "turn_ms": LONG_TURN_MS}]}


def compare_with_cao():
    with start_teamlog_orchestrator(SCRIPT) as teamlog, start_cao_orchestrator(SCRIPT) as cao:
        yield from compare_send_latency(teamlog, cao)
        yield from compare_turn_gap(teamlog, cao)
        yield from compare_memory(teamlog, cao)
    yield from compare_team_start()
    with (
        create_environment() as env,
        start_cao_session(SCRIPT, len(delivery.EIGHT_AGENT_SCRIPTS)) as session,
    ):
        start_reply = env.start_team(delivery.EIGHT_AGENT_SCRIPTS)
        wait_for_sdk_import()
        yield from compare_idle_cpu(start_reply, session)
        yield from compare_cli_commands(env, session)
        yield from compare_queue_drain(env, start_reply, session)


def compare_team_start():
    with create_environment() as env:
        env.write_team({f"w{index}": SCRIPT for index in range(START_AGENT_COUNT)})
        teamlog_s = measure_duration_s(lambda: env.expect_success("quick-start", "--yes"))
    start_time = time.perf_counter()
    with start_cao_session(SCRIPT, START_AGENT_COUNT):
        cao_s = time.perf_counter() - start_time
        yield Row(f"start {START_AGENT_COUNT} agents", teamlog_s, "CAO", cao_s, "s")


def compare_idle_cpu(start_reply, session):
    teamlog_roots = delivery.find_root_processes(start_reply)
    cao_roots = [session.server, find_tmux_server(session.env)]
    teamlog_percent, cao_percent = measure_cpu_percents(10, teamlog_roots, cao_roots)
    yield Row(delivery.IDLE_CPU_LABEL, teamlog_percent, "CAO", cao_percent, "%")


def compare_cli_commands(env, session):
    teamlog_send_ms, cao_send_ms, teamlog_status_ms, cao_status_ms = measure_medians_ms(
        3,
        lambda: env.expect_success("send", "w0", "hello"),
        lambda: session.run_cli("send", "hello", "--async"),
        lambda: env.expect_success("status"),
        lambda: session.run_cli("status", "--workers", "--json"),
    )
    yield Row("CLI `send` returns", teamlog_send_ms, "CAO", cao_send_ms, "ms")
    yield Row("CLI `status --json`", teamlog_status_ms, "CAO", cao_status_ms, "ms")


def compare_queue_drain(env, start_reply, session):
    broadcast = partial(env.send_command, "send", to="*", content="hello")
    teamlog_s = delivery.measure_drain_s([broadcast], delivery.list_transcript_paths(start_reply))
    cao_senders = [partial(session.post_message, agent) for agent in session.agents]
    cao_s = delivery.measure_drain_s(cao_senders, [session.transcript_path])
    yield Row(delivery.QUEUE_LABEL, teamlog_s, "CAO", cao_s, "s")


def compare_send_latency(teamlog, cao):
    teamlog_samples_ms = []
    cao_samples_ms = []
    for _ in range(SEND_ROUND_COUNT):
        cao_samples_ms.append(measure_submit_latency_ms(cao.send_message, cao.transcript_path))
        for _ in range(TEAMLOG_SENDS_PER_ROUND):
            latency_ms = measure_submit_latency_ms(teamlog.send_message, teamlog.transcript_path)
            teamlog_samples_ms.append(latency_ms)
    cao_ms = median(cao_samples_ms)
    teamlog_p99_ms = quantiles(teamlog_samples_ms, n=100)[-1]
    label = "MCP send until submitted"
    yield Row(label, median(teamlog_samples_ms), "CAO", cao_ms, "ms", max_ratio=1 / 30)
    yield Row(f"{label}, p99", teamlog_p99_ms, "CAO's median", cao_ms, "ms", max_ratio=1 / 10)


def compare_turn_gap(teamlog, cao):
    teamlog_ms, cao_ms = compute_column_medians(
        (measure_turn_gap_ms(teamlog), measure_turn_gap_ms(cao))
        for _ in range(TURN_GAP_ROUND_COUNT)
    )
    yield Row("idle until the next message", teamlog_ms, "CAO", cao_ms, "ms", max_ratio=1 / 30)


def measure_turn_gap_ms(orchestrator):
    """Return the time from the end of a turn until the agent receives a queued message."""
    transcript_path = orchestrator.transcript_path
    turn_count = len(read_turn_end_times(transcript_path))
    orchestrator.send_message("take long")
    orchestrator.send_message("hello")
    enqueue_time = time.time()
    wait_until(lambda: len(read_turn_end_times(transcript_path)) == turn_count + 2)
    turn_end_time = read_turn_end_times(transcript_path)[turn_count]
    assert enqueue_time < turn_end_time, "the second message was queued after the first turn ended"
    return (read_turn_start_times(transcript_path)[turn_count + 1] - turn_end_time) * 1000


def compare_memory(teamlog, cao):
    for component, limit_mb, teamlog_processes, cao_processes in (
        ("coordinator and supervisor", 100, teamlog.server_processes, cao.server_processes),
        ("each agent's MCP server", 12, [teamlog.mcp_server], [cao.mcp_server]),
    ):
        teamlog_mb = measure_rss_mb(*teamlog_processes)
        cao_mb = measure_rss_mb(*cao_processes)
        label = f"memory: {component}, at most {limit_mb} MB"
        yield Row(label, teamlog_mb, "CAO", cao_mb, "MB", max_ratio=limit_mb / cao_mb)


@contextmanager
def start_teamlog_orchestrator(script):
    with create_environment() as env:
        agents = env.start_team({"w": script, "other": script})["agents"]  # CAO also runs two
        coordinator = psutil.Process(env.get_coordinator_pid())
        with open_mcp_sender(env.workspace, "w") as send:
            yield Orchestrator(
                send_message=send,
                transcript_path=agents["w"]["transcript"],
                server_processes=[coordinator, coordinator.parent()],
                mcp_server=wait_for_relay_process(agents["w"]),
            )
