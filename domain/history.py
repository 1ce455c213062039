"""Lookups in a team's log, for entities that may no longer be in the in-memory state."""

from abc import ABC, abstractmethod
from typing import TypeVar

from teamlog.domain import key_prefixes
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.approvals import ApprovalClosed, ApprovalDecided, ApprovalRequested
from teamlog.domain.events.base import Event, EventRecord
from teamlog.domain.events.changes import ChangesRecorded, CheckFinished
from teamlog.domain.events.chat import ChatInputReceived
from teamlog.domain.events.jobs import JobClosed, JobOpened, PlanStarted
from teamlog.domain.events.merges import MergeLanded, MergeRequested
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteAnswered, RouteOpened
from teamlog.domain.events.schedules import ScheduleAdded
from teamlog.domain.ids import derive_receipt_id
from teamlog.domain.state.routes import Outcome, Route
from teamlog.domain.state.teams import Team

_EventT = TypeVar("_EventT", bound=Event)


def list_event_keys(event: Event) -> tuple[str, ...]:
    """Return the lookup keys of `event`."""
    return event.list_lookup_keys()


def list_record_keys(record: EventRecord, previous_command_id: str | None) -> tuple[str, ...]:
    """Return the lookup keys of `record`: its event's, and its command's if it is the first.

    `previous_command_id` is the command id of the preceding record.
    """
    event_keys = record.event.list_lookup_keys()
    command_id = record.command_id
    if command_id and command_id != previous_command_id:
        return (f"{key_prefixes.COMMAND}{command_id}", *event_keys)
    return event_keys


def create_route(event: RouteOpened, position: int, timestamp: str) -> Route:
    """Return the initial state of the route that `event` opens."""
    return Route(
        id=event.route_id,
        owner=event.owner,
        receiver=event.receiver,
        parent=event.parent,
        kind=event.kind,
        request_id=event.request_id,
        task_id=event.task_id,
        summary=event.summary,
        asker=event.asker,
        deadline=event.deadline,
        pending_prerequisite_ids=list(event.awaits or ()),
        created_at=timestamp,
        opened_position=position,
        changed_position=position,
        status="held" if event.held else "open",
        check=event.check,
    )


def record_outcome(route: Route, answer: RouteAnswered, position: int, timestamp: str) -> None:
    """Set `answer` as the latest outcome of `route`, and as its first if it has none."""
    route.outcome = Outcome(
        status=answer.status,
        revision=answer.revision,
        position=position,
        settled_at=timestamp,
        late=answer.late,
    )
    route.first_outcome = route.first_outcome or route.outcome
    route.owner = answer.owner
    route.moved_position = answer.moved_at


