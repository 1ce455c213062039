"""Handlers that add, list and change schedules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING

from teamlog.domain import authorization, schedules
from teamlog.domain.commands.schedules import (
    AddSchedule,
    ListSchedules,
    PauseSchedule,
    RemoveSchedule,
    ResumeSchedule,
    RunSchedule,
    ScheduleCommand,
)
from teamlog.domain.errors import AuthorizationError, StateError
from teamlog.domain.events.base import Event
from teamlog.domain.events.schedules import (
    ScheduleEvent,
    SchedulePaused,
    ScheduleRemoved,
    ScheduleResumed,
    ScheduleRunRequested,
)
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.schedules import Schedule
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.queries import teams
from teamlog.infra.schedules import gate_command
from teamlog.projections.views.schedules import build_schedule_view

if TYPE_CHECKING:
    from teamlog.domain.replies import ErrorFields
    from teamlog.projections.replies.schedules import ScheduleListReply, ScheduleReply

_MAX_LISTED_RUNS = 3
_RUN_TIMEOUT_MARGIN_S = 10  # in addition to the gate's timeout


@register_handler(AddSchedule)
async def add_schedule(context: CommandContext, command: AddSchedule) -> ScheduleReply:
    """Add a schedule. Only the operator may give it a gate, which is a shell command."""
    from teamlog.infra.schedules import triggers  # not needed for the coordinator's start

    caller = await context.authorize_member()
    authorization.require_leader_or_operator(context.team, caller, "add a schedule")
    if command.gate is not None:
        await context.authorize_operator("give a schedule a gate")

    def decide_events() -> Iterable[Event]:
        now = context.now
        trigger = triggers.parse_trigger(command, context.request.caller_environment.get("TZ"), now)
        first_run_time = next(triggers.iterate_run_times(trigger, now))
        return schedules.add_schedule(context.history, command, caller, trigger, first_run_time)

    events = await context.execute(decide_events)
    return _build_schedule_reply(context, _get_schedule_id(events))


@register_handler(ListSchedules)
async def list_schedules(context: CommandContext, command: ListSchedules) -> ScheduleListReply:
    context.writer.commit_staged_events()
    return teams.list_schedules(context.team)


@register_handler(PauseSchedule)
async def pause_schedule(context: CommandContext, command: PauseSchedule) -> ScheduleReply:
    def decide_events(schedule: Schedule) -> Iterable[Event]:
        return schedules.disable_schedule(
            context.history, schedule, SchedulePaused(schedule_id=schedule.id)
        )

    schedule_id = await _change_schedule(context, command, decide_events)
    return _build_schedule_reply(context, schedule_id)


@register_handler(RemoveSchedule)
async def remove_schedule(context: CommandContext, command: RemoveSchedule) -> ScheduleReply:
    def decide_events(schedule: Schedule) -> Iterable[Event]:
        removed = ScheduleRemoved(schedule_id=schedule.id)
        return schedules.disable_schedule(context.history, schedule, removed)

    schedule_id = await _change_schedule(context, command, decide_events)
    return _build_schedule_reply(context, schedule_id)


@register_handler(ResumeSchedule)
async def resume_schedule(context: CommandContext, command: ResumeSchedule) -> ScheduleReply:
    """Resume a schedule. Runs that were due while it was paused are skipped."""

    def decide_events(schedule: Schedule) -> Iterable[Event]:
        next_time = schedule.next_at
        if next_time and schedule.paused and datetime.fromisoformat(next_time) <= context.now:
            next_time = next(_iterate_run_times(schedule, context.now, after=next_time), None)
        resumed = ScheduleResumed(schedule_id=schedule.id, next_at=next_time)
        if schedule.next_at and not next_time and not schedule.is_run_requested:
            cause = "its time passed while it was paused"
            return [*schedules.skip_run(context.team, schedule, None, cause), resumed]
        return [resumed]

    schedule_id = await _change_schedule(context, command, decide_events)
    return _build_schedule_reply(context, schedule_id)


@register_handler(RunSchedule)
async def run_schedule(context: CommandContext, command: RunSchedule) -> ScheduleReply:
    """Request a run, and wait until it has started or has been skipped."""

    def decide_events(schedule: Schedule) -> Iterable[Event]:
        if not context.team.running:
            raise StateError(
                reason="team_stopped", message="The team is stopped.", action="teamlog restart"
            )
        return [ScheduleRunRequested(schedule_id=schedule.id)]

    schedule_id = await _change_schedule(context, command, decide_events)

    def is_request_handled() -> bool:
        schedule = context.team.work.schedules.get(schedule_id)
        return not schedule or not schedule.is_run_requested

    timeout_s = gate_command.GATE_TIMEOUT_S + _RUN_TIMEOUT_MARGIN_S
    await context.wait_until(lambda: is_request_handled() or not context.team.running, timeout_s)
    reply = _build_schedule_reply(context, schedule_id)
    if "trigger" not in reply:
        return {**reply, **_describe_skipped_run(schedule_id, "it was removed")}
    cause = "not yet"
    if is_request_handled():
        if reply["skipped"]:
            cause = reply["skipped"]
        elif reply["route_id"]:
            return {**reply, "started": True}
    return {**reply, **_describe_skipped_run(schedule_id, cause)}


def _describe_skipped_run(schedule_id: str, cause: str) -> ErrorFields:
    return {
        "ok": False,
        "reason": "skipped",
        "error": f"{schedule_id} did not run: {cause}.",
        "action": f"teamlog why {schedule_id}",
    }


async def _change_schedule(
    context: CommandContext,
    command: ScheduleCommand,
    decide_events: Callable[[Schedule], Iterable[Event]],
) -> str:
    """Execute `decide_events` for the owner or the operator, and return the schedule's id."""
    caller = await context.authorize_member()
    authorization.require_leader_or_operator(context.team, caller, "change a schedule")

    def decide_as_owner() -> Iterable[Event]:
        schedule = schedules.resolve_schedule(context.team, command.schedule)
        if caller not in (schedule.owner, OPERATOR):
            raise AuthorizationError(
                reason="not_yours",
                message=f"Schedule {schedule.id} is owned by the operator.",
                action="Ask them to change it.",
            )
        return decide_events(schedule)

    return _get_schedule_id(await context.execute(decide_as_owner))


def _get_schedule_id(events: list[Event]) -> str:
    return next(event.schedule_id for event in events if isinstance(event, ScheduleEvent))


def _iterate_run_times(schedule: Schedule, now: datetime, after: str) -> Iterator[str]:
    from teamlog.infra.schedules import triggers  # not needed for the coordinator's start

    return triggers.iterate_run_times(schedule.trigger, now, after)


def _build_schedule_reply(context: CommandContext, schedule_id: str) -> ScheduleReply:
    schedule = context.team.work.schedules.get(schedule_id)
    if not schedule:
        return {"ok": True, "id": schedule_id, "status": "removed"}
    view = build_schedule_view(schedule)
    next_runs = []
    if next_time := view["next_at"]:
        later_times = _iterate_run_times(schedule, context.now, after=next_time)
        next_runs = [next_time, *islice(later_times, _MAX_LISTED_RUNS - 1)]
    return {"ok": True, **view, "next_runs": next_runs, "running": context.team.running}
