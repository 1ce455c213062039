"""Searching, replaying, verifying, exporting and importing a log, on real SQLite."""

import json
import random
import shutil
import sqlite3
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest

from teamlog.domain.events.agents import AgentDefined, AgentNoteUpdated, SessionObserved
from teamlog.domain.events.base import EVENT_TYPES
from teamlog.domain.events.leadership import EpochAdvanced
from teamlog.domain.events.messages import MessageAccepted
from teamlog.infra.log import index, search, stream
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log.snapshots import InvalidSnapshotError, SnapshotStore
from teamlog.infra.log_admin import transfer, verify
from teamlog.infra.queries import diagnostics
from teamlog.infra.workspace import Workspace
from teamlog.projections.views.log import build_event_view
from teamlog.tools import event_docs
from tests.histories import generate_random_events, store_events
from tests.in_memory_team import RUNNING_TEAM_EVENTS, expect_error
from tests.integration.test_log import execute_sql

AGENT_KEYS = ("agent_id", "sender", "recipient", "owner", "receiver", "previous_owner")
MESSAGE_KEYS = ("message_id", "request_id", "successor")
ROUTE_KEYS = ("route_id", "serves")


class StoredLog(NamedTuple):
    workspace: Workspace
    timestamps: list[str]  # of each event
    digests: list[str]  # of the live state after each event


def create_workspace(root, name):
    (root / name).mkdir()
    return Workspace(str(root / name))


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    """A log that is long enough to have retained snapshots and an unindexed tail."""
    workspace = Workspace(str(tmp_path_factory.mktemp("long")))
    timestamps, digests = store_events(workspace, generate_random_events(1, 11_500))
    return StoredLog(workspace, timestamps, digests)


@pytest.fixture
def long_log_copy(long_log, root):
    return Workspace(shutil.copytree(long_log.workspace.directory, f"{root}/copy"))


def run_query(workspace, query):
    repository = TeamRepository(workspace, writable=False)
    return repository.retry_after_rebuild(lambda: query(repository.select_stream(None)))


def replay_team(workspace, log_point):
    return run_query(workspace, lambda stream: diagnostics.replay_team(stream, log_point))


def export_log(workspace, path):
    path.write_bytes(b"".join(run_query(workspace, transfer.export_lines)))
    return str(path)


@pytest.mark.parametrize("seed", range(6))
def test_a_replay_equals_the_live_state_also_after_export_and_import(root, seed):
    source = create_workspace(root, "source")
    target = create_workspace(root, "target")
    _, digests = store_events(source, generate_random_events(seed, 400), seed)
    repository = TeamRepository(target, writable=True)
    reply = transfer.import_history(repository, export_log(source, root / "export"), None)
    assert reply["count"] == len(digests)
    for position in [*random.Random(seed).sample(range(1, len(digests)), 20), len(digests)]:
        for workspace in (source, target):
            assert replay_team(workspace, position)["digest"] == digests[position - 1]
    team = repository.select_stream(None).team
    assert not team.running
    assert not team.trust
    assert not team.lease.leader_pane
    assert not team.lease.receiver
    for agent in (team.leader, *team.agents.values()):
        assert not agent.pane
        assert not agent.launch
        assert not agent.turns
    for inbox in team.inboxes.values():
        assert not inbox.waiting
        assert not inbox.has_unconfirmed_messages()
    assert verify.verify_log(target, None, int)["projections"] == "match"
    reply = transfer.import_history(repository, str(root / "export"), None)
    assert reply["status"] == "already_imported"
    second_export = Path(export_log(target, root / "again")).read_bytes()
    assert second_export.startswith((root / "export").read_bytes())


def test_a_replay_starts_from_a_retained_snapshot_and_accepts_a_timestamp(long_log):
    workspace, timestamps, digests = long_log
    snapshot = SnapshotStore(workspace.projections_path, False).load("current", max_version=9000)
    assert 0 < snapshot.team.version < 5000
    for position in (0, 1, 4999, 5001, 9000, len(digests)):
        reply = replay_team(workspace, position)
        assert reply["version"] == position
        if position > 0:
            assert reply["digest"] == digests[position - 1]
    for cutoff in (timestamps[7000], timestamps[300], "2001-01-01"):
        positions = [
            position for position, timestamp in enumerate(timestamps, 1) if timestamp <= cutoff
        ]
        assert replay_team(workspace, cutoff)["version"] == max(positions, default=0)


