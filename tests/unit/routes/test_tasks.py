"""A task that takes several turns: background work, usage limits, interrupts and questions."""

from datetime import timedelta
from typing import get_args

import pytest

from teamlog.domain import limits
from teamlog.domain.agents import reconciliation, stopping
from teamlog.domain.commands.agents import StopAgent
from teamlog.domain.commands.routes import WaitForAnswers
from teamlog.domain.events.agents import KeyChosen, LaunchRequested
from teamlog.domain.events.messages import MessageAccepted, MessagePasted, MessagePasteStarted
from teamlog.domain.events.routes import RouteAnswered, RouteMarked, RouteProgressed
from teamlog.domain.events.tasks import TaskPhase, TaskSignal
from teamlog.domain.log.invariants import InvariantError, Invariants
from teamlog.domain.observations import (
    PaneObservation,
    PromptRejection,
    Question,
    Screen,
    TurnResult,
)
from teamlog.domain.routes import waiting
from teamlog.domain.tasks import turn_ends
from teamlog.domain.tasks.phases import TRANSITIONS
from tests.in_memory_team import NOW, expect_error

BUSY_SCREEN = Screen("box", busy=True)
DIALOG_OBSERVATION = {"screen": Screen("dialog"), "screen_age_s": 2}
QUESTION = Question("call-1", "Which?\n- Red\n- Blue")
RESET_TIME = int(NOW.timestamp()) + 3600


def list_task_phases(harness):
    return [turn.phase for turn in harness.team.agents["a"].turns.values()]


def list_pasted_ids(events):
    return [event.message_id for event in events if isinstance(event, MessagePasteStarted)]


def deliver_continuation(harness, **observation_fields):
    """Observe agent `a`, then deliver and return the one message whose paste starts."""
    (message_id,) = list_pasted_ids(harness.observe_pane("a", **observation_fields))
    harness.apply_events([MessagePasted(message_id, "a", "done")])
    harness.record_evidence("a", transcript_ids=[message_id])
    return harness.find_accepted_message(message_id)


def list_notice_texts(harness):
    messages = harness.list_events(MessageAccepted)
    return [
        message.content
        for message in messages
        if (message.sender, message.kind) == ("coordinator", "fyi")
    ]


@pytest.fixture
def background_task(harness):
    """The first turn of r1 has ended with a background task, and r2 is queued."""
    harness.start_task("operator", "a")
    harness.send_message("operator", "a", "the next task")
    harness.end_turn("a", "I started a subagent", running_tasks=("t1",))


def test_the_transition_table_covers_every_phase_and_signal_and_each_phase_can_finish():
    assert {*TRANSITIONS, "finished"} == set(get_args(TaskPhase))
    assert {signal for row in TRANSITIONS.values() for signal in row} == set(get_args(TaskSignal))
    assert all("finished" in row.values() for row in TRANSITIONS.values())


@pytest.mark.usefixtures("background_task")
def test_background_work_keeps_the_route_open_and_a_later_turn_answers(harness):
    assert harness.get_route_status("r1") == "open"
    assert [event.body for event in harness.list_events(RouteProgressed)] == [
        "I started a subagent"
    ]
    assert not list_pasted_ids(harness.observe_pane("a", waited_s=60))
    assert harness.team.inboxes["a"].peek_next_message().reason == "background_work"
    assert harness.end_turn("a", "I started a subagent", running_tasks=("t1",)) == []
    finished_tasks = frozenset({"t1"})
    harness.end_turn(
        "a", "3 tests fail", turn_index=1, trigger="cli", finished_tasks=finished_tasks
    )
    assert [(event.status, event.body) for event in harness.list_events(RouteAnswered)] == [
        ("done", "3 tests fail")
    ]
    assert list_pasted_ids(harness.observe_pane("a"))


@pytest.mark.usefixtures("background_task")
def test_the_answer_waits_for_the_last_of_several_background_tasks(harness):
    harness.end_turn("a", "one more", turn_index=1, trigger="cli", running_tasks=("t1", "t2"))
    harness.end_turn("a", "t1 ended", turn_index=2, trigger="cli", finished_tasks=frozenset({"t1"}))
    assert harness.get_route_status("r1") == "open"
    assert harness.team.agents["a"].background_tasks == {"t2": "r1"}


