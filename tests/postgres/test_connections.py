"""Connection settings in the URL, and what a connection pooler needs."""

import psycopg
import pytest
from psycopg import ConnectionInfo

from teamlog.infra.log.postgres import connections
from teamlog.infra.log.store import EventLog
from teamlog.infra.postgres_url import PostgresUrl
from tests.postgres.test_store import build_first_event, expect_storage_error, read_texts


def test_connect_timeout_in_the_url_lets_a_slow_server_connect(database):
    database.delay_connections(2.5)
    EventLog(f"{database.proxy_url}?connect_timeout=30", writable=True).append(
        *build_first_event("stored")
    )
    assert read_texts(database.url) == ["stored"]


def test_an_invalid_connect_timeout_is_refused(database):
    error = expect_storage_error(EventLog, f"{database.url}?connect_timeout=soon", True)
    assert "connect_timeout" in error.message


@pytest.mark.parametrize("options", ["", "-cwork_mem=5MB"])
def test_only_the_options_of_the_url_are_sent_at_startup(database, options):
    address = PostgresUrl(f"{database.url}?schema=shop&options={options}")
    with connections.open_connection(address) as connection:
        assert connection.info.options == options
        assert connection.execute("SHOW search_path").fetchone() == ("shop",)


def test_a_pooler_is_refused_only_if_it_shares_backends(database, monkeypatch):
    monkeypatch.setattr(ConnectionInfo, "backend_pid", 0)  # a pooler reports its own pid
    connections.open_connection(PostgresUrl(database.url)).close()
    monkeypatch.setattr(connections, "_BACKEND_PID_SQL", "SELECT 1")
    with pytest.raises(psycopg.OperationalError, match="not in session mode"):
        connections.open_connection(PostgresUrl(database.url))
