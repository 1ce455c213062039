import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.environment")

from tests.environment import Environment  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def root():
    """A temporary directory, whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="tl-", ignore_cleanup_errors=True) as path:
        yield Path(path).resolve()


@pytest.fixture
def make_env(root):
    """A factory of environments. Teardown closes each one and verifies its logs."""
    environments = []

    def create_environment(env_type=Environment, **options):
        environment = env_type(root, **options)
        environments.append(environment)
        return environment

    yield create_environment
    for env in environments:
        env.close()
    for env in environments:
        assert env.has_damaged_log or not env.find_verification_error()
        assert "Traceback" not in env.read_coordinator_log(), env.read_coordinator_log()


@pytest.fixture
def env(make_env):
    return make_env()
