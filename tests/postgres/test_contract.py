"""Runs the log's contract suite on PostgreSQL, by overriding its fixtures."""

import pytest

from teamlog.infra.workspace import Workspace
from tests.integration.test_log import *  # noqa: F403


@pytest.fixture
def workspace(root, database):
    directory = root / "workspace"
    directory.mkdir()
    workspace = Workspace(str(directory))
    workspace.set_store_url(database.url)
    return workspace


@pytest.fixture
def execute_log_sql(database):
    return database.execute_sql


@pytest.fixture
def set_newer_format(database):
    return lambda: database.execute_sql("UPDATE log_format SET format = 2")
