"""Which work a merge request can name."""

from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.hosts import HostJoined
from teamlog.domain.merges.requests import resolve_source
from tests.in_memory_team import InMemoryTeam, expect_error


def test_a_branch_is_refused_on_any_host_but_its_own():
    harness = InMemoryTeam(agents="")
    harness.apply_events(
        HostJoined(name=name, key=name, folder="/w", folder_id=name, trusted=True)
        for name in ("first", "second")
    )
    harness.apply_events(
        [AgentDefined("w", "fake", "role", "prompt", host="second", worktree="worktrees/w")]
    )
    route_id = harness.send_message("operator", "w").route_id

    reply = expect_error(resolve_source, harness, "w", "operator", "first")
    assert (reply["reason"], reply["action"]) == ("remote_branch", "Run the command on second.")
    assert resolve_source(harness, "w", "operator", "second").task_route_id == route_id
