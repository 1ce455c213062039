"""Each response is counted once, and a daily budget follows the day."""

from dataclasses import replace

import pytest

from teamlog.domain.state.usage import UsageCursor
from teamlog.domain.usage import budgets, recording
from teamlog.infra.config.token_counts import parse_token_count
from teamlog.infra.queries import usage_totals
from tests.in_memory_team import TEAM_STARTED_EVENT, InMemoryTeam

CURSOR = UsageCursor(transcript="/transcript")
# The records of `InMemoryTeam` have a timestamp that sorts after any date.
NEVER = "~"


def create_response(response_id, **fields):
    defaults = {"route_id": None, "model": None, "at": "2030-01-01T12:00:00.000000+00:00"}
    counts = {"input": 100, "cached": 0, "cache_written": 0, "output": 10}
    return recording.Response(id=response_id, day_ends_at=NEVER, **(defaults | counts | fields))


def record_responses(harness, agent_id, *responses):
    return harness.apply_events(recording.record_usage(harness, agent_id, responses, CURSOR))


def test_a_repeated_response_adds_only_the_output_that_it_has_gained():
    harness = InMemoryTeam()
    record_responses(harness, "a", create_response("x"))
    assert record_responses(harness, "b", create_response("x")) == []
    for output in (25, 25, 40):
        record_responses(harness, "a", create_response("x", output=output))
    assert harness.team.usage.tokens_by_agent == {"a": 140}


def test_a_daily_budget_and_its_raise_end_with_the_day():
    harness = InMemoryTeam()
    harness.apply_events([replace(TEAM_STARTED_EVENT, daily_token_budget=100)])
    record_responses(harness, "a", create_response("x"))
    team = harness.team
    team.usage.day_ends_at = "2030-01-02"
    assert not budgets.is_turn_within_budget(harness, "b", None, now="2030-01-01")
    assert budgets.is_turn_within_budget(harness, "b", None, now="2030-01-02")

    harness.apply_events([budgets.raise_budget(team, None, 500, "2030-01-01", "2030-01-02")])
    assert budgets.list_budgets(team, "2030-01-01")[0][2:] == (500, 110)
    record_responses(harness, "a", create_response("y", at="2030-01-02T01", input=1))
    assert budgets.list_budgets(team, "2030-01-02T02")[0][2:] == (100, 11)


def test_cost_is_at_list_prices_and_an_unknown_model_has_none():
    counts = {"input": 110_000, "cache_written": 10_000, "cached": 50_000, "output": 10_000}
    responses = [
        create_response("x", model="claude-haiku-4-5", route_id="r1", **counts),
        create_response("y", model="no-such-model", route_id="r2"),
    ]
    report = usage_totals.build_report(recording.create_usage_events("a", responses, CURSOR))
    # Per million tokens: $1 input, $1.25 cache write, $0.10 cache read, $5 output.
    assert report["routes"]["r1"]["estimated_cost_usd"] == pytest.approx(0.1675)
    assert report["routes"]["r2"]["estimated_cost_usd"] is None
    assert report["total"]["unpriced_tokens"] == 110


@pytest.mark.parametrize(
    ("text", "expected_count"),
    [
        ("2000000", 2_000_000),
        ("2,000,000", 2_000_000),
        ("2_000", 2000),
        ("2.5M", 2_500_000),
        ("500 k", 500_000),
        *((text, None) for text in ("0", "-5", "2.000", "2,5M", "1e6", "many", "")),
    ],
)
def test_a_token_count_is_read_as_written_or_rejected(text, expected_count):
    assert parse_token_count(text) == expected_count
