"""Runs the scenario of each seed in a temporary directory."""

import os
import tempfile
from contextlib import contextmanager

from tests.simulation.budget_scenario import BudgetScenario
from tests.simulation.merge_scenario import MergeScenario
from tests.simulation.multi_host_scenario import MultiHostScenario
from tests.simulation.scenario import Scenario
from tests.simulation.transport_scenario import TransportScenario

FIRST_MERGE_SEED = 100_000
FIRST_BUDGET_SEED = 200_000
FIRST_TRANSPORT_SEED = 300_000

_DEFAULT_TRACE_LINE_COUNT = 40


@contextmanager
def reserve_run_directory():
    """Yield a path that a scenario may create and delete, on a RAM disk if there is one."""
    parent_directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="tl-", dir=parent_directory) as path:
        yield f"{os.path.realpath(path)}/run"


def create_scenario(seed, run_directory):
    """An even `seed` has one host, and an odd one has several, up to `FIRST_MERGE_SEED`."""
    if seed >= FIRST_TRANSPORT_SEED:
        return TransportScenario(seed, run_directory)
    if seed >= FIRST_BUDGET_SEED:
        return BudgetScenario(seed, run_directory)
    if seed >= FIRST_MERGE_SEED:
        return MergeScenario(seed, run_directory)
    scenario_class = MultiHostScenario if seed % 2 else Scenario
    return scenario_class(seed, run_directory)


def iterate_failure_reports(seeds, trace_line_count=_DEFAULT_TRACE_LINE_COUNT):
    """Yield a report, with the end of the trace, for each seed that violates an invariant."""
    with reserve_run_directory() as run_directory:
        for seed in seeds:
            scenario = create_scenario(seed, run_directory)
            if violation := scenario.run():
                trace = "\n".join(scenario.format_trace()[-trace_line_count:])
                yield (
                    f"seed {seed}: {violation}\n{trace}\n"
                    f"For the whole trace: make simulate ARGS='{seed} 1'"
                )
