"""The invariants of a team's log. Commands preserve them by construction.

`append`, `import` and `verify` check them. The life cycles of messages and routes are enforced by
the reducers instead.
"""

import re
from collections.abc import Callable, Container
from datetime import datetime
from functools import cache
from typing import Any

from teamlog.domain import limits, names, schema, text
from teamlog.domain.events.agents import (
    AgentBlocked,
    AgentDefined,
    AgentEvent,
    AgentRemoved,
    NoticePosted,
)
from teamlog.domain.events.base import CustomEvent, Event
from teamlog.domain.events.handoffs import HandoffEvent, HandoffStarted
from teamlog.domain.events.hosts import HostEvent, HostJoined
from teamlog.domain.events.leadership import (
    EpochAdvanced,
    LeaderBinding,
    LeaderStarted,
    OwnerImported,
    UuidOverridden,
)
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageConsumed,
    MessageDeferred,
    MessageDelivered,
    MessageEvent,
    MessageFailed,
    MessageHeld,
    MessagePasteStarted,
    MessageUncertain,
)
from teamlog.domain.events.routes import (
    IdleAcknowledged,
    ReceiptsCollected,
    RouteAnswered,
    RouteEvent,
    RouteHandedOver,
    RouteMarked,
    RouteMoved,
    RouteNudged,
    RouteOpened,
    RouteReleased,
    RouteReport,
)
from teamlog.domain.events.teams import TeamImported, TeamStarted
from teamlog.domain.git.worktree_names import WORKTREES_DIRECTORY
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import is_valid_id
from teamlog.domain.messages.reasons import REASONS
from teamlog.domain.routes import ledger
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.leadership import LeaderPane
from teamlog.domain.state.messages import HANDOFF_KINDS
from teamlog.domain.state.routes import COORDINATOR_ROUTE_KINDS, Route

_MESSAGE_KINDS = ("task", "ask", "fyi", "receipt", "nudge", "reminder", *HANDOFF_KINDS)
_MESSAGE_KINDS_TEXT = ", ".join(_MESSAGE_KINDS)
_EVENTS_ALLOWED_BEFORE_START = (
    CustomEvent,
    TeamStarted,
    TeamImported,
    LeaderStarted,
    UuidOverridden,
    HostEvent,
)
_EVENTS_WITH_REASON_CODE = (
    MessageDeferred,
    MessageUncertain,
    MessageHeld,
    MessageFailed,
    AgentBlocked,
)
_EVENTS_REQUIRING_MESSAGE = (RouteReleased, RouteMoved, RouteNudged)
_UNKNOWN_AGENT = "there is no agent {!r}"
_UNKNOWN_ROUTE = "there is no route {!r}"
_WRONG_EPOCH = "the next epoch is {}, not {}"


class InvariantError(ValueError):
    """An event is malformed, or cannot follow the events before it."""


def _require_invariant(condition: object, template: str, *values: object) -> None:
    """Raise `InvariantError` unless `condition` is truthy. `template` is formatted only then."""
    if not condition:
        raise InvariantError(template.format(*(str(value)[:140] for value in values)))


def _require_timestamp(timestamp: str | None) -> None:
    if timestamp is None:
        return
    try:
        has_time_zone = datetime.fromisoformat(timestamp).tzinfo is not None
    except ValueError:
        has_time_zone = False
    if not has_time_zone:
        raise InvariantError(f"{timestamp[:64]!r} is not an ISO time with a zone")


