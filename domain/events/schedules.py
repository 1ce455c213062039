"""Events of schedules."""

from typing import Any

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event


class ScheduleEvent(Event):
    """Base class of the events of one schedule."""

    schedule_id: str


class ScheduleAdded(ScheduleEvent, wire_name="schedule.added"):
    """A schedule was added, to send a task at set times."""

    owner: str
    name: str | None
    task: str
    trigger: dict[str, Any]  # `cron` and `tz`, `every_s`, or `at`
    agent_id: str | None  # None: each run gets an ephemeral runner
    like: str | None
    gate: str | None
    quiet: bool
    next_at: str

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.SCHEDULE_ADDED}{self.schedule_id}",)


class SchedulePaused(ScheduleEvent, wire_name="schedule.paused"):
    """A schedule was paused, and starts no runs automatically."""


class ScheduleResumed(ScheduleEvent, wire_name="schedule.resumed"):
    """A paused schedule was resumed."""

    next_at: str | None


class ScheduleRemoved(ScheduleEvent, wire_name="schedule.removed"):
    """A schedule was removed."""


class ScheduleRunRequested(ScheduleEvent, wire_name="schedule.run_requested"):
    """An immediate run of a schedule was requested."""


class ScheduleTick(ScheduleEvent):
    """Base class of the events that consume a schedule's due time or run request."""

    due_at: str | None  # None: the run was requested manually
    next_at: str | None


class ScheduleRan(ScheduleTick, wire_name="schedule.ran"):
    """A run began, in the same commit as its message."""

    route_id: str


class ScheduleSkipped(ScheduleTick, wire_name="schedule.skipped"):
    """A run was skipped, along with any others that were due before `next_at`."""

    cause: str


class ScheduleReassigned(ScheduleEvent, wire_name="schedule.reassigned"):
    """A schedule's agent did not receive a run in time, so it was moved to a runner."""

    route_id: str
