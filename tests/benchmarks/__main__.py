"""Print each measurement with its baseline. Pass section names to run only those sections."""

import sys

from tests.benchmarks import (
    all_commands,
    commands,
    delivery,
    log,
    merges,
    plans_and_schedules,
    routes,
    top,
)
from tests.benchmarks.measure import print_report

SECTIONS = {
    "cli": commands.measure_cli_commands,
    "claim": commands.measure_leader_claim,
    "start": commands.measure_team_start,
    "delivery": delivery.measure_latency,
    "life": commands.measure_lifecycle_commands,
    "crowd": delivery.measure_large_team_latency,
    "queue": delivery.measure_queue_drain,
    "routes": routes.measure_route_operations,
    "plans": plans_and_schedules.measure_plans,
    "schedules": plans_and_schedules.measure_schedules,
    "merges": merges.measure_merges,
    "monorepo": merges.measure_large_repository,
    "idle": delivery.measure_idle_cpu,
    "log": log.measure_throughput,
    "whole": log.measure_full_scans,
    "scale": log.measure_long_history,
    "top": top.measure_dashboard,
    "sweep": all_commands.measure_all_commands,
}

if __name__ == "__main__":
    print_report(SECTIONS, sys.argv[1:])
