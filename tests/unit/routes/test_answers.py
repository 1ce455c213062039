"""Final texts, reports, receipts and waits."""

import pytest

from teamlog.domain import limits
from teamlog.domain.commands.messages import AssignTask
from teamlog.domain.delivery import evidence, rendering
from teamlog.domain.events.agents import AgentRemoved
from teamlog.domain.events.messages import MessagePasteStarted, MessageRerouted
from teamlog.domain.events.routes import RouteAnswered, RouteProgressed
from teamlog.domain.observations import TurnResult
from teamlog.domain.routes import envelopes, receipts, timeouts
from teamlog.domain.tasks import turn_ends
from teamlog.domain.text import find_markers, strip_markers
from tests.in_memory_team import NOW, expect_error, list_event_names, make_observation
from tests.unit.leadership_claims import attach_leader, claim_leadership, make_claim


@pytest.mark.parametrize(
    ("text", "ending", "has_child_route", "expected_status", "has_receipt"),
    [
        ("API Error", "error", False, "error", True),
        ("RESULT: this\nNEED: that", "final", False, "need", True),
        ("RESULT: enough", "final", True, "done", True),
        ("working on it", "final", True, "open", False),
        ("plain words", "final", False, "done", True),
        ("RESULT: half", "interrupted", False, "open", False),
        ("RESULT: half", "cut", False, "open", False),
        (" \n", "final", False, "open", False),
    ],
)
def test_final_text_and_turn_ending_determine_the_route_status(
    harness, text, ending, has_child_route, expected_status, has_receipt
):
    harness.start_task("operator", "a")
    if has_child_route:
        harness.send_message("a", "b")
    harness.end_turn("a", text, ending)
    assert harness.get_route_status("r1") == expected_status
    assert len(harness.list_receipts("operator")) == (1 if has_receipt else 0)
    assert bool(harness.list_events(RouteProgressed)) == (text == "working on it")


@pytest.mark.parametrize(
    ("text", "expected_markers", "expected_text"),
    [
        (
            "Intro\nRESULT: it works\nARTIFACT: a.txt",
            {"RESULT", "ARTIFACT"},
            "Intro\nit works\nArtifact: a.txt",
        ),
        ("**NEED:** a key", {"NEED"}, "a key"),
        ("**NEED**: a key\r\nsoon", {"NEED"}, "a key\r\nsoon"),
        ("I NEED: nothing\n> NEED: quoted", set(), "I NEED: nothing\n> NEED: quoted"),
        ("```\nNEED: shown\n```\nRESULT: x", {"RESULT"}, "```\nNEED: shown\n```\nx"),
    ],
)
def test_markers_start_a_line_and_are_stripped_on_delivery(text, expected_markers, expected_text):
    assert (find_markers(text), strip_markers(text)) == (expected_markers, expected_text)


def test_a_turn_that_serves_no_route_settles_nothing(harness):
    harness.send_message("operator", "a", kind="fyi")
    harness.send_message("operator", "a")
    (notice,) = harness.run_turn("a", "RESULT: noted")
    assert harness.get_route_status("r1") == "open"
    assert "no answer is expected" in rendering.render_message(notice)


def test_the_same_turn_result_is_applied_only_once(harness):
    harness.start_task("operator", "a")
    agent = harness.team.agents["a"]
    turn_result = TurnResult(tuple(agent.turns), "NEED: what?")
    assert harness.apply_events(turn_ends.conclude_turn(harness, agent, turn_result, NOW))
    assert harness.apply_events(turn_ends.conclude_turn(harness, agent, turn_result, NOW)) == []


def test_an_oversized_final_text_is_truncated_with_a_marker(harness):
    harness.start_task("operator", "a")
    harness.end_turn("a", "x" * (limits.MAX_FINAL_TEXT_CHARACTERS + 5))
    assert harness.list_events(RouteAnswered)[0].body.endswith("x\n[cut: 5 more characters]")


