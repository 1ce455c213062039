"""Checks and setup commands are bounded in time and output, and leave no process behind."""

import asyncio
import os

import pytest

from teamlog.infra.processes.shell import run_shell_command
from tests.environment import is_running, wait_until


def run_command(command, directory, timeout_s=60, **variables):
    environment = {"PATH": os.defpath, **variables}
    return asyncio.run(run_shell_command(command, directory, environment, timeout_s))


def test_the_result_has_the_exit_code_and_the_end_of_both_streams(root):
    result = run_command(r"cat; seq 100000; printf 'not UTF-8: \377' >&2; exit 5", root)
    assert (result.exit_code, result.error) == (5, None)
    assert result.output.endswith("99999\n100000\nnot UTF-8: \N{REPLACEMENT CHARACTER}")
    assert len(result.output) == 4000


@pytest.mark.parametrize("separator", ["\n", "; "])
def test_a_command_fails_at_its_first_step_that_fails(root, separator):
    result = run_command(separator.join(["echo lint", "(exit 4)", "echo test"]), root)
    assert (result.exit_code, result.output) == (4, "lint")


def test_a_secret_of_the_environment_is_masked(root):
    assert "hunter2-hunter2" not in run_command("env", root, API_TOKEN="hunter2-hunter2").output


@pytest.mark.parametrize(
    ("command", "timeout_s", "expected_error"),
    [
        ("sleep 600", 1, "was killed after 1 s"),
        ("head -c 1000000000 /dev/zero", 60, "printed over 100 MiB"),
        ("kill -KILL $$", 60, "was killed by a signal"),
    ],
)
def test_a_command_that_does_not_exit_by_itself_has_an_error(
    root, command, timeout_s, expected_error
):
    result = run_command(f"sleep 600 & echo $! >pid; {command}", root, timeout_s)
    assert result.exit_code is None
    assert expected_error in result.error
    wait_until(lambda: not is_running(int((root / "pid").read_text())))


def test_a_background_process_neither_delays_the_result_nor_outlives_it(root):
    result = run_command("sleep 600 & echo $!", root)
    assert result.exit_code == 0
    wait_until(lambda: not is_running(int(result.output)))


def test_a_missing_directory_is_an_error(root):
    assert "could not start" in run_command("exit 0", root / "missing").error
