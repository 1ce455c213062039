"""The timeouts of routes, messages and handoffs.

Events set keyed timers, so nothing is scanned while nothing is due. The keys are:

- `route:ID` and `message:ID`: the deadline of a route or a message.
- `agent:ID`: the nudge of an idle agent, or the failure of a dead agent's routes.
- `handoff:ID`: the timeout of the current stage of an agent's handoff.
- `idle_reminder`: the reminder that the whole team is idle.
- `lost_routes`: the settlement of routes whose request will never be delivered.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial

from teamlog.domain.agents import handoffs
from teamlog.domain.events.agents import AgentBlocked, AgentBusy, AgentDied, AgentIdle, TurnClosed
from teamlog.domain.events.base import Event
from teamlog.domain.events.handoffs import HandoffEvent
from teamlog.domain.events.hosts import HostReconnected
from teamlog.domain.events.messages import MessageAccepted, MessageRequeued
from teamlog.domain.events.routes import RouteAnswered, RouteOpened
from teamlog.domain.events.tasks import TaskPhaseChanged
from teamlog.domain.routes import timeouts
from teamlog.infra.coordinator.controllers.base import MAX_WALL_CLOCK_WAIT_S, Controller
from teamlog.infra.coordinator.event_writer import EventWriter

_Decide = Callable[[], Iterable[Event]]

_ACTIVITY_EVENTS = (AgentIdle, AgentBusy, AgentBlocked, AgentDied, TurnClosed, TaskPhaseChanged)
_IDLE_REMINDER_KEY = "idle_reminder"
_LOST_ROUTES_KEY = "lost_routes"
_MIN_DELAY_S = 0.1
_MAX_BACKOFF_S = 4


class RouteTimeoutController(Controller):
    """Keeps a team's timers while this host is the primary.

    `on_events` sets and cancels timers synchronously, so a timer never outlives the state that it
    was set for. A timer that expires wakes the controller, and `reconcile` stages its events.
    """

    event_types = (
        *_ACTIVITY_EVENTS,
        RouteOpened,
        RouteAnswered,
        MessageAccepted,
        MessageRequeued,
        HandoffEvent,
        HostReconnected,
    )

    def __init__(self, writer: EventWriter, is_primary: Callable[[], bool]) -> None:
        super().__init__("a timeout")
        self._writer = writer
        self._is_primary = is_primary
        self._timers: dict[str, asyncio.TimerHandle] = {}  # includes the expired ones
        self._expired: dict[str, _Decide] = {}
        self._min_delay_s = _MIN_DELAY_S

    def on_events(self, events: Sequence[Event]) -> None:
        if not self._is_primary():
            self._cancel_all_timers()
            return
        self._min_delay_s = _MIN_DELAY_S
        for event in events:
            if isinstance(event, self.event_types):
                self._update_timers(event)
        self._set_lost_routes_timer()

    def on_reload(self) -> None:
        self._cancel_all_timers()
        if not self._is_primary():
            return
        self._set_all_timers()
        # Each failed commit reloads the state, so events that cannot be stored are retried with
        # exponential backoff.
        self._min_delay_s = min(self._min_delay_s * 2, _MAX_BACKOFF_S)
        self._set_lost_routes_timer()

    def stop(self) -> None:
        self._cancel_all_timers()
        super().stop()

    async def reconcile(self) -> float | None:
        """Stage the events of each expired timer."""
        while self._expired:  # a failure in `stage` reloads the state, which cancels the others
            key, decide = next(iter(self._expired.items()))
            self._cancel_timer(key)
            try:
                self._writer.stage_events(decide())
                self._writer.add_conflict_callback(partial(self._retry_timer, key, decide))
            except Exception:
                logging.exception("the timer %s failed", key)
        return None

    def _set_timer(self, key: str, delay_s: float, decide: _Decide) -> None:
        """Replace the timer `key` by one that stages the events of `decide` after `delay_s`."""
        self._cancel_timer(key)
        self._timers[key] = asyncio.get_running_loop().call_later(
            max(delay_s, self._min_delay_s), self._expire_timer, key, decide
        )

    def _expire_timer(self, key: str, decide: _Decide) -> None:
        self._expired[key] = decide
        self.wake()

    def _retry_timer(self, key: str, decide: _Decide) -> None:
        if key not in self._timers and self._is_primary():
            self._set_timer(key, 0, decide)

    def _cancel_timer(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
            self._expired.pop(key, None)

    def _cancel_all_timers(self) -> None:
        for key in list(self._timers):
            self._cancel_timer(key)

    def _update_timers(self, event: Event) -> None:
        if isinstance(event, _ACTIVITY_EVENTS):
            self._reset_agent_timers(event.agent_id)
        elif isinstance(event, RouteOpened) and event.deadline:
            self._set_deadline_timer(f"route:{event.route_id}", event.deadline)
        elif isinstance(event, MessageAccepted | MessageRequeued):
            # The deadline of a requeued message may have passed during its paste.
            self._set_message_timer(recipient=event.recipient, message_id=event.message_id)
        elif isinstance(event, HandoffEvent):
            self._reset_handoff_timer(event.agent_id)
            self._reset_agent_timers(event.agent_id)
        elif isinstance(event, RouteAnswered):
            self._cancel_timer(f"route:{event.route_id}")
        elif isinstance(event, HostReconnected):
            for agent_id in self._writer.team.inboxes:
                self._reset_agent_timers(agent_id)

    def _set_all_timers(self) -> None:
        team = self._writer.team
        for agent_id, inbox in team.inboxes.items():
            self._reset_agent_timers(agent_id)
            self._reset_handoff_timer(agent_id)
            for message_id in (*inbox.waiting, *inbox.in_flight):
                self._set_message_timer(recipient=agent_id, message_id=message_id)
        for route in team.ledger.routes.values():
            if route.deadline and not route.outcome:
                self._set_deadline_timer(f"route:{route.id}", route.deadline)

    def _set_lost_routes_timer(self) -> None:
        if self._writer.team.ledger.undelivered_requests and _LOST_ROUTES_KEY not in self._timers:
            self._set_timer(
                _LOST_ROUTES_KEY,
                0,
                lambda: timeouts.settle_undeliverable_routes(self._writer.stream),
            )

    def _set_message_timer(self, recipient: str, message_id: str) -> None:
        inbox = self._writer.team.inboxes.get(recipient)
        message = inbox.find_message(message_id) if inbox else None
        if message and message.deadline:
            self._set_deadline_timer(f"message:{message_id}", message.deadline)

    def _set_deadline_timer(self, key: str, deadline: str) -> None:
        """`deadline` is a wall-clock time in ISO format."""

        def get_remaining_s() -> float:
            return (datetime.fromisoformat(deadline) - datetime.now(UTC)).total_seconds()

        def expire_if_due() -> Iterable[Event]:
            if get_remaining_s() <= 0:
                return timeouts.expire_deadline(self._writer.stream, key)
            self._set_deadline_timer(key, deadline)
            return ()

        self._set_timer(key, min(get_remaining_s(), MAX_WALL_CLOCK_WAIT_S), expire_if_due)

    def _reset_handoff_timer(self, agent_id: str) -> None:
        """Each stage of a handoff gets the full `handoff_timeout_s`."""
        team = self._writer.team
        stream = self._writer.stream
        key = f"handoff:{agent_id}"

        def time_out_handoff() -> Iterable[Event]:
            return handoffs.expire_handoff(stream, stream.team.get_agent(agent_id))

        self._cancel_timer(key)
        if team.get_agent(agent_id).context.handoff:
            self._set_timer(key, team.config.handoff_timeout_s, time_out_handoff)

    def _reset_agent_timers(self, agent_id: str) -> None:
        """Every activity restarts these timers, so they measure uninterrupted inactivity."""
        stream = self._writer.stream
        status = self._writer.team.get_agent(agent_id).status
        key = f"agent:{agent_id}"

        def fail_routes() -> Iterable[Event]:
            return timeouts.fail_routes_of_dead_agent(stream, stream.team.get_agent(agent_id))

        self._cancel_timer(key)
        if status == "dead":
            self._set_timer(key, timeouts.DEAD_AGENT_GRACE_PERIOD_S, fail_routes)
        elif status == "idle":
            self._set_nudge_timer(agent_id)
        self._set_idle_reminder_timer()

    def _set_nudge_timer(self, agent_id: str) -> None:
        """The timer repeats while the agent has assigned routes."""
        team = self._writer.team
        stream = self._writer.stream

        def nudge_agent() -> Iterable[Event]:
            self._set_nudge_timer(agent_id)
            return timeouts.nudge_idle_agent(stream, stream.team.get_agent(agent_id))

        if agent_id in team.ledger.assigned:
            self._set_timer(f"agent:{agent_id}", team.config.nudge_after_s, nudge_agent)

    def _set_idle_reminder_timer(self) -> None:
        """The timer repeats until the reminder is sent or no route is assigned."""
        team = self._writer.team

        def send_reminder() -> Iterable[Event]:
            self._set_idle_reminder_timer()
            return timeouts.send_idle_reminder(self._writer.team, datetime.now(UTC))

        if (
            team.ledger.idle_reminder_armed
            and team.ledger.assigned
            and not team.ledger.idle_reminder_sent
        ):
            self._set_timer(_IDLE_REMINDER_KEY, team.config.idle_reminder_s, send_reminder)