@pytest.mark.usefixtures("background_task")
def test_a_cli_that_starts_no_turn_is_notified_when_its_background_work_ends(harness):
    assert not list_pasted_ids(harness.observe_pane("a", finished_tasks=frozenset({"t1"})))
    assert "has ended" in deliver_continuation(harness, waited_s=1).content
    harness.end_turn("a", "the result")
    assert harness.get_route_status("r1") == "done"


def test_a_result_marker_settles_immediately_and_a_later_one_is_a_revision(harness):
    harness.start_task("operator", "a")
    harness.end_turn("a", "RESULT: started", running_tasks=("t1",))
    assert harness.get_route_status("r1") == "done"
    assert not harness.team.agents["a"].is_working
    harness.end_turn("a", "RESULT: it crashed", turn_index=1, trigger="cli")
    assert [event.revision for event in harness.list_events(RouteAnswered)] == [1, 2]


@pytest.mark.usefixtures("background_task")
def test_a_process_that_never_exits_ends_the_route_as_timeout_after_the_reminders(harness):
    for attempt_index in range(limits.MAX_BACKGROUND_REMINDERS):
        delay_s = 120 * 2**attempt_index
        assert not list_pasted_ids(harness.observe_pane("a", waited_s=delay_s - 1))
        assert "still running (t1)" in deliver_continuation(harness, waited_s=delay_s).content
        harness.end_turn("a", "still waiting")
    harness.observe_pane("a", waited_s=120 * 2**limits.MAX_BACKGROUND_REMINDERS)
    (answer,) = harness.list_events(RouteAnswered)
    assert answer.status == "timeout"
    assert answer.body.endswith("still waiting")


@pytest.mark.usefixtures("background_task")
def test_turns_that_a_monitor_starts_do_not_postpone_the_reminder(harness):
    due_at = harness.team.agents["a"].turn.due_at
    turn_result = TurnResult(
        tuple(harness.team.agents["a"].turns), "noted", turn_index=1, trigger="cli"
    )
    later = NOW + timedelta(seconds=100)
    harness.apply_events(
        turn_ends.conclude_turn(harness, harness.team.agents["a"], turn_result, later)
    )
    assert harness.team.agents["a"].turn.due_at == due_at


@pytest.mark.usefixtures("background_task")
def test_canceling_a_task_with_background_work_asks_the_agent_to_stop_it(harness):
    harness.cancel_route("operator", "r1")
    assert "Stop its background work: t1" in deliver_continuation(harness).content


@pytest.mark.usefixtures("background_task")
def test_the_invariants_reject_done_with_background_work_pending(harness):
    invariants = Invariants(harness, ["fake"])
    with pytest.raises(InvariantError, match="background work pending"):
        invariants.check_event(RouteAnswered("r1", "a", "done", "unmarked", 1, 0))
    invariants.check_event(RouteAnswered("r1", "a", "done", "RESULT: marked", 1, 0))


@pytest.mark.parametrize(
    ("reported_status", "expected_status"),
    [("failed", "failed"), ("blocked", "failed"), ("Error", "failed"), ("partial", "partial")],
)
def test_an_unsuccessful_report_cancels_the_dependent_routes(
    harness, reported_status, expected_status
):
    harness.start_task("operator", "a")
    harness.send_message("operator", "b", after=["r1"])
    harness.report_result("a", "3 tests fail", status=reported_status)
    harness.end_turn("a", "I have reported it")
    assert harness.get_route_status("r1") == expected_status
    assert harness.get_route_status("r2") == "canceled"
    assert harness.list_receipts("operator")[0].sender == "a"
    assert harness.list_queued_messages("b") == []


def test_unmarked_text_does_not_turn_a_reported_failure_into_done(harness):
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    harness.report_result("a", "it cannot be done", status="failed")
    harness.end_turn("a")
    harness.end_turn("b", "my part")
    harness.run_turn("a", "thanks")
    assert harness.get_route_status("r1") == "failed"


