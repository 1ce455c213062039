"""Log throughput against eventsourcing's stock `Application`, and commands on a long history."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL
from typing import Any, NamedTuple
from uuid import UUID

import orjson
import psutil
from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from teamlog.domain.commands.log import AppendEvents
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageCanceled
from teamlog.domain.ids import derive_message_id
from teamlog.domain.log.invariants import Invariants
from teamlog.domain.state.teams import Team
from teamlog.infra.log.repository import DEFAULT_TEAM_ID, TeamRepository
from teamlog.infra.log_admin import append, verify
from teamlog.projections.fold import apply_record
from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks import histories
from tests.benchmarks.measure import (
    TEAMLOG,
    Row,
    compute_column_medians,
    measure_duration_s,
    measure_medians_ms,
    measure_rss_mb,
    prepare_process,
    wait_for_sdk_import,
)

_THROUGHPUT_EVENT_COUNT = 50_000
_SMALL_SCAN_EVENT_COUNT = 25_000
_LARGE_SCAN_EVENT_COUNT = 250_000
_FULL_SCAN_COMMANDS = (
    ["export", "out"],
    ["verify"],
    ["rebuild"],
    ["import", "out", "--team", "copy"],
)
_OLD_MESSAGE_ID = derive_message_id("100")
_LONG_HISTORY_COMMANDS = (
    ["send", "w", "hello"],
    ["status"],
    ["inbox", "w"],
    ["why", _OLD_MESSAGE_ID],
    ["why", "w"],
    ["events", "--type", "message.*", "--agent", "w", "--since", "1h", "--limit", "50"],
    ["events", "--type", "team.*"],
    ["replay", "--at", "900"],
    ["summary", "--since", "1s"],
)


class StockTeam(Aggregate):
    """The baseline: a minimal aggregate that stores each event's name and fields."""

    def __init__(self) -> None:
        self.last_event_name = ""

    @event("Noted")
    def record_event(self, name: str, fields: dict[str, Any]) -> None:
        self.last_event_name = name


class _Rates(NamedTuple):
    """Events per second of each log operation."""

    batch_append: float
    stock_append: float
    fold: float
    stock_fold: float
    rebuild: float
    jsonl_append: float


def measure_throughput() -> Iterator[Row]:
    batches = list(histories.generate_batches(_THROUGHPUT_EVENT_COUNT))
    rounds = []
    for _ in range(3):
        with create_sandbox({"w": {}}) as team:
            rounds.append(_measure_rates(team, batches))
    rates = _Rates(*compute_column_medians(rounds))
    for label, rate, stock_rate, min_ratio in (
        ("batch append, validated", rates.batch_append, rates.stock_append, 2),
        (
            "`append` of JSON Lines, with its checkpoints",
            rates.jsonl_append,
            rates.stock_append,
            None,
        ),
        ("fold of the live state", rates.fold, rates.stock_fold, 2),
        ("`rebuild`, with its check and index", rates.rebuild, rates.stock_fold, None),
    ):
        yield Row(label, rate, "stock", stock_rate, "events/s", min_ratio=min_ratio)


def _measure_rates(team: Sandbox, batches: list[list[Event]]) -> _Rates:
    event_count = sum(len(batch) for batch in batches)
    repository = histories.initialize_repository(team)
    aggregate = StockTeam()
    settings = {
        "PERSISTENCE_MODULE": "eventsourcing.sqlite",
        "SQLITE_DBNAME": f"{team.home_directory}/stock",
    }
    stock_application: Application[UUID] = Application(env=settings)
    stream = repository.get_stream(DEFAULT_TEAM_ID)
    invariants = Invariants(stream, ())

    def append_stock_batch(batch: list[Event]) -> None:
        for team_event in batch:
            aggregate.record_event(team_event.wire_name, vars(team_event))
        stock_application.save(aggregate)

    def validate_events(batch: list[Event]) -> Iterator[Event]:
        for team_event in batch:
            verify.check_event_fields(team_event)
            invariants.check_event(team_event)
            yield team_event

    def append_batch(batch: list[Event]) -> None:
        with repository.bulk_transaction(stream):
            stream.stage_events(validate_events(batch), "operator")

    def fold_log() -> None:
        state = Team(DEFAULT_TEAM_ID)
        for record in repository.log.read_records(DEFAULT_TEAM_ID):
            apply_record(state, record)

    def rebuild_projections() -> None:
        path = f"{team.home_directory}/new"
        verify.build_projections(team.workspace, None, path, on_progress=lambda _: None)

    append_s = 0.0
    stock_append_s = 0.0
    for batch in batches:  # interleaved, so that system noise affects both
        append_s += measure_duration_s(partial(append_batch, batch))
        stock_append_s += measure_duration_s(partial(append_stock_batch, batch))
    fold_s = measure_duration_s(fold_log)
    stock_fold_s = measure_duration_s(lambda: stock_application.repository.get(aggregate.id))
    rebuild_s = measure_duration_s(rebuild_projections)
    jsonl_s = _measure_jsonl_append_s(repository, f"{team.home_directory}/lines", event_count)
    repository.close()
    return _Rates(
        batch_append=event_count / append_s,
        stock_append=event_count / stock_append_s,
        fold=event_count / fold_s,
        stock_fold=event_count / stock_fold_s,
        rebuild=event_count / rebuild_s,
        jsonl_append=event_count / jsonl_s,
    )


