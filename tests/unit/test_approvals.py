"""Approval requests for permission dialogs, and chat pairing phrases."""

from datetime import timedelta

import pytest

from teamlog.domain.approvals import requests
from teamlog.domain.chat import inbound
from teamlog.domain.commands.approvals import DecideApproval
from teamlog.domain.events.agents import AgentBlocked
from teamlog.domain.events.chat import PairingOffered
from teamlog.domain.observations import PermissionDialog, Screen
from tests.in_memory_team import NOW, list_event_names, make_observation


def observe_dialog(harness, dialog_text=None, screen_age_s=1, **observation_fields):
    """Observe a permission dialog in agent a's pane, or no dialog if `dialog_text` is None."""
    screen = Screen("box")
    if dialog_text:
        dialog = PermissionDialog("Bash", dialog_text, dialog_text)
        screen = Screen("dialog", permission_dialog=dialog)
    observation = make_observation(screen, screen_age_s=screen_age_s, **observation_fields)
    agent = harness.team.agents["a"]
    return harness.apply_events(requests.reconcile_approvals(harness, agent, observation))


def decide_approval(harness, choice):
    (approval_id,) = harness.team.approvals
    harness.apply_events(
        [requests.decide_approval(harness, DecideApproval(approval_id, choice), "ann")]
    )
    return approval_id


@pytest.fixture
def pending_approval(harness):
    harness.start_task("operator", "a")
    harness.apply_events([AgentBlocked("a", "dialog")])
    assert not observe_dialog(harness, "$ ls", screen_age_s=0)
    assert list_event_names(observe_dialog(harness, "$ ls")) == ["approval.requested"]


@pytest.mark.usefixtures("pending_approval")
def test_no_key_is_pressed_before_a_decision_or_in_copy_mode(harness):
    assert not observe_dialog(harness, "$ ls", waited_s=10**6)
    approval_id = decide_approval(harness, "allow")
    assert not observe_dialog(harness, "$ ls", input_block_reason="copy_mode")
    assert [event.key for event in observe_dialog(harness, "$\n  ls")] == ["1"]
    assert not observe_dialog(harness, "$ ls")
    observe_dialog(harness)
    assert requests.get_approval_status(harness, approval_id) == "allow"


@pytest.mark.usefixtures("pending_approval")
def test_a_decision_is_not_applied_to_a_different_dialog(harness):
    approval_id = decide_approval(harness, "allow")
    events = observe_dialog(harness, "$ ls; rm x")
    assert list_event_names(events) == ["approval.closed", "approval.requested"]
    assert requests.get_approval_status(harness, approval_id) == "answered_in_pane"
    assert not observe_dialog(harness, "$ ls; rm x")


@pytest.mark.usefixtures("pending_approval")
def test_a_dialog_that_remains_after_its_key_opens_a_new_request(harness):
    decide_approval(harness, "allow")
    observe_dialog(harness, "$ ls")
    events = observe_dialog(harness, "$ ls", waited_s=3)
    assert list_event_names(events) == ["approval.closed", "approval.requested"]
    assert not observe_dialog(harness, "$ ls")


@pytest.mark.usefixtures("pending_approval")
def test_a_task_continues_after_a_denial_ends_its_turn(harness):
    decide_approval(harness, "deny")
    assert [event.key for event in observe_dialog(harness, "$ ls")] == ["Escape"]
    observe_dialog(harness)
    (continuation,) = harness.list_queued_messages("a")
    assert continuation.serves == "r1"
    assert "denied" in continuation.content


def test_control_characters_in_a_request_are_escaped(harness):
    request = requests.create_request(harness.team, "a", "Bash\n", "ls \u202e\x1b[2K\rrm", None)
    assert (request.tool, request.detail) == ("Bash", r"ls \u202e\x1b[2K\rrm")


def test_a_pairing_phrase_expires(harness):
    harness.apply_events([PairingOffered(inbound.hash_pairing_phrase("ab-cd"), NOW.isoformat())])
    before_expiry = NOW - timedelta(seconds=1)
    assert inbound.matches_pairing_offer(harness.team, "/start AB–CD", before_expiry)
    assert not inbound.matches_pairing_offer(harness.team, "ab-cd", NOW)
    assert not inbound.matches_pairing_offer(harness.team, "", before_expiry)
