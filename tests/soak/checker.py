"""Compares the messages that were sent with those in the agents' transcripts."""

from collections import Counter
from typing import NamedTuple

from tests.environment import parse_message_id

FORWARD_REQUEST_PREFIX = "pass on"
FORWARDED_PREFIX = "passed"


class SentMessage(NamedTuple):
    sender: str
    recipient: str
    body: str  # unique within a run
    is_acknowledged: bool = True  # if false, the send failed or got no reply, but may still arrive


def extract_body(prompt):
    """Return the message body in `prompt`, or None if teamlog itself sent the message.

    A prompt that is not exactly one complete message is returned unchanged.
    """
    if parse_message_id(prompt) == prompt:
        return prompt
    header, _, body = prompt.partition("\n\n[team")[0].partition("\n\n")
    if header.endswith(" from coordinator:") or body.startswith("You still owe an answer"):
        return None
    return body


def list_received_bodies(transcript):
    prompts = (record["message"]["content"] for record in transcript if "promptSource" in record)
    return [body for body in map(extract_body, prompts) if body is not None]


def list_forwarded_messages(sender, recipient, transcript):
    """Return the messages that the agent `sender` sent by tool call, one for each prompt.

    Only a successful tool result acknowledges a message.
    """
    messages = []
    body = None
    for record in transcript:
        if "promptSource" in record:
            body = extract_body(record["message"]["content"])
            if body:
                forwarded_body = f"{FORWARDED_PREFIX} {body}"
                messages.append(
                    SentMessage(sender, recipient, forwarded_body, is_acknowledged=False)
                )
        elif body and is_successful_tool_result(record):
            messages[-1] = messages[-1]._replace(is_acknowledged=True)
    return messages


def is_successful_tool_result(record):
    match record:
        case {"message": {"content": [{"type": "tool_result", "is_error": False}]}}:
            return True
    return False


def find_violations(sent_messages, bodies_by_agent, uncertain_bodies=()):
    """Return the bodies that violate a delivery guarantee, by kind of violation.

    `sent_messages` is in each sender's order. `bodies_by_agent` has the bodies that each agent
    received, in order. `uncertain_bodies` were reported as uncertain to their senders, and so do
    not count as lost.
    """
    index_by_body = {message.body: index for index, message in enumerate(sent_messages)}
    received_counts = Counter(body for bodies in bodies_by_agent.values() for body in bodies)
    expected_bodies = [
        message.body
        for message in sent_messages
        if message.is_acknowledged and message.body not in uncertain_bodies
    ]
    violations = {
        "lost": [body for body in expected_bodies if not received_counts[body]],
        "repeated": [body for body, count in received_counts.items() if count > 1],
        "misdirected": [],
        "out of order": [],
        "garbled": [body for body in received_counts if body not in index_by_body],
    }
    for agent, bodies in bodies_by_agent.items():
        last_index_by_sender = {}
        for body in dict.fromkeys(bodies):  # only the first occurrence of a repeated body
            if body not in index_by_body:
                continue
            index = index_by_body[body]
            message = sent_messages[index]
            if message.recipient != agent:
                violations["misdirected"].append(body)
            elif index < last_index_by_sender.get(message.sender, 0):
                violations["out of order"].append(body)
            else:
                last_index_by_sender[message.sender] = index
    return violations


def find_pending_work(status, routes):
    """Return the queued messages and the open routes. Once sending has ended, they are stuck."""
    return {
        "stuck messages": [
            f"{message['message_id']}: {message['waiting_for']}"
            for message in status["queued_messages"]
            if message["status"] != "uncertain"
        ],
        "stuck routes": [
            f"{route['id']}: {route['waiting_for']}" for route in routes if not route["outcome"]
        ],
    }
