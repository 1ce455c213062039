"""Opening, following up, holding and transferring routes, and the rules on their direction."""

import pytest

from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteAnswered, RouteMoved, RouteOpened
from teamlog.domain.routes.ledger import iter_pending_routes, resolve_route
from tests.in_memory_team import expect_error, list_event_names


def test_an_operators_task_opens_a_root_route_and_delegation_numbers_its_children(harness):
    assert harness.start_task("operator", "a") == "r1"
    assert [harness.send_message("a", recipient).route_id for recipient in "bcb"] == [
        "r1.1",
        "r1.2",
        "r1.3",
    ]
    assert harness.send_message("leader", "d").route_id == "r2"
    child = harness.find_route("r1.2")
    assert (child.owner, child.receiver, child.parent, child.asker) == ("c", "a", "r1", "operator")


def test_a_send_with_a_used_message_id_is_idempotent(harness):
    first_message = harness.send_message("operator", "a", message_id="m")
    harness.run_turn("a", "done")
    version = harness.team.version
    assert harness.send_message("operator", "a", message_id="m") == first_message
    assert harness.team.version == version
    reply = expect_error(harness.send_message, "operator", "a", "other", message_id="m")
    assert reply["reason"] == "duplicate"


@pytest.mark.parametrize(
    ("options", "route_id"),
    [
        ({"kind": None}, None),
        ({"kind": "fyi"}, None),
        ({"return_": "none"}, None),
        ({"kind": "ask"}, "r1.1"),
        ({"kind": None, "return_": "self"}, "r1.1"),
        ({"return_": "detach"}, "r2"),
    ],
)
def test_kind_and_return_determine_which_route_a_workers_message_opens(harness, options, route_id):
    harness.start_task("operator", "a")
    assert harness.send_message("a", "b", **options).route_id == route_id


def test_a_task_from_a_worker_that_serves_no_route_opens_a_root(harness):
    assert harness.send_message("a", "b").route_id == "r1"
    assert harness.send_message("leader", "operator", kind=None).route_id is None


def test_for_selects_another_route_assigned_to_the_sender(harness):
    harness.start_task("operator", "a", "the first")
    harness.interrupt_without_correction("a")
    harness.start_task("operator", "a", "the second")
    assert harness.send_message("a", "b", for_="r1").route_id == "r1.1"
    reply = expect_error(harness.send_message, "a", "b", for_="r1.1")
    assert reply["reason"] == "not_owner"
    assert "the first" in reply["action"]
    assert "r2" in reply["action"]


@pytest.mark.parametrize(
    ("recipient", "content", "options", "reason"),
    [
        ("b", " \n", {}, "empty_message"),
        ("a", "x", {}, "send_to_self"),
        ("b,nobody", "x", {}, "target_not_in_team"),
        ("b", "x", {"re": "r1", "for_": "r1"}, "bad_arguments"),
        ("b", "x", {"re": "r1", "return_": "detach"}, "bad_arguments"),
        ("b", "x", {"re": "r1", "return_": "transfer"}, "bad_arguments"),
        ("b", "x", {"re": "r1", "after": ["r1"]}, "bad_arguments"),
        ("b", "x", {"after": ["r1"], "return_": "transfer"}, "bad_arguments"),
        ("b", "x", {"after": ["r1"], "kind": "fyi"}, "bad_arguments"),
        ("b,c", "x", {"return_": "transfer"}, "bad_arguments"),
        ("b", "x", {"after": ["r9"]}, "unknown_route"),
        ("b", "x", {"after": ["r1"]}, "not_receiver"),
    ],
)
def test_a_rejected_send_opens_no_route(harness, recipient, content, options, reason):
    harness.start_task("operator", "a")
    reply = expect_error(harness.send_message, "a", recipient, content, **options)
    assert reply["reason"] == reason
    assert list(harness.team.ledger.routes) == ["r1"]


def test_an_agent_name_resolves_to_the_receipt_being_read_then_the_open_route_then_the_latest(
    harness,
):
    def resolve_route_id():
        return resolve_route(harness, "a", "B", prefer_receipts=True).id

    harness.send_message("a", "b")
    harness.send_message("a", "b")
    assert expect_error(resolve_route_id)["candidates"] == ["r1", "r2"]
    harness.run_turn("b", "one")
    assert resolve_route_id() == "r2"
    harness.start_turn("a")
    assert resolve_route_id() == "r1"
    harness.end_turn("a")
    harness.run_turn("b", "two")
    harness.run_turn("a", "")
    assert resolve_route_id() == "r2"
    assert not harness.team.ledger.routes


