"""The reducer of schedules."""

from teamlog.domain import text
from teamlog.domain.events.schedules import (
    ScheduleAdded,
    ScheduleEvent,
    SchedulePaused,
    ScheduleRan,
    ScheduleReassigned,
    ScheduleRemoved,
    ScheduleResumed,
    ScheduleRunRequested,
    ScheduleSkipped,
    ScheduleTick,
)
from teamlog.domain.state.schedules import Schedule
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(ScheduleEvent)
def _apply_schedule_event(team: Team, event: ScheduleEvent, position: int, timestamp: str) -> None:
    schedules = team.work.schedules
    if isinstance(event, ScheduleAdded):
        schedules[event.schedule_id] = _create_schedule(event, position)
        team.work.schedule_sequence += 1
    schedule = schedules[event.schedule_id]
    schedule.changed_position = position
    if isinstance(event, ScheduleTick):
        _advance_schedule(schedule, event)
    match event:
        case ScheduleRan() | ScheduleReassigned():
            schedule.route_id = event.route_id
            schedule.ran_at = timestamp
            schedule.skip_reason = None
            route = team.ledger.routes[event.route_id]
            route.schedule_id = schedule.id
            route.quiet = schedule.quiet
        case ScheduleSkipped():
            schedule.skip_reason = event.cause
        case ScheduleRunRequested():
            schedule.is_run_requested = True
        case SchedulePaused():
            schedule.paused = True
            schedule.is_run_requested = False
        case ScheduleResumed():
            schedule.paused = False
            schedule.next_at = event.next_at
        case ScheduleRemoved():
            del schedules[schedule.id]


def _create_schedule(event: ScheduleAdded, position: int) -> Schedule:
    return Schedule(
        id=event.schedule_id,
        owner=event.owner,
        name=event.name,
        summary=text.summarize_text(event.task),
        trigger=event.trigger,
        agent_id=event.agent_id,
        quiet=event.quiet,
        added_position=position,
        changed_position=position,
        next_at=event.next_at,
    )


def _advance_schedule(schedule: Schedule, tick: ScheduleTick) -> None:
    """Consume the run that is due. Raise `ValueError` if `tick` is for another run."""
    expected_due_at = None if schedule.is_run_requested else schedule.next_at
    if tick.due_at != expected_due_at:
        raise ValueError(f"{schedule.id} has no run at {tick.due_at}")
    schedule.next_at = tick.next_at
    schedule.is_run_requested = False
