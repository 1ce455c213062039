"""A multi-host team, compared with SQLite and with one team per host: `make bench-postgres`."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.relay import build_relay_command
from teamlog.tools.fake.mcp_client import McpClient
from tests.benchmarks.delivery import (
    SEND_COUNT,
    TURN_MS,
    measure_submit_latency_ms,
    open_mcp_sender,
)
from tests.benchmarks.measure import (
    Row,
    compute_column_medians,
    compute_p95,
    measure_duration_s,
    print_report,
    wait_for_sdk_import,
)
from tests.environment import Environment
from tests.postgres.hosts import build_host
from tests.postgres.multi_host import start_team_on_hosts
from tests.postgres.server import Database, Server

CLIENTS_PER_HOST = 4
ROUND_DURATION_S = 4
ROUND_COUNT = 3


class LoadResult(NamedTuple):
    total_per_s: float
    min_client_per_s: float  # the rate of the client that completed the fewest commands
    p95_ms: float
    max_ms: float
    cpu_percent: float  # of all cores


class Workload(NamedTuple):
    label: str
    create_clients: Callable  # (stack, hosts) -> functions that each send one command with a text
    event_name: str  # the event that each command stores
    text_field: str  # the field of that event that contains the command's text


@contextmanager
def open_environment(factory):
    with TemporaryDirectory(prefix="tl-") as root, closing(factory(Path(root).resolve())) as env:
        yield env


@contextmanager
def start_multi_host_team(server, host_names, script, agents_per_host):
    """Yield the team's database and hosts. The agents of host `a` are a0, a1 and so on."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(server)))
        hosts = [
            stack.enter_context(open_environment(partial(build_host, name=name, url=database.url)))
            for name in host_names
        ]
        agents = {
            f"{host.name}{index}": (host, script)
            for host, index in product(hosts, range(agents_per_host))
        }
        start_team_on_hosts(hosts, agents)
        yield database, hosts


def measure_latency():
    script = {"turn_ms": TURN_MS}
    with (
        closing(Server()) as server,
        start_multi_host_team(server, "ab", script, agents_per_host=1) as (_, (a, b)),
        open_environment(Environment) as sqlite_env,
        ExitStack() as stack,
    ):
        sqlite_env.start_team({"w": script})
        recipients = []
        for sender_host, recipient_host, name in (
            (sqlite_env, sqlite_env, "w"),
            (a, a, "a0"),
            (a, b, "b0"),
        ):
            send = stack.enter_context(open_mcp_sender(sender_host.workspace, name))
            recipients.append((send, recipient_host.get_agent(name)["transcript"]))
        wait_for_sdk_import()
        rounds = [
            [measure_submit_latency_ms(send, transcript) for send, transcript in recipients]
            for _ in range(SEND_COUNT)
        ]
    sqlite_ms, local_ms, remote_ms = zip(*rounds, strict=True)
    label = "MCP send until submitted, to another host"
    yield Row(label, median(remote_ms), "SQLite", median(sqlite_ms), "ms", max_ratio=3)
    yield Row(f"{label}, p95", compute_p95(remote_ms), "SQLite", compute_p95(sqlite_ms), "ms")
    label = "MCP send until submitted, on the same host"
    yield Row(label, median(local_ms), "SQLite", median(sqlite_ms), "ms")


def create_note_clients(stack, hosts):
    """For each agent, yield a function that sets its note through its own host's MCP server."""

    def set_note(client, text):
        result = client.call_tool("update_state", note=text)["result"]
        if result.get("isError"):
            raise RuntimeError(f"update_state failed: {result}")

    with closing(TeamRepository(hosts[0].workspace, writable=False)) as repository:
        agents = repository.select_stream(None).team.agents
    for host, index in product(hosts, range(CLIENTS_PER_HOST)):
        launch_id = agents[f"{host.name}{index}"].launch.birth
        relay_command = build_relay_command(host.workspace, launch_id)
        yield partial(set_note, stack.enter_context(closing(McpClient(relay_command))))


def create_task_clients(_stack, hosts):
    """For each agent, yield a function that sends it a task from the previous host and waits."""

    def send_task(sender_host, recipient, text):
        reply = sender_host.send_command("send", to=recipient, content=text, until="answered")
        if reply.get("status") != "answered":
            raise RuntimeError(f"the task for {recipient} was not answered: {reply}")

    for host_index, host in enumerate(hosts):
        for agent_index in range(CLIENTS_PER_HOST):
            yield partial(send_task, hosts[host_index - 1], f"{host.name}{agent_index}")


def run_client_until(deadline, send_command):
    """Send commands until `deadline`. Return each acknowledged command's duration by its text."""
    durations_ms = {}
    while time.monotonic() < deadline:
        text = os.urandom(12).hex()
        durations_ms[text] = measure_duration_s(partial(send_command, text)) * 1000
    return durations_ms


