"""Checks invariants on what agents receive, what clients are told, and what the log stores."""

import sys
import traceback
from collections import Counter
from datetime import datetime

from teamlog.domain.delivery.rendering import extract_message_ids
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentRemoved
from teamlog.domain.events.handoffs import HandoffAdvanced
from teamlog.domain.events.leadership import LeaderBinding
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageCanceled,
    MessageConfirmed,
    MessageConsumed,
    MessageDelivered,
    MessageEvent,
    MessageFailed,
    MessageHeld,
    MessagePasteStarted,
    MessageReleased,
    MessageRerouted,
    MessageUncertain,
)
from teamlog.domain.events.routes import RouteMoved, RouteOpened, RouteReport
from teamlog.domain.history import TeamHistory, list_event_keys
from teamlog.domain.log.invariants import InvariantError, Invariants
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.infra.log.stream import compute_state_digest
from teamlog.infra.providers import PROVIDERS
from teamlog.projections.fold import apply_record
from tests.simulation.checkers.hosts import HostChecker
from tests.simulation.checkers.jobs import JobChecker
from tests.simulation.checkers.safety import SafetyChecker
from tests.simulation.database import TEAM_ID
from tests.simulation.timeline import ViolationError
from tests.simulation.tmux import CONTROL_U, ENTER, ESCAPE

_ORDERED_MESSAGE_KINDS = ("task", "ask", "fyi")
# The commands that store at least one event whenever they succeed.
_WRITING_COMMANDS = (
    "add-agent",
    "fork-agent",
    "handoff",
    "plan-run",
    "schedule-add",
    "hosts-remove",
)
_DELIVERED_EVENTS = (MessageConfirmed, MessageDelivered)
_OTHER_FINAL_EVENTS = (MessageFailed, MessageCanceled, MessageConsumed, MessageRerouted)


