"""Run these with `make test-postgres`."""

from contextlib import closing

import pytest

from tests.environment import Environment
from tests.postgres.hosts import build_host
from tests.postgres.network import Machine
from tests.postgres.server import Database, Server


@pytest.fixture(scope="session")
def server():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def database(server):
    with closing(Database(server)) as database:
        yield database


@pytest.fixture
def machine():
    with closing(Machine("machine")) as machine:
        yield machine


@pytest.fixture
def make_host(database, make_env):
    def create_host(name, env_type=Environment, url=database.url, **options):
        return make_env(lambda root: build_host(root, name, url, env_type, **options))

    yield create_host
    database.start()  # each host's teardown needs it, to shut down and to verify its log
