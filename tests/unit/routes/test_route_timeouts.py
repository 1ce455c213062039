"""Priorities, cancellation, failures, nudges and the idle reminder."""

from datetime import timedelta

import pytest

from teamlog.domain.commands.messages import ReleaseMessage
from teamlog.domain.delivery import admission, evidence, rendering
from teamlog.domain.events.agents import (
    AgentBlocked,
    AgentBusy,
    AgentCompacted,
    AgentDied,
    AgentIdle,
    AgentLaunched,
    LaunchRequested,
    SessionObserved,
)
from teamlog.domain.events.messages import MessageFailed, MessagePasteStarted
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.events.teams import TeamStopped
from teamlog.domain.messages import lifecycle
from teamlog.domain.observations import Screen
from teamlog.domain.routes import timeouts
from tests.in_memory_team import IDLE_SCREEN, NOW, expect_error, list_event_names, make_observation
from tests.unit.leadership_claims import claim_leadership, make_claim

BUSY_SCREEN = Screen("box", busy=True)


def apply_decision(harness, decide, agent_id, screen=IDLE_SCREEN, **observation_fields):
    """Call `decide` with one observation of the agent. Apply the events and return them."""
    observation = make_observation(screen, **observation_fields)
    return harness.apply_events(decide(harness.team, harness.team.get_agent(agent_id), observation))


def list_interrupt_keys(harness, agent_id, screen, **observation_fields):
    """Apply `interrupt_turn` to the agent, and return the keys that it chooses."""
    events = apply_decision(
        harness, admission.interrupt_turn, agent_id, screen, **observation_fields
    )
    return [event.key for event in events]


def test_a_now_message_joins_a_turn_on_transcript_evidence_and_later_gets_its_own_turn(harness):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a", "queued")
    harness.send_message("operator", "a", "at once", priority="now")
    message_ids = harness.paste_messages("a", is_turn_open=True, accepts_mid_turn_input=True)
    assert harness.record_evidence("a", hook_ids=message_ids) == []
    assert (
        harness.record_evidence("a", transcript_ids=message_ids, joined_ids=message_ids)[0].evidence
        == "transcript"
    )
    harness.end_turn("a", "the first task's answer")
    assert (harness.get_route_status("r1"), harness.get_route_status("r3")) == ("done", "open")
    harness.apply_events(timeouts.resume_unfinished_routes(harness, harness.team.agents["a"]))
    assert [message.route_id for message in harness.list_queued_messages("a")] == ["r3", "r2"]


def test_a_now_message_that_cannot_join_is_queued_first_and_never_enters_a_dialog(harness):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a", "queued")
    harness.send_message("operator", "a", "at once", priority="now")
    assert harness.paste_messages("a", is_turn_open=True) == []
    assert (
        harness.paste_messages(
            "a", screen=Screen("dialog"), is_turn_open=True, accepts_mid_turn_input=True
        )
        == []
    )
    assert [message.content for message in harness.list_queued_messages("a")] == [
        "at once",
        "queued",
    ]


@pytest.mark.usefixtures("nested_routes")
def test_an_urgent_message_interrupts_only_the_senders_own_task_or_a_receipt_turn(harness):
    assert harness.send_message("operator", "b", priority="urgent").priority == "normal"
    assert list_interrupt_keys(harness, "b", BUSY_SCREEN) == []
    urgent = harness.send_message("a", "b", priority="urgent")
    assert harness.list_queued_messages("b")[0] == urgent
    assert list_interrupt_keys(harness, "b", Screen("dialog")) == []
    assert list_interrupt_keys(harness, "b", Screen("box", busy=True, draft="a draft")) == []
    assert list_interrupt_keys(harness, "b", BUSY_SCREEN) == ["Interrupt"]
    assert list_interrupt_keys(harness, "b", BUSY_SCREEN) == []
    assert list_interrupt_keys(harness, "b", Screen("box", draft="a person's")) == []
    restored_prompt = Screen("box", draft="x")
    assert list_interrupt_keys(harness, "b", restored_prompt, input_matches_message=True) == [
        "Clear"
    ]
    harness.end_turn("b", "part")
    harness.start_turn("a")
    assert harness.send_message("c", "a", priority="urgent").priority == "urgent"