def has_any_value(view, keys, values):
    return any(view.get(key) in values for key in keys)


def get_log_point(view, bound):
    """Return the event's timestamp if `bound` is a timestamp, and otherwise its position."""
    return view["ts"] if isinstance(bound, str) else view["position"]


def scan_positions(views, query):
    """Return the positions that match `query`. This is the reference for `find_records`."""
    route_message_ids = {
        view["message_id"]
        for view in views
        if view["event"] == "message.accepted" and has_any_value(view, ROUTE_KEYS, query.routes)
    }

    def matches_query(view):
        if query.types and not any(fnmatchcase(view["event"], glob) for glob in query.types):
            return False
        if query.agents and not has_any_value(view, AGENT_KEYS, query.agents):
            return False
        if query.messages and not has_any_value(view, MESSAGE_KEYS, query.messages):
            return False
        if query.routes and not (
            has_any_value(view, ROUTE_KEYS, query.routes)
            or has_any_value(view, MESSAGE_KEYS, route_message_ids)
        ):
            return False
        if query.since is not None and get_log_point(view, query.since) < query.since:
            return False
        return query.until is None or get_log_point(view, query.until) <= query.until

    return [view["position"] for view in views if matches_query(view)]


def generate_queries(views, count):
    """Yield `count` queries, each with up to three random filters."""
    rng = random.Random(3)
    messages = [view for view in views if view["event"] == "message.accepted" and view["route_id"]]
    for _ in range(count):
        message = rng.choice(messages)
        bound_key = rng.choice(["ts", "position"])
        filters = {
            "types": rng.sample(["message.*", "x.*", "x.ci.*", "*ed", "route.opened", "x.note"], 2),
            "agents": [rng.choice("abc")],
            "messages": [message["message_id"]],
            "routes": [message["route_id"]],
            "since": rng.choice(views[: message["position"]])[bound_key],
            "until": rng.choice(views[message["position"] :])[bound_key],
        }
        yield EventQuery(**dict(rng.sample(list(filters.items()), rng.randrange(4))))


def find_positions(workspace, query, limit):
    records = run_query(workspace, lambda stream: find_records(stream, query, limit))
    return [record.position for record in records]


def list_event_views(workspace):
    records = TeamRepository(workspace, writable=False).log.read_records("current")
    return [build_event_view(record) for record in records]


@pytest.mark.parametrize("entries_per_read", [1, 1000], ids=["log scan", "index lookup"])
def test_every_filter_matches_a_full_scan(long_log, monkeypatch, entries_per_read):
    monkeypatch.setattr(search, "_INDEX_ENTRIES_PER_EVENT_READ", entries_per_read)
    views = list_event_views(long_log.workspace)
    for query in generate_queries(views, 60):
        expected = scan_positions(views, query)
        assert find_positions(long_log.workspace, query, None) == expected, query
        assert find_positions(long_log.workspace, query, 7) == expected[-7:], query


@pytest.mark.parametrize(
    "corruption",
    [
        "DELETE FROM history",
        "DELETE FROM history WHERE first > 1 AND first < 5000",
        "DELETE FROM history WHERE first > 8000 AND first < 10000",
        "UPDATE history SET first = first - 1500 WHERE first > 6000",
        "UPDATE history SET checksum = 'x'",
        "UPDATE history SET entries = substr(entries, 5)",
        "UPDATE history SET subject = subject || 'x'",
        "UPDATE history SET entries = NULL, first = -first",
        "DELETE FROM snapshots",
        "DELETE FROM snapshots WHERE originator_version > 5000",
        "UPDATE snapshots SET state = substr(state, 9) WHERE originator_version < 5000",
        "UPDATE snapshots SET originator_version = originator_version - 2000",
    ],
)
def test_corrupt_projections_change_no_query_result(long_log, long_log_copy, corruption):
    def run_queries(workspace):
        return [
            run_query(workspace, lambda stream: diagnostics.explain_subject(stream, "r40")),
            replay_team(workspace, long_log.timestamps[7000]),
            find_positions(workspace, EventQuery(["x.*"], since=long_log.timestamps[3000]), None),
            find_positions(workspace, EventQuery(["x.*"]), 100),
        ]

    execute_sql(long_log_copy.projections_path, corruption)
    assert run_queries(long_log_copy) == run_queries(long_log.workspace)
    assert verify.verify_log(long_log_copy, None, int)["digest"] == long_log.digests[-1]


