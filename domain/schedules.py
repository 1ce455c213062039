"""Schedules: tasks that are sent at set times.

A run goes to the schedule's agent, or to a runner, which is an ephemeral agent. The run, its runner
and its message are stored in one commit.
"""

from datetime import datetime, timedelta
from typing import Any

from teamlog.domain import limits, names
from teamlog.domain.agents import ephemeral, ephemeral_worktrees
from teamlog.domain.commands.schedules import AddSchedule
from teamlog.domain.errors import StateError, TeamlogError, ValidationError, create_argument_error
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.events.schedules import (
    ScheduleAdded,
    SchedulePaused,
    ScheduleRan,
    ScheduleReassigned,
    ScheduleRemoved,
    ScheduleSkipped,
)
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import check_id, derive_message_id
from teamlog.domain.routes import ledger, legs, settlement
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.routes import Route
from teamlog.domain.state.schedules import Schedule
from teamlog.domain.state.teams import Team
from teamlog.domain.times import format_timestamp

_MAX_RUN_DELAY = timedelta(minutes=5)  # a later run is skipped
_DELIVERY_TIMEOUT = timedelta(minutes=30)  # then a run that is still queued goes to a runner
_QUIET_INSTRUCTION = "If there is nothing to report, answer only QUIET."


def add_schedule(
    history: TeamHistory,
    command: AddSchedule,
    owner: str,
    trigger: dict[str, Any],
    first_run_time: str,
) -> Events:
    """Add a schedule, replacing any finished one of the same name.

    `trigger` is the parsed form of the command's `cron`, `every` or `at`. Raise `TeamlogError` if
    `command` is invalid, its name is in use, or the limit of schedules is reached.
    """
    team = history.team
    if not command.task.strip():
        raise ValidationError(
            reason="empty_message", message="The task has no text.", action="Give it some."
        )
    limits.check_body_size(len(command.task.encode()))
    check_id(command.name, "name")
    if command.agent and command.like:
        raise create_argument_error("give one of `agent` and `like`")
    agent_id = command.agent
    if agent_id:
        agent_id = names.resolve_name(team, agent_id, extra_names=[LEADER])
    template_id = command.like
    if template_id:
        template_id = names.resolve_name(team, template_id)
    for name in (agent_id, template_id):
        if name in team.agents and team.agents[name].spawn.reserved_by:
            raise StateError(
                reason="reserved",
                message=f"{name} is reserved for one task.",
                action="Name another agent.",
            )
    if agent_id == owner:
        raise ValidationError(
            reason="send_to_self",
            message="`agent` cannot be the owner of the schedule.",
            action="Leave `agent` out.",
        )
    # Called only for the errors that it raises.
    ephemeral.draft_definition(history, owner, template_id=template_id)
    replaced_schedules = [
        schedule
        for schedule in team.work.schedules.values()
        if command.name and _matches_name(schedule, command.name)
    ]
    if any(schedule.next_at for schedule in replaced_schedules):
        raise StateError(
            reason="name_taken",
            message=f"There is a schedule named {command.name}.",
            action=f"teamlog schedule remove {command.name}",
        )
    if len(team.work.schedules) - len(replaced_schedules) >= limits.MAX_SCHEDULES:
        raise ValidationError(
            reason="too_many_schedules",
            message=f"The team has {limits.MAX_SCHEDULES:,} schedules, which is the limit.",
            action="teamlog schedule remove ID",
        )
    added = ScheduleAdded(
        schedule_id=f"s{team.work.schedule_sequence + 1}",
        owner=owner,
        name=command.name,
        task=command.task,
        trigger=trigger,
        agent_id=agent_id or None,
        like=template_id or None,
        gate=command.gate,
        quiet=command.quiet,
        next_at=first_run_time,
    )
    removals = [ScheduleRemoved(schedule_id=schedule.id) for schedule in replaced_schedules]
    return iter([added, *removals])


def _matches_name(schedule: Schedule, name: str) -> bool:
    return name.strip().lower() in (schedule.id, (schedule.name or schedule.id).lower())


