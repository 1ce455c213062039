"""The contract of a log store, on SQLite. tests/postgres reruns it with its own fixtures."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import CustomEvent
from teamlog.domain.events.messages import MessageAccepted, MessageDelivered
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.log import snapshots
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log_admin import verify
from teamlog.infra.queries import teams
from teamlog.infra.storage_errors import VersionConflictError
from teamlog.infra.workspace import Workspace
from tests.in_memory_team import RUNNING_TEAM_EVENTS, make_accepted_event, make_paste_events


@pytest.fixture
def workspace(root):
    directory = root / "odd ?#%41"  # these characters need escaping in a SQLite URI
    directory.mkdir()
    return Workspace(str(directory))


@pytest.fixture
def execute_log_sql(workspace):
    """A function that runs an SQL statement on the log's database."""
    return lambda statement: execute_sql(workspace.log_path, statement)


@pytest.fixture
def set_newer_format(execute_log_sql):
    """A function that sets the log's format version to 2, which this release cannot read."""
    return lambda: execute_log_sql("PRAGMA user_version = 2")


def write_events(workspace, *events, command_id=None):
    """Commit `events`, and return the digest of the resulting state."""
    repository = TeamRepository(workspace, writable=True)
    stream = repository.get_stream("current")
    stream.stage_events(events, "test", command_id)
    stream.commit()
    repository.close()
    return stream.compute_digest()


def read_stream(workspace):
    return TeamRepository(workspace, writable=False).select_stream(None)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def make_settled_message_events(message_count):
    """Return the events of the delivered messages m0, m1 and so on."""
    events = []
    for index in range(message_count):
        events.extend(make_paste_events(f"m{index}"))
        events.append(MessageDelivered(f"m{index}", "w", "transcript"))
    return events


def read_bytes_if_exists(path):
    return path.read_bytes() if path.exists() else None


def test_events_are_read_back_typed_and_settled_messages_are_evicted_from_memory(workspace):
    events = [*RUNNING_TEAM_EVENTS, *make_settled_message_events(300), make_accepted_event("waits")]
    write_events(workspace, *events)
    repository = TeamRepository(workspace, writable=False)
    assert [record.event for record in repository.log.read_records("current")] == events
    inbox = repository.select_stream(None).team.inboxes["w"]
    assert (list(inbox.waiting), inbox.in_flight) == (["waits"], {})


def test_startup_reads_only_the_events_after_the_snapshot(workspace, execute_log_sql):
    digest = write_events(workspace, *RUNNING_TEAM_EVENTS, *make_settled_message_events(10))
    execute_log_sql("UPDATE stored_events SET state = '' WHERE originator_version = 7")
    assert read_stream(workspace).compute_digest() == digest


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize(
    "corruption", ["deleted", "garbage", "snapshot", "index", "code", "foreign"]
)
def test_corrupt_projections_are_rebuilt(workspace, corruption, writable, monkeypatch, root):
    digest = write_events(
        workspace, *RUNNING_TEAM_EVENTS, *make_settled_message_events(5), command_id="c"
    )
    path = Path(workspace.projections_path)
    if corruption == "deleted":
        path.unlink()
    elif corruption == "garbage":
        path.write_bytes(b"garbage" * 1000)
    elif corruption == "snapshot":
        execute_sql(path, "UPDATE snapshots SET state = replace(state, 'idle', 'dead')")
    elif corruption == "index":
        execute_sql(path, "DROP TABLE history")
    elif corruption == "code":
        monkeypatch.setattr(snapshots, "_SOURCE_HASH", b"another release")
    else:
        other_workspace = Workspace(str(root))
        write_events(other_workspace, *RUNNING_TEAM_EVENTS, make_accepted_event("x"))
        path.write_bytes(Path(other_workspace.projections_path).read_bytes())
    bytes_before = read_bytes_if_exists(path)
    repository = TeamRepository(workspace, writable)
    _, messages = teams.read_inbox(repository, None, "w", limit=3)
    assert [(message["message_id"], message["status"]) for message in messages] == [
        (f"m{index}", "delivered") for index in (2, 3, 4)
    ]
    stream = repository.select_stream(None)
    assert stream.compute_digest() == digest
    assert stream.has_command("c")
    assert stream.find_accepted_message("m0")
    if not writable:
        assert read_bytes_if_exists(path) == bytes_before


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE stored_events SET state = substr(state, 1, 12) || '1' || substr(state, 13) "
        "WHERE originator_version = 6",
        "UPDATE stored_events SET topic = 'message.canceled' WHERE originator_version = 6",
        "UPDATE stored_events SET state = NULL WHERE originator_version = 6",
        "DELETE FROM stored_events WHERE originator_version = 6",
    ],
)
def test_corruption_is_reported_with_its_position(workspace, execute_log_sql, statement):
    write_events(workspace, *RUNNING_TEAM_EVENTS, *make_settled_message_events(2))
    execute_log_sql(statement)
    with pytest.raises(TeamlogError, match="damaged at position 6 "):
        verify.verify_log(workspace, None, int)


