"""Starts the runs of a team's schedules, with one timer for all of them."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from teamlog.domain import schedules
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import Event
from teamlog.domain.events.hosts import HostEvent
from teamlog.domain.events.messages import MessageRequeued
from teamlog.domain.events.schedules import ScheduleAdded, ScheduleEvent
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.state.schedules import Schedule
from teamlog.domain.times import format_timestamp
from teamlog.infra.coordinator.controllers.base import (
    MAX_WALL_CLOCK_WAIT_S,
    RETRY_DELAY_S,
    Controller,
)
from teamlog.infra.coordinator.environments import (
    Environments,
    decode_environment,
    remove_caller_variables,
)
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.schedules.gate_command import GateClosedError, run_gate_command
from teamlog.infra.workspace import Workspace

_RUNNER_REMOVAL_TIMEOUT_S = 5  # for the runner of the previous run
_MAX_CONCURRENT_GATES = 8
_MIN_DELAY_S = 0.001  # not 0, so that the loop yields whatever a stored timestamp says


class ScheduleController(Controller):
    """Starts each due run in its own task, so that a slow gate delays no other schedule."""

    event_types = (ScheduleEvent, TeamStarted, MessageRequeued, HostEvent)

    def __init__(
        self,
        writer: EventWriter,
        workspace: Workspace,
        environments: Environments,
        is_primary: Callable[[], bool],
    ) -> None:
        super().__init__("a schedule")
        self._writer = writer
        self._workspace = workspace
        self._environments = environments
        self._is_primary = is_primary
        self._gate_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_GATES)
        self._start_tasks: dict[str, asyncio.Task[None]] = {}  # by schedule id

    def stop(self) -> None:
        super().stop()
        for task in self._start_tasks.values():
            task.cancel()

    async def reconcile(self) -> float | None:
        """Start or reassign the runs that are due. Return the delay until the next one is."""
        now = datetime.now(UTC)
        future_times: list[str] = []
        if self._writer.team.running:
            for schedule in self._writer.team.work.schedules.values():
                future_times += self._reconcile_schedule(schedule, now)
        await self._writer.store_events()
        if not future_times:
            return None
        next_time = datetime.fromisoformat(min(future_times))
        remaining_s = (next_time - datetime.now(UTC)).total_seconds()
        return min(max(remaining_s, _MIN_DELAY_S), MAX_WALL_CLOCK_WAIT_S)

    def _reconcile_schedule(self, schedule: Schedule, now: datetime) -> list[str]:
        """Do what is due for `schedule`, and return the future timestamps at which more will be."""
        writer = self._writer
        timestamp = format_timestamp(now)
        # A run that its agent has not taken by this time is reassigned to a runner.
        reassign_time = schedules.get_reassignment_time(writer.team, schedule)
        if reassign_time and reassign_time <= timestamp and self._is_primary():
            writer.stage_events(schedules.reassign_run(writer.stream, schedule, now))
        is_due = schedules.is_due(schedule, timestamp) and schedule.id not in self._start_tasks
        if is_due and self._runs_on_this_host(schedule):
            self._start_tasks[schedule.id] = asyncio.create_task(self._start_run(schedule))
        due_times = [reassign_time]
        if not schedule.paused:
            due_times.append(schedule.next_at)
        return [due_time for due_time in due_times if due_time and due_time > timestamp]

    def _runs_on_this_host(self, schedule: Schedule) -> bool:
        """A gate reads files, so it runs on its agent's host. Other runs start on the primary."""
        team = self._writer.team
        definition = self._writer.stream.get_event(schedule.added_position, ScheduleAdded)
        if not definition.gate:
            return self._is_primary()
        agent = team.agents.get(_get_target_agent_id(definition))
        host = agent.host if agent else team.default_host
        return self._writer.host_name == host

    async def _start_run(self, schedule: Schedule) -> None:
        try:
            await self._run_or_skip(schedule.id, schedule.changed_position)
        except Exception as error:
            logging.error("%s could not be run: %r", schedule.id, error)
            await asyncio.sleep(RETRY_DELAY_S)
        del self._start_tasks[schedule.id]
        self.wake()

    async def _run_or_skip(self, schedule_id: str, changed_position: int) -> None:
        """Store a run or a skipped run, unless the schedule changes after `changed_position`."""
        from teamlog.infra.schedules import triggers  # lazy, to keep the coordinator's start fast

        writer = self._writer

        def find_unchanged_schedule() -> Schedule | None:
            current = writer.team.work.schedules.get(schedule_id)
            if current and current.changed_position == changed_position and writer.team.running:
                return current
            return None

        def is_ready_or_changed() -> bool:
            current = find_unchanged_schedule()
            return not current or schedules.is_agent_available(writer.team, current)

        schedule = find_unchanged_schedule()
        if not schedule:
            return
        gate_output = ""
        skip_reason = schedules.find_skip_cause(writer.team, schedule, datetime.now(UTC))
        if not skip_reason:
            try:
                definition = writer.stream.get_event(schedule.added_position, ScheduleAdded)
                gate_output = await self._run_gate(definition)
                await writer.wait_until(is_ready_or_changed, _RUNNER_REMOVAL_TIMEOUT_S)
            except (GateClosedError, TeamlogError) as error:
                skip_reason = str(error)

        def decide_outcome() -> Iterable[Event]:
            current = find_unchanged_schedule()
            if not current:
                return ()
            trigger_times = triggers.iterate_run_times(
                current.trigger, datetime.now(UTC), current.next_at
            )
            next_time = next(trigger_times, None)
            if skip_reason:
                return schedules.skip_run(writer.team, current, next_time, cause=skip_reason)
            return schedules.start_run(
                writer.stream, current, next_time, gate_output=gate_output, now=datetime.now(UTC)
            )

        # Retries a conflict without running the gate again.
        await writer.store_with_retry(decide_outcome)

    async def _run_gate(self, definition: ScheduleAdded) -> str:
        """Return the output of the schedule's gate command, or "" if it has none."""
        if not definition.gate:
            return ""
        agent_id = _get_target_agent_id(definition)
        agent_directory = ""
        if agent_id in self._writer.team.agents:
            agent_directory = self._writer.stream.get_agent_definition(agent_id).directory
        team_environment = decode_environment(await self._environments.get_for_agent(""))
        async with self._gate_semaphore:
            root, _ = self._workspace.read_identity()
            return await run_gate_command(
                definition.gate,
                os.path.join(root, agent_directory),
                remove_caller_variables(team_environment),
            )


def _get_target_agent_id(definition: ScheduleAdded) -> str:
    """Return the agent that a run is sent to, or that its runner is copied from; else ""."""
    return definition.like or definition.agent_id or ""