def find_schedule(team: Team, name: str) -> Schedule | None:
    """Return the schedule whose id or name is `name`, ignoring case."""
    if name in team.work.schedules:
        return team.work.schedules[name]
    for schedule in team.work.schedules.values():
        if _matches_name(schedule, name):
            return schedule
    return None


def resolve_schedule(team: Team, name: str) -> Schedule:
    """As `find_schedule`, but raise `ValidationError` if there is none."""
    if schedule := find_schedule(team, name):
        return schedule
    known_names = (known.name or known.id for known in team.work.schedules.values())
    hint = names.format_suggestion(name, known_names)
    raise ValidationError(
        reason="unknown_schedule",
        message=f"There is no schedule {name[:64]!r}.{hint}",
        action="teamlog schedule list",
    )


def _find_queued_run(team: Team, schedule: Schedule) -> Route | None:
    """Return the route of the schedule's last run, if its request is still queued."""
    route = team.ledger.routes.get(schedule.route_id or "")
    if not route or route.outcome or route.delivered_count:
        return None
    return route if route.request_id in team.inboxes[route.owner].waiting else None


def disable_schedule(
    history: TeamHistory, schedule: Schedule, event: SchedulePaused | ScheduleRemoved
) -> Events:
    """Cancel the schedule's last run if it is still queued, then yield `event`."""
    if route := _find_queued_run(history.team, schedule):
        yield from settlement.cancel_subtree(history, route, schedule.owner)
    yield event


def is_due(schedule: Schedule, now: str) -> bool:
    """Return whether a run was requested, or is scheduled by the timestamp `now`."""
    if schedule.is_run_requested:
        return True
    return bool(schedule.next_at and schedule.next_at <= now and not schedule.paused)


def get_reassignment_time(team: Team, schedule: Schedule) -> str | None:
    """Return when the run that is queued for the schedule's agent goes to a runner, if any is."""
    if not schedule.agent_id:
        return None
    route = _find_queued_run(team, schedule)
    if not route or route.owner != schedule.agent_id:
        return None
    return format_timestamp(datetime.fromisoformat(route.created_at) + _DELIVERY_TIMEOUT)


def find_skip_cause(team: Team, schedule: Schedule, now: datetime) -> str | None:
    """Return why the run that is due must be skipped, or None if it can start."""
    if not schedule.is_run_requested and schedule.next_at:
        delay = now - datetime.fromisoformat(schedule.next_at)
        if delay > _MAX_RUN_DELAY:
            return "it was over 5 minutes late"
    last_route = team.ledger.routes.get(schedule.route_id or "")
    if last_route and not last_route.outcome:
        return f"its last run, {last_route.id}, is not over"
    return None


def _get_runner_name(schedule: Schedule) -> str:
    return f"{schedule.owner}-task-{schedule.id}"


def is_agent_available(team: Team, schedule: Schedule) -> bool:
    """Return whether the schedule's agent is in the team, or else its last runner has left."""
    if schedule.agent_id and team.has_participant(schedule.agent_id):
        return True
    return ephemeral.is_name_available(team, _get_runner_name(schedule))


def get_tick_times(schedule: Schedule, next_run_time: str | None) -> tuple[str | None, str | None]:
    """Return `due_at` and `next_at` for a `ScheduleTick`. A requested run moves no set time."""
    if schedule.is_run_requested:
        return None, schedule.next_at
    return schedule.next_at, next_run_time


def skip_run(team: Team, schedule: Schedule, next_run_time: str | None, cause: str) -> list[Event]:
    """Log a skipped run. If `next_run_time` is None, the task never runs, so notify the owner.

    The caller of `schedule run` gets `cause` in its reply instead.
    """
    due_time, next_time = get_tick_times(schedule, next_run_time)
    skipped = ScheduleSkipped(
        schedule_id=schedule.id, due_at=due_time, next_at=next_time, cause=cause
    )
    if schedule.is_run_requested or next_run_time:
        return [skipped]
    notification = MessageAccepted(
        message_id=derive_message_id(f"skipped {schedule.id} {team.version}"),
        recipient=schedule.owner,
        sender=COORDINATOR,
        content=f"Schedule {schedule.id} ({schedule.summary}) did not run, and has no later run: "
        f"{cause.rstrip('.')}. To run it now: teamlog schedule run {schedule.id}",
        kind="fyi",
        chat=team.chat.default_chat if schedule.owner == OPERATOR else None,
    )
    return [skipped, notification]


