import pytest

from tests.in_memory_team import InMemoryTeam


@pytest.fixture
def harness():
    """A running in-memory team with the idle workers a, b, c, d and e."""
    return InMemoryTeam()


@pytest.fixture
def nested_routes(harness):
    """The operator assigned r1 to a, which assigned r1.1 to b and ended its turn. b is busy."""
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    harness.end_turn("a", "delegated")
