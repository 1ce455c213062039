"""An in-memory team and event factories, for given-when-then tests of the domain's decisions."""

from datetime import UTC, datetime

import pytest

from teamlog.domain.agents import reconciliation
from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.commands.routes import CancelRoute, ReportResult, WaitForAnswers
from teamlog.domain.delivery import admission
from teamlog.domain.delivery.evidence import evaluate_evidence
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDefined, AgentIdle, AgentLaunched, LaunchRequested
from teamlog.domain.events.base import EventRecord
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageConsumed,
    MessagePasted,
    MessagePasteStarted,
)
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.history import TeamHistory, list_event_keys
from teamlog.domain.observations import Evidence, PaneObservation, Screen, TurnResult
from teamlog.domain.routes import sending, settlement, turn_results, waiting
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks import turn_ends
from teamlog.projections.fold import apply_record
from teamlog.projections.views.waiting import build_wait_result

NOW = datetime(2030, 1, 1, tzinfo=UTC)
TEAM_STARTED_EVENT = TeamStarted("t", "", "team-t", "/w/.team/current", True, 10, [5, 15, 30])
IDLE_SCREEN = Screen("box")
EMPTY_TURN_RESULT = TurnResult()


def make_launch_events(agent_id):
    """Return the events that define and launch an agent, with the launch id `launch-AGENT_ID`."""
    launch_id = f"launch-{agent_id}"
    return [
        AgentDefined(agent_id, "fake", "role", "prompt"),
        LaunchRequested(agent_id, launch_id, "fake", False, "session", "/transcript"),
        AgentLaunched(agent_id, launch_id, "%1", 100),
    ]


# A running team with one idle worker, `w`.
RUNNING_TEAM_EVENTS = [TEAM_STARTED_EVENT, *make_launch_events("w"), AgentIdle("w")]


def make_accepted_event(message_id, sender="operator", recipient="w"):
    return MessageAccepted(message_id, recipient, sender, "text")


def make_paste_events(message_id):
    """Return the events of a message to `w` that is pasted, with no evidence of delivery yet."""
    return [
        make_accepted_event(message_id),
        MessagePasteStarted(message_id, "w", "%1", 0),
        MessagePasted(message_id, "w", "done"),
    ]


def _make_record(position, event):
    return EventRecord(position, "ts", "test", None, None, "", event)


def fold_events(*events, team=None):
    """Apply `events` to `team`, or to a new team, and return the team."""
    team = team or Team("current")
    for event in events:
        apply_record(team, _make_record(team.version + 1, event))
    return team


def make_observation(screen=IDLE_SCREEN, **observation_fields):
    return PaneObservation(NOW, screen, **observation_fields)


def list_event_names(events):
    return [event.wire_name for event in events]


def expect_error(function, *arguments, **options):
    """Assert that `function` raises `TeamlogError`, and return the error's reply."""
    with pytest.raises(TeamlogError) as raised:
        function(*arguments, **options)
    return raised.value.to_reply()