@pytest.mark.usefixtures("nested_routes")
def test_a_cancel_settles_the_subtree_leaves_first_through_settled_routes(harness):
    harness.start_task("b", "c")
    harness.send_message("b", "d")
    harness.end_turn("b", "RESULT: early")
    harness.cancel_route("operator", "r1")
    canceled_route_ids = [
        event.route_id for event in harness.list_events(RouteAnswered) if event.status == "canceled"
    ]
    assert canceled_route_ids == ["r1.1.2", "r1.1.1", "r1"]
    assert harness.list_receipts("operator") == []
    assert harness.list_queued_messages("d") == []
    assert harness.list_queued_messages("a") == []
    assert list_interrupt_keys(harness, "c", BUSY_SCREEN) == ["Interrupt"]
    assert expect_error(harness.send_message, "c", "e")["reason"] == "route_canceled"
    assert list_event_names(harness.end_turn("c", "RESULT: too late")) == ["turn.ended"]
    harness.apply_events([AgentDied("c", "launch-c", "killed")])
    events = harness.apply_events(
        timeouts.fail_routes_of_dead_agent(harness, harness.team.agents["c"])
    )
    assert events == []


@pytest.mark.usefixtures("nested_routes")
def test_only_a_routes_receiver_or_its_ancestors_may_cancel_it(harness):
    harness.start_task("b", "c")
    assert expect_error(harness.cancel_route, "c", "r1.1.1")["reason"] == "not_receiver"
    harness.cancel_route("a", "r1.1.1")
    assert "a canceled it" in harness.list_queued_messages("b")[0].content
    assert expect_error(harness.cancel_route, "a", "r1.1.1")["reason"] == "already_settled"


@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_message_canceled_during_its_paste_is_uncertain_until_evidence_arrives(
    harness, is_delivered
):
    message = harness.send_message("operator", "a")
    harness.send_message("operator", "a")
    message_ids = harness.paste_messages("a")
    harness.cancel_route("operator", message.message_id)
    assert harness.team.find_unsettled_message(message_ids[0]).status == "uncertain"
    assert harness.paste_messages("a") == []
    if is_delivered:
        harness.record_evidence("a", transcript_ids=message_ids)
        assert list_interrupt_keys(harness, "a", BUSY_SCREEN)
        harness.end_turn("a", "RESULT: ignored")
    else:
        assert (
            apply_decision(harness, evidence.check_in_flight_messages, "a", BUSY_SCREEN, waited_s=9)
            == []
        )
        events = apply_decision(harness, evidence.check_in_flight_messages, "a", waited_s=1)
        assert list_event_names(events) == ["message.canceled"]
    assert harness.list_receipts("operator") == []
    assert harness.paste_messages("a")


@pytest.mark.parametrize("status", ["held", "open", "need", "error"])
def test_a_deadline_expires_a_route_in_any_status(harness, status):
    harness.send_message("operator", "b")
    prerequisite_ids = ["r1"] if status == "held" else []
    harness.send_message("operator", "a", deadline_s=60, after=prerequisite_ids)
    if status in ("need", "error"):
        harness.start_turn("a")
        harness.end_turn("a", "NEED: more", "error" if status == "error" else "final")
    assert harness.get_route_status("r2") == status
    assert harness.find_route("r2").deadline == "2030-01-01T00:01:00+00:00"
    harness.apply_events(timeouts.expire_deadline(harness, "route:r2"))
    assert (harness.get_route_status("r2"), harness.list_queued_messages("a")) == ("timeout", [])


def test_a_message_without_a_route_expires_and_its_sender_is_notified(harness):
    message = harness.send_message("b", "a", kind="fyi", deadline_s=1)
    harness.apply_events(timeouts.expire_deadline(harness, f"message:{message.message_id}"))
    assert harness.list_queued_messages("a") == []
    assert "[expired]" in harness.list_queued_messages("b")[0].content


