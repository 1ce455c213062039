"""`python -m tests.simulation [FIRST COUNT]` runs COUNT seeds from FIRST, on all cores.

The seeds from 100000 on simulate checks and the merge queue; from 200000, budgets and alerts;
and from 300000, a structured transport.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.runs import iterate_failure_reports

_DEFAULT_SEED_COUNT = 20_000
_BATCH_SIZE = 50


def _run_batch(seeds):
    return list(iterate_failure_reports(seeds))


def _run_seeds(seeds):
    """Yield a report for each failing seed. The report of a single seed has its whole trace."""
    if len(seeds) == 1:
        yield from iterate_failure_reports(seeds, trace_line_count=sys.maxsize)
        return
    batches = (seeds[start : start + _BATCH_SIZE] for start in range(0, len(seeds), _BATCH_SIZE))
    with ProcessPoolExecutor() as pool:
        for reports in pool.map(_run_batch, batches):
            yield from reports


def main(first_seed=0, seed_count=_DEFAULT_SEED_COUNT):
    start_time = time.monotonic()
    failure_count = 0
    for report in _run_seeds(range(first_seed, first_seed + seed_count)):
        failure_count += 1
        print(report, end="\n\n", flush=True)
    elapsed_s = time.monotonic() - start_time
    print(f"{seed_count - failure_count:,} of {seed_count:,} seeds passed, in {elapsed_s:.0f} s")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