def test_a_missing_index_row_that_a_lookup_needs_is_detected(long_log_copy, monkeypatch):
    monkeypatch.setattr(index, "_compute_bucket", lambda subject: 0)
    Path(long_log_copy.projections_path).unlink()
    TeamRepository(long_log_copy, writable=True).close()
    subject = "a:a"
    after_position = 6000
    execute_sql(
        long_log_copy.projections_path,
        "DELETE FROM history WHERE first = 5001 AND subject <= 'a:a'",
    )
    with pytest.raises(InvalidSnapshotError):
        TeamRepository(long_log_copy, writable=False).select_stream(None).index.list_positions(
            subject, after_position
        )


def test_verify_detects_a_well_formed_snapshot_with_the_wrong_state(long_log_copy):
    repository = TeamRepository(long_log_copy, writable=True)
    repository.select_stream(None).team.lease.logged_epoch += 1
    repository.close()
    reply = expect_error(verify.verify_log, long_log_copy, None, int)
    assert reply["reason"] == "projection_differs"


def test_a_changed_byte_anywhere_is_reported_with_its_position(root):
    workspace = create_workspace(root, "w")
    rng = random.Random(5)
    store_events(workspace, generate_random_events(5, 60))
    with closing(sqlite3.connect(workspace.log_path, isolation_level=None)) as database:
        rows = database.execute(
            "SELECT originator_version, topic, state FROM stored_events"
        ).fetchall()
        for position, topic, state in [*rng.choices(rows, k=300), rows[-1]]:
            row_bytes = bytearray(topic.encode() + state)
            row_bytes[rng.randrange(len(row_bytes))] ^= 1 << rng.randrange(8)
            update_statement = (
                "UPDATE stored_events SET topic = CAST(? AS TEXT), state = ? "
                "WHERE originator_version = ?"
            )
            database.execute(
                update_statement,
                (bytes(row_bytes[: len(topic)]), bytes(row_bytes[len(topic) :]), position),
            )
            assert expect_error(verify.verify_log, workspace, None, int)["position"] == position
            database.execute(update_statement, (topic, state, position))


@pytest.mark.parametrize(
    ("corruption", "position"),
    [
        (["DELETE FROM stored_events WHERE originator_version = 1"], 1),
        (["DELETE FROM stored_events WHERE originator_version BETWEEN 700 AND 1300"], 700),
        (["UPDATE stored_events SET originator_id = 'currenu' WHERE originator_version = 9"], 9),
        (
            [
                "UPDATE stored_events SET originator_version = 0 WHERE originator_version = 30",
                "UPDATE stored_events SET originator_version = 30 WHERE originator_version = 31",
                "UPDATE stored_events SET originator_version = 31 WHERE originator_version = 0",
            ],
            30,
        ),
    ],
)
def test_a_removed_or_reordered_row_is_reported_and_the_preceding_events_are_salvaged(
    long_log, long_log_copy, root, corruption, position
):
    for statement in corruption:
        execute_sql(long_log_copy.log_path, statement)
    bytes_before = Path(long_log_copy.log_path).read_bytes()
    target = create_workspace(root, "fresh")
    assert expect_error(verify.verify_log, long_log_copy, None, int)["position"] == position
    salvage_reply = transfer.salvage_log(long_log_copy, target)[0]
    assert position - 8 < salvage_reply["count"] < position
    assert salvage_reply["count"] + salvage_reply["lost"] == len(long_log.digests)
    assert Path(long_log_copy.log_path).read_bytes() == bytes_before
    if position > 1:
        assert verify.verify_log(target, "current", int)["ok"]
        state = (
            TeamRepository(target, writable=False)
            .select_stream("current")
            .replay_state(salvage_reply["count"])
        )
        assert stream.compute_state_digest(state) == long_log.digests[salvage_reply["count"] - 1]