def test_a_follow_up_adds_a_leg_and_returns_a_question_to_open(harness):
    harness.start_task("operator", "a")
    for leg in (2, 3):
        harness.end_turn("a", "NEED: which?")
        assert harness.get_route_status("r1") == "need"
        follow_up = harness.send_message("operator", "a", "this", re="r1")
        assert follow_up.route_id == "r1"
        assert follow_up.leg == leg
        assert harness.get_route_status("r1") == "open"
        harness.start_turn("a")
    assert len(harness.list_events(RouteOpened)) == 1
    assert len(harness.list_receipts("operator")) == 2
    assert expect_error(harness.send_message, "operator", "b", re="r1")["owner"] == "a"
    assert expect_error(harness.send_message, "c", "a", re="r1")["reason"] == "not_receiver"


@pytest.mark.usefixtures("nested_routes")
def test_a_plain_reply_to_the_question_being_read_is_a_follow_up(harness):
    harness.end_turn("b", "NEED: which?")
    harness.start_turn("a")
    assert harness.send_message("a", "b", "this", kind=None).leg == 2


def test_a_follow_up_on_a_settled_route_is_a_new_task(harness):
    harness.start_task("operator", "a")
    harness.end_turn("a", "done")
    assert harness.send_message("operator", "a", re="r1").route_id == "r2"


def test_a_follow_up_unread_when_the_route_settles_becomes_a_new_task(harness):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a", "also this", re="r1")
    harness.end_turn("a", "the first part")
    assert "is now the task r2" in harness.list_receipts("operator")[0].content
    assert [message.content for message in harness.run_turn("a", "the second part")] == [
        "also this"
    ]
    assert harness.get_route_status("r2") == "done"


def test_a_held_task_is_sent_with_the_results_of_its_prerequisites(harness):
    harness.start_task("operator", "a")
    harness.start_task("operator", "b")
    held_task = harness.send_message("operator", "c", "combine", after=["r1", "b"], message_id="m")
    assert (
        harness.send_message("operator", "c", "combine", after=["r1", "r2"], message_id="m")
        == held_task
    )
    harness.end_turn("a", "RESULT: apples")
    assert (harness.get_route_status("r3"), harness.list_queued_messages("c")) == ("held", [])
    assert expect_error(harness.send_message, "operator", "c", re="r3")["reason"] == "route_held"
    harness.end_turn("b", "pears")
    (task,) = harness.list_queued_messages("c")
    assert task.content.startswith("combine")
    assert ":\napples" in task.content
    assert "pears" in task.content
    harness.send_message("operator", "d", after=["r1"])  # r1 is no longer in memory
    assert "apples" in harness.list_queued_messages("d")[0].content


def test_a_failed_prerequisite_cancels_a_long_chain_of_held_tasks(harness):
    harness.start_task("operator", "a")
    for number in range(1, 2000):
        harness.send_message("operator", "b", after=[f"r{number}"])
    harness.cancel_route("leader", "r1")
    assert harness.get_route_status("r2000") == "canceled"
    assert harness.list_queued_messages("b") == []
    assert harness.team.ledger.routes == {}
    assert "because r1999 ended as canceled" in harness.list_receipts("operator")[-1].content
    reply = expect_error(harness.send_message, "operator", "b", after=["r1"])
    assert reply["reason"] == "prerequisite_failed"


@pytest.mark.usefixtures("nested_routes")
def test_a_handed_subtree_is_evicted_from_memory_and_stays_in_the_history(harness):
    harness.end_turn("b", "part")
    assert [route.id for route in iter_pending_routes(harness.team, "a")] == ["r1.1"]
    harness.run_turn("a", "whole")
    ledger = harness.team.ledger
    assert (ledger.routes, ledger.assigned, ledger.children) == ({}, {}, {})
    child = harness.find_route("r1.1")
    assert (child.status, child.outcome.status, child.parent) == ("handed", "done", "r1")


def test_a_detached_child_does_not_block_its_parent_and_still_answers(harness):
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    assert list_event_names(harness.cancel_route("a", "r1.1", detach=True)) == ["route.dropped"]
    harness.end_turn("a", "finished")
    harness.end_turn("b", "mine")
    assert harness.get_route_status("r1") == "done"
    assert harness.list_receipts("a")[0].serves is None


def transfer_route(harness, sender, recipient, **options):
    return harness.send_message(sender, recipient, "yours", return_="transfer", **options)


