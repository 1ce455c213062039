"""Message delivery: admission, paste retries, evidence and startup dialogs."""

import pytest

from teamlog.domain.agents import reconciliation
from teamlog.domain.delivery import admission, evidence, startup_dialogs
from teamlog.domain.events.agents import (
    AgentBlocked,
    AgentDied,
    StartupRetriesExhausted,
    TrustKeyChosen,
)
from teamlog.domain.events.messages import (
    EvidenceWithdrawn,
    MessageAccepted,
    MessageDeferred,
    MessageDelivered,
    MessageFailed,
    MessagePasted,
    MessagePasteStarted,
    MessageRequeued,
    MessageUncertain,
)
from teamlog.domain.observations import Evidence, Screen, TrustDialog, TurnResult
from teamlog.projections import effects
from tests.in_memory_team import (
    RUNNING_TEAM_EVENTS,
    TEAM_STARTED_EVENT,
    InMemoryTeam,
    fold_events,
    list_event_names,
    make_accepted_event,
    make_launch_events,
    make_observation,
    make_paste_events,
)


def reconcile_worker(team, observation):
    """Reconcile the worker `w` with `observation`. Apply the events and return them."""
    harness = InMemoryTeam(team)
    decisions = reconciliation.reconcile_agent(harness, team.agents["w"], observation, TurnResult())
    return [event for events in decisions for event in harness.apply_events(events)]


def test_the_oldest_message_is_pasted_into_an_idle_empty_input_field():
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"), make_accepted_event("b"))
    assert reconcile_worker(team, make_observation(transcript_offset=7)) == [
        MessagePasteStarted("a", "w", "%1", 7)
    ]


@pytest.mark.parametrize(
    ("observation", "reason"),
    [
        (make_observation(is_turn_open=True), "recipient_busy"),
        (make_observation(Screen("box", busy=True)), "recipient_busy"),
        (make_observation(Screen("box", draft="x")), "draft"),
        (make_observation(input_block_reason="copy_mode"), "copy_mode"),
        (make_observation(Screen("dialog")), "dialog"),
        (make_observation(Screen("unknown"), screen_age_s=5), "unrecognised_screen"),
    ],
)
def test_a_deferral_is_logged_once(observation, reason):
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"))
    assert reconcile_worker(team, observation)[-1].reason == reason
    assert reconcile_worker(team, observation) == []


def test_a_briefly_unknown_screen_causes_no_paste_and_no_event():
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"))
    assert reconcile_worker(team, make_observation(Screen("unknown"))) == []


def test_a_changed_deferral_reason_logs_one_event_for_any_queue_length():
    team = fold_events(
        *RUNNING_TEAM_EVENTS, *(make_accepted_event(f"m{index}") for index in range(100))
    )
    assert len(admission.defer_messages(team, team.agents["w"], "draft")) == 100
    reconcile_worker(team, make_observation(input_block_reason="copy_mode"))
    assert admission.defer_messages(team, team.agents["w"], "draft") == [
        MessageDeferred("m0", "w", "operator", "draft")
    ]


def test_a_paste_runs_only_directly_after_the_observation_that_admitted_it():
    team = fold_events(*RUNNING_TEAM_EVENTS, *make_paste_events("a")[:2])
    agent = team.agents["w"]
    assert isinstance(effects.get_next_effect(team, agent, team.version - 1), effects.PasteMessage)
    assert isinstance(effects.get_next_effect(team, agent, team.version), effects.ReadPasteMarker)
    assert isinstance(effects.get_next_effect(team, agent, None), effects.ReadPasteMarker)


def test_a_failing_paste_backs_off_then_fails_and_notifies_the_sender():
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"))
    for wait_s in (0, 1, 2, 4, 8):
        if wait_s:
            events = reconcile_worker(team, make_observation(waited_s=wait_s - 0.1))
            assert list_event_names(events) == ["message.deferred"]
        events = reconcile_worker(team, make_observation(waited_s=wait_s))
        assert list_event_names(events) == ["message.exposed"]
        events = evidence.record_paste_result(
            team, team.find_unsettled_message("a"), None, tmux_failed=True
        )
        fold_events(*events, team=team)
    assert events[0] == MessageFailed("a", "w", "paste_failed")
    assert events[1].recipient == "operator"
    assert team.find_unsettled_message("a") is None


def test_repeated_guard_rejections_back_off():
    rejected_attempt = [
        MessagePasteStarted("a", "w", "%1", 0),
        MessageRequeued("a", "w", "not_pasted"),
    ]
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"), *rejected_attempt)
    assert reconcile_worker(team, make_observation()) == rejected_attempt[:1]
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"), *rejected_attempt * 11)
    assert reconcile_worker(team, make_observation(waited_s=1.9)) == []
    assert reconcile_worker(team, make_observation(waited_s=2)) == rejected_attempt[:1]


def test_a_paste_that_may_have_happened_is_not_repeated():
    team = fold_events(*RUNNING_TEAM_EVENTS, *make_paste_events("a")[:2])
    message = team.find_unsettled_message("a")
    fold_events(*evidence.record_paste_result(team, message, "try", tmux_failed=True), team=team)
    events = reconcile_worker(team, make_observation(waited_s=10))
    assert list_event_names(events) == [
        "message.uncertain",
        "message.accepted",
    ]
    assert reconcile_worker(team, make_observation(waited_s=1000)) == []