class InMemoryTeam(TeamHistory):
    """A team whose log is in memory, and whose agents act only when a test calls a method.

    It wraps `team` if that is given. Otherwise it starts a team with the idle workers `agents`.
    """

    def __init__(self, team=None, agents="abcde"):
        self.team = team or Team("current")
        self.records = {}
        self.position_by_key = {}
        if not team:
            self.apply_events([TEAM_STARTED_EVENT])
            for agent_id in agents:
                self.apply_events([*make_launch_events(agent_id), AgentIdle(agent_id)])

    def find_position(self, key):
        return self.position_by_key.get(key)

    def get_record(self, position):
        return self.records[position]

    def apply_events(self, events):
        """Store and apply each event before the next is generated. Return them as a list."""
        applied_events = []
        for event in events:
            position = self.team.version + 1
            self.records[position] = _make_record(position, event)
            apply_record(self.team, self.records[position])
            for key in list_event_keys(event):
                first_position = self.position_by_key.setdefault(key, position)
                assert first_position == position, f"the key {key} is stored twice"
            applied_events.append(event)
        return applied_events

    def list_events(self, event_type):
        events = (record.event for record in self.records.values())
        return [event for event in events if type(event) is event_type]

    def send_message(self, sender, to, content="a task", kind="task", **options):
        """Send a message and return it. Here `kind` defaults to "task" for a worker too."""
        command = SendMessage(to, content, kind=kind, **options)
        command_id = f"c{self.team.version}"
        messages, events = sending.accept_messages(self, command, sender, command_id, NOW)
        self.apply_events(events)
        return messages[0]

    def paste_messages(self, agent_id, **observation_fields):
        """Paste the messages that pass the admission check, and return their ids."""
        agent = self.team.get_agent(agent_id)
        observation = make_observation(**observation_fields)
        events = self.apply_events(admission.admit_next_message(self, agent, observation))
        message_ids = [event.message_id for event in events if type(event) is MessagePasteStarted]
        self.apply_events(MessagePasted(message_id, agent_id, "done") for message_id in message_ids)
        return message_ids

    def record_evidence(self, agent_id, **ids_by_field):
        """Evaluate delivery evidence. Each keyword is a field of `Evidence`."""
        evidence = Evidence(**{field: frozenset(ids) for field, ids in ids_by_field.items()})
        agent = self.team.get_agent(agent_id)
        return self.apply_events(evaluate_evidence(self.team, agent, evidence))

    def start_turn(self, agent_id):
        """Deliver the messages that begin the agent's next turn, and return them."""
        message_ids = self.paste_messages(agent_id)
        self.record_evidence(agent_id, transcript_ids=message_ids)
        return [self.find_accepted_message(message_id) for message_id in message_ids]

    def start_task(self, sender, to, content="a task", **options):
        """Send and deliver a task. Return its route id."""
        route_id = self.send_message(sender, to, content, **options).route_id
        assert self.start_turn(to)[0].route_id == route_id
        return route_id

    def end_turn(self, agent_id, text="", ending="final", **result_fields):
        """End the agent's turn with the final text `text`. Return the events."""
        agent = self.team.get_agent(agent_id)
        turn_result = TurnResult(tuple(agent.turns), text, ending, **result_fields)
        return self.apply_events(turn_ends.conclude_turn(self, agent, turn_result, NOW))

    def run_turn(self, agent_id, text):
        """Start a turn and end it with `text`. Return the messages that began it."""
        messages = self.start_turn(agent_id)
        self.end_turn(agent_id, text)
        return messages

    def observe_pane(self, agent_id, unfinished_turn=EMPTY_TURN_RESULT, **observation_fields):
        """Reconcile the agent with one observation of its pane. Return the events."""
        agent = self.team.get_agent(agent_id)
        observation = make_observation(**observation_fields)
        decisions = reconciliation.reconcile_agent(self, agent, observation, unfinished_turn)
        return [event for events in decisions for event in self.apply_events(events)]

    def interrupt_without_correction(self, agent_id):
        """Simulate an operator who presses Esc in the pane and types nothing for 60 seconds."""
        self.end_turn(agent_id, ending="interrupted")
        self.observe_pane(agent_id, waited_s=60)

    def report_result(self, caller, summary="reported", **fields):
        command = ReportResult(summary, **fields)
        return self.apply_events(turn_results.report_result(self, command, caller))

    def cancel_route(self, caller, route, **options):
        command = CancelRoute(route, **options)
        return self.apply_events(settlement.cancel_route(self, command, caller))

    def wait_for_answers(self, caller, *references):
        """Run a wait with no delay. Return one result for each route that it resolves."""
        targets = waiting.resolve_targets(self, WaitForAnswers(list(references)), caller)
        events = self.apply_events(waiting.take_receipts(self, caller, targets))
        consumed_ids = [event.message_id for event in events if type(event) is MessageConsumed]
        return [build_wait_result(self, caller, target, consumed_ids) for target in targets]

    def get_route_status(self, route_id):
        """Return the status of the route's outcome, or of the route if it has no outcome."""
        route = self.find_route(route_id)
        return route.outcome.status if route.outcome else route.status

    def list_receipts(self, recipient):
        return [
            message
            for message in self.list_events(MessageAccepted)
            if message.kind == "receipt" and message.recipient == recipient
        ]

    def list_queued_messages(self, agent_id):
        message_ids = self.team.inboxes[agent_id].waiting
        return [self.find_accepted_message(message_id) for message_id in message_ids]