def start_run(
    history: TeamHistory,
    schedule: Schedule,
    next_run_time: str | None,
    gate_output: str,
    now: datetime,
) -> Events:
    """Send the task, with `gate_output` appended. Skip the run if no runner can be created."""
    team = history.team
    paragraphs = [history.get_event(schedule.added_position, ScheduleAdded).task]
    if schedule.agent_id and team.has_participant(schedule.agent_id):
        agent_id = schedule.agent_id
    else:
        try:
            agent_id, spawn_events = _create_runner(history, schedule, now)
        except TeamlogError as error:
            yield from skip_run(team, schedule, next_run_time, cause=error.message)
            return
        yield from spawn_events
    if gate_output:
        paragraphs.append(f"Its gate printed:\n{gate_output}")
    if schedule.quiet:
        paragraphs.append(_QUIET_INSTRUCTION)
    content = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    request, opened = _create_run_route(history, schedule, agent_id=agent_id, content=content)
    due_time, next_time = get_tick_times(schedule, next_run_time)
    yield opened
    yield ScheduleRan(
        schedule_id=schedule.id, due_at=due_time, next_at=next_time, route_id=opened.route_id
    )
    yield request


def reassign_run(history: TeamHistory, schedule: Schedule, now: datetime) -> Events:
    """Move the queued run to a new runner. If none can be created, the run times out."""
    route = _find_queued_run(history.team, schedule)
    assert route
    original_request = history.find_sent_message(route.request_id)
    assert original_request
    try:
        agent_id, spawn_events = _create_runner(history, schedule, now)
    except TeamlogError as error:
        reason = f"{route.owner} did not take it, and it got no runner. {error.message}"
        yield from settlement.settle_route(history, route, status="timeout", body=reason)
        return
    yield from settlement.cancel_subtree(history, route, schedule.owner)
    yield from spawn_events
    request, opened = _create_run_route(
        history, schedule, agent_id=agent_id, content=original_request.content
    )
    yield opened
    yield ScheduleReassigned(schedule_id=schedule.id, route_id=opened.route_id)
    yield request


def _create_runner(
    history: TeamHistory, schedule: Schedule, now: datetime
) -> tuple[str, list[Event]]:
    """Return the name of a new runner, and the events that create it.

    Raise `TeamlogError` if it cannot be created. The callers store the message in the log.
    """
    team = history.team
    name = _get_runner_name(schedule)
    if not ephemeral.is_name_available(team, name) or not ephemeral.has_agent_capacity(team):
        raise StateError(
            reason="no_runner",
            message=f"{name} is still there, or the team is full.",
            action="teamlog status",
        )
    template_id = (
        history.get_event(schedule.added_position, ScheduleAdded).like or schedule.agent_id
    )
    if template_id == LEADER:
        template_id = None
    definition, templates = ephemeral.draft_definition(
        history, schedule.owner, template_id=template_id
    )
    route_id = next(ledger.generate_route_ids(history, parent=None))
    worktree_name = ephemeral_worktrees.format_worktree_name(name, route_id, now)
    definition = ephemeral_worktrees.assign_worktree(
        history, definition, schedule.owner, template_id, worktree_name
    )
    return ephemeral.create_agent(team, name, (definition, templates), schedule.id)


def _create_run_route(
    history: TeamHistory, schedule: Schedule, agent_id: str, content: str
) -> tuple[MessageAccepted, RouteOpened]:
    route_id = next(ledger.generate_route_ids(history, parent=None))
    message = MessageAccepted(
        message_id=derive_message_id(f"run {route_id}"),
        recipient=agent_id,
        sender=schedule.owner,
        content=content,
        kind="task",
        task_id=schedule.name or schedule.id,
    )
    return legs.create_route(message, route_id=route_id, parent=None, deadline=None)