def test_a_usage_limit_blocks_the_queue_until_its_reset_and_is_reported_once(harness):
    harness.start_task("operator", "a", "the first task")
    harness.send_message("operator", "a", "the second task")
    harness.end_turn("a", "limit", "error", error_kind="rate_limit", reset_time=RESET_TIME)
    assert not list_pasted_ids(harness.observe_pane("a", waited_s=3599))
    agent = harness.team.agents["a"]
    assert (agent.status, agent.rate_limited_until) == ("rate_limited", "2030-01-01T01:00:00+00:00")
    continuation = deliver_continuation(harness, waited_s=3600)
    assert continuation.serves == "r1"
    assert "the first task" in continuation.content
    harness.end_turn("a", "limit", "error", error_kind="rate_limit")
    harness.observe_pane("a")
    assert "the first task" in deliver_continuation(harness, waited_s=30).content
    harness.end_turn("a", "the answer")
    assert harness.get_route_status("r1") == "done"
    assert not harness.list_events(RouteMarked)
    (notice,) = list_notice_texts(harness)
    assert "usage limit until 2030-01-01 01:00:00 UTC" in notice


def test_a_cli_that_continues_by_itself_after_the_reset_gets_no_second_prompt(harness):
    harness.start_task("operator", "a")
    harness.end_turn("a", "limit", "error", error_kind="rate_limit", reset_time=RESET_TIME)
    harness.observe_pane("a", TurnResult(), screen=Screen("box", draft="typing"), waited_s=3600)
    assert list_task_phases(harness) == ["resuming"]
    own_turn = TurnResult(tuple(harness.team.agents["a"].turns), turn_index=1, trigger="cli")
    harness.observe_pane("a", own_turn, screen=BUSY_SCREEN)
    assert list_task_phases(harness) == ["running"]
    assert harness.list_queued_messages("a") == []


def test_a_usage_limit_in_a_turn_without_a_route_also_blocks_the_queue(harness):
    harness.send_message("operator", "a")
    assert not list_pasted_ids(harness.observe_pane("a", reset_time=RESET_TIME))
    later = PaneObservation(NOW + timedelta(hours=1), Screen("box"), reset_time=RESET_TIME)
    decisions = reconciliation.reconcile_agent(
        harness, harness.team.agents["a"], later, TurnResult()
    )
    assert list_pasted_ids(event for events in decisions for event in harness.apply_events(events))


def test_transient_errors_are_retried_with_backoff_and_then_reported(harness):
    harness.start_task("operator", "a")
    for attempt_index in range(limits.MAX_API_RETRIES):
        harness.end_turn("a", "API Error: 529", "error", error_kind="transient")
        assert not list_pasted_ids(harness.observe_pane("a", waited_s=15 * 2**attempt_index - 1))
        deliver_continuation(harness, waited_s=15 * 2**attempt_index)
    assert harness.list_receipts("operator") == []
    harness.end_turn("a", "API Error: 529", "error", error_kind="transient")
    assert harness.get_route_status("r1") == "error"


def test_the_operators_correction_continues_the_interrupted_task(harness):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a", "the next task")
    harness.end_turn("a", ending="interrupted")
    assert not list_pasted_ids(harness.observe_pane("a", waited_s=9))
    assert not list_pasted_ids(
        harness.observe_pane("a", screen=Screen("box", draft="No,"), waited_s=60)
    )
    assert not waiting.is_wait_over(harness.team, waiting.WaitTarget("r1", "a"))
    harness.end_turn("a", "RESULT: corrected", turn_index=1)
    assert harness.get_route_status("r1") == "done"


def test_another_tasks_notification_does_not_answer_an_interrupted_task(harness):
    harness.start_task("operator", "a")
    harness.interrupt_without_correction("a")
    assert harness.end_turn("a", "The old server exited", turn_index=1, trigger="other_task") == []
    harness.end_turn("a", "the answer", turn_index=2)
    assert harness.get_route_status("r1") == "done"


def test_a_question_dialog_is_dismissed_only_when_a_message_is_queued(harness):
    harness.start_task("operator", "a")
    harness.observe_pane("a", question=QUESTION, **DIALOG_OBSERVATION)
    assert harness.get_route_status("r1") == "need"
    assert "- Blue" in harness.list_receipts("operator")[0].content
    assert harness.observe_pane("a", question=QUESTION, **DIALOG_OBSERVATION) == []
    harness.send_message("operator", "a", "Blue", re="r1")
    harness.observe_pane("a", question=QUESTION, **DIALOG_OBSERVATION)
    assert [event.key for event in harness.list_events(KeyChosen)] == ["Dismiss"]
    harness.end_turn("a", "RESULT: I will assume red")
    assert harness.get_route_status("r1") == "open"
    assert deliver_continuation(harness).content == "Blue"