@pytest.mark.usefixtures("nested_routes")
def test_answers_propagate_to_the_root_and_a_question_reaches_only_the_parent(harness):
    harness.end_turn("b", "NEED: which?")
    (question,) = harness.start_turn("a")
    assert 're="r1.1"' in question.content
    assert harness.list_receipts("operator") == []
    harness.send_message("a", "b", "this", re="b")
    harness.end_turn("a", "answered its question")
    harness.run_turn("b", "RESULT: part")
    (receipt,) = harness.run_turn("a", "the whole")
    assert receipt.content.startswith("Route r1.1 by b: done (asked by operator).")
    assert "\n\npart\n\n" in receipt.content
    assert harness.list_events(RouteAnswered)[0].body == "RESULT: part"
    (root_receipt,) = harness.list_receipts("operator")
    assert root_receipt.content.split("\n\n")[1] == "the whole"


def test_a_parent_stays_open_if_its_child_answers_before_the_parents_turn_ends(harness):
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    harness.end_turn("b", "quick")
    harness.end_turn("a", "I have delegated it")
    assert harness.get_route_status("r1") == "open"


def test_the_next_message_is_deferred_until_the_turn_end_is_read(harness):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a")
    assert harness.paste_messages("a") == []
    agent = harness.team.agents["a"]
    turn_result = TurnResult(tuple(agent.turns), "said")

    def close_idle_turns(waited_s):
        observation = make_observation(waited_s=waited_s)
        events = turn_ends.close_idle_turns(harness, agent, observation, turn_result)
        return harness.apply_events(events)

    assert close_idle_turns(waited_s=2) == []
    close_idle_turns(waited_s=3)
    assert harness.get_route_status("r1") == "done"
    assert harness.paste_messages("a")


def test_a_child_of_a_settled_parent_continues_and_its_receipt_is_late(harness):
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    harness.end_turn("a", "RESULT: early")
    harness.end_turn("b", "more")
    (late_receipt,) = harness.start_turn("a")
    assert "Late: your own r1 is settled. A RESULT: now goes to operator" in late_receipt.content
    assert harness.find_route("r1.1").outcome.late
    assert harness.send_message("a", "c").route_id == "r1.2"


@pytest.mark.parametrize(
    ("first_status", "text", "is_revised"),
    [
        ("timeout", "finished after all", True),
        ("timeout", "NEED: more time", False),
        ("done", "chatter", False),
        ("done", "RESULT: better", True),
        ("done", "RESULT: first", False),
        ("canceled", "RESULT: finished", False),
    ],
)
@pytest.mark.usefixtures("nested_routes")
def test_a_later_final_text_revises_only_a_timeout_or_a_different_result(
    harness, first_status, text, is_revised
):
    harness.end_turn("b", "part")
    harness.start_turn("a")
    if first_status == "canceled":
        harness.cancel_route("leader", "r1")
    elif first_status == "timeout":
        harness.apply_events(timeouts.expire_deadline(harness, "route:r1"))
    else:
        harness.report_result("a", "first")
        harness.team.agents["a"].turn.reported = False  # as in a later turn
    harness.end_turn("a", text)
    route = harness.find_route("r1")
    expected_revision = 2 if is_revised else 1
    assert route.first_outcome.status == first_status
    assert route.outcome.revision == expected_revision
    assert len(harness.list_receipts("operator")) == expected_revision
    assert route.outcome.late == is_revised


def test_a_report_settles_the_route_and_the_following_final_text_is_ignored(harness):
    harness.start_task("operator", "a", task_id="t1")
    harness.send_message("a", "b")
    envelope = {"agent_id": "b", "risks": ["slow"]}
    harness.report_result(
        "a",
        "it works",
        status="OK",
        envelope=envelope,
        tests=[{"command": "make", "status": "passed"}],
    )
    harness.end_turn("a", "RESULT: it works, as I reported")
    (answered,) = harness.list_events(RouteAnswered)
    (receipt,) = harness.list_receipts("operator")
    assert answered.envelope == {
        "schema_version": "result_envelope_v1",
        "task_id": "t1",
        "agent_id": "a",
        "status": "success",
        "summary": "it works",
        "changes": [],
        "artifacts": [],
        "tests": [{"command": "make", "status": "passed"}],
        "risks": [{"description": "slow", "severity": "low"}],
        "next_actions": [],
    }
    assert "\nResult id: res_" in receipt.content
    assert "- make; passed" in receipt.content