def _measure_jsonl_append_s(repository: TeamRepository, path: str, event_count: int) -> float:
    """Time `append` with events that an operator may append: accepted and canceled messages."""
    with open(path, "wb") as file:
        for index in range(event_count // 2):
            key = {"message_id": f"m{index}", "recipient": "w"}
            for entry in (
                {"event": MessageAccepted.wire_name, **key, "content": histories.MESSAGE_TEXT},
                {"event": MessageCanceled.wire_name, **key},
            ):
                file.write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
    stream = repository.get_stream(DEFAULT_TEAM_ID)
    stream.save_snapshot()
    return measure_duration_s(
        lambda: append.append_events(
            repository, stream, AppendEvents(path), command_id="id", caller="operator", user="me"
        )
    )


def measure_full_scans() -> Iterator[Row]:
    """Measure the rate and peak memory of commands that read every event, at two log sizes."""
    with create_sandbox({"w": {}}) as small_team, create_sandbox({"w": {}}) as large_team:
        histories.populate_log(small_team, _SMALL_SCAN_EVENT_COUNT)
        histories.populate_log(large_team, _LARGE_SCAN_EVENT_COUNT)
        for arguments in _FULL_SCAN_COMMANDS:
            small_s, small_mb = _profile_command(small_team, arguments)
            large_s, large_mb = _profile_command(large_team, arguments)
            small_rate = _SMALL_SCAN_EVENT_COUNT / small_s
            large_rate = _LARGE_SCAN_EVENT_COUNT / large_s
            label = f"`{arguments[0]}` of {_LARGE_SCAN_EVENT_COUNT:,} events"
            baseline = f"of {_SMALL_SCAN_EVENT_COUNT:,}"
            yield Row(label, large_rate, baseline, small_rate, "events/s")
            yield Row(f"peak memory of {label}", large_mb, baseline, small_mb, "MB", max_ratio=1.2)


def _profile_command(team: Sandbox, arguments: list[str]) -> tuple[float, float]:
    """Run a CLI command, and return its duration in seconds and its peak RSS in MB."""
    environment = {"TEAMLOG_HOME": str(team.home_directory)}
    peak_mb = 0.0
    start_time = time.perf_counter()
    with psutil.Popen(
        [TEAMLOG, *arguments], cwd=team.directory, env=environment, stdout=DEVNULL
    ) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_mb = max(peak_mb, measure_rss_mb(process))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{arguments[0]} exited with status {process.returncode}")
    return time.perf_counter() - start_time, peak_mb


def measure_long_history() -> Iterator[Row]:
    with create_sandbox({"w": {}}) as small_team, create_sandbox({"w": {}}) as large_team:
        for team, event_count in ((small_team, 1000), (large_team, 1_000_000)):
            histories.populate_log(team, event_count)
            team.send_command("restart", environment={}, allow_fresh=True)
        wait_for_sdk_import()

        for arguments in _LONG_HISTORY_COMMANDS:
            small_ms, large_ms = measure_medians_ms(
                15,
                prepare_process(TEAMLOG, *arguments, team=small_team),
                prepare_process(TEAMLOG, *arguments, team=large_team),
            )
            command_line = " ".join(arguments).replace(_OLD_MESSAGE_ID, "ID")
            label = f"`{command_line}` at 1,000,000 events"
            yield Row(label, large_ms, "at 1,000", small_ms, "ms", max_ratio=1.2)

        small_mb = measure_rss_mb(psutil.Process(_get_coordinator_pid(small_team)))
        large_mb = measure_rss_mb(psutil.Process(_get_coordinator_pid(large_team)))
        yield Row("memory at 1,000,000 events", large_mb, "at 1,000", small_mb, "MB", max_ratio=1.2)

        rounds = [
            [*_measure_recovery_ms(small_team), *_measure_recovery_ms(large_team)] for _ in range(7)
        ]
        small_start_ms, _, large_start_ms, large_delivery_ms = compute_column_medians(rounds)
        label = "coordinator start at 1,000,000 events"
        yield Row(label, large_start_ms, "at 1,000", small_start_ms, "ms", max_ratio=1.2)
        label = "`kill -9` until the next delivery at 1,000,000 events"
        yield Row(label, large_delivery_ms, "limit", 1000, "ms", max_ratio=1)


def _get_coordinator_pid(team: Sandbox) -> int:
    return int(team.send_command("status")["coordinator"]["pid"])


def _measure_recovery_ms(team: Sandbox) -> tuple[float, float]:
    """Kill the coordinator. Return the times until the next one replies and until it delivers."""
    time.sleep(0.6)  # together with the other team's round, this avoids the restart backoff
    os.kill(_get_coordinator_pid(team), signal.SIGKILL)
    restart_s = measure_duration_s(lambda: team.send_command("stuck-list"))
    delivery_s = measure_duration_s(
        lambda: team.send_command("send", to="w", content="x", until="delivered")
    )
    return restart_s * 1000, (restart_s + delivery_s) * 1000
