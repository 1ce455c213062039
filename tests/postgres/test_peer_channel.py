"""The channel between coordinators."""

import asyncio
from threading import Thread

import pytest

from teamlog.infra.log.postgres.peer_channel import PeerChannel
from teamlog.infra.log.store import EventLog
from tests.environment import wait_until
from tests.postgres.test_store import build_first_event


class Peer:
    """A `PeerChannel` on its own event loop, in the namespaces of the thread that creates it."""

    def __init__(self, url, name):
        self.commits = []  # each notification's (team_id, version)
        self.states = []  # (is_connected, present_hosts, is_primary) after each change
        self.channel = PeerChannel(
            url,
            name,
            on_stored=self._record_commit,
            on_change=self._record_state,
            on_query=self._answer_query,
        )
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.run_future = asyncio.run_coroutine_threadsafe(self.channel.run(), self._loop)
        wait_until(lambda: self.states)

    def _record_commit(self, team_id, version):
        self.commits.append((team_id, version))

    def _record_state(self):
        channel = self.channel
        self.states.append((channel.is_connected, channel.present_hosts, channel.is_primary))

    async def _answer_query(self, request):
        await asyncio.sleep(request.get("delay_s", 0))
        return {"from": self.channel.host, "text": "x" * request["size"]}

    def wait_until_connected(self, present_hosts, is_primary):
        wait_until(lambda: self.states[-1] == (True, present_hosts, is_primary))

    def query_host(self, host, timeout_s=20, **request):
        query = self.channel.query_host(host, request, timeout_s)
        return asyncio.run_coroutine_threadsafe(query, self._loop).result()

    def close(self):
        self.run_future.cancel()
        wait_until(lambda: not asyncio.all_tasks(self._loop))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


@pytest.fixture
def make_peer(database):
    peers = []

    def create_peer(name, url=database.url):
        EventLog(url, writable=True).close()  # creates the tables
        peers.append(Peer(url, name))
        return peers[-1]

    yield create_peer
    for peer in peers:
        peer.close()


def test_only_commits_in_the_same_schema_are_notified(database, make_peer):
    a = make_peer("a")
    other = make_peer("other", f"{database.url}?schema=other")
    EventLog(f"{database.url}?schema=other", writable=True).append(
        *build_first_event("x", "theirs")
    )
    EventLog(database.url, writable=True).append(*build_first_event("x", "our team"))
    assert wait_until(lambda: a.commits) == [("our team", 1)]
    assert a.states == [(True, {"a"}, True)] and other.states == [(True, {"other"}, True)]


def test_the_primary_lock_moves_when_its_holder_disconnects(make_peer):
    a = make_peer("a")
    b = make_peer("b")
    a.wait_until_connected({"a", "b"}, is_primary=True)
    b.wait_until_connected({"a", "b"}, is_primary=False)
    a.run_future.cancel()
    b.wait_until_connected({"b"}, is_primary=True)


def test_a_partitioned_host_releases_the_primary_lock_before_another_acquires_it(
    make_peer, machine
):
    with machine.enter_namespaces():
        a = make_peer("a")
    b = make_peer("b")
    machine.partition()
    wait_until(lambda: b.channel.is_primary, 10)
    assert a.states[-1] == (False, set(), False)
    b.wait_until_connected({"b"}, is_primary=True)
    machine.heal_partition()
    a.wait_until_connected({"a", "b"}, is_primary=False)


def test_the_channel_reconnects_after_a_database_restart(database, make_peer):
    a = make_peer("a")
    database.restart()
    wait_until(lambda: len(a.states) == 3)
    assert [is_connected for is_connected, _, _ in a.states] == [True, False, True]
    assert a.channel.is_primary
    EventLog(database.url, writable=True).append(*build_first_event("x"))
    wait_until(lambda: a.commits)


def test_a_remote_query_returns_megabytes_and_leaves_no_rows(database, make_peer):
    a = make_peer("a")
    b = make_peer("b")
    a.wait_until_connected({"a", "b"}, is_primary=True)
    assert a.query_host("b", size=5_000_000) == {"from": "b", "text": "x" * 5_000_000}
    assert database.execute_sql("SELECT * FROM errands") == []
    assert b.query_host("nobody", size=1) is None
    assert b.query_host("a", timeout_s=0.1, size=1, delay_s=60) is None
    assert b.query_host("a") is None  # its handler fails
    database.execute_sql("INSERT INTO errands (recipient, expires) VALUES ('gone', now())")
    wait_until(lambda: database.execute_sql("SELECT * FROM errands") == [])