@pytest.mark.usefixtures("nested_routes")
def test_a_report_settles_only_a_route_assigned_to_the_caller(harness):
    assert expect_error(harness.report_result, "b", route="r1")["reason"] == "not_owner"
    assert expect_error(harness.report_result, "b", task_id="r1")["reason"] == "not_owner"
    assert expect_error(harness.report_result, "c")["reason"] == "no_route"
    reply = expect_error(harness.report_result, "b", changes=[{"kind": "created"}])
    assert "`path`" in reply["error"]
    assert "`summary`" in expect_error(harness.report_result, "b", " ")["error"]
    # In a turn that the operator began, the report applies to the only route assigned to a.
    harness.report_result("a")
    assert (harness.get_route_status("r1"), harness.get_route_status("r1.1")) == ("done", "open")


def test_the_operator_or_the_leader_answers_a_question_to_the_operator(harness):
    harness.start_task("operator", "a")
    for caller in ("operator", "leader"):
        question = harness.send_message("a", "operator", "may I?", kind="ask")
        harness.end_turn("a", "I asked")
        harness.report_result(caller, "yes", route=question.route_id)
        assert harness.start_turn("a")[0].sender == "operator"
        assert harness.get_route_status("r1") == "open"


def test_assign_task_converts_to_send_message():
    task = {"id": "t", "assignee": "a", "title": "Fix", "acceptance": ["tests pass"]}
    command = envelopes.convert_task_to_message(AssignTask(task))
    assert (command.to, command.task_id, command.kind) == ("a", "t", "task")
    assert command.content == "Fix\n\nIt is done when:\n- tests pass"


def test_receipts_for_one_parent_are_batched_in_each_senders_order(harness):
    harness.start_task("operator", "a")
    for agent_id in "bcd":
        harness.start_task("a", agent_id)
    harness.end_turn("a", "delegated")
    harness.end_turn("b", "done")
    harness.send_message("d", "a", "first this", kind="fyi")
    harness.end_turn("d", "done")
    harness.end_turn("c", "NEED: help")
    batch = harness.run_turn("a", "NEED: help")
    assert [message.content.partition(" (")[0] for message in batch] == [
        "Route r1.1 by b: done",
        "Route r1.2 by c: need",
    ]
    assert len(harness.list_receipts("operator")) == 1
    assert [message.kind for message in harness.list_queued_messages("a")] == ["fyi", "receipt"]


def test_a_batch_of_receipts_is_limited_to_the_size_of_one_paste(harness):
    for agent_id in "bcd":
        harness.start_task("a", agent_id)
        harness.end_turn(agent_id, "x" * 40_000)
    assert [len(harness.run_turn("a", "")) for _ in range(2)] == [2, 1]


def remove_agent(harness, agent_id):
    harness.apply_events([AgentRemoved(agent_id)])
    harness.apply_events(receipts.reroute_receipts(harness, agent_id))
    harness.apply_events(
        evidence.defer_or_fail_messages(harness.team, harness.team.agents[agent_id])
    )
    harness.apply_events(timeouts.fail_routes_of_dead_agent(harness, harness.team.agents[agent_id]))


@pytest.mark.usefixtures("nested_routes")
def test_an_answer_for_a_removed_agent_escalates_to_the_next_ancestor(harness):
    harness.start_task("b", "c")
    remove_agent(harness, "b")
    harness.end_turn("c", "mine")
    dead_receipt, escalated_receipt = harness.list_receipts("a")
    assert "by b: dead" in dead_receipt.content
    assert "b left the team, so this comes to you" in escalated_receipt.content
    assert escalated_receipt.serves == "r1"


@pytest.mark.parametrize("has_leader", [False, True])
@pytest.mark.usefixtures("nested_routes")
def test_a_queued_receipt_is_rerouted_and_a_dead_letter_goes_to_the_default_agent(
    harness, has_leader
):
    if has_leader:
        claim_leadership(harness.team, make_claim(1))
    harness.end_turn("b", "mine")
    (queued_receipt,) = harness.list_queued_messages("a")
    remove_agent(harness, "a")
    (rerouted,) = harness.list_events(MessageRerouted)
    dead_letter = harness.find_accepted_message(rerouted.successor)
    assert rerouted.message_id == queued_receipt.message_id
    assert harness.list_queued_messages("a") == []
    assert dead_letter.recipient == ("leader" if has_leader else "operator")
    assert "Dead letter" in dead_letter.content
    assert len(harness.list_events(RouteAnswered)) == 2


