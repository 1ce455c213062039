"""The merge queue under `kill -9`, while the user also commits to the target."""

import os
import random
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.repositories import (
    commit_file,
    get_worktree_path,
    list_files,
    run_git,
    start_team_in_repository,
)

AGENT_IDS = "abcd"
# The guarantee in docs/guarantees.md is measured with TEAMLOG_MERGE_COUNT=200.
MERGE_COUNT = int(os.environ.get("TEAMLOG_MERGE_COUNT", "24"))


def kill_coordinators(env, stop_event):
    """Return the number of kills. Each comes at a random time after the coordinator answers."""
    rng = random.Random(1)
    kill_count = 0
    while not stop_event.is_set():
        pid = env.get_coordinator_pid()
        stop_event.wait(rng.uniform(0, 0.5))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            kill_count += 1
    return kill_count


def commit_as_user(env, stop_event):
    """Return the names of the files that were committed. A commit that meets a lock is repeated."""
    rng = random.Random(2)
    names = []
    while not stop_event.wait(rng.uniform(0.2, 2)):
        name = f"user{len(names)}"
        (env.directory / name).write_text("content\n")
        command = f"until git add {name} && git commit -m {name}; do sleep 0.05; done"
        subprocess.run(
            command, shell=True, cwd=env.directory, env=env.variables, capture_output=True
        )
        names.append(name)
    return names


def test_no_merge_is_lost_repeated_or_unchecked(env):
    passed_path = env.root / "passed"
    rules_by_agent = {agent_id: {} for agent_id in AGENT_IDS}
    start_team_in_repository(env, rules_by_agent, check=f"git rev-parse HEAD >>{passed_path}")
    stop_event = threading.Event()
    merged_names = []
    with ThreadPoolExecutor() as pool:
        killer = pool.submit(kill_coordinators, env, stop_event)
        user = pool.submit(commit_as_user, env, stop_event)
        try:
            for round_index in range(MERGE_COUNT // len(AGENT_IDS)):
                for agent_id in AGENT_IDS:
                    merged_names.append(f"{agent_id}{round_index}")
                    commit_file(env, merged_names[-1], cwd=get_worktree_path(env, agent_id))
                options = ["--squash"] if round_index % 2 else []
                env.expect_success("merge", *AGENT_IDS, *options, "--wait", "--timeout", "120")
        finally:
            stop_event.set()
    print(f"{killer.result()} kills, and {len(user.result())} commits of the user")

    assert list_files(env) == sorted([*merged_names, *user.result()])
    assert run_git(env, "status", "--porcelain") == ""
    # One commit on the first-parent line for each merge, and each changes only its own file.
    log_options = ("--first-parent", "--diff-merges=first-parent", "--name-only", "--format=")
    change_counts = Counter(run_git(env, "log", *log_options, "main").split())
    assert set(change_counts.values()) == {1}
    assert int(run_git(env, "rev-list", "--first-parent", "--count", "main")) == len(change_counts)
    assert len(env.list_events("merge.landed")) == len(merged_names)
    moves = run_git(env, "reflog", "--format=%H", "--grep-reflog=^teamlog", "main").split()
    assert moves
    assert set(moves) <= set(passed_path.read_text().split())
