"""The event log under database and network failures."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import CustomEvent
from teamlog.infra.log import codec
from teamlog.infra.log.backend import StoredEventRow
from teamlog.infra.log.store import EventLog
from teamlog.infra.storage_errors import VersionConflictError
from tests.environment import wait_until

SLOW_COMMIT_TRIGGER_SQL = """
CREATE FUNCTION delay_commit() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.4); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON stored_events INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION delay_commit()
"""


def build_first_event(text, team="t"):
    """Return the arguments of `EventLog.append` for the first event of `team`, keyed by `text`."""
    event = CustomEvent("x.note", {"text": text})
    record_fields = (1, "now", "test", None, None, "", event, None)
    _, wire_name, encoded = codec.encode_record(record_fields, codec.compute_genesis_hash(team))
    return [StoredEventRow(team, 1, wire_name, encoded)], [(team, text, 1)]


def read_texts(url, team="t"):
    records = EventLog(url, writable=False).read_records(team)
    return [record.event.fields["text"] for record in records]


def expect_storage_error(function, *arguments):
    with pytest.raises(TeamlogError) as raised:
        function(*arguments)
    assert raised.value.reason == "storage_failed"
    return raised.value


def append_in_transaction(log, *rows):
    with log.atomic():
        log.append(*rows)


def test_an_acknowledged_append_survives_a_crash_and_the_connection_is_reopened(database):
    log = EventLog(database.url, writable=True)
    assert log.backend.select("SHOW synchronous_commit") == [("on",)]
    log.append(*build_first_event("kept"))
    database.restart("immediate")
    assert log.find_position("t", "kept") == 1


def test_schemas_isolate_logs_and_several_hosts_can_create_one_concurrently(database):
    urls = [f"{database.url}?schema=other&application_name=host{index}" for index in range(4)]
    with ThreadPoolExecutor() as pool:
        logs = [*pool.map(lambda url: EventLog(url, writable=True), urls)]
    logs[0].append(*build_first_event("there"))
    assert (
        read_texts(urls[1]) == ["there"]
        and EventLog(database.url, writable=True).list_team_ids() == []
    )


def test_a_schema_with_another_programs_events_is_refused(database):
    database.execute_sql("CREATE TABLE public.stored_events (id uuid)")
    assert (
        "another program"
        in expect_storage_error(EventLog, f"{database.url}?schema=public", True).message
    )


@pytest.mark.parametrize("append", [EventLog.append, append_in_transaction])
def test_a_commit_whose_acknowledgement_is_lost_is_found_to_be_stored(database, append):
    log = EventLog(database.proxy_url, writable=True)
    dropped = database.drop_ack(b"unacknowledged")
    append(log, *build_first_event("unacknowledged"))
    assert dropped.is_set() and read_texts(database.url) == ["unacknowledged"]


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_commit_in_progress_is_waited_for(database, in_transaction):
    log = EventLog(database.proxy_url, writable=True)
    database.execute_sql(SLOW_COMMIT_TRIGGER_SQL)
    dropped = database.drop_ack(b"COMMIT" if in_transaction else b"slow", before_commit=True)
    append = append_in_transaction if in_transaction else EventLog.append
    append(log, *build_first_event("slow"))
    assert dropped.is_set() and read_texts(database.url) == ["slow"]


def test_a_version_conflict_is_raised_even_if_the_response_is_lost(database):
    log = EventLog(database.proxy_url, writable=True)
    log.append(*build_first_event("theirs"))
    dropped = database.drop_ack(b"ours")
    with pytest.raises(VersionConflictError):
        log.append(*build_first_event("ours"))
    assert dropped.is_set() and read_texts(database.url) == ["theirs"]


@pytest.mark.parametrize("append", [EventLog.append, append_in_transaction])
def test_a_commit_that_cannot_be_verified_is_reported_as_maybe_stored(database, append):
    log = EventLog(database.proxy_url, writable=True)
    database.drop_ack(b"unacknowledged", on_drop=database.stop)
    error = expect_storage_error(append, log, *build_first_event("unacknowledged"))
    assert error.details["maybe_stored"] and "may or may not" in error.message
    database.start()
    assert read_texts(database.url) == ["unacknowledged"]


def test_with_the_database_down_nothing_is_stored_and_the_error_names_it(database):
    log = EventLog(database.url, writable=True)
    database.stop()
    error = expect_storage_error(log.append, *build_first_event("never"))
    assert "Nothing was stored" in error.message and f"/{database.name}" in error.message
    assert database.secret not in repr(error.to_reply())


def test_appends_fail_fast_in_a_partition_and_are_not_stored_later(database, machine):
    with machine.enter_namespaces():
        log = EventLog(database.url, writable=True)
    machine.partition()
    with machine.enter_namespaces():
        start_time = time.monotonic()
        maybe_stored = [
            expect_storage_error(log.append, *build_first_event("cut")).details["maybe_stored"]
            for _ in range(50)
        ]
    assert time.monotonic() - start_time < 5 and maybe_stored == [True] + [False] * 49
    machine.heal_partition()

    def is_reconnected():
        try:
            return log.list_team_ids() == []
        except TeamlogError:
            return False

    wait_until(is_reconnected)


def test_an_open_transaction_of_a_partitioned_host_does_not_block_other_writers(database, machine):
    with machine.enter_namespaces():
        partitioned_log = EventLog(database.url, writable=True)
    log = EventLog(database.url, writable=True)

    def try_append():
        try:
            log.append(*build_first_event("ours"))
        except VersionConflictError:
            return False
        return True

    with pytest.raises(TeamlogError, match="Nothing was stored"), partitioned_log.atomic():
        partitioned_log.append(*build_first_event("theirs"))
        machine.partition()
        assert not try_append()
        wait_until(try_append, 10)
    assert read_texts(database.url) == ["ours"]


def test_a_host_that_missed_a_purge_cannot_leave_a_gap(database):
    log = EventLog(database.url, writable=True)
    event_rows, key_rows = build_first_event("purged")
    log.append(event_rows, key_rows)
    EventLog(database.url, writable=True).purge_team("t")
    with pytest.raises(VersionConflictError):
        log.append([event_rows[0]._replace(originator_version=2)], [("t", "late", 2)])
    assert log.list_team_ids() == [] and not log.find_position("t", "late")


def test_a_transaction_in_which_a_failure_was_ignored_is_not_acknowledged(database):
    log = EventLog(database.url, writable=True)
    with pytest.raises(TeamlogError, match="Nothing was stored"), log.atomic():
        log.append(*build_first_event("one"))
        with suppress(VersionConflictError):
            log.append(*build_first_event("two"))
    assert log.list_team_ids() == []


def test_the_write_lock_blocks_other_writers_only_until_its_holder_stalls(database):
    holder = EventLog(database.url, writable=True)
    other = EventLog(database.url, writable=True)
    lock_count_sql = (
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND classid = 'keys'::regclass"
    )
    holder.set_write_lock(True)
    holder.append(*build_first_event("own"))
    other.append(*build_first_event("waited", "u"))
    assert database.execute_sql(lock_count_sql) == [(0,)]
    holder.set_write_lock(False)
    assert read_texts(database.url) == ["own"] and holder.get_last_position("u") == 1
