"""Runs 350 seeds, and tests the simulator itself. `make simulate` runs many more seeds."""

import re

import pytest

from tests.simulation.mutations import MUTATIONS, apply_mutation
from tests.simulation.runs import (
    FIRST_BUDGET_SEED,
    FIRST_MERGE_SEED,
    FIRST_TRANSPORT_SEED,
    create_scenario,
    iterate_failure_reports,
    reserve_run_directory,
)

_BATCH_SIZE = 50
_FIRST_SEEDS = [
    *range(0, 200, _BATCH_SIZE),
    FIRST_MERGE_SEED,
    FIRST_BUDGET_SEED,
    FIRST_TRANSPORT_SEED,
]


@pytest.mark.parametrize("first_seed", _FIRST_SEEDS)
def test_no_seed_violates_an_invariant(first_seed):
    reports = list(iterate_failure_reports(range(first_seed, first_seed + _BATCH_SIZE)))
    assert not reports, reports[0]


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_mutation_is_detected(mutation):
    with apply_mutation(mutation):
        for report in iterate_failure_reports(mutation.list_seeds(), trace_line_count=1):
            if re.search(mutation.violation_pattern, report):
                print(report)  # `pytest -rP` shows it, for updating `first_seed`
                return
    pytest.fail(f"no seed's report matches {mutation.violation_pattern!r}")


def test_seed_determines_the_trace():
    def record_trace(seed, run_directory):
        scenario = create_scenario(seed, run_directory)
        scenario.run()
        # A `folder_id` identifies a real directory, which each run creates anew.
        return tuple(line for line in scenario.format_trace() if "folder_id" not in line)

    seeds = [*range(8), *range(FIRST_MERGE_SEED, FIRST_MERGE_SEED + 4)]
    with reserve_run_directory() as run_directory:
        first_traces = [record_trace(seed, run_directory) for seed in seeds]
        second_traces = [record_trace(seed, run_directory) for seed in seeds]
    assert first_traces == second_traces
    assert len(set(first_traces)) == len(seeds)