def test_a_log_from_a_newer_release_is_rejected(workspace, set_newer_format, monkeypatch):
    with monkeypatch.context() as newer_release:
        newer_release.setattr(MessageAccepted, "schema", 2)
        write_events(workspace, *RUNNING_TEAM_EVENTS, make_accepted_event("a"))
    Path(workspace.projections_path).unlink()
    with pytest.raises(TeamlogError, match="at position 6, from a newer teamlog"):
        read_stream(workspace)
    set_newer_format()
    with pytest.raises(TeamlogError, match="has format 2"):
        read_stream(workspace)


def test_an_older_schema_is_upcast(workspace, monkeypatch):
    write_events(workspace, *RUNNING_TEAM_EVENTS, make_accepted_event("a"))
    monkeypatch.setattr(MessageAccepted, "schema", 2)
    monkeypatch.setattr(
        MessageAccepted, "upcast", lambda data, schema: {**data, "kind": f"was {schema}"}
    )
    assert read_stream(workspace).find_accepted_message("a").kind == "was 1"


def run_with_writer(workspace, scenario):
    """Await `scenario(writer, repository)` on a running team. Return the commits that it made."""
    write_events(workspace, *RUNNING_TEAM_EVENTS)
    commits = []

    async def run_scenario():
        repository = TeamRepository(workspace, writable=True)
        await scenario(EventWriter(repository, "current", commits.append), repository)

    asyncio.run(run_scenario())
    return commits


def test_concurrent_commands_share_a_commit(workspace):
    async def scenario(writer, _):
        await asyncio.gather(
            *(writer.store_events([make_accepted_event(f"m{index}")]) for index in range(20))
        )

    assert [len(commit) for commit in run_with_writer(workspace, scenario)] == [20]
    assert len(read_stream(workspace).team.inboxes["w"].waiting) == 20


def test_a_version_conflict_reloads_the_state_so_that_a_retry_succeeds(workspace):
    async def scenario(writer, _):
        write_events(workspace, make_accepted_event("theirs"))
        with pytest.raises(VersionConflictError):
            await writer.store_events([make_accepted_event("ours")])
        assert list(writer.team.inboxes["w"].waiting) == ["theirs"]
        await writer.store_events([make_accepted_event("ours")])

    run_with_writer(workspace, scenario)
    assert list(read_stream(workspace).team.inboxes["w"].waiting) == ["theirs", "ours"]


def test_a_failed_bulk_transaction_stores_no_event_and_no_key(workspace):
    write_events(workspace, *RUNNING_TEAM_EVENTS)
    repository = TeamRepository(workspace, writable=True)
    stream = repository.get_stream("current")
    with pytest.raises(KeyError), repository.bulk_transaction(stream):
        stream.stage_events([make_accepted_event("a")], "test", "c")
        stream.commit()
        assert stream.has_command("c")
        raise KeyError
    assert stream.team.version == len(RUNNING_TEAM_EVENTS)
    assert not stream.has_command("c")


def test_large_events_are_read_in_small_pages_and_in_any_order(workspace):
    write_events(
        workspace,
        *(CustomEvent("x.big", {"n": index, "text": "x" * 2**20}) for index in range(1, 10)),
    )
    log = TeamRepository(workspace, writable=False).log
    assert len(log.backend.read_page("current", "> ?", [0])) == 4
    records = log.read_records("current", 2)
    assert [record.event.fields["n"] for record in records] == list(range(3, 10))
    records = log.read_records_at("current", [9, 1, 5, 3])
    assert [record.event.fields["n"] for record in records] == [9, 1, 5, 3]


def test_a_key_is_unique_whatever_characters_it_contains(workspace):
    write_events(workspace, *RUNNING_TEAM_EVENTS, command_id="it's 100%? \0")
    with pytest.raises(VersionConflictError):
        write_events(workspace, make_accepted_event("a"), command_id="it's 100%? \0")
    stream = read_stream(workspace)
    assert stream.has_command("it's 100%? \0")
    assert stream.team.version == len(RUNNING_TEAM_EVENTS)


def test_a_purge_deletes_one_team_and_its_keys(workspace):
    repository = TeamRepository(workspace, writable=True)
    for stream in map(repository.get_stream, ("one", "two")):
        stream.stage_events(RUNNING_TEAM_EVENTS, "test", "c")
        stream.commit()
    repository.purge_team(repository.get_stream("one"))
    assert repository.log.list_team_ids() == ["two"]
    assert [stream.has_command("c") for stream in repository.streams.values()] == [False, True]


def test_the_end_of_a_stream_is_read_from_memory_and_the_rest_from_the_log(
    workspace, execute_log_sql
):
    write_events(workspace, *RUNNING_TEAM_EVENTS)
    writer = TeamRepository(workspace, writable=True).get_stream("current")
    follower = TeamRepository(workspace, writable=False).get_stream("current")
    bodies = {
        f"m{index}": "x" * (1_000_000 if index in range(290, 296) else index + 1)
        for index in range(300)
    }
    for message_id, body in bodies.items():
        writer.stage_events([MessageAccepted(message_id, "w", "operator", body)], "test")
        writer.commit()
        follower.follow_log(writer.stored_version)
    for stream in (writer, follower):
        assert {
            message_id: stream.find_accepted_message(message_id).content for message_id in bodies
        } == bodies
    execute_log_sql("DELETE FROM keys")
    for stream in (writer, follower):  # the tail cache has capacity for four large messages
        cached_ids = [
            message_id for message_id in bodies if stream.find_accepted_message(message_id)
        ]
        assert cached_ids == list(bodies)[292:]