@pytest.mark.parametrize("server_lost", [False, True])
def test_an_agents_death_fails_its_delivered_tasks_unless_the_tmux_server_was_lost(
    harness, server_lost
):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a")
    harness.end_turn("a", "x" * 1000 + "nearly", "cut")
    harness.apply_events([AgentDied("a", "launch-a", "its process ended", server_lost)])
    harness.apply_events(timeouts.fail_routes_of_dead_agent(harness, harness.team.agents["a"]))
    assert harness.get_route_status("r1") == ("open" if server_lost else "dead")
    assert harness.get_route_status("r2") == "open"
    for receipt in harness.list_receipts("operator"):
        assert receipt.content.endswith("process ended. Its last words:\n" + "x" * 594 + "nearly")


def test_a_task_interrupted_by_a_restart_is_resumed(harness):
    harness.start_task("operator", "a", "the request")
    harness.apply_events([TeamStopped()])
    harness.end_turn("a", ending="cut")
    agent = harness.team.agents["a"]
    assert harness.apply_events(timeouts.fail_routes_of_dead_agent(harness, agent)) == []
    assert harness.apply_events(timeouts.resume_unfinished_routes(harness, agent)) == []
    harness.apply_events(
        [LaunchRequested("a", "launch-a", "fake", True, "s", "/t"), AgentIdle("a")]
    )
    harness.apply_events(timeouts.resume_unfinished_routes(harness, agent))
    assert "the request" in harness.run_turn("a", "finished")[0].content
    assert harness.get_route_status("r1") == "done"


def test_a_route_settles_when_its_message_is_dropped_or_fails(harness):
    dropped = harness.send_message("operator", "a")
    failed = harness.send_message("operator", "a")
    harness.apply_events(
        lifecycle.release_message(harness.team, ReleaseMessage(dropped.message_id, "drop"))
    )
    harness.apply_events([MessageFailed(failed.message_id, "a", "paste_failed")])
    harness.apply_events(timeouts.settle_undeliverable_routes(harness))
    assert harness.get_route_status("r1") == "canceled"
    assert harness.get_route_status("r2") == "dead"
    assert harness.team.ledger.undelivered_requests == {}


def test_three_turns_without_final_text_settle_the_route_as_silent(harness):
    harness.start_task("operator", "a")
    for _ in range(2):
        harness.end_turn("a")
        harness.apply_events(timeouts.nudge_idle_agent(harness, harness.team.agents["a"]))
        harness.start_turn("a")
    assert harness.get_route_status("r1") == "open"
    harness.end_turn("a")
    assert harness.get_route_status("r1") == "silent"
    assert "3 turns" in harness.list_receipts("operator")[0].content


@pytest.mark.usefixtures("nested_routes")
def test_an_idle_owner_is_nudged_twice_and_then_reported_once(harness):
    def nudge_agent(agent_id):
        return harness.apply_events(
            timeouts.nudge_idle_agent(harness, harness.team.agents[agent_id])
        )

    assert nudge_agent("b") == []  # b is in a turn
    assert nudge_agent("a") == []  # a has a pending child route
    for leg in (2, 3):
        harness.interrupt_without_correction("b")
        _, follow_up = nudge_agent("b")
        assert (follow_up.sender, follow_up.leg, nudge_agent("b")) == ("a", leg, [])
        harness.start_turn("b")
    harness.interrupt_without_correction("b")
    harness.apply_events([AgentBlocked("b", "dialog")])
    assert nudge_agent("b") == []
    harness.apply_events([AgentIdle("b")])
    recipients = [getattr(event, "recipient", None) for event in nudge_agent("b")]
    assert recipients == [None, "operator", "a"]
    assert nudge_agent("b") == []


