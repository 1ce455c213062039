"""Runs a trial in a temporary environment, with a timeout, and cleans up its processes."""

import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.environment import Environment, is_running
from tests.soak.report import Row

_EXIT_TIMEOUT_S = 10


def run_trial(trial, timeout_s):
    """Return the rows of `trial(env)`, then those of the checks on logs and leaked processes."""
    for signal_number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(signal_number, _raise_timeout)
    signal.alarm(timeout_s)
    with tempfile.TemporaryDirectory(prefix="tl-") as root:
        env = Environment(Path(root).resolve())
        try:
            rows = list(trial(env))
        except (AssertionError, TimeoutError, psutil.Error) as error:
            rows = [Row("ran to completion", repr(error)[:600], passed=False)]
        finally:
            signal.alarm(0)
            env.close()
            leaked_count = _kill_leaked_processes(env)
        log_error = env.find_verification_error()
        coordinator_log = env.read_coordinator_log()
        rows += [
            Row("log verification errors", log_error or "0", passed=not log_error),
            Row("coordinator.log", coordinator_log[-2000:] or "0", passed=not coordinator_log),
            Row("leaked processes", str(leaked_count), passed=not leaked_count),
        ]
    return rows


def _raise_timeout(signal_number, _frame):
    raise TimeoutError(signal.Signals(signal_number).name)


def _kill_leaked_processes(env):
    """Kill the processes of `env` that do not exit in `_EXIT_TIMEOUT_S`, and return their count.

    Only they have the temporary directory `env.root` in their command line or environment.
    """
    processes = [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if f"{env.root}/" in str(process.info)
    ]
    _, remaining = psutil.wait_procs(processes, _EXIT_TIMEOUT_S)
    leaked = [process for process in remaining if is_running(process.pid)]
    for process in leaked:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return len(leaked)