def test_a_question_that_is_answered_in_the_pane_reopens_its_route(harness):
    harness.start_task("operator", "a")
    harness.observe_pane("a", question=QUESTION, **DIALOG_OBSERVATION)
    harness.observe_pane("a", screen=BUSY_SCREEN)
    assert harness.get_route_status("r1") == "open"
    harness.end_turn("a", "It is red")
    assert harness.get_route_status("r1") == "done"


def test_a_rejected_follow_up_does_not_fail_its_route(harness):
    harness.start_task("operator", "a")
    harness.end_turn("a", "NEED: which?")
    follow_up = harness.send_message("operator", "a", "this", re="r1")
    harness.paste_messages("a")
    assert not harness.observe_pane(
        "a", rejection=PromptRejection("No.", 0, (follow_up.message_id,))
    )[1:]
    harness.observe_pane("a", rejection=PromptRejection("No.", 1, (follow_up.message_id,)))
    assert harness.get_route_status("r1") == "open"
    assert "rejected it: No." in list_notice_texts(harness)[0]


def test_an_interrupt_key_is_repeated_while_the_turn_continues(harness):
    harness.start_task("operator", "a")
    harness.cancel_route("operator", "r1")
    for since_key_s in (0, 1, 2, 1):
        harness.observe_pane("a", screen=BUSY_SCREEN, since_key_s=since_key_s)
    assert len(harness.list_events(KeyChosen)) == 2


def test_canceling_a_queued_follow_up_leaves_its_task_open(harness):
    harness.start_task("operator", "a")
    follow_up = harness.send_message("operator", "a", "also this", re="r1")
    harness.cancel_route("operator", follow_up.message_id)
    assert harness.get_route_status("r1") == "open"
    assert harness.list_queued_messages("a") == []
    reply = expect_error(harness.cancel_route, "operator", follow_up.message_id)
    assert reply["reason"] == "not_queued"


@pytest.mark.parametrize(("child", "kind"), [("operator", "ask"), ("b", "task")])
def test_canceling_a_task_gives_its_agent_no_turn_for_its_children(harness, child, kind):
    harness.start_task("operator", "a")
    harness.send_message("a", child, kind=kind)
    harness.end_turn("a", "I have asked")
    harness.cancel_route("operator", "r1")
    assert harness.get_route_status("r1.1") == "canceled"
    assert harness.list_queued_messages("a") == []


def test_interrupting_another_senders_task_keeps_the_callers_queued_task(harness):
    harness.start_task("b", "a")
    harness.send_message("operator", "a")

    def interrupt_agent(force):
        command = StopAgent("a", "interrupt", force)
        harness.apply_events(
            stopping.stop_agent(harness, harness.team.agents["a"], command, "operator")
        )

    assert expect_error(interrupt_agent, force=False)["reason"] == "nothing_to_interrupt"
    interrupt_agent(force=True)
    assert (harness.get_route_status("r1"), harness.get_route_status("r2")) == ("canceled", "open")


@pytest.mark.parametrize("need", [-1, 0])
def test_a_wait_for_fewer_than_one_answer_is_rejected(harness, need):
    command = WaitForAnswers(need=need)
    reply = expect_error(waiting.resolve_targets, harness, command, "operator")
    assert reply["reason"] == "bad_arguments"


@pytest.mark.parametrize(("called_tools", "expected_status"), [(True, "open"), (False, "done")])
def test_a_turn_whose_tool_calls_a_restart_rejected_does_not_settle_its_task(
    harness, called_tools, expected_status
):
    harness.start_task("operator", "a")
    harness.apply_events(
        [LaunchRequested("a", "new-launch", "fake", True, "session", "/transcript")]
    )
    harness.end_turn("a", "I have forwarded it", called_tools=called_tools)
    assert harness.get_route_status("r1") == expected_status
    assert harness.team.agents["a"].unfinished_route_ids == (["r1"] if called_tools else [])
