"""The behavior that is specific to a log in a SQLite file."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.messages import MessageAccepted
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.workspace import Workspace
from tests.in_memory_team import RUNNING_TEAM_EVENTS, make_accepted_event
from tests.integration.test_log import (
    make_settled_message_events,
    read_stream,
    run_with_writer,
    write_events,
)


@pytest.fixture
def workspace(root):
    return Workspace(str(root))


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"garbage" * 1000, lambda data: data[: len(data) // 2]]
)
def test_a_corrupt_log_file_is_rejected_and_left_unchanged(workspace, corrupt):
    write_events(workspace, *RUNNING_TEAM_EVENTS, *make_settled_message_events(200))
    log_path = Path(workspace.log_path)
    corrupt_bytes = corrupt(log_path.read_bytes())
    log_path.write_bytes(corrupt_bytes)
    with pytest.raises(TeamlogError, match="damaged"):
        TeamRepository(workspace, writable=True)
    assert log_path.read_bytes() == corrupt_bytes


def test_a_full_disk_rejects_the_command_and_leaves_the_state_unchanged(workspace):
    async def scenario(writer, repository):
        repository.log.backend.database.execute_statements("PRAGMA max_page_count = 20")
        with pytest.raises(TeamlogError, match="disk is full"):
            await writer.store_events(
                [MessageAccepted("big", "w", "operator", "x" * 2**20)], command_id="c"
            )
        assert writer.team.find_unsettled_message("big") is None
        assert not writer.stream.has_command("c")
        await writer.store_events([make_accepted_event("small")])

    run_with_writer(workspace, scenario)
    assert list(read_stream(workspace).team.inboxes["w"].waiting) == ["small"]


def test_a_sqlite_log_never_imports_psycopg(workspace):
    program = (
        "import sys; from teamlog.tools.coordinator import Workspace; "
        "from teamlog.infra.log.repository import TeamRepository; "
        "TeamRepository(Workspace(sys.argv[1]), True); "
        "sys.exit('psycopg' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, workspace.directory], check=True)


def count_events_in_copy(workspace, root):
    """Copy log.db without its WAL, and return the number of events in the copy."""
    shutil.copyfile(workspace.log_path, root / "copy.db")
    with closing(sqlite3.connect(root / "copy.db")) as copy:
        return copy.execute("SELECT count(*) FROM stored_events").fetchone()[0]


def test_the_wal_is_checkpointed_once_the_reader_closes(workspace, root):
    async def scenario(writer, repository):
        with closing(sqlite3.connect(workspace.log_path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM stored_events")
            await writer.store_events([make_accepted_event("m")])
            with patch.object(
                repository.log, "checkpoint_wal", wraps=repository.log.checkpoint_wal
            ) as spy:
                while not spy.called:
                    await asyncio.sleep(0.02)
            assert count_events_in_copy(workspace, root) < writer.team.version
        while count_events_in_copy(workspace, root) < writer.team.version:
            await asyncio.sleep(0.02)

    run_with_writer(
        workspace, lambda *arguments: asyncio.wait_for(scenario(*arguments), timeout=30)
    )


def mount_file_system(monkeypatch, mount_point, file_system_type):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="nfs"),
        SimpleNamespace(mountpoint=str(mount_point), fstype="autofs"),
        SimpleNamespace(mountpoint=str(mount_point), fstype=file_system_type),
        SimpleNamespace(mountpoint=f"{mount_point}/log", fstype="nfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(
    ("file_system_type", "expected_mode"),
    [("apfs", "wal"), ("nfs4", "delete"), ("smbfs", "delete"), ("fuse.sshfs", "delete")],
)
def test_the_journal_mode_depends_on_the_file_system(
    workspace, root, monkeypatch, file_system_type, expected_mode
):
    write_events(workspace, *RUNNING_TEAM_EVENTS)
    mount_file_system(monkeypatch, root, file_system_type)
    digest = write_events(workspace, make_accepted_event("m"))
    with closing(TeamRepository(workspace, writable=True)) as repository:
        assert repository.log.backend.select("PRAGMA journal_mode") == [(expected_mode,)]
        assert repository.log.backend.select("PRAGMA fullfsync") == [(1,)]
        assert read_stream(workspace).compute_digest() == digest


def test_a_reader_recovers_from_the_rollback_journal_of_a_crash(workspace, root, monkeypatch):
    mount_file_system(monkeypatch, root, "nfs")
    digest = write_events(workspace, *RUNNING_TEAM_EVENTS, *make_settled_message_events(200))
    program = (
        "import os, sqlite3, sys; connection = sqlite3.connect(sys.argv[1]); "
        "connection.execute('PRAGMA cache_size = 1'); "
        "connection.execute('DELETE FROM stored_events WHERE originator_version > 1'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, workspace.log_path], check=True)
    assert Path(f"{workspace.log_path}-journal").exists()
    assert read_stream(workspace).compute_digest() == digest