class TeamHistory(ABC):
    """A team's current state, with lookups in its log. A `find_*` method may return None."""

    team: Team

    @abstractmethod
    def find_position(self, key: str) -> int | None:
        """Return the position of the event that has the lookup key `key`."""

    @abstractmethod
    def get_record(self, position: int) -> EventRecord:
        """Return the record at `position`, which must exist."""

    def get_event(self, position: int, event_type: type[_EventT]) -> _EventT:
        """Return the event at `position`, which must be an instance of `event_type`."""
        event = self.get_record(position).event
        assert isinstance(event, event_type)
        return event

    def _find_event(self, prefix: str, entity_id: str, event_type: type[_EventT]) -> _EventT | None:
        position = self.find_position(f"{prefix}{entity_id}")
        return self.get_event(position, event_type) if position else None

    def get_agent_definition(self, agent_id: str) -> AgentDefined:
        """Return the latest definition of the worker `agent_id`, which must exist."""
        return self.get_event(self.team.agents[agent_id].defined_position, AgentDefined)

    def find_command_position(self, command_id: str) -> int | None:
        """Return the position of the first event that the command stored."""
        return self.find_position(f"{key_prefixes.COMMAND}{command_id}")

    def find_message_position(self, message_id: str) -> int | None:
        """Return the position of the message's `MessageAccepted`."""
        return self.find_position(f"{key_prefixes.MESSAGE_ACCEPTED}{message_id}")

    def find_accepted_message(self, message_id: str) -> MessageAccepted | None:
        return self._find_event(key_prefixes.MESSAGE_ACCEPTED, message_id, MessageAccepted)

    def find_sent_message(self, message_id: str) -> MessageAccepted | None:
        """Return a message as its sender submitted it, even if a held route has not released it."""
        if opened := self._find_event(key_prefixes.HELD_REQUEST, message_id, RouteOpened):
            return MessageAccepted(**(opened.held or {}))
        return self.find_accepted_message(message_id)

    def was_message_consumed(self, message_id: str) -> bool:
        """Return whether the receipt `message_id` was returned by a command."""
        return self.find_position(f"{key_prefixes.MESSAGE_CONSUMED}{message_id}") is not None

    def find_route_position(self, route_id: str) -> int | None:
        """Return the position of the route's `RouteOpened`."""
        return self.find_position(f"{key_prefixes.ROUTE_OPENED}{route_id}")

    def find_route(self, route_id: str | None) -> Route | None:
        """Return a route from the ledger, or rebuild it from the log if it has been evicted."""
        if route_id is None:
            return None
        if route := self.team.ledger.routes.get(route_id):
            return route
        position = self.find_route_position(route_id)
        return self._rebuild_route(route_id, position) if position else None

    def _rebuild_route(self, route_id: str, opened_position: int) -> Route:
        opened = self.get_event(opened_position, RouteOpened)
        route = create_route(opened, opened_position, self.get_record(opened_position).ts)
        route.status = "handed"
        revision = 1
        while position := self.find_position(f"{key_prefixes.ROUTE_ANSWERED}{route_id}:{revision}"):
            answer = self.get_event(position, RouteAnswered)
            record_outcome(route, answer, position, self.get_record(position).ts)
            route.receipt_ids.append(derive_receipt_id(route_id, answer.revision))
            revision += 1
        work = route.work
        work.changes_position = self.find_position(f"{key_prefixes.CHANGES_RECORDED}{route_id}")
        check_key_prefix = f"{key_prefixes.CHECK_FINISHED}{route_id}:"
        while position := self.find_position(f"{check_key_prefix}{work.check_count + 1}"):
            work.check_count += 1
            work.check_position = position
        return route

    def get_answer(self, route: Route) -> RouteAnswered:
        """Return the latest answer of `route`, which must be settled."""
        assert route.outcome
        return self.get_event(route.outcome.position, RouteAnswered)

    def find_changes(self, route: Route) -> ChangesRecorded | None:
        position = route.work.changes_position
        return self.get_event(position, ChangesRecorded) if position else None

    def find_last_check(self, route: Route) -> CheckFinished | None:
        position = route.work.check_position
        return self.get_event(position, CheckFinished) if position else None

    def find_merge_request(self, route_id: str) -> MergeRequested | None:
        return self._find_event(key_prefixes.MERGE_REQUESTED, route_id, MergeRequested)

    def find_landed_merge(self, route_id: str) -> MergeLanded | None:
        return self._find_event(key_prefixes.MERGE_LANDED, route_id, MergeLanded)

    def find_approval_position(self, approval_id: str) -> int | None:
        """Return the position of the approval's `ApprovalRequested`."""
        return self.find_position(f"{key_prefixes.APPROVAL_REQUESTED}{approval_id}")

    def find_approval_request(self, approval_id: str) -> ApprovalRequested | None:
        return self._find_event(key_prefixes.APPROVAL_REQUESTED, approval_id, ApprovalRequested)

    def find_approval_decision(self, approval_id: str) -> ApprovalDecided | None:
        return self._find_event(key_prefixes.APPROVAL_DECIDED, approval_id, ApprovalDecided)

    def find_approval_closure(self, approval_id: str) -> ApprovalClosed | None:
        return self._find_event(key_prefixes.APPROVAL_CLOSED, approval_id, ApprovalClosed)

    def find_job(self, job_id: str) -> JobOpened | None:
        """Return the event that opened the job, even if the job is closed."""
        return self._find_event(key_prefixes.JOB_OPENED, job_id, JobOpened)

    def find_job_closure(self, job_id: str) -> JobClosed | None:
        return self._find_event(key_prefixes.JOB_CLOSED, job_id, JobClosed)

    def find_plan(self, job_id: str) -> PlanStarted | None:
        return self._find_event(key_prefixes.PLAN_STARTED, job_id, PlanStarted)

    def find_plan_retry(self, job_id: str) -> PlanStarted | None:
        """Return the event that started a retry of the plan of `job_id`."""
        return self._find_event(key_prefixes.PLAN_RETRIED, job_id, PlanStarted)

    def find_schedule(self, schedule_id: str) -> ScheduleAdded | None:
        """Return the event that added the schedule, even if the schedule was removed."""
        return self._find_event(key_prefixes.SCHEDULE_ADDED, schedule_id, ScheduleAdded)

    def find_chat_input_position(self, message_id: str) -> int | None:
        """Return the position of the message's `ChatInputReceived`."""
        return self.find_position(f"{key_prefixes.CHAT_INPUT_RECEIVED}{message_id}")

    def find_chat_input(self, message_id: str) -> ChatInputReceived | None:
        return self._find_event(key_prefixes.CHAT_INPUT_RECEIVED, message_id, ChatInputReceived)
