"""Commands that add, list and change schedules."""

from teamlog.domain.commands.base import Command


class AddSchedule(Command, wire_name="schedule-add"):
    """Add a schedule that sends `task` at the times given by `cron`, `every` or `at`."""

    task: str
    cron: str | None = None
    every: str | None = None
    at: str | None = None
    tz: str | None = None
    name: str | None = None
    agent: str | None = None
    like: str | None = None
    gate: str | None = None
    quiet: bool = False


class ListSchedules(Command, wire_name="schedule-list"):
    """List the team's schedules."""


class ScheduleCommand(Command):
    """The arguments of a command that changes one schedule."""

    schedule: str


class PauseSchedule(ScheduleCommand, wire_name="schedule-pause"):
    """Pause a schedule."""


class ResumeSchedule(ScheduleCommand, wire_name="schedule-resume"):
    """Resume a paused schedule."""


class RemoveSchedule(ScheduleCommand, wire_name="schedule-remove"):
    """Remove a schedule."""


class RunSchedule(ScheduleCommand, wire_name="schedule-run"):
    """Run a schedule now."""