def test_verify_detects_a_lost_key_and_a_truncated_log(long_log_copy):
    execute_sql(long_log_copy.log_path, "DELETE FROM stored_events WHERE originator_version > 9000")
    assert expect_error(verify.verify_log, long_log_copy, None, int)["position"] == 9001
    execute_sql(long_log_copy.log_path, "DELETE FROM keys WHERE key = 'r:r1'")
    assert "has lost 'r:r1'" in expect_error(verify.verify_log, long_log_copy, None, int)["error"]


@pytest.mark.parametrize(
    ("event", "expected_error"),
    [
        (EpochAdvanced("x", None, "%1", 2, "", "current"), "the next epoch is 1, not 2"),
        (MessageAccepted("m", "operator", "nobody", "text"), "no agent 'nobody'"),
        (AgentDefined("w", "sh", "role", "prompt"), "'sh' is not a known provider"),
        (SessionObserved("w", "--yolo", "/t"), "not a session id"),
        (AgentNoteUpdated("w", 7), "`note` must be text"),
    ],
)
def test_a_log_with_valid_hashes_that_violates_an_invariant_fails_verify_and_import(
    root, event, expected_error
):
    source = create_workspace(root, "source")
    repository = TeamRepository(create_workspace(root, "target"), writable=True)
    store_events(source, [*RUNNING_TEAM_EVENTS, event])
    verify_error = expect_error(verify.verify_log, source, None, int)
    import_error = expect_error(
        transfer.import_history, repository, export_log(source, root / "export"), None
    )
    assert verify_error["position"] == import_error["line"] == len(RUNNING_TEAM_EVENTS) + 1
    assert expected_error in verify_error["error"]
    assert expected_error in import_error["error"]
    assert repository.log.list_team_ids() == []
    assert repository.get_stream("current").team.version == 0


def test_an_import_that_fails_late_stores_nothing_and_a_conflicting_history_is_rejected(
    long_log, root
):
    path = Path(export_log(long_log.workspace, root / "export"))
    repository = TeamRepository(create_workspace(root, "target"), writable=True)
    lines = path.read_bytes().splitlines(keepends=True)
    for bad_line, cause in (
        (lines[11_001], "missing"),
        (lines[11_000].replace(b"test", b"tost"), "changed"),
    ):
        corrupt_path = root / "corrupt"
        corrupt_path.write_bytes(b"".join([*lines[:11_000], bad_line]))
        reply = expect_error(transfer.import_history, repository, str(corrupt_path), None)
        assert reply["line"] == 11_001
        assert cause in reply["error"]
        assert repository.log.list_team_ids() == []
    other_workspace = create_workspace(root, "other")
    store_events(other_workspace, RUNNING_TEAM_EVENTS)
    transfer.import_history(repository, export_log(other_workspace, root / "short"), None)
    reply = expect_error(transfer.import_history, repository, str(path), None)
    assert reply["reason"] == "team_exists"
    assert transfer.import_history(repository, str(path), "second")["count"] == len(lines)


def test_every_event_matches_its_json_schema(long_log):
    validators = {
        name: jsonschema.Draft202012Validator(event_docs.build_event_schema(event_type))
        for name, event_type in EVENT_TYPES.items()
    }
    for validator in validators.values():
        validator.check_schema(validator.schema)
    for view in list_event_views(long_log.workspace)[:1500]:
        if not view["event"].startswith("x."):
            validators[view["event"]].validate(json.loads(json.dumps(view)))
    assert not validators["agent.idle"].is_valid({"event": "agent.idle", "agent_id": 7})
