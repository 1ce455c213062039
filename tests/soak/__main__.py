"""python -m tests.soak: send messages while killing processes, on a real tmux server."""

import sys
import time

import click

from tests.soak.limit_runs import measure_limits
from tests.soak.report import Row, build_rows, format_table
from tests.soak.soak import SoakRunner
from tests.soak.trials import run_trial


@click.command(help=__doc__)
@click.option(
    "--messages", "message_count", type=click.IntRange(1), default=10_000, show_default=True
)
@click.option("--kills", "kill_count", type=click.IntRange(0), default=500, show_default=True)
@click.option(
    "--seed", default=1, show_default=True, help="Fixes the random choices, but not the timing."
)
@click.option(
    "--minutes", "timeout_minutes", type=click.IntRange(1), default=30, help="Timeout of each run."
)
@click.option("--limits", "tests_limits", is_flag=True, help="Test the limits instead.")
@click.argument("limit_names", nargs=-1, metavar="[LIMIT]...")
def main(message_count, kill_count, seed, timeout_minutes, tests_limits, limit_names):
    def run_soak(env):
        return build_rows(SoakRunner(env, seed).run(message_count, kill_count))

    started_at = time.monotonic()
    timeout_s = timeout_minutes * 60
    if tests_limits:
        rows = measure_limits(limit_names, timeout_s)
    else:
        rows = run_trial(run_soak, timeout_s)
    duration_row = Row("seconds", f"{time.monotonic() - started_at:.0f}")
    click.echo(format_table([*rows, duration_row]))
    sys.exit(0 if all(row.passed for row in rows) else 1)


main()
