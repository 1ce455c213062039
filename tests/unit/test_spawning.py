"""Agent name allocation, and the limits on spawning."""

from datetime import timedelta

import pytest

from teamlog.domain import limits
from teamlog.domain.agents import spawning
from teamlog.domain.events.agents import (
    AgentClaimed,
    AgentDefined,
    AgentIdle,
    AgentLaunched,
    AgentRemoved,
    AgentSpawnCompleted,
    AgentStopRequested,
    LaunchRequested,
    NoticePosted,
)
from teamlog.domain.events.messages import MessagePasteStarted, MessageRequeued
from teamlog.domain.teams import consent
from tests.in_memory_team import NOW, expect_error

OVER_ONE_DAY = timedelta(hours=24, seconds=1)


def spawn_agent(harness, name, parent=None, is_completed=True):
    launch_id = f"launch-{harness.team.version}"
    definition = AgentDefined(name, "fake", "role", "prompt", spawned=True)
    harness.apply_events([definition, AgentClaimed(name, launch_id, parent)])
    harness.apply_events([LaunchRequested(name, launch_id, "fake", False, "s", "/t")])
    harness.apply_events([AgentLaunched(name, launch_id, "%9", 9)])
    if is_completed:
        harness.apply_events([AgentIdle(name), AgentSpawnCompleted(name, launch_id)])
    harness.team.agents[name].active_at = NOW.isoformat()
    return launch_id


def test_a_spawned_agent_idle_for_a_day_is_evicted_from_its_name(harness):
    spawn_agent(harness, "Old")
    reply = expect_error(
        spawning.evict_name_holder, harness.team, "old", (), NOW + OVER_ONE_DAY / 2
    )
    assert reply["idle_s"] == 43200
    events = spawning.evict_name_holder(harness.team, "old", (), NOW + OVER_ONE_DAY)
    assert events[0] == AgentRemoved("Old", "evicted")


@pytest.mark.parametrize(
    "condition", ["has a route", "is the caller", "has a role file", "is spawning"]
)
def test_a_protected_agent_is_not_evicted(harness, condition):
    spawn_agent(harness, "old", is_completed=condition != "is spawning")
    if condition == "has a route":
        harness.start_task("operator", "old")
    if condition == "has a role file":
        harness.apply_events([AgentDefined("old", "fake", "role", "prompt")])
    protected_ids = ("old",) if condition == "is the caller" else ()
    reply = expect_error(
        spawning.evict_name_holder, harness.team, "old", protected_ids, NOW + OVER_ONE_DAY
    )
    assert reply["reason"] == "name_taken"


def test_a_rollback_does_nothing_once_the_name_is_reused(harness):
    stale_launch_id = spawn_agent(harness, "x", is_completed=False)
    harness.apply_events(
        spawning.roll_back_spawn(harness.team, harness.team.agents["x"], stale_launch_id)
    )
    assert not harness.team.has_participant("x")
    spawn_agent(harness, "x")
    assert spawning.roll_back_spawn(harness.team, harness.team.agents["x"], stale_launch_id) == []


def test_generated_names_are_unique_and_unlimited(harness):
    agent_names = []
    for _ in range(300):
        agent_names.append(spawning.generate_agent_name(harness.team))
        spawn_agent(harness, agent_names[-1].upper())
        harness.apply_events([AgentRemoved(agent_names[-1].upper())])
    assert len(set(agent_names)) == 300
    assert "ada2" in agent_names


def test_a_child_has_no_parent_once_the_parents_name_is_reused(harness):
    spawn_agent(harness, "parent")
    spawn_agent(harness, "child", parent="parent")
    harness.apply_events([AgentRemoved("parent")])
    spawn_agent(harness, "parent")
    assert harness.team.agents["child"].spawn.parent is None


def test_a_child_asks_for_permission_if_its_parent_must():
    parent = AgentDefined("parent", "claude", "role", "prompt", asks_permission=True)
    child = AgentDefined("child", "claude", "role", "prompt")
    assert consent.inherit_restrictions(child, parent).asks_permission


def test_a_worker_without_a_shell_cannot_spawn_a_cli_that_always_has_one():
    reader = AgentDefined("reader", "claude", "role", "prompt", tools=["fs_read"])
    child = AgentDefined("child", "codex", "role", "prompt")
    reply = expect_error(spawning.check_tools_enforceable, child, reader)
    assert reply["reason"] == "tools_not_enforceable"


def test_an_agent_has_at_most_eight_live_children(harness):
    for number in range(limits.MAX_LIVE_CHILDREN):
        spawn_agent(harness, f"child{number}", parent="a")
    reply = expect_error(spawning.check_agent_limit, harness.team, "a")
    assert reply["reason"] == "too_many_children"
    spawning.check_agent_limit(harness.team, "b")
    harness.apply_events([AgentStopRequested("child0")])
    spawning.check_agent_limit(harness.team, "a")


def test_only_the_newest_twelve_notices_are_attached_and_they_stay_until_delivered(harness):
    harness.apply_events(NoticePosted(["a"], f"n{number}") for number in range(15))
    message = harness.send_message("operator", "a")
    harness.paste_messages("a")
    harness.apply_events([MessageRequeued(message.message_id, "a", "not_taken")])
    harness.start_turn("a")
    expected = " ".join(f"n{number}" for number in range(3, 15))
    assert [event.note for event in harness.list_events(MessagePasteStarted)] == [
        expected,
        expected,
    ]
    assert harness.team.agents["a"].notices == []
