"""The invariants of the route ledger hold for any sequence of agent actions."""

from collections import Counter
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from teamlog.domain.delivery import evidence
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDied, AgentIdle, AgentRemoved, LaunchRequested
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessagePasted,
    MessageRequeued,
    MessageRerouted,
)
from teamlog.domain.events.routes import RouteAnswered, RouteOpened, RouteReport
from teamlog.domain.observations import TurnResult
from teamlog.domain.routes import receipts, timeouts
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks import continuations, turn_ends
from teamlog.projections.fold import apply_record
from tests.in_memory_team import InMemoryTeam, make_observation

AGENT_IDS = "abcd"
agent_ids = st.sampled_from(AGENT_IDS)
route_indexes = st.integers(0, 30)
callers = st.sampled_from(["operator", *AGENT_IDS])
final_texts = st.sampled_from(["plain", "RESULT: one", "RESULT: two", "NEED: what?", ""])


class LedgerStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.harness = InMemoryTeam(agents=AGENT_IDS)
        self.team = self.harness.team
        self.returned_counts = Counter()  # how often a wait returned each receipt, by message id
        self.harness.start_task("operator", "a")
        self.harness.start_task("a", "b")

    def select_route(self, route_index):
        """Return an opened route. Index 0 is the newest, and the index wraps around."""
        opened_events = self.harness.list_events(RouteOpened)
        event = opened_events[-1 - route_index % len(opened_events)]
        return self.harness.find_route(event.route_id)

    def try_command(self, command, *arguments, **options):
        """Return the result of `command`. If it is rejected, assert that it stored no event."""
        version = self.team.version
        try:
            return command(*arguments, **options)
        except TeamlogError:
            assert self.team.version == version
            return None

    @rule(
        sender=callers,
        recipient=agent_ids,
        return_mode=st.sampled_from([None, None, "detach", "transfer"]),
        priority=st.sampled_from(["normal", "normal", "now", "urgent"]),
    )
    def send_message(self, sender, recipient, return_mode, priority):
        if self.team.has_participant(sender):
            self.try_command(
                self.harness.send_message, sender, recipient, return_=return_mode, priority=priority
            )

    @rule(route_index=route_indexes, recipient=agent_ids, is_held=st.booleans())
    def send_held_task_or_follow_up(self, route_index, recipient, is_held):
        route = self.select_route(route_index)
        if not self.team.has_participant(route.receiver):
            return
        if is_held:
            self.try_command(self.harness.send_message, route.receiver, recipient, after=[route.id])
        else:
            self.try_command(self.harness.send_message, route.receiver, route.owner, re=route.id)

    @rule(agent_id=agent_ids, is_busy=st.booleans())
    def paste_messages(self, agent_id, is_busy):
        if self.team.has_participant(agent_id):
            self.harness.paste_messages(agent_id, accepts_mid_turn_input=True, is_turn_open=is_busy)

    @rule(
        agent_id=agent_ids,
        evidence_field=st.sampled_from(["hook_ids", "transcript_ids", "transcript_ids"]),
    )
    def record_evidence(self, agent_id, evidence_field):
        in_flight = self.team.inboxes[agent_id].in_flight
        joined_ids = [message.id for message in in_flight.values() if message.joins_turn]
        self.harness.record_evidence(
            agent_id, joined_ids=joined_ids, **{evidence_field: list(in_flight)}
        )

    @rule(
        agent_id=agent_ids,
        text=final_texts,
        ending=st.sampled_from(["final"] * 4 + ["error", "interrupted"]),
    )
    def end_turn(self, agent_id, text, ending):
        self.record_evidence(agent_id, "transcript_ids")
        self.harness.end_turn(agent_id, text, ending)

    @rule(agent_id=agent_ids, text=final_texts)
    def run_turn(self, agent_id, text):
        self.paste_messages(agent_id, is_busy=False)
        self.end_turn(agent_id, text, "final")

    @rule(agent_id=agent_ids)
    def report_result(self, agent_id):
        if self.team.has_participant(agent_id):
            self.try_command(self.harness.report_result, agent_id)

    @rule(route_index=route_indexes, detach=st.booleans(), by_operator=st.booleans())
    def cancel_route(self, route_index, detach, by_operator):
        route = self.select_route(route_index)
        caller = "operator" if by_operator else route.receiver
        self.try_command(self.harness.cancel_route, caller, route.id, detach=detach)

    @rule(route_index=route_indexes)
    def wait_for_answer(self, route_index):
        route = self.select_route(route_index)
        version = self.team.version
        results = self.try_command(self.harness.wait_for_answers, route.receiver, route.id)
        for result in results or ():
            if self.team.version > version:
                assert "body" in result
                consumed_event = self.harness.get_record(self.team.version).event
                self.returned_counts[consumed_event.message_id] += 1

    @rule(route_index=route_indexes)
    def expire_deadline(self, route_index):
        timer_key = f"route:{self.select_route(route_index).id}"
        self.harness.apply_events(timeouts.expire_deadline(self.harness, timer_key))

    @rule(agent_id=agent_ids)
    def run_idle_timers(self, agent_id):
        harness = self.harness
        agent = self.team.agents[agent_id]
        observation = make_observation(waited_s=60)
        harness.apply_events(continuations.advance_tasks(harness, agent, observation, TurnResult()))
        harness.apply_events(timeouts.settle_undeliverable_routes(harness))
        harness.apply_events(timeouts.resume_unfinished_routes(harness, agent))
        harness.apply_events(timeouts.nudge_idle_agent(harness, agent))

    @rule(agent_id=agent_ids, cause=st.sampled_from(["restart", "death", "death", "removal"]))
    def terminate_agent(self, agent_id, cause):
        """End the agent's process, and relaunch the agent unless `cause` is "removal"."""
        if not self.team.has_participant(agent_id):
            return
        harness = self.harness
        agent = self.team.agents[agent_id]
        launch_id = f"launch-{agent_id}"
        harness.apply_events(evidence.settle_messages_after_exit(self.team, agent, lambda _: True))
        harness.apply_events(turn_ends.abort_tasks(harness, agent, ""))
        if cause == "removal":
            harness.apply_events([AgentRemoved(agent_id)])
            harness.apply_events(receipts.reroute_receipts(harness, agent_id))
            harness.apply_events(evidence.defer_or_fail_messages(self.team, agent))
        elif cause == "death":
            harness.apply_events([AgentDied(agent_id, launch_id, "killed")])
        harness.apply_events(timeouts.fail_routes_of_dead_agent(harness, agent))
        if cause != "removal":
            launch_event = LaunchRequested(agent_id, launch_id, "fake", True, "s", "/t")
            harness.apply_events([launch_event, AgentIdle(agent_id)])

    def count_events_by_message_id(self, event_type):
        return Counter(event.message_id for event in self.harness.list_events(event_type))

    @invariant()
    def check_each_revision_has_one_answer_and_one_receipt(self):
        answer_counts = Counter(
            (event.route_id, event.revision) for event in self.harness.list_events(RouteAnswered)
        )
        rerouted_ids = {event.message_id for event in self.harness.list_events(MessageRerouted)}
        receipt_counts = Counter(  # by the position of the report
            message.told_at
            for message in self.harness.list_events(MessageAccepted)
            if message.told_at and message.message_id not in rerouted_ids
        )
        assert set(answer_counts.values()) <= {1}
        assert set(receipt_counts.values()) <= {1}
        for position, record in self.harness.records.items():
            if isinstance(record.event, RouteReport) and record.event.status != "canceled":
                assert receipt_counts[position] == 1

    @invariant()
    def check_each_unsettled_route_is_assigned_to_one_member(self):
        ledger = self.team.ledger
        assignments = [
            (route_id, owner)
            for owner, route_ids in ledger.assigned.items()
            for route_id in route_ids
        ]
        expected_assignments = [
            (route.id, route.owner) for route in ledger.routes.values() if not route.outcome
        ]
        assert sorted(assignments) == sorted(expected_assignments)
        assert all(self.team.has_participant(owner) for owner in ledger.assigned)

    @invariant()
    def check_no_answer_is_both_pasted_and_returned(self):
        requeue_counts = self.count_events_by_message_id(MessageRequeued)
        paste_counts = self.count_events_by_message_id(MessagePasted) - requeue_counts
        assert set((paste_counts + self.returned_counts).values()) <= {1}

    def answer_all_routes(self):
        """Have each agent answer its messages until the ledger is empty, for at most 500 rounds."""
        routes = self.team.ledger.routes
        observation = make_observation(waited_s=1)
        for round_index in range(500):
            for agent_id in filter(self.team.has_participant, AGENT_IDS):
                self.end_turn(agent_id, f"RESULT: {round_index}", "final")
                self.run_turn(agent_id, f"RESULT: {round_index}")
                agent = self.team.agents[agent_id]
                self.harness.apply_events(
                    evidence.check_in_flight_messages(self.team, agent, observation)
                )
                self.run_idle_timers(agent_id)
            for route in list(routes.values()):
                if route.status in ("need", "error") or route.alert:
                    with suppress(TeamlogError):
                        self.harness.send_message(
                            "operator", route.owner, re=route.id, return_="self"
                        )
            if not routes:
                break

    def teardown(self):
        """Assert that answering every message empties the ledger, and that a replay is equal."""
        self.answer_all_routes()
        ledger = self.team.ledger
        assert ledger.routes == {}
        assert ledger.assigned == {}
        assert ledger.children == {}
        assert ledger.dependents == {}
        replayed_team = Team("current")
        for record in self.harness.records.values():
            apply_record(replayed_team, record)
        assert replayed_team == self.team


TestLedger = LedgerStateMachine.TestCase
TestLedger.settings = settings(max_examples=150, stateful_step_count=60)