class InvariantChecker(TeamHistory):
    """Folds the stored log into its own `team`, and runs the other checkers."""

    def __init__(self, environment):
        self._environment = environment
        self.team = Team(TEAM_ID)
        self._position_by_key = {}
        self._log_invariants = Invariants(self, PROVIDERS)
        self.host_checker = HostChecker(self.require)
        self._job_checker = JobChecker(self.require)
        self._safety_checker = SafetyChecker(self.require)

        # Messages
        self.received_message_ids = set()  # those that are in an agent's transcript
        self._messages = {}  # the `MessageAccepted`, by message id
        self._accepted_positions = {}  # by message id
        self._last_message_events = {}  # by message id
        self._unused_paste_intents = Counter()  # by message id: stored intents minus pastes
        self._reorderable_message_ids = set()  # those that were once uncertain or held
        self._last_received_positions = {}  # by sender and recipient
        self._content_counts = Counter()

        # Routes
        self._route_owners = {}  # by route id
        self._reports_with_receipt = {}  # by position
        self._receipt_counts = Counter()  # by the position of the report

        # Leaders and agents
        self._owner_by_epoch = {}
        self._winning_request_by_epoch = {}
        self._unused_clear_intents = Counter()  # by agent id: stored intents minus clears
        self._completed_spawn_launch_ids = set()

    def find_position(self, key):
        return self._position_by_key.get(key)

    def get_record(self, position):
        return self._environment.database.records[position - 1]

    def fail(self, error_message):
        raise ViolationError(error_message)

    def require(self, condition, error_message):
        if not condition:
            self.fail(error_message)

    # Exceptions in the coordinator

    def check_logged_error(self, *_arguments, **_options):
        """Replaces `logging.error`. The only permitted exception is a storage failure."""
        error = sys.exception()
        if not (isinstance(error, TeamlogError) and error.reason == "storage_failed"):
            self.check_unhandled_error(error)

    def check_unhandled_error(self, error):
        """Fail unless `error` is None or a `BaseException` that controls the run."""
        if isinstance(error, Exception):
            formatted_error = "".join(traceback.format_exception(error, limit=-4))
            self.fail(f"the coordinator raised:\n{formatted_error}")

    # What agents receive

    def check_input(self, agent, text):
        """Called when tmux writes `text` to the terminal of `agent`."""
        is_dismissal = agent.shows_question and text == ESCAPE  # the dialog covers any draft
        if not is_dismissal:
            self.require(not agent.draft, f"keys reached a draft of {agent.name}")
            self.require(not agent.shows_dialog, f"keys reached a dialog of {agent.name}")
        self.require(
            text.startswith((ESCAPE, ENTER, CONTROL_U)),
            f"{agent.name} received a paste that was not bracketed",
        )
        self.check_submission(agent, text)

    def check_submission(self, agent, text):
        """Called when any transport hands `text` to `agent`."""
        for message_id in extract_message_ids(text):
            self.require(
                message_id in self._messages, f"{message_id} was pasted before it was stored"
            )
            self._unused_paste_intents[message_id] -= 1
            self.require(
                self._unused_paste_intents[message_id] >= 0,
                f"{message_id} was pasted with no intent",
            )
            recipient = self._messages[message_id].recipient
            self.require(
                recipient == agent.name,
                f"{agent.name} received {message_id}, whose recipient is {recipient}",
            )

    def check_accepted_prompt(self, prompt):
        """Called when an agent writes `prompt` to its transcript."""
        for message_id in extract_message_ids(prompt):
            self.require(
                message_id not in self.received_message_ids, f"{message_id} was received twice"
            )
            self.received_message_ids.add(message_id)
            message = self._messages[message_id]
            is_ordered = message.kind in _ORDERED_MESSAGE_KINDS and message.priority == "normal"
            if is_ordered and message_id not in self._reorderable_message_ids:
                position = self._accepted_positions[message_id]
                channel = (message.sender, message.recipient)
                self.require(
                    self._last_received_positions.get(channel, 0) < position,
                    f"{message_id} was received after a later message",
                )
                self._last_received_positions[channel] = position

    def check_context_clear(self, agent):
        """Called when teamlog submits `/clear` to `agent`."""
        self._unused_clear_intents[agent.name] -= 1
        self.require(
            self._unused_clear_intents[agent.name] >= 0,
            f"{agent.name} was cleared more often than its handoffs require",
        )

    # What clients are told

    def check_reply(self, request, reply):
        command = request.command
        is_stored = f"c:{request.command_id}" in self._environment.database.position_by_key
        if reply["ok"] and command in _WRITING_COMMANDS:
            self.require(is_stored, f"{command} was acknowledged, and is not stored")
        if reply.get("maybe_stored") is False and request.attempt_count == 1:
            self.require(not is_stored, f"{command} is stored, but maybe_stored was false")
        if command == "send" and reply["ok"]:
            message_id = reply["message_id"]
            self.require(
                self.find_sent_message(message_id),
                f"{message_id} was acknowledged, and is not stored",
            )
        elif command == "claim-leader" and reply["status"] == "claimed":
            self._check_winning_claim(request, epoch=reply["owner_epoch"])
        elif command in ("add-agent", "fork-agent") and reply["ok"]:
            agent = self.team.agents[reply["agent_id"]]
            self._completed_spawn_launch_ids.add(agent.spawn.launch_id)
        elif reply.get("reason") == "refused_resume_atomicity":
            self.fail(f"a conversation was lost: {reply['unresumable']}")

    def _check_winning_claim(self, request, epoch):
        winning_request = self._winning_request_by_epoch.setdefault(epoch, request)
        self.require(winning_request is request, f"two claims won epoch {epoch}")
        expected_epoch = request.arguments["expect_epoch"]
        self.require(
            epoch == expected_epoch + 1,
            f"a claim that expected epoch {expected_epoch} won epoch {epoch}",
        )

    # What the log stores

    def check_commit(self, records, host, is_host_waiting):
        """Check and fold `records`, which `host` has stored in one transaction."""
        for record in records:
            try:
                self._log_invariants.check_event(record.event)
            except InvariantError as error:
                self.fail(f"position {record.position} violates an invariant: {error}")
            self._job_checker.check_event(record.event)
            self._check_event(record.event, record.position)
            self._safety_checker.check_record(self.team, record)
            self.host_checker.check_event(self.team, record.event, host)
            apply_record(self.team, record)
            self._position_by_key |= dict.fromkeys(list_event_keys(record.event), record.position)
            self._environment.timeline.log(record)
        missing_events = self._log_invariants.pending_requirements
        self.require(not missing_events, f"a commit is incomplete: {missing_events}")
        if is_host_waiting and host.runtime:
            self.require(
                compute_state_digest(host.stream.team) == compute_state_digest(self.team),
                "the coordinator's state differs from the fold of the log",
            )

    def _check_event(self, event, position):
        match event:
            case MessageAccepted():
                self._check_accepted_message(event, position)
            case MessagePasteStarted():
                self._unused_paste_intents[event.message_id] += 1
                self._check_deadline(self._messages[event.message_id])
            case MessageUncertain() | MessageHeld():
                self._reorderable_message_ids.add(event.message_id)
            case MessageConfirmed() | MessageDelivered(evidence="transcript"):
                self.require(
                    event.message_id in self.received_message_ids,
                    f"{event.message_id} is confirmed, but was not received",
                )
            case MessageFailed():
                self.require(
                    event.message_id not in self.received_message_ids,
                    f"{event.message_id} has failed, but was received",
                )
            case MessageRerouted():
                # The successor of a receipt replaces it.
                if report_position := self._messages[event.message_id].told_at:
                    self._receipt_counts[report_position] -= 1
            case RouteOpened() | RouteMoved():
                self._route_owners[event.route_id] = event.owner
            case RouteReport():
                self._check_report(event, position)
            case LeaderBinding():
                epoch = event.team_owner["owner_epoch"]
                first_owner = self._owner_by_epoch.setdefault(epoch, event.team_owner)
                self.require(first_owner == event.team_owner, f"epoch {epoch} has two owners")
            case AgentRemoved(reason="rolled_back"):
                launch_id = self.team.agents[event.agent_id].spawn.launch_id
                self.require(
                    launch_id not in self._completed_spawn_launch_ids,
                    "a completed spawn was rolled back",
                )
            case HandoffAdvanced(stage="clearing"):
                self._unused_clear_intents[event.agent_id] += 1
        if isinstance(event, MessageEvent) and not isinstance(event, MessageReleased):
            self._last_message_events[event.message_id] = event

    def _check_accepted_message(self, message, position):
        self._messages[message.message_id] = message
        self._accepted_positions[message.message_id] = position
        if message.kind == "receipt":
            self._receipt_counts[message.told_at] += 1
        elif message.content.startswith("text "):  # the scenario sends each such text once
            if not self._is_successor(message.message_id):
                self._content_counts[message.content] += 1
            self.require(
                self._content_counts[message.content] <= 1, f"{message.content} is stored twice"
            )

    def _is_successor(self, message_id):
        """Return whether `message_id` is the copy of a rerouted message."""
        return any(
            isinstance(event, MessageRerouted) and event.successor == message_id
            for event in self._last_message_events.values()
        )

    def _check_deadline(self, message):
        if message.deadline:
            deadline = datetime.fromisoformat(message.deadline).timestamp()
            overdue_s = self._environment.timeline.get_wall_time() - deadline
            self.require(overdue_s < 0.01, f"{message.message_id} is pasted after its deadline")

    def _check_report(self, report, position):
        owner = self._route_owners[report.route_id]
        self.require(
            report.owner == owner,
            f"{report.owner} answered {report.route_id}, whose owner is {owner}",
        )
        if report.status == "done" and report.envelope:
            self.require(
                report.envelope["status"] == "success",
                f"{report.route_id} is done, but its reported status is not success",
            )
        elif report.status == "done" and not report.body.startswith("RESULT:"):
            self._check_no_background_work(report)
        if self._job_checker.expects_receipt(report):
            self._reports_with_receipt[position] = report

    def _check_no_background_work(self, report):
        leader_pane = self.team.lease.leader_pane
        for agent in self._environment.list_agents():
            if agent.name != report.owner:
                continue
            if agent.name == LEADER and leader_pane and agent.pane.id != leader_pane.pane_id:
                continue  # a former leader, whose successor has done the task again
            served_route_ids = {
                self._messages[message_id].serves
                for message_ids in agent.background_tasks.values()
                for message_id in message_ids
            }
            self.require(
                report.route_id not in served_route_ids,
                f"{report.route_id} is done while {agent.name} has a background task for it",
            )

    def check_final_state(self):
        """Check that every message is settled, and that every answer has one receipt."""
        for message_id, event in self._last_message_events.items():
            if isinstance(event, _DELIVERED_EVENTS):
                is_clear_command = self._messages[message_id].kind == "clear"
                self.require(
                    is_clear_command or message_id in self.received_message_ids,
                    f"{message_id} was lost",
                )
            else:
                self.require(
                    isinstance(event, _OTHER_FINAL_EVENTS) or event.recipient == OPERATOR,
                    f"{message_id} is unsettled",
                )
        for position, report in self._reports_with_receipt.items():
            allowed_counts = (0, 1) if report.status == "canceled" else (1,)
            receipt_count = self._receipt_counts[position]
            self.require(
                receipt_count in allowed_counts,
                f"{report.route_id} has {receipt_count} receipts for one answer",
            )
