"""The duration of route operations, with 10 and with 10,000 other routes open."""

from collections.abc import Iterator
from functools import partial

from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks.measure import (
    TEAMLOG,
    Row,
    measure_medians_ms,
    prepare_process,
    wait_for_sdk_import,
)

_SLOW_AGENTS = [f"slow{index}" for index in range(10)]
_SCRIPTS = {"w": {}, **{name: {"turn_ms": 3_600_000} for name in _SLOW_AGENTS}}


def measure_route_operations() -> Iterator[Row]:
    with create_sandbox(_SCRIPTS) as small_team, create_sandbox(_SCRIPTS) as large_team:
        for team, route_count in ((small_team, 10), (large_team, 10_000)):
            team.start()
            for _ in range(route_count // len(_SLOW_AGENTS)):
                team.send_command("send", to=_SLOW_AGENTS, content="a long job")
        wait_for_sdk_import()
        for label, operation, round_count, max_ratio in (
            ("open and answer a route", _open_and_answer_route, 120, 1.2),
            ("open and cancel a route", _open_and_cancel_route, 120, 1.2),
            ("CLI `status --json`", _run_status_command, 9, None),
            ("CLI `routes`", _run_routes_command, 9, None),
        ):
            small_ms, large_ms = measure_medians_ms(
                round_count, partial(operation, small_team), partial(operation, large_team)
            )
            yield Row(f"{label}, 10,000 open", large_ms, "10 open", small_ms, "ms", max_ratio)


def _open_and_answer_route(team: Sandbox) -> None:
    team.send_command("send", to="w", content="a short job", until="answered")


def _open_and_cancel_route(team: Sandbox) -> None:
    reply = team.send_command("send", to="slow0", content="a mistake")
    team.send_command("cancel", route=reply["route_id"])


def _run_status_command(team: Sandbox) -> None:
    prepare_process(TEAMLOG, "status", "--json", team=team)()


def _run_routes_command(team: Sandbox) -> None:
    prepare_process(TEAMLOG, "routes", team=team)()