def test_the_token_of_an_unpasted_message_is_not_evidence():
    team = fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"))
    assert (
        evidence.evaluate_evidence(team, team.agents["w"], Evidence(frozenset({"a", "unknown"})))
        == []
    )


def test_hook_evidence_without_transcript_confirmation_makes_the_message_uncertain():
    team = fold_events(
        *RUNNING_TEAM_EVENTS, *make_paste_events("a"), MessageDelivered("a", "w", "hook")
    )
    assert reconcile_worker(team, make_observation(waited_s=9)) == []
    events = reconcile_worker(team, make_observation(waited_s=10))
    assert list_event_names(events)[:2] == [
        "message.evidence_withdrawn",
        "message.uncertain",
    ]


@pytest.mark.parametrize(("is_absent", "status"), [(True, "accepted"), (False, "uncertain")])
def test_after_an_exit_a_message_is_requeued_only_if_absent_from_the_transcript(is_absent, status):
    team = fold_events(*RUNNING_TEAM_EVENTS, *make_paste_events("a"), make_accepted_event("b"))
    fold_events(
        *evidence.settle_messages_after_exit(team, team.agents["w"], lambda _: is_absent), team=team
    )
    assert team.find_unsettled_message("a").status == status
    assert list(team.inboxes["w"].waiting) == (["a", "b"] if is_absent else ["b"])


def test_an_undeliverable_coordinator_notice_causes_no_further_notice():
    team = fold_events(
        *RUNNING_TEAM_EVENTS,
        make_accepted_event("a", sender="coordinator"),
        AgentDied("w", "launch-w", "x"),
    )
    events = evidence.defer_or_fail_messages(team, team.agents["w"])
    assert list_event_names(events) == ["message.deferred"]


def make_trust_observation(directory="/w", waited_s=0):
    """Return an observation of a trust dialog for `directory`. Only /w is trusted."""
    screen = Screen("dialog", trust_dialog=TrustDialog(directory, "Yes", "Enter"))
    return make_observation(screen, trusted_directories=("/w",), screen_age_s=1, waited_s=waited_s)


def test_a_trust_dialog_is_answered_only_for_a_trusted_directory_at_startup():
    starting_team = fold_events(TEAM_STARTED_EVENT, *make_launch_events("w"))
    ready_team = fold_events(*RUNNING_TEAM_EVENTS)
    for team, observation in [
        (starting_team, make_trust_observation("/")),
        (starting_team, make_trust_observation("/w/x")),
        (ready_team, make_trust_observation()),
    ]:
        assert startup_dialogs.answer_startup_dialog(team, team.agents["w"], observation) == []
    assert reconcile_worker(starting_team, make_trust_observation()) == [
        TrustKeyChosen("w", "Enter", "Yes")
    ]


def test_a_trust_dialog_is_tried_four_times_with_delays_of_5_15_and_30_seconds():
    team = fold_events(TEAM_STARTED_EVENT, *make_launch_events("w"))
    for wait_s in (0, 5, 15, 30):
        if wait_s:
            assert reconcile_worker(team, make_trust_observation(waited_s=wait_s - 0.1)) == []
        events = reconcile_worker(team, make_trust_observation(waited_s=wait_s))
        assert list_event_names(events) == ["agent.trust_key_chosen"]
        events = reconcile_worker(team, make_trust_observation(waited_s=1))
    assert events == [
        StartupRetriesExhausted("w", None, 4),
        AgentBlocked("w", "trust_auto_answer_exhausted"),
    ]
    assert reconcile_worker(team, make_trust_observation(waited_s=1000)) == []


def test_the_fold_rejects_an_invalid_message_status_transition():
    with pytest.raises(ValueError, match="cannot follow accepted"):
        fold_events(*RUNNING_TEAM_EVENTS, make_accepted_event("a"), MessagePasted("a", "w", "done"))


def test_hook_evidence_is_withdrawn_once_the_transcript_contains_a_later_message():
    team = fold_events(
        *RUNNING_TEAM_EVENTS,
        *make_paste_events("a"),
        MessageDelivered("a", "w", "hook"),
        *make_paste_events("b"),
    )
    events = evidence.evaluate_evidence(
        team, team.agents["w"], Evidence(transcript_ids=frozenset("b"))
    )
    assert events[:2] == [
        EvidenceWithdrawn("a", "w"),
        MessageUncertain("a", "w", "not_in_transcript"),
    ]
    assert events[-1] == MessageDelivered("b", "w", "transcript")


def test_a_message_whose_deadline_passed_while_no_timer_ran_is_not_pasted():
    expired_message = MessageAccepted(
        "a", "w", "operator", "text", "fyi", deadline="2029-01-01T00:00:00+00:00"
    )
    team = fold_events(*RUNNING_TEAM_EVENTS, expired_message, make_accepted_event("b"))
    events = reconcile_worker(team, make_observation())
    assert (events[0], events[-1].message_id) == (MessageFailed("a", "w", "expired"), "b")
