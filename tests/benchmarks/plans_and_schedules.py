"""The overhead of plan execution, and the idle CPU usage of schedules."""

import random
import time
from collections.abc import Iterator
from statistics import median
from typing import TypedDict

import orjson

from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks.delivery import EIGHT_AGENT_SCRIPTS, find_root_processes
from tests.benchmarks.measure import Row, measure_cpu_percents, wait_for_sdk_import

_AGENT_COUNT = 16
_NODE_COUNT = 200
_SCHEDULE_COUNT = 1000


class PlanNode(TypedDict):
    id: str
    task: str
    agent: str
    after: list[str]


def _generate_nodes(shape: str) -> list[PlanNode]:
    """Give each node up to 3 dependencies: in the previous layer, or among all earlier nodes."""
    rng = random.Random(1)
    nodes = []
    for index in range(_NODE_COUNT):
        if shape == "layered":
            layer_start = index - index % _AGENT_COUNT
            candidates = range(max(0, layer_start - _AGENT_COUNT), layer_start)
        else:
            candidates = range(index)
        dependencies = rng.sample(candidates, min(3, len(candidates)))
        nodes.append(
            PlanNode(
                id=f"n{index}",
                task="work",
                agent=f"a{index % _AGENT_COUNT}",
                after=[f"n{dependency}" for dependency in dependencies],
            )
        )
    return nodes


def _count_ideal_turns(nodes: list[PlanNode]) -> int:
    """Return the plan's length in turns if each agent starts its first ready node immediately."""
    completed_ids: set[str] = set()
    turn_count = 0
    while len(completed_ids) < len(nodes):
        node_id_by_agent: dict[str, str] = {}
        for node in nodes:
            if node["id"] not in completed_ids and completed_ids.issuperset(node["after"]):
                node_id_by_agent.setdefault(node["agent"], node["id"])
        completed_ids.update(node_id_by_agent.values())
        turn_count += 1
    return turn_count


def _measure_plan_s(team: Sandbox, nodes: list[PlanNode]) -> float:
    start_time = time.perf_counter()
    reply = team.send_command("plan-run", yaml=orjson.dumps({"nodes": nodes}).decode())
    (result,) = team.send_command("wait", on=reply["route_id"], timeout_s=60)["results"]
    duration_s = time.perf_counter() - start_time
    if result["status"] != "done":
        raise RuntimeError(f"the plan's status is {result['status']!r}, expected 'done'")
    return duration_s


def measure_plans() -> Iterator[Row]:
    for shape, turn_ms, max_ratio in (
        ("layered", 500, 1.3),
        ("random", 200, 1.3),
        ("layered", 50, None),
    ):
        scripts = {f"a{index}": {"turn_ms": turn_ms} for index in range(_AGENT_COUNT)}
        with create_sandbox(scripts) as team:
            team.start()
            wait_for_sdk_import()
            nodes = _generate_nodes(shape)
            duration_s = median(_measure_plan_s(team, nodes) for _ in range(3))
            ideal_s = _count_ideal_turns(nodes) * turn_ms / 1000
            label = f"{_NODE_COUNT} nodes on {_AGENT_COUNT} agents, {shape}, {turn_ms} ms turns"
            yield Row(label, duration_s, "ideal", ideal_s, "s", max_ratio)


def measure_schedules() -> Iterator[Row]:
    with (
        create_sandbox(EIGHT_AGENT_SCRIPTS) as baseline_team,
        create_sandbox(EIGHT_AGENT_SCRIPTS) as scheduled_team,
    ):
        baseline_reply = baseline_team.start()
        scheduled_reply = scheduled_team.start()
        for index in range(_SCHEDULE_COUNT):
            scheduled_team.send_command("schedule-add", task="check", every=f"{3600 + index}s")
        wait_for_sdk_import()
        baseline_percent, scheduled_percent = measure_cpu_percents(
            65, find_root_processes(baseline_reply), find_root_processes(scheduled_reply)
        )
        label = f"idle CPU, {_SCHEDULE_COUNT:,} schedules"
        yield Row(label, scheduled_percent, "none", baseline_percent, "%")
        yield Row(label, scheduled_percent, "limit", 0.3, "%", max_ratio=1)