@pytest.mark.usefixtures("nested_routes")
def test_an_owner_that_leaves_a_question_unanswered_is_nudged(harness):
    harness.end_turn("b", "NEED: which?")
    harness.run_turn("a", "I wonder")
    events = harness.apply_events(timeouts.nudge_idle_agent(harness, harness.team.agents["a"]))
    assert "r1.1 (b → a, need" in events[1].content


@pytest.mark.usefixtures("nested_routes")
def test_a_muted_route_is_not_nudged(harness):
    harness.end_turn("b", ending="interrupted")
    assert timeouts.mute_routes(harness.team, "b", "c") == []
    harness.apply_events(timeouts.mute_routes(harness.team, "b", "a"))
    assert harness.apply_events(timeouts.nudge_idle_agent(harness, harness.team.agents["b"])) == []


@pytest.mark.parametrize(
    "context_loss_event", [AgentCompacted("a"), SessionObserved("a", "new", "/new")]
)
@pytest.mark.usefixtures("nested_routes")
def test_after_a_clear_or_compaction_the_next_message_lists_assigned_and_pending_routes(
    harness, context_loss_event
):
    harness.apply_events([context_loss_event])
    notes = []
    for _ in range(2):
        message = harness.send_message("operator", "a", kind="fyi")
        harness.start_turn("a")
        notes.append(harness.list_events(MessagePasteStarted)[-1].note)
    text = rendering.render_message(message, notes[0])
    assert "you owe: r1 (" in text
    assert "You await: r1.1 (" in text
    assert notes[1] is None


@pytest.fixture
def idle_team(harness):
    """The leader's task to `a` is unanswered, and every agent is idle."""
    claim_leadership(harness.team, make_claim(1))
    launch_id = harness.team.leader.launch.birth
    harness.apply_events([AgentLaunched("leader", launch_id, "%1", 1), AgentIdle("leader")])
    harness.send_message("leader", "a")
    # Only a delivery arms the reminder.
    assert timeouts.send_idle_reminder(harness.team, NOW) == []
    harness.start_turn("a")
    harness.interrupt_without_correction("a")


@pytest.mark.usefixtures("idle_team")
def test_the_leader_gets_one_reminder_for_each_idle_episode(harness):
    ping, reminder = harness.apply_events(timeouts.send_idle_reminder(harness.team, NOW))
    assert ping.nodes == [*"abcde", "leader"]
    assert "r1 (a → leader" in reminder.content
    events = harness.record_evidence("leader", transcript_ids=harness.paste_messages("leader"))
    assert "idle_takeover.reminder" in list_event_names(events)
    harness.apply_events([AgentBusy("leader"), AgentIdle("leader")])
    assert timeouts.send_idle_reminder(harness.team, NOW) == []
    harness.apply_events([AgentBusy("b"), AgentIdle("b")])
    assert timeouts.send_idle_reminder(harness.team, NOW)
    assert harness.team.lease.epoch == 1


@pytest.mark.usefixtures("idle_team")
def test_an_agent_with_an_unknown_screen_is_not_idle(harness):
    events = apply_decision(
        harness, admission.update_agent_status, "e", Screen("unknown"), screen_age_s=5
    )
    assert list_event_names(events) == ["agent.blocked", "idle_takeover.classify"]
    assert timeouts.send_idle_reminder(harness.team, NOW) == []


@pytest.mark.usefixtures("idle_team")
def test_an_acknowledgement_suppresses_the_reminder_for_thirty_minutes(harness):
    harness.apply_events([timeouts.acknowledge_idle(NOW)])
    assert timeouts.send_idle_reminder(harness.team, NOW + timedelta(minutes=29)) == []
    assert timeouts.send_idle_reminder(harness.team, NOW + timedelta(minutes=30))


@pytest.mark.usefixtures("idle_team")
def test_a_reminder_for_a_dead_leader_logs_a_push_failure(harness):
    harness.apply_events([AgentDied("leader", harness.team.leader.launch.birth, "gone")])
    events = timeouts.send_idle_reminder(harness.team, NOW)
    assert list_event_names(events) == ["idle_takeover.ping", "idle_takeover.push_failed"]
