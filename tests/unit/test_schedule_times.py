"""The forms of `schedule add --at`."""

from datetime import datetime

import pytest

from teamlog.domain.commands.schedules import AddSchedule
from teamlog.infra.schedules import triggers
from tests.in_memory_team import expect_error

NOW = datetime.fromisoformat("2030-01-01T12:00Z")  # 13:00 in Berlin


def read_trigger(at):
    return triggers.parse_trigger(AddSchedule("x", at=at), "Europe/Berlin", NOW)


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ("2pm", "2030-01-01T13:00:00"),
        ("2:15  PM", "2030-01-01T13:15:00"),
        ("1pm", "2030-01-02T12:00:00"),
        ("12am", "2030-01-01T23:00:00"),
        ("14:05:30", "2030-01-01T13:05:30"),
        ("today at 5pm", "2030-01-01T16:00:00"),
        ("tomorrow 9am", "2030-01-02T08:00:00"),
        ("2030-07-01 2pm", "2030-07-01T12:00:00"),
        ("2030-01-31", "2030-01-30T23:00:00"),
        ("2030-01-31T14:05Z", "2030-01-31T14:05:00"),
    ],
)
def test_at_accepts_the_same_clock_times_as_since(at, expected):
    assert read_trigger(at)["at"].startswith(expected)


@pytest.mark.parametrize("at", ["today 9am", "yesterday 2pm", "9", "25:00", "at", ""])
def test_a_past_or_malformed_time_is_rejected(at):
    assert expect_error(read_trigger, at)["reason"] == "bad_time"