@pytest.mark.usefixtures("nested_routes")
def test_a_cancellation_receipt_without_a_recipient_is_dropped(harness):
    harness.cancel_route("operator", "r1.1")
    remove_agent(harness, "a")
    assert [message.route_id for message in harness.list_receipts("operator")] == ["r1"]


@pytest.mark.usefixtures("nested_routes")
def test_a_receipt_that_cannot_be_pasted_is_kept(harness):
    harness.end_turn("b", "mine")
    for _ in range(20):
        message_id = harness.list_queued_messages("a")[0].message_id
        harness.apply_events([MessagePasteStarted(message_id, "a", "%1", 0)])
        message = harness.team.inboxes["a"].find_pasting_message()
        harness.apply_events(
            evidence.record_paste_result(harness.team, message, None, tmux_failed=True)
        )
    assert len(harness.list_queued_messages("a")) == 1


@pytest.mark.parametrize("bind_leader", [claim_leadership, attach_leader])
def test_a_new_leader_requeues_the_deferred_receipts(harness, bind_leader):
    harness.start_task("leader", "a")
    harness.end_turn("a", "done")
    harness.apply_events(evidence.defer_or_fail_messages(harness.team, harness.team.leader))
    events = {event.wire_name: event for event in bind_leader(harness.team, make_claim(1))[0]}
    assert events["result_watcher.requeued"].route_id == "r1"
    assert ("leader_receiver.requeued_exhausted_watchers" in events) == (
        bind_leader is attach_leader
    )


def test_a_wait_consumes_the_newest_receipt_and_withdraws_the_others(harness):
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    harness.end_turn("b", "NEED: which?")
    harness.send_message("a", "b", re="r1.1")
    assert harness.wait_for_answers("a", "b")[0]["status"] == "pending"
    harness.run_turn("b", "RESULT: this")
    (result,) = harness.wait_for_answers("a")
    assert result["status"] == "done"
    assert result["body"] == "this"
    assert harness.list_queued_messages("a") == []
    assert harness.wait_for_answers("a", "r1.1")[0].keys() == {
        "route_id",
        "owner",
        "status",
        "outcome_status",
        "message_id",
    }
    harness.end_turn("a", "all done")
    assert harness.get_route_status("r1") == "done"


@pytest.mark.usefixtures("nested_routes")
def test_a_wait_on_an_agent_selects_its_open_route_over_the_receipt_being_read(harness):
    harness.end_turn("b", "answer 1")
    harness.start_turn("a")
    harness.send_message("a", "b", "question 2")
    assert harness.wait_for_answers("a", "b") == [
        {"route_id": "r1.2", "owner": "b", "status": "pending"}
    ]


@pytest.mark.usefixtures("nested_routes")
def test_a_wait_reports_the_status_of_a_receipt_that_it_cannot_consume(harness):
    harness.end_turn("b", "mine")
    message_ids = harness.paste_messages("a")
    assert harness.wait_for_answers("a", "b")[0]["status"] == "uncertain"
    harness.record_evidence("a", transcript_ids=message_ids)
    assert harness.wait_for_answers("a", "b")[0]["status"] == "delivered"
    harness.start_task("a", "c")
    harness.interrupt_without_correction("c")
    results = harness.wait_for_answers("a", "c", "d")
    assert [result["status"] for result in results] == ["stale", "stale"]


@pytest.mark.usefixtures("nested_routes")
def test_one_invalid_target_rejects_the_whole_wait(harness):
    harness.end_turn("b", "mine")
    for target, reason in (("a", "wait_on_self"), ("r1", "wait_on_self"), ("zed", "unknown_route")):
        assert expect_error(harness.wait_for_answers, "a", "b", target)["reason"] == reason
    assert expect_error(harness.wait_for_answers, "c", "r1.1")["reason"] == "not_receiver"
    assert harness.wait_for_answers("operator", "r1.1")[0]["body"] == "mine"
    assert len(harness.list_queued_messages("a")) == 1


def test_a_turn_that_ends_in_an_error_is_classified(harness):
    harness.start_task("operator", "a")
    assert "idle_takeover.classify" in list_event_names(harness.end_turn("a", "API Error", "error"))
