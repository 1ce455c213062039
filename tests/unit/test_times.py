"""Parsing the times that `--since` and `--until` accept."""

from datetime import UTC, datetime

import pytest

from teamlog.domain.times import format_timestamp, parse_log_point
from tests.in_memory_team import expect_error

NOW = datetime(2030, 6, 15, 10, 30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", NOW),
        ("2h", datetime(2030, 6, 15, 8, 30)),
        ("1h30m", datetime(2030, 6, 15, 9, 0)),
        ("90 Minutes ago", datetime(2030, 6, 15, 9, 0)),
        ("1.5d", datetime(2030, 6, 13, 22, 30)),
        ("9:05", datetime(2030, 6, 15, 9, 5)),
        ("14:05", datetime(2030, 6, 14, 14, 5)),
        ("12am", datetime(2030, 6, 15)),
        ("Yesterday  at 2:15 PM", datetime(2030, 6, 14, 14, 15)),
        ("yesterday 14:00", datetime(2030, 6, 14, 14, 0)),
        ("today", datetime(2030, 6, 15)),
        ("2030-01-31", datetime(2030, 1, 31)),
        ("2030-01-31 14:05:09.250", datetime(2030, 1, 31, 14, 5, 9, 250_000)),
        ("2030-01-31T14:05:00Z", datetime(2030, 1, 31, 14, 5, tzinfo=UTC)),
        ("2030-01-31T14:05+02:00", datetime(2030, 1, 31, 12, 5, tzinfo=UTC)),
    ],
)
def test_relative_and_absolute_times_are_parsed(text, expected):
    assert parse_log_point(text, NOW) == format_timestamp(expected)


def test_a_number_is_a_position_and_a_day_can_resolve_to_its_end():
    assert parse_log_point(" 120 ", NOW) == 120
    assert parse_log_point("yesterday", NOW, end_of_day=True) == format_timestamp(
        datetime(2030, 6, 14, 23, 59, 59, 999_999)
    )


@pytest.mark.parametrize("text", ["", "soon", "25:00", "01/02/2030", "2030-13-01", "9" * 30 + "h"])
def test_a_malformed_time_is_rejected(text):
    assert expect_error(parse_log_point, text, NOW)["reason"] == "bad_time"
