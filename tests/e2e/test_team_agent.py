"""Importing a team from team-agent."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.environment import wait_until
from tests.user_tmux import UserTmux

EXPECTED_STATUSES = {
    "submitted": "delivered",
    "acknowledged": "delivered",
    "failed": "failed",
    "accepted": "uncertain",
    "submitted_unverified": "uncertain",
    "something_new": "uncertain",
}


def format_event(name, second, **fields):
    return json.dumps({"event": name, "ts": f"2027-01-02T10:00:{second:02}+00:00", **fields})


@pytest.fixture
def source_directory(env):
    """A `.team` directory in team-agent's format, with some malformed records."""
    env.write_team({"w0": {}, "w1": {}})
    root = env.team_directory.parent
    (root / "logs").mkdir()
    (root / "runtime").mkdir()
    (root / "logs/events.jsonl.1").write_text(format_event("leader.start", 1, actor="theirs"))
    recent_lines = [
        format_event("owner_epoch_advanced", 5, owner_epoch=46),
        "{cut short",
        "",
        "[]",
        format_event("send.submitted", 9, agent_id="w0"),
    ]
    (root / "logs/events.jsonl").write_bytes("\r\n".join(recent_lines).encode("utf-8-sig"))
    transcript = env.root / "fake-transcripts/s0.jsonl"
    transcript.parent.mkdir()
    transcript.touch()
    team = {
        "agents": {"w0": {"session_id": "s0", "rollout_path": str(transcript), "pane_id": "%1"}},
        "team_owner": {"pane_id": "%1", "owner_epoch": 46, "leader_session_uuid": "abc"},
        "leader_receiver": {"pane_id": "%1", "tmux_socket": str(env.root / "user.sock")},
    }
    state = {"active_team_key": "current", "agents": {}, "teams": {"current": team, "other": {}}}
    (root / "runtime/state.json").write_text(json.dumps(state))
    (root / "runtime/secret.env").write_text("KEY=never-imported")
    with closing(sqlite3.connect(root / "runtime/team.db")) as database, database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "CREATE TABLE messages "
            "(status, content, message_id, sender, recipient, created_at, owner_team_id)"
        )
        rows = [(status, "text", status, "leader", "w0", None) for status in EXPECTED_STATUSES]
        rows += [
            ("accepted", "text", "theirs", "leader", "w0", "other"),
            ("accepted", "text", "bad id", "leader", "w0", None),
        ]
        rows += [("submitted", "text", "former", "gone", "w0", "current")]
        database.executemany(
            "INSERT INTO messages VALUES (?, ?, ?, ?, ?, '2027-01-02T10:00:07+00:00', ?)", rows
        )
    return root


def read_files(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def test_import_restores_history_agents_sessions_and_epoch_and_sends_nothing(env, source_directory):
    user_tmux = UserTmux(env)
    files_before = read_files(source_directory)
    unmanaged_pane = user_tmux.start_unmanaged_cli()
    assert unmanaged_pane.id == "%1"
    reply = env.expect_success("import", str(source_directory))
    skipped = [(entry["file"], entry["line"]) for entry in reply["skipped"]]
    assert sorted(skipped) == [
        ("logs/events.jsonl", 2),
        ("logs/events.jsonl", 4),
        ("runtime/team.db messages", 8),
    ]
    assert env.expect_success("import", str(env.directory)) == {
        **reply,
        "status": "already_imported",
    }
    assert read_files(source_directory) == files_before
    assert "never-imported" not in env.run_cli("export").stdout
    imported_events = env.list_events(imported_from="team-agent")
    assert [event["event"] for event in imported_events] == [
        "leader.start",
        "owner_epoch_advanced",
        "message",
        "send.submitted",
    ]
    assert imported_events[0]["actor_"] == "theirs"
    assert imported_events[0]["ts"][:19] == "2027-01-02T10:00:01"
    statuses = {message["message_id"]: message["status"] for message in env.list_inbox("w0")}
    assert statuses == EXPECTED_STATUSES
    status = env.get_status()
    assert status["running"] is False
    assert status["coordinator"]["pid"] is None
    assert status["leader_receiver"] is None
    assert (status["owner_epoch"], status["agents"]["w0"]["session_id"]) == (46, "s0")

    for command in (["status"], ["replay"], ["diagnose"], ["why", "46"], ["export", "--html"]):
        assert env.run_cli(*command).returncode == 0
    agents = env.expect_success("restart")["agents"]
    assert (agents["w0"]["resumed"], agents["w1"]["resumed"]) == (True, False)
    env.wait_for_reason(env.send_message("leader", "to nobody yet"), "leader_not_attached")
    assert env.list_received_ids("w0") == unmanaged_pane.list_received_ids() == []
    env.expect_success("release", "accepted", "--resend")
    assert wait_until(lambda: env.list_received_ids("w0")) == ["accepted"]
    assert user_tmux.start_unmanaged_cli().run_cli("claim-leader")["owner_epoch"] == 47


def test_import_rejects_a_non_team_directory_and_a_corrupt_database(env, source_directory):
    assert env.expect_failure("import", str(env.home_directory))["reason"] == "not_a_team_folder"
    (source_directory / "runtime/team.db").write_bytes(b"garbage" * 999)
    assert env.expect_failure("import", str(source_directory))["reason"] == "bad_database"
    assert env.expect_failure("status")["reason"] == "no_team"
