"""The backup and restore procedure of docs/log.md."""

import shutil
from pathlib import Path

from tests.environment import wait_until


def test_a_copy_of_the_log_of_an_idle_team_restores_every_event(env):
    env.start_team({"w": {}})
    env.expect_success("send", "w", "before", "--until", "answered")
    env.wait_until_idle()
    log_path = Path(env.workspace.log_path)
    backup_path = env.root / "backup.db"
    expected_events = env.list_events()
    last_hash = expected_events[-1]["hash"].encode()
    wait_until(lambda: last_hash in log_path.read_bytes())
    shutil.copyfile(log_path, backup_path)

    env.expect_success("send", "w", "after", "--until", "answered")
    env.expect_success("shutdown")
    wait_until(lambda: not env.list_coordinator_pids())
    for suffix in ("-wal", "-shm", "-journal"):
        Path(f"{log_path}{suffix}").unlink(missing_ok=True)
    shutil.copyfile(backup_path, log_path)
    assert env.list_events()[: len(expected_events)] == expected_events
    assert not env.list_events("message.accepted", content="after")
    env.expect_success("verify")
    env.expect_success("restart")
    env.expect_success("send", "w", "restored", "--until", "answered")
