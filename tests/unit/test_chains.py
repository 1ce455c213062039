"""A causal chain of messages between workers is held at `max_message_chain`."""

from teamlog.domain.commands.messages import ReleaseMessage
from teamlog.domain.delivery import evidence
from teamlog.domain.events.agents import AgentRemoved
from teamlog.domain.events.messages import MessageFailed, MessageHeld, MessagePasteStarted
from teamlog.domain.messages import chains, lifecycle

MAX_MESSAGE_CHAIN = 50


def exchange_messages(harness, message_count):
    """Send `message_count` messages between a and b. Return the last, still undelivered."""
    sender = "a"
    recipient = "b"
    for _ in range(message_count - 1):
        harness.send_message(sender, recipient, kind="fyi")
        harness.run_turn(recipient, "")
        sender, recipient = recipient, sender
    return harness.send_message(sender, recipient, kind="fyi")


def test_the_message_at_the_limit_is_delivered(harness):
    message = exchange_messages(harness, MAX_MESSAGE_CHAIN)
    assert MessagePasteStarted in map(type, harness.observe_pane(message.recipient))


def test_the_message_past_the_limit_is_held_and_the_operator_is_notified_once(harness):
    message = exchange_messages(harness, MAX_MESSAGE_CHAIN + 1)
    held_event, notice = harness.observe_pane(message.recipient)
    assert held_event == MessageHeld(message.message_id, message.recipient, "message_chain")
    assert notice.recipient == "operator"
    assert f"release {message.message_id}" in notice.content
    assert harness.observe_pane(message.recipient) == []


def test_a_held_message_does_not_block_other_messages(harness):
    message = exchange_messages(harness, MAX_MESSAGE_CHAIN + 1)
    harness.observe_pane(message.recipient)
    task = harness.send_message("operator", message.recipient)
    assert harness.start_turn(message.recipient) == [task]


def test_a_released_message_starts_a_new_chain(harness):
    message = exchange_messages(harness, MAX_MESSAGE_CHAIN + 1)
    harness.observe_pane(message.recipient)
    harness.apply_events(
        lifecycle.release_message(harness.team, ReleaseMessage(message.message_id, "resend"))
    )
    assert harness.run_turn(message.recipient, "") == [message]
    reply = harness.send_message(message.recipient, message.sender, kind="fyi")
    assert MessagePasteStarted in map(type, harness.observe_pane(reply.recipient))


def test_a_held_message_fails_when_its_recipient_is_removed(harness):
    message = exchange_messages(harness, MAX_MESSAGE_CHAIN + 1)
    harness.observe_pane(message.recipient)
    harness.apply_events([AgentRemoved(message.recipient)])
    agent = harness.team.agents[message.recipient]
    harness.apply_events(evidence.defer_or_fail_messages(harness.team, agent))
    assert harness.list_events(MessageFailed)[0].message_id == message.message_id


def test_hundreds_of_delegated_tasks_from_the_operator_are_not_held(harness):
    for _ in range(4 * MAX_MESSAGE_CHAIN):
        harness.start_task("operator", "a")
        harness.send_message("a", "b")
        harness.end_turn("a", "Delegated.")
        events = harness.apply_events(
            chains.hold_long_chains(harness.team, harness.team.agents["b"])
        )
        assert events == []
        harness.run_turn("b", "RESULT: finished")
        harness.run_turn("a", "RESULT: finished")
    assert harness.get_route_status(f"r{4 * MAX_MESSAGE_CHAIN}") == "done"