class Invariants:
    """Checks a sequence of events against a history into which the caller folds each of them."""

    def __init__(self, history: TeamHistory, providers: Container[str]) -> None:
        self._history = history
        self._providers = providers
        # The events that the current commit must still contain. Each value is the error message
        # to report if the commit ends without that event.
        self.pending_requirements: dict[str, str] = {}

    def check_event(self, event: Event) -> None:
        """Raise `InvariantError` if `event` is invalid. Call this just before it is folded."""
        if not (self._history.team.settings or isinstance(event, _EVENTS_ALLOWED_BEFORE_START)):
            raise InvariantError("no team has been started")
        event_type: type = type(event)
        for check in _list_checks(event_type):
            check(self, event)

    def _check_keys_unused(self, event: Event) -> None:
        for key in event.list_lookup_keys():
            _require_invariant(not self._history.find_position(key), "the id {} is taken", key[2:])

    def _check_reason_code(self, event: MessageDeferred) -> None:
        _require_invariant(event.reason in REASONS, "{!r} is not a known reason", event.reason)

    def _is_participant(self, name: str) -> bool:
        return name == OPERATOR or name in self._history.team.inboxes

    def _check_message_fields(self, message: MessageAccepted) -> None:
        for value in (message.message_id, message.task_id):
            if value is not None:
                _require_invariant(is_valid_id(value), "{!r} is not a valid id", value)
        _require_invariant(
            self._is_participant(message.recipient), _UNKNOWN_AGENT, message.recipient
        )
        is_known_sender = message.sender == COORDINATOR or self._is_participant(message.sender)
        _require_invariant(is_known_sender, _UNKNOWN_AGENT, message.sender)
        _require_invariant(
            message.content and not message.content.isspace(), "the message has no text"
        )
        _require_invariant(
            message.kind in _MESSAGE_KINDS, "`kind` must be one of {}", _MESSAGE_KINDS_TEXT
        )
        _require_timestamp(message.deadline)

    def _check_new_message(self, message: MessageAccepted) -> None:
        self._check_message_fields(message)
        history = self._history
        for route_id in (message.route_id, message.serves):
            if route_id is not None:
                _require_invariant(history.find_route(route_id), _UNKNOWN_ROUTE, route_id)
        if message.kind == "receipt":
            _require_invariant(
                self._has_matching_report(message),
                "a receipt's `told_at` must be the position of its route's answer",
            )
            self.pending_requirements.pop(f"receipt {message.route_id}", None)
        elif message.route_id and (route := history.find_route(message.route_id)):
            is_open = not route.outcome and route.status != "held"
            _require_invariant(
                is_open and route.owner == message.recipient,
                "{} is not open with {}",
                route.id,
                message.recipient,
            )
            self.pending_requirements.pop(f"message {route.id}", None)

    def _has_matching_report(self, receipt: MessageAccepted) -> bool:
        report_position = receipt.told_at
        if not report_position or not 0 < report_position <= self._history.team.version:
            return False
        report = self._history.get_record(report_position).event
        return isinstance(report, RouteReport) and report.route_id == receipt.route_id

    def _check_message_event(self, event: MessageEvent) -> None:
        message_id = event.message_id
        if type(event) is MessageConsumed and event.recipient == OPERATOR:
            _require_invariant(
                self._history.find_accepted_message(message_id),
                "there is no message {!r}",
                message_id,
            )
            return
        inbox = self._history.team.inboxes.get(event.recipient)
        message = inbox.find_message(message_id) if inbox else None
        if not inbox or not message:
            raise InvariantError(
                f"{event.recipient[:64]} has no unsettled message {message_id[:140]!r}"
            )
        if type(event) is MessageDelivered and event.evidence != "imported":
            _require_invariant(
                message.paste_started_position or message.status == "uncertain",
                "{} was never pasted, so it cannot have been delivered",
                message_id,
            )
        elif type(event) is MessagePasteStarted and not event.riding:
            is_pasting = inbox.in_flight and inbox.find_pasting_message()
            _require_invariant(
                not is_pasting, "another paste to {} is in progress", event.recipient
            )

    def _check_route_event(self, event: RouteEvent) -> None:
        route_id = event.route_id
        route = self._history.find_route(route_id)
        if not route:
            raise InvariantError(f"there is no route {route_id[:140]!r}")
        if isinstance(event, RouteReport):
            _require_invariant(
                event.owner == route.owner, "the owner of {} is {}", route_id, route.owner
            )
        if isinstance(event, RouteMoved):
            _require_invariant(
                event.owner in self._history.team.inboxes, _UNKNOWN_AGENT, event.owner
            )
        if isinstance(event, RouteAnswered):
            self._check_revision(route, event)
            self._check_no_background_work(event)
            self._check_verified(route, event)
            self.pending_requirements[f"hand {route_id}"] = (
                f"{route_id} is answered, and not handed"
            )
        elif isinstance(event, RouteMarked):
            self.pending_requirements[f"receipt {route_id}"] = (
                f"{route_id} is marked, with no receipt"
            )
        elif isinstance(event, RouteHandedOver):
            pending_answer = self.pending_requirements.pop(f"hand {route_id}", None)
            _require_invariant(pending_answer, "{} has no new answer", route_id)
        elif isinstance(event, _EVENTS_REQUIRING_MESSAGE):
            self._expect_message_to_owner(route_id)

    def _expect_message_to_owner(self, route_id: str) -> None:
        self.pending_requirements[f"message {route_id}"] = f"{route_id} has no message to its owner"

    def _check_revision(self, route: Route, answer: RouteAnswered) -> None:
        expected = route.outcome.revision + 1 if route.outcome else 1
        _require_invariant(
            answer.revision == expected, "the next revision of {} is {}", route.id, expected
        )

    def _check_verified(self, route: Route, answer: RouteAnswered) -> None:
        if route.check and answer.status == "done":
            check = self._history.find_last_check(route)
            _require_invariant(
                check and check.has_passed, "{} is done, and its check has not passed", route.id
            )

    def _check_no_background_work(self, answer: RouteAnswered) -> None:
        team = self._history.team
        if answer.status != "done" or answer.envelope or answer.owner not in team.inboxes:
            return
        if team.get_agent(answer.owner).list_background_tasks(answer.route_id):
            has_result = "RESULT" in text.find_markers(answer.body)
            _require_invariant(
                has_result, "{} is done with background work pending", answer.route_id
            )

    def _check_new_route(self, event: RouteOpened) -> None:
        history = self._history
        parent = history.find_route(event.parent)
        _require_invariant(parent or not event.parent, _UNKNOWN_ROUTE, event.parent)
        expected_id = next(ledger.generate_route_ids(history, parent))
        _require_invariant(event.route_id == expected_id, "the next route's id is {}", expected_id)
        is_coordinated = event.kind in COORDINATOR_ROUTE_KINDS and event.owner == COORDINATOR
        if not is_coordinated:
            _require_invariant(self._is_participant(event.owner), _UNKNOWN_AGENT, event.owner)
        _require_invariant(self._is_participant(event.receiver), _UNKNOWN_AGENT, event.receiver)
        _require_timestamp(event.deadline)
        prerequisites = [history.find_route(route_id) for route_id in event.after or ()]
        _require_invariant(all(prerequisites), "`after` names a route that does not exist")
        unsettled_ids = [route.id for route in prerequisites if route and not route.outcome]
        _require_invariant(
            unsettled_ids == (event.awaits or []), "`awaits` must be {}", unsettled_ids
        )
        if event.held is not None:
            field_errors = schema.list_field_errors(MessageAccepted, event.held)
            _require_invariant(not field_errors, "in `held`: {}", field_errors)
            self._check_message_fields(MessageAccepted(**event.held))
        if not (is_coordinated or (event.held and unsettled_ids)):
            self._expect_message_to_owner(expected_id)

    def _check_agent_event(self, event: AgentEvent) -> None:
        name = event.agent_id
        if isinstance(event, AgentDefined):
            self._check_definition(event)
        else:
            _require_invariant(name in self._history.team.inboxes, _UNKNOWN_AGENT, name)
            is_leader_removal = name == LEADER and type(event) is AgentRemoved
            _require_invariant(not is_leader_removal, "the leader cannot be removed")
        if isinstance(event, HandoffEvent):
            self._check_handoff_event(event)
        fields = vars(event)
        if "provider" in fields:
            provider = fields["provider"]
            _require_invariant(
                provider in self._providers, "{!r} is not a known provider", provider
            )
        if session_id := fields.get("session_id"):  # it becomes a command-line argument of the CLI
            _require_invariant(
                not session_id.startswith("-"), "{!r} is not a session id", session_id
            )

    def _check_definition(self, event: AgentDefined) -> None:
        name = event.agent_id
        members = self._history.team.list_members()
        other_names = [names.normalize_name(agent.id) for agent in members if agent.id != name]
        is_available = (
            not names.find_name_error(name) and names.normalize_name(name) not in other_names
        )
        _require_invariant(is_available, "{!r} is not a valid name, or is taken", name)
        _require_invariant(
            len(other_names) < limits.MAX_AGENTS, "a team has at most {} agents", limits.MAX_AGENTS
        )
        if event.worktree is not None:
            is_managed = re.fullmatch(
                rf"{re.escape(WORKTREES_DIRECTORY)}/[^/.]+/[^/.]+", event.worktree
            )
            _require_invariant(
                is_managed, "`worktree` must have the form {}/TEAM/NAME", WORKTREES_DIRECTORY
            )

    def _check_handoff_event(self, event: HandoffEvent) -> None:
        name = event.agent_id
        handoff = self._history.team.get_agent(name).context.handoff
        if type(event) is HandoffStarted:
            _require_invariant(not handoff, "{} already has a handoff in progress", name)
        else:
            is_current = handoff and handoff.id == event.handoff_id
            _require_invariant(
                is_current, "{} has no handoff {!r} in progress", name, event.handoff_id
            )

    def _check_host_event(self, event: HostEvent) -> None:
        team = self._history.team
        name = event.name
        if not isinstance(event, HostJoined):
            _require_invariant(name in team.hosts, "there is no host {!r}", name)
            return
        _require_invariant(not names.find_name_error(name), "{!r} is not a valid host name", name)
        if existing_name := team.find_host_by_key(event.key):
            _require_invariant(
                existing_name == name, "the workspace is host {}, not {}", existing_name, name
            )
        else:
            _require_invariant(
                name not in team.hosts, "the host name {} belongs to another workspace", name
            )

    def _check_team_event(self, event: Event) -> None:
        team = self._history.team
        if isinstance(event, TeamStarted):
            name = event.session_name
            _require_invariant(re.fullmatch(r"\w[\w-]*", name), "{!r} is not a session name", name)
        elif isinstance(event, LeaderBinding):
            self._check_leader_binding(event, team.lease.epoch)
        elif isinstance(event, EpochAdvanced):
            expected = team.lease.logged_epoch + 1
            _require_invariant(
                event.owner_epoch == expected, _WRONG_EPOCH, expected, event.owner_epoch
            )
            self.pending_requirements.pop("epoch", None)
        elif isinstance(event, OwnerImported):
            epoch = event.team_owner.get("owner_epoch")
            _require_invariant(
                type(epoch) is int and epoch >= team.lease.epoch,
                "`owner_epoch` must be an integer of at least {}",
                team.lease.epoch,
            )
        elif isinstance(event, IdleAcknowledged):
            _require_timestamp(event.until)
        elif isinstance(event, NoticePosted):
            for name in event.readers:
                _require_invariant(name in team.inboxes, _UNKNOWN_AGENT, name)
        elif isinstance(event, ReceiptsCollected):
            _require_invariant(
                event.through <= team.version,
                "position {} is past the end of the log",
                event.through,
            )

    def _check_leader_binding(self, binding: LeaderBinding, current_epoch: int) -> None:
        field_errors = schema.list_field_errors(LeaderPane, binding.seat)
        _require_invariant(not field_errors, "in `seat`: {}", field_errors)
        epoch = binding.team_owner.get("owner_epoch")
        next_epoch = current_epoch + 1
        _require_invariant(epoch in (current_epoch, next_epoch), _WRONG_EPOCH, next_epoch, epoch)
        _require_invariant(
            binding.leader_receiver.get("owner_epoch") == epoch,
            "`team_owner` and `leader_receiver` have different epochs",
        )
        if epoch != current_epoch:
            self.pending_requirements["epoch"] = (
                f"epoch {epoch} begins with no owner_epoch_advanced"
            )


_Check = Callable[[Invariants, Any], None]

# An event gets the checks of the first of these types that it is an instance of.
_CHECKS_BY_BASE_TYPE: dict[type, list[_Check]] = {
    CustomEvent: [],
    MessageAccepted: [Invariants._check_new_message],
    MessageEvent: [Invariants._check_message_event],
    RouteOpened: [Invariants._check_new_route],
    RouteEvent: [Invariants._check_route_event],
    AgentEvent: [Invariants._check_agent_event],
    HostEvent: [Invariants._check_host_event],
    Event: [Invariants._check_team_event],
}


@cache
def _list_checks(event_type: type[Event]) -> list[_Check]:
    checks: list[_Check] = []
    if event_type.list_lookup_keys is not Event.list_lookup_keys:
        checks.append(Invariants._check_keys_unused)
    if issubclass(event_type, _EVENTS_WITH_REASON_CODE):
        checks.append(Invariants._check_reason_code)
    base_type = next(base for base in _CHECKS_BY_BASE_TYPE if issubclass(event_type, base))
    return checks + _CHECKS_BY_BASE_TYPE[base_type]
