"""The merge queue against a shell loop of `git merge`, and the commands that read worktrees."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from teamlog.infra.git.repository import Git
from teamlog.tools.sandbox import Sandbox, create_sandbox
from tests.benchmarks.delivery import find_root_processes
from tests.benchmarks.measure import (
    TEAMLOG,
    Operation,
    Row,
    measure_cpu_percents,
    measure_medians_ms,
    measure_prepared_medians_ms,
    prepare_process,
    wait_for_sdk_import,
)

_AGENT_IDS = [f"a{index}" for index in range(16)]
_CHECK_COMMAND = "sleep 2"
_SMALL_FILE_COUNT = 100
_LARGE_FILE_COUNT = 50_000
_FILES_PER_DIRECTORY = 250
_IDLE_DURATION_S = 10
_UNIQUE_NUMBERS = count()


@contextmanager
def _start_team(file_count: int) -> Iterator[Sandbox]:
    """The shell loop has a checkout of its own, `loop`, on a branch that starts like `main`."""
    with create_sandbox({agent_id: {} for agent_id in _AGENT_IDS}) as team:
        for index in range(file_count):
            directory = team.directory / f"package{index // _FILES_PER_DIRECTORY}"
            directory.mkdir(exist_ok=True)
            (directory / f"module{index}.py").write_text(f"value = {index % 100}\n")
        team.create_repository()
        team.run_git("worktree", "add", "--quiet", "../loop")
        team.start(timeout_s=600)
        wait_for_sdk_import()
        yield team


def _commit_to_each_branch(team: Sandbox) -> None:
    for agent_id in _AGENT_IDS:
        git = Git(team.directory / ".team/worktrees/current" / agent_id, {"PATH": "/usr/bin:/bin"})
        name = f"package0/change{next(_UNIQUE_NUMBERS)}.py"
        (git.directory / name).write_text("changed = True\n")
        git.run("add", name)
        git.run("commit", "--quiet", "--message", name)


def _measure_merges_s(team: Sandbox, round_count: int, check_command: str) -> list[float]:
    """In each round, the queue and then the loop merge the same 16 new commits."""
    merge_command = "git -C ../loop merge --quiet --no-ff --no-edit teamlog/current/$agent"
    loop = f"for agent in {' '.join(_AGENT_IDS)}; do {merge_command} && {check_command}; done"

    def prepare_queue() -> Operation:
        _commit_to_each_branch(team)
        return prepare_process(TEAMLOG, "merge", *_AGENT_IDS, "--wait", team=team)

    medians_ms = measure_prepared_medians_ms(
        round_count, prepare_queue, lambda: prepare_process("sh", "-ec", loop, team=team)
    )
    return [median_ms / 1000 for median_ms in medians_ms]


def _measure_repository(file_count: int, round_count: int) -> Iterator[Row]:
    size = f"{file_count:,} files"
    with _start_team(file_count) as team:
        queue_s, loop_s = _measure_merges_s(team, round_count, check_command=":")
        yield Row(f"16 branches, no check, {size}", queue_s, "loop", loop_s, "s", max_ratio=2)

        team.write_settings(worktree=True, check=_CHECK_COMMAND)
        start_reply = team.start()
        if file_count == _LARGE_FILE_COUNT:  # the first check also creates the queue's worktree
            _commit_to_each_branch(team)
            team.send_command("merge", sources=_AGENT_IDS, wait=True, timeout_s=60)
        queue_s, loop_s = _measure_merges_s(team, 1, _CHECK_COMMAND)
        yield Row(f"16 branches, 2 s check, {size}", queue_s, "loop", loop_s, "s", max_ratio=0.25)

        _commit_to_each_branch(team)
        yield from _measure_read_commands(team, size, round_count)
        if file_count == _SMALL_FILE_COUNT:
            root_processes = find_root_processes(start_reply)
            (cpu_percent,) = measure_cpu_percents(_IDLE_DURATION_S, root_processes)
            yield Row("idle CPU, 16 worktrees", cpu_percent, "limit", 0.3, "%", max_ratio=1)


def _measure_read_commands(team: Sandbox, size: str, round_count: int) -> Iterator[Row]:
    status_loop = "for path in .team/worktrees/current/a*; do git -C $path status -sb; done"
    status_ms, loop_ms, diff_ms, git_diff_ms = measure_medians_ms(
        round_count,
        prepare_process(TEAMLOG, "status", team=team),
        prepare_process("sh", "-ec", status_loop, team=team),
        prepare_process(TEAMLOG, "diff", "a0", team=team),
        prepare_process("git", "-C", ".team/worktrees/current/a0", "diff", "HEAD~", team=team),
    )
    yield Row(f"CLI `status`, 16 worktrees, {size}", status_ms, "16 `git status`", loop_ms, "ms")
    yield Row(f"CLI `diff`, {size}", diff_ms, "`git diff`", git_diff_ms, "ms")


def measure_merges() -> Iterator[Row]:
    return _measure_repository(_SMALL_FILE_COUNT, round_count=5)


def measure_large_repository() -> Iterator[Row]:
    return _measure_repository(_LARGE_FILE_COUNT, round_count=2)