class LoadGenerator:
    """Runs `workload` concurrently on `teams`, each of which is a list of hosts."""

    def __init__(self, stack, workload, teams):
        self.workload = workload
        self.teams = teams
        self.clients = [
            client for hosts in teams for client in workload.create_clients(stack, hosts)
        ]
        self.round_results = []
        self.acknowledged_texts = Counter()

    def run_round(self):
        start_time = time.monotonic()
        psutil.cpu_percent()  # starts the interval that the next call reports
        run_client = partial(run_client_until, start_time + ROUND_DURATION_S)
        with ThreadPoolExecutor(len(self.clients)) as executor:
            client_results = list(executor.map(run_client, self.clients))
        elapsed_s = time.monotonic() - start_time
        cpu_percent = psutil.cpu_percent()
        durations_ms = {}
        for client_result in client_results:
            durations_ms.update(client_result)
        rates = [len(client_result) / elapsed_s for client_result in client_results]
        self.round_results.append(
            LoadResult(
                total_per_s=sum(rates),
                min_client_per_s=min(rates),
                p95_ms=compute_p95(durations_ms.values()),
                max_ms=max(durations_ms.values()),
                cpu_percent=cpu_percent,
            )
        )
        self.acknowledged_texts.update(durations_ms.keys())

    def verify_logs(self):
        """Exit unless the logs contain each acknowledged command exactly once, and no other."""
        stored_texts = Counter(
            event[self.workload.text_field]
            for hosts in self.teams
            for event in hosts[0].list_events(self.workload.event_name)
            if event.get("kind") != "receipt"
        )
        unexpected_texts = stored_texts - self.acknowledged_texts
        missing_texts = self.acknowledged_texts - stored_texts
        if mismatches := list(unexpected_texts + missing_texts):
            sys.exit(f"{len(mismatches)} commands are not stored as acknowledged: {mismatches[:3]}")
        for hosts in self.teams:
            hosts[0].expect_success("verify")

    def summarize_rounds(self):
        """Return the median of each field over the rounds, but the maximum of `max_ms`."""
        medians = LoadResult(*compute_column_medians(self.round_results))
        return medians._replace(max_ms=max(result.max_ms for result in self.round_results))


def count_stored_appends(database):
    ((transaction_count,),) = database.execute_sql(
        "SELECT count(DISTINCT xmin::text) FROM stored_events"
    )
    return transaction_count


def count_conflicts(server):
    """Return the number of appends that `server` has rejected, in all of its databases."""
    return (server.directory / "server.log").read_text().count("ERROR:  duplicate key value")


def start_baseline_teams(stack, server, host_names, script):
    """Return the baseline's label and its teams, each of which is a list of hosts."""
    if len(host_names) == 1:
        sqlite_env = stack.enter_context(open_environment(Environment))
        sqlite_env.name = "a"
        sqlite_env.start_team({f"a{index}": script for index in range(CLIENTS_PER_HOST)})
        return "SQLite", [[sqlite_env]]
    # One team per host causes the same CPU load, without contention for a stream.
    teams = []
    for name in host_names:
        _, hosts = stack.enter_context(
            start_multi_host_team(server, [name], script, CLIENTS_PER_HOST)
        )
        teams.append(hosts)
    return "a team each", teams


def measure_throughput(workload):
    script = {"turn_ms": 0}
    for host_names in ("a", "ab", "abcd"):
        with closing(Server()) as server, ExitStack() as stack:
            database, hosts = stack.enter_context(
                start_multi_host_team(server, host_names, script, CLIENTS_PER_HOST)
            )
            baseline_label, baseline_teams = start_baseline_teams(stack, server, host_names, script)
            load = LoadGenerator(stack, workload, [hosts])
            baseline_load = LoadGenerator(stack, workload, baseline_teams)
            wait_for_sdk_import()
            initial_stored_count = count_stored_appends(database)
            initial_conflict_count = count_conflicts(server)
            for _ in range(ROUND_COUNT):
                load.run_round()
                baseline_load.run_round()
            stored_count = count_stored_appends(database) - initial_stored_count
            conflict_count = count_conflicts(server) - initial_conflict_count
            load.verify_logs()
            baseline_load.verify_logs()
        result = load.summarize_rounds()
        baseline = baseline_load.summarize_rounds()
        is_multi_host = len(host_names) > 1
        label = f"{workload.label}, {len(host_names)} {'hosts' if is_multi_host else 'host'}"
        yield Row(label, result.total_per_s, baseline_label, baseline.total_per_s, "/s")
        yield Row(f"{label}, p95", result.p95_ms, baseline_label, baseline.p95_ms, "ms")
        yield Row(f"{label}, slowest", result.max_ms, baseline_label, baseline.max_ms, "ms")
        yield Row(
            f"{label}, cores busy", result.cpu_percent, baseline_label, baseline.cpu_percent, "%"
        )
        if is_multi_host:
            yield Row(
                f"{label}, the least served client",
                result.min_client_per_s,
                baseline_label,
                baseline.min_client_per_s,
                "/s",
            )
            attempt_count = conflict_count + stored_count
            yield Row(f"{label}, conflicts", conflict_count, "all", attempt_count, "appends")


NOTE_WORKLOAD = Workload("`update_state`", create_note_clients, "agent.noted", "note")
TASK_WORKLOAD = Workload("tasks", create_task_clients, "message.accepted", "content")

SECTIONS = {
    "hosts": measure_latency,
    "writers": partial(measure_throughput, NOTE_WORKLOAD),
    "tasks": partial(measure_throughput, TASK_WORKLOAD),
}

if __name__ == "__main__":
    print_report(SECTIONS, sys.argv[1:])
