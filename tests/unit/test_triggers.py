"""The run times of schedules, late runs, and gate commands."""

import asyncio
from datetime import datetime, timedelta
from itertools import islice

import pytest

from teamlog.domain import schedules
from teamlog.domain.commands.schedules import AddSchedule
from teamlog.domain.times import format_timestamp
from teamlog.infra.schedules import triggers
from teamlog.infra.schedules.gate_command import GateClosedError, run_gate_command
from tests.in_memory_team import NOW


def list_run_times(now, count=3, last_run=None, **trigger_options):
    """Return the next `count` run times in UTC, as MM-DDTHH:MM. The trigger is in Berlin time."""
    now = datetime.fromisoformat(now)
    trigger = triggers.parse_trigger(AddSchedule("x", **trigger_options), "europe/berlin", now)
    return [
        run_time[5:16]
        for run_time in islice(triggers.iterate_run_times(trigger, now, last_run), count)
    ]


def test_a_daylight_saving_change_neither_skips_nor_repeats_a_run():
    assert list_run_times("2030-03-30T00:00Z", cron="30 2 * * *") == [
        "03-30T01:30",
        "03-31T01:00",
        "04-01T00:30",
    ]
    assert list_run_times("2030-10-26T00:00Z", cron="30 2 * * *") == [
        "10-26T00:30",
        "10-27T00:30",
        "10-28T01:30",
    ]
    assert list_run_times("2030-10-27T01:10Z", 1, cron="30 2 * * *") == ["10-28T01:30"]
    assert list_run_times("2030-10-26T23:45Z", cron="30 * * * *") == [
        "10-27T00:30",
        "10-27T01:30",
        "10-27T02:30",
    ]


def test_an_interval_keeps_its_phase_and_skips_missed_runs():
    last_run = "2030-01-01T00:10:00.000000+00:00"
    assert list_run_times("2030-01-01T05:00Z", 2, last_run, every="1h") == [
        "01-01T05:10",
        "01-01T06:10",
    ]


def test_a_clock_time_is_its_next_occurrence_in_the_time_zone():
    assert list_run_times("2030-01-01T12:00Z", at="9:00") == ["01-02T08:00"]


def test_a_late_run_is_skipped_and_an_undelivered_run_is_reassigned(harness):
    command = AddSchedule("check", agent="a")
    harness.apply_events(
        schedules.add_schedule(harness, command, "operator", {"every_s": 60}, format_timestamp(NOW))
    )
    (schedule,) = harness.team.work.schedules.values()
    assert not schedules.find_skip_cause(harness.team, schedule, NOW + timedelta(minutes=5))
    assert "late" in schedules.find_skip_cause(harness.team, schedule, NOW + timedelta(minutes=6))
    harness.apply_events(schedules.start_run(harness, schedule, None, "GATE", NOW))
    harness.find_route("r1").created_at = format_timestamp(NOW)
    assert schedules.get_reassignment_time(harness.team, schedule) == format_timestamp(
        NOW + timedelta(minutes=30)
    )
    harness.apply_events(schedules.reassign_run(harness, schedule, NOW))
    assert not harness.list_queued_messages("a")
    assert "GATE" in harness.list_queued_messages("operator-task-s1")[0].content
    assert not schedules.get_reassignment_time(harness.team, schedule)
    assert not harness.list_receipts("operator")


def test_a_gate_command_has_an_output_limit_and_a_timeout(root):
    output = asyncio.run(run_gate_command("head -c 150000 /dev/zero | tr '\\0' x", str(root), {}))
    assert output == "x" * 100_000 + "\n[cut: 50,000 more bytes]"
    with pytest.raises(GateClosedError, match="took over"):
        asyncio.run(run_gate_command("sleep 600 | cat", str(root), {}, timeout_s=0.2))
