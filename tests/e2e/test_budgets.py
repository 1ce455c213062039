"""Token budgets hold an agent's next turn, and only the operator raises them."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e.test_plans import build_node, run_plan
from tests.environment import wait_until
from tests.scripts import build_rules, send_and_wait
from tests.user_tmux import UserTmux

# A turn's input is the whole context, so the turns of one agent cost 1,000, 2,000, 3,000 tokens.
SCRIPT = {"tokens": 1000, "reply": "ok"}


@pytest.fixture(autouse=True)
def set_local_time_to_noon(env):
    """A daily budget restarts at local midnight, which must not fall within a test."""
    env.variables["TZ"] = f"TEST{datetime.now(UTC).hour - 12:+d}"


def list_budgets(env):
    budgets = env.expect_success("budget")["budgets"]
    return [(budget["name"], budget["spent"], budget["limit"]) for budget in budgets]


def test_a_spent_budget_holds_messages_until_the_operator_raises_it(env):
    env.start_team({"a": SCRIPT, "b": SCRIPT}, daily_token_budget="3.5k")
    for name in ("a", "a"):
        send_and_wait(env, name, "work")
    (day_end,) = {event["day_ends_at"] for event in env.list_events("usage.recorded")}
    assert datetime.fromisoformat(day_end) - datetime.now(UTC) > timedelta(hours=10)
    assert [event["percent"] for event in env.list_events("budget.reached")] == [80]
    send_and_wait(env, "b", "work")
    message_id = env.send_message("b", "held")
    env.wait_for_reason(message_id, "budget_exhausted")
    env.kill_coordinator()
    assert list_budgets(env) == [("current", 4000, 3500)]
    assert env.expect_success("summary")["needs_you"][0]["action"] == "teamlog budget"
    notices = [message["content"] for message in env.list_inbox("operator")]
    assert sum("of the team's daily token budget" in notice for notice in notices) == 2

    assert env.expect_failure("budget", "raise", "4000")["reason"] == "budget_not_raised"
    assert env.expect_failure("budget", "raise", "1M", "a")["reason"] == "no_budget"
    assert env.list_received_ids("b").count(message_id) == 0
    env.expect_success("budget", "raise", "1M")
    env.expect_success("wait", "r4")
    assert list_budgets(env) == [("current", 6000, 1_000_000)]


def test_an_agents_budget_also_holds_the_agents_that_it_spawns(env):
    spawn_call = {"tool": "add_agent", "new_agent_id": "child", "provider": "fake", "detach": True}
    script = {**SCRIPT, **build_rules(spawn={"calls": [spawn_call]})}
    env.write_team({"limited": script, "free": SCRIPT})
    role_path = env.directory / ".team/current/agents/limited.md"
    role_path.write_text(
        role_path.read_text().replace("---\n", "---\ndaily_token_budget: 500\n", 1)
    )
    env.expect_success("quick-start", "--yes")
    send_and_wait(env, "limited", "spawn")
    env.wait_for_reason(env.send_message("child", "work"), "budget_exhausted")
    assert send_and_wait(env, "free", "work")["ok"]
    env.expect_success("budget", "raise", "50,000", "LIMITED")
    env.expect_success("wait", "r2")
    assert list_budgets(env)[0][1] > 1000


def test_a_plans_budget_holds_its_next_node(env):
    env.start_team({"w": SCRIPT})
    nodes = [build_node("first", "w"), build_node("second", "w", "first")]
    run_plan(env, *nodes, wait=False, token_budget=1000)
    (message,) = wait_until(
        lambda: [
            message
            for message in env.get_status()["queued_messages"]
            if message["waiting_for"] == "budget_exhausted"
        ]
    )
    assert list_budgets(env) == [("j1", 1000, 1000)]
    env.expect_success("budget", "raise", "10k", "j1")
    env.expect_success("plan show", "j1", "--wait")
    assert message["message_id"] in env.list_received_ids("w")


def test_the_leader_can_lower_a_budget_and_cannot_raise_one(env):
    env.start_team({"w": {}}, daily_token_budget=2_000_000)
    leader = UserTmux(env).launch_leader()
    assert not leader.run_cli("budget", "raise", "3M")["ok"]
    for requested_limit, expected_limit in ((3_000_000, 2_000_000), (1_000_000, 1_000_000)):
        env.write_team({"w": {}}, daily_token_budget=requested_limit)
        assert leader.run_cli("quick-start", "--yes")["ok"]
        assert list_budgets(env)[0][2] == expected_limit
    env.write_team({"w": {}})
    env.expect_success("quick-start", "--yes")
    assert list_budgets(env) == []