@pytest.mark.usefixtures("nested_routes")
def test_a_transfer_keeps_the_route_and_its_answers_go_directly_to_the_receiver(harness):
    first_message = transfer_route(harness, "b", "c", priority="urgent")
    assert first_message.route_id == "r1.1"
    assert first_message.priority == "normal"
    assert harness.find_route("r1.1").owner == "c"
    harness.start_turn("c")
    assert transfer_route(harness, "c", "d").message_id != first_message.message_id
    harness.end_turn("b", "passed on")
    harness.end_turn("c", "passed on")
    harness.run_turn("d", "NEED: more")
    assert [(message.sender, message.serves) for message in harness.list_receipts("a")] == [
        ("d", "r1")
    ]
    assert harness.list_receipts("b") == harness.list_receipts("c") == []


def test_a_transfer_requires_an_unsettled_route_without_open_children(harness):
    assert expect_error(transfer_route, harness, "a", "b")["reason"] == "nothing_to_transfer"
    harness.start_task("operator", "a")
    harness.start_task("a", "b")
    assert expect_error(transfer_route, harness, "a", "c")["reason"] == "open_children"
    assert expect_error(transfer_route, harness, "c", "d", for_="r1")["reason"] == "not_owner"
    assert expect_error(transfer_route, harness, "b", "a")["reason"] == "wrong_direction"
    assert expect_error(transfer_route, harness, "b", "nobody")["reason"] == "target_not_in_team"
    assert harness.find_route("r1.1").owner == "b"
    harness.report_result("b")
    assert expect_error(transfer_route, harness, "b", "c")["reason"] == "nothing_to_transfer"


def test_only_the_latest_transfer_is_valid(harness):
    harness.start_task("operator", "a")
    transfer_route(harness, "a", "b")
    assert expect_error(harness.send_message, "a", "c")["reason"] == "route_moved"
    assert harness.send_message("a", "c", return_="detach").route_id == "r2"
    harness.start_turn("b")
    transfer_route(harness, "b", "a")
    assert expect_error(harness.report_result, "a")["reason"] == "not_owner"
    harness.end_turn("a", "RESULT: from the turn before the transfers")
    harness.end_turn("b", "RESULT: no longer mine")
    assert harness.get_route_status("r1") == "open"
    harness.run_turn("a", "the real one")
    (receipt,) = harness.list_receipts("operator")
    assert "the real one" in receipt.content


def test_an_unread_follow_up_is_transferred_with_its_route(harness):
    harness.start_task("operator", "a")
    harness.send_message("operator", "a", "also this", re="r1")
    transfer_route(harness, "a", "b")
    assert harness.list_queued_messages("a") == []
    assert [(message.content, message.leg) for message in harness.list_queued_messages("b")] == [
        ("yours", 3),
        ("also this", 4),
    ]


@pytest.mark.usefixtures("nested_routes")
def test_a_task_or_question_to_an_ancestor_is_rejected(harness):
    harness.start_task("b", "c")
    for kind in ("task", "ask"):
        assert "NEED:" in expect_error(harness.send_message, "c", "a", kind=kind)["action"]
    reply = expect_error(harness.send_message, "c", "b", return_="detach")
    assert reply["reason"] == "wrong_direction"
    assert harness.send_message("c", "a", kind="fyi")
    assert harness.send_message("c", "operator", kind="ask").route_id


def test_a_task_beyond_the_maximum_delegation_depth_is_rejected(harness):
    for sender, recipient in (("leader", "a"), ("a", "b"), ("b", "c")):
        harness.start_task(sender, recipient)
    assert expect_error(harness.send_message, "c", "d")["reason"] == "too_deep"
    assert harness.send_message("c", "d", kind="fyi")
    assert harness.send_message("c", "d", kind="ask")
    assert harness.send_message("b", "e").route_id == "r1.1.2"


@pytest.mark.usefixtures("nested_routes")
def test_the_fold_rejects_a_second_answer_with_the_same_revision(harness):
    harness.end_turn("b", "done")
    with pytest.raises(ValueError, match="revision 1"):
        harness.apply_events([RouteAnswered("r1.1", "b", "done", "again", 1, 0)])
    with pytest.raises(ValueError, match="cannot follow"):
        harness.apply_events([RouteMoved("r1.1", "c", "b")])
    answer_position = harness.find_route("r1.1").outcome.position
    assert type(harness.get_record(answer_position + 1).event) is MessageAccepted
