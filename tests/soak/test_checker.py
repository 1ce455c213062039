"""The soak test's checker reports each kind of violation, with no false positives."""

from collections import Counter

import pytest

from teamlog.domain.delivery import rendering
from teamlog.domain.events.messages import MessageAccepted
from tests.soak import checker
from tests.soak.checker import SentMessage
from tests.soak.report import build_rows
from tests.soak.resource_usage import ResourceUsage
from tests.soak.soak import SoakResult

SENT_MESSAGES = [
    SentMessage(sender="s", recipient="a", body="one"),
    SentMessage(sender="s", recipient="a", body="two"),
    SentMessage(sender="t", recipient="a", body="three"),
    SentMessage(sender="s", recipient="b", body="x"),
]
TURN_END_RECORD = {"type": "system", "subtype": "turn_duration"}


def render_prompt(body, sender="operator"):
    return rendering.render_message(MessageAccepted("m", "a", sender, content=body, kind="fyi"))


def create_prompt_record(text):
    return {"promptSource": "typed", "message": {"content": text}}


def create_tool_result(is_error):
    content = [{"type": "tool_result", "content": "{}", "is_error": is_error}]
    return {"type": "user", "message": {"content": content}}


def find_violations(
    received_by_a, received_by_b=("x",), sent_messages=SENT_MESSAGES, uncertain_bodies=()
):
    """Return the checker's violations, without the kinds that did not occur."""
    bodies_by_agent = {"a": received_by_a, "b": received_by_b}
    violations = checker.find_violations(sent_messages, bodies_by_agent, uncertain_bodies)
    return {kind: bodies for kind, bodies in violations.items() if bodies}


def test_messages_of_different_senders_may_be_reordered():
    assert find_violations(["three", "one", "two"]) == {}


@pytest.mark.parametrize(
    ("received_by_a", "received_by_b", "expected"),
    [
        (["one", "three"], ["x"], {"lost": ["two"]}),
        (["one", "two", "one", "three"], ["x"], {"repeated": ["one"]}),
        (["one", "two"], ["x", "three"], {"misdirected": ["three"]}),
        (["two", "three", "one"], ["x"], {"out of order": ["one"]}),
        (["one", "two", "three", "thr"], ["x"], {"garbled": ["thr"]}),
    ],
)
def test_each_kind_of_violation_is_reported(received_by_a, received_by_b, expected):
    assert find_violations(received_by_a, received_by_b) == expected


def test_an_uncertain_message_is_not_lost_but_can_be_repeated():
    assert find_violations(["one", "three"], uncertain_bodies={"two"}) == {}
    violations = find_violations(["one", "two", "two", "three"], uncertain_bodies={"two"})
    assert violations == {"repeated": ["two"]}


def test_a_body_is_extracted_only_from_exactly_one_complete_message():
    concatenated = render_prompt("one") + render_prompt("two")
    truncated = render_prompt("one")[:-3]
    notice = render_prompt("quick has died", sender="coordinator")
    prompts = [render_prompt("one\nmore"), notice, concatenated, truncated]
    transcript = [*map(create_prompt_record, prompts), TURN_END_RECORD]
    assert checker.list_received_bodies(transcript) == ["one\nmore", concatenated, truncated]


def test_an_agents_send_is_acknowledged_only_by_a_successful_tool_result():
    transcript = [
        create_prompt_record(render_prompt("killed")),
        create_prompt_record(render_prompt("refused")),
        create_tool_result(is_error=True),
        TURN_END_RECORD,
        create_prompt_record(render_prompt("stored")),
        create_tool_result(is_error=False),
    ]
    sent_messages = checker.list_forwarded_messages("f", "a", transcript)
    assert find_violations([], [], sent_messages) == {"lost": ["passed stored"]}
    assert find_violations(["passed killed", "passed stored"], [], sent_messages) == {}


def test_queued_messages_and_unanswered_routes_are_reported_as_stuck():
    queued_messages = [
        {"message_id": "m1", "status": "accepted", "waiting_for": "draft"},
        {"message_id": "m2", "status": "uncertain", "waiting_for": "no_evidence"},
    ]
    routes = [
        {"id": "r1", "outcome": None, "waiting_for": "answer"},
        {"id": "r2", "outcome": "done", "waiting_for": None},
    ]
    assert checker.find_pending_work({"queued_messages": queued_messages}, routes) == {
        "stuck messages": ["m1: draft"],
        "stuck routes": ["r1: answer"],
    }


@pytest.mark.parametrize(
    ("lost_bodies", "uncertain_count", "end_usage", "expected_failures"),
    [
        ([], 9, ResourceUsage(51, 20), []),
        (["one"], 0, ResourceUsage(50, 20), ["lost"]),
        ([], 10, ResourceUsage(50, 20), ["uncertain,"]),
        ([], 0, ResourceUsage(53, 20), ["coordinator:"]),
        ([], 0, ResourceUsage(50, 21), ["coordinator:"]),
    ],
)
def test_a_violation_too_many_uncertain_messages_or_a_leak_fails_the_soak_test(
    lost_bodies, uncertain_count, end_usage, expected_failures
):
    result = SoakResult(
        sent_count=10_000,
        kill_counts=Counter(),
        killed_after_store_count=0,
        violations={"lost": lost_bodies},
        uncertain_count=uncertain_count,
        usage={
            "start": {"coordinator": ResourceUsage(memory_mb=30, open_file_count=20)},
            "warm": {"coordinator": ResourceUsage(memory_mb=50, open_file_count=20)},
            "end": {"coordinator": end_usage},
        },
    )
    failures = [row.label.split()[0] for row in build_rows(result) if not row.passed]
    assert failures == expected_failures
