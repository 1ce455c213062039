"""Handlers that send, read and release messages."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from teamlog.domain.chat import outbox
from teamlog.domain.commands.messages import (
    AssignTask,
    ReadMessage,
    ReleaseMessage,
    RequestHuman,
    SendMessage,
)
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages import lifecycle
from teamlog.domain.routes import envelopes, sending
from teamlog.domain.routes.waiting import WaitTarget
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.infra.coordinator import revisions
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.results import add_answers_to_replies, wait_with_progress
from teamlog.infra.log.stream import Stream
from teamlog.projections.views.messages import build_message_fields
from teamlog.projections.views.teams import build_queued_message_view, get_wait_reason

if TYPE_CHECKING:
    from teamlog.projections.replies.messages import (
        DeliveryReply,
        FanOutReply,
        ReadMessageReply,
        ReleaseMessageReply,
        RequestHumanReply,
        SendReply,
        SentMessageFields,
    )

# A wait for delivery ends early for these reasons, because only the operator can resolve them.
_BLOCKING_REASONS = (
    "recipient_dead",
    "recipient_stopped",
    "trust_auto_answer_exhausted",
    "host_not_joined",
)


@register_handler(SendMessage)
async def send_message(context: CommandContext, command: SendMessage) -> SendReply:
    """Store a message for each recipient, and wait for the stage that `command.until` names."""
    await context.authorize_member()
    if command.check is not None and not context.is_retry:
        command = replace(command, check=await revisions.resolve_check(context, command.check))
    if command.base is not None and not context.is_retry:
        command = replace(command, base=await revisions.resolve_base(context, command.base))
    messages = await _store_messages(context, command)

    def list_targets() -> list[WaitTarget]:
        return [
            WaitTarget(route_id=message.route_id, owner=message.recipient) for message in messages
        ]

    def is_delivery_finished() -> bool:
        return not any(_is_delivery_pending(context.team, message) for message in messages)

    if command.until != "stored":
        await wait_with_progress(context, list_targets, is_delivery_finished, command.timeout_s)
    replies = context.runtime.repository.retry_after_rebuild(
        lambda: [_build_delivery_reply(context.history, message, command) for message in messages]
    )
    if command.until == "answered":
        replies = await add_answers_to_replies(context, replies, command.timeout_s)
    if sending.is_fan_out(command.to):
        return _build_fan_out_reply(command, replies)
    return replies[0]


@register_handler(AssignTask)
async def assign_task(context: CommandContext, command: AssignTask) -> SendReply:
    return await send_message(context, envelopes.convert_task_to_message(command))


@register_handler(RequestHuman)
async def request_human(context: CommandContext, command: RequestHuman) -> RequestHumanReply:
    """Send a question to the operator's inbox, and ask the leader to relay it as well."""
    caller = await context.authorize_member()
    command_id = context.request.command_id
    send_command = SendMessage(
        to=OPERATOR, content=command.question, kind="ask", task_id=command.task_id
    )

    def decide_events() -> list[Event]:
        (question,), events = sending.accept_messages(
            context.history, send_command, caller, command_id, context.now
        )
        if events and context.team.lease.owner and caller != LEADER:
            events.append(_create_relay_request(question, caller, command_id))
        return events

    events = await context.execute(decide_events)
    question = next(event for event in events if isinstance(event, MessageAccepted))
    return {
        "ok": True,
        "message_id": question.message_id,
        "route_id": question.route_id,
        "note": "End your turn. The answer will come as mail.",
    }


@register_handler(ReadMessage)
async def read_message(context: CommandContext, command: ReadMessage) -> ReadMessageReply:
    context.writer.commit_staged_events()
    history = context.history
    message = history.find_accepted_message(command.message_id)
    if not message or not _may_read_message(history, message, context.request.worker_id):
        raise ValidationError(
            reason="unknown_message",
            message=f"You have no message with the id {command.message_id[:140]!r}.",
            action="Use the id in the message's last line.",
        )
    end_offset = None if command.limit is None else command.offset + command.limit
    return {
        "ok": True,
        **build_message_fields(message),
        "content": message.content[command.offset : end_offset],
        "length": len(message.content),
        "remarks": history.build_message_view(message.message_id)["remarks"],
    }


@register_handler(ReleaseMessage)
async def release_message(context: CommandContext, command: ReleaseMessage) -> ReleaseMessageReply:
    """Resend or drop a message, or a chat post if `message_id` names one."""
    await context.authorize_leader_or_operator("release a message")

    def decide_events() -> list[Event]:
        if post := context.team.chat.outbox.get(command.message_id):
            return outbox.release_post(post, command.resolution)
        return lifecycle.release_message(context.team, command)

    await context.execute(decide_events)
    status = "canceled" if command.resolution == "drop" else "queued"
    return {"ok": True, "message_id": command.message_id, "status": status}


async def _store_messages(context: CommandContext, command: SendMessage) -> list[MessageAccepted]:
    """Execute `command`, and return its message to each recipient.

    The command's events do not list them all: a route can hold its message back, and an earlier
    command can have stored a message under the same `message_id`.
    """
    messages: list[MessageAccepted] = []

    def decide_events() -> list[Event]:
        nonlocal messages
        messages, events = sending.accept_messages(
            context.history, command, context.caller, context.request.command_id, context.now
        )
        return events

    await context.execute(decide_events)
    if not messages:  # a retry, for which `command.to` might now resolve to other recipients
        messages = sending.find_sent_messages(context.history, command, context.request.command_id)
    return messages


def _create_relay_request(
    question: MessageAccepted, caller: str, command_id: str
) -> MessageAccepted:
    """Return the message that asks the leader to put `question` to the operator."""
    content = (
        f"{caller} asks the person:\n\n{question.content}\n\nPut it to them, and pass on "
        f'their answer with report_result(route="{question.route_id}", summary=…).'
    )
    return MessageAccepted(
        message_id=derive_message_id(f"relay {command_id}"),
        recipient=LEADER,
        sender=COORDINATOR,
        content=content,
        kind="fyi",
    )


def _may_read_message(history: Stream, message: MessageAccepted, worker_id: str | None) -> bool:
    """A worker may read its own messages, and those of a route that it now owns."""
    if worker_id is None or worker_id in (message.recipient, message.sender):
        return True
    route = history.find_route(message.route_id) if message.leg else None
    return route is not None and route.owner == worker_id


def _is_delivery_pending(team: Team, accepted: MessageAccepted) -> bool:
    """Return whether the message is undelivered, and can be delivered without the operator."""
    route = team.ledger.routes.get(accepted.route_id or "")
    if route and route.status == "held":
        return True
    inbox = team.inboxes.get(accepted.recipient)
    message = inbox.find_message(accepted.message_id) if inbox else None
    if not message or message.status in ("delivered", "uncertain", "held"):
        return False
    return get_wait_reason(team, message) not in _BLOCKING_REASONS


def _build_fan_out_reply(command: SendMessage, replies: list[DeliveryReply]) -> FanOutReply:
    """Combine `replies`, one for each recipient. The first failure supplies the error fields."""
    failures = [reply for reply in replies if not reply["ok"]]
    delivered_count = sum(reply["status"] in ("delivered", "answered") for reply in replies)
    if failures:
        stage = "partial"
    elif delivered_count == len(replies):
        stage = "delivered"
    else:
        stage = "queued"
    mode = "broadcast" if command.to in ("*", ["*"]) else "fanout"
    combined_reply: FanOutReply = {
        "ok": not failures,
        "status": f"{mode}_{stage}",
        "to": command.to,
        "targets": [reply["to"] for reply in replies],
        "deliveries": replies,
        "delivered_count": delivered_count,
        "failed_count": len(failures),
    }
    if not failures:
        return combined_reply
    failure = failures[0]
    return {
        **combined_reply,
        "reason": failure["reason"],
        "error": failure["error"],
        "action": failure["action"],
    }


def _build_delivery_reply(
    history: Stream, accepted: MessageAccepted, command: SendMessage
) -> DeliveryReply:
    """Return the reply for one recipient, with the message's current delivery status."""
    recipient = accepted.recipient
    message_id = accepted.message_id
    sent_fields: SentMessageFields = {
        "ok": True,
        "message_id": message_id,
        "route_id": accepted.route_id,
        "leg": accepted.leg,
        "priority": accepted.priority,
        "note": _get_sender_note(accepted, command),
        "sender": accepted.sender,
        "to": recipient,
        "target": recipient,
        "agent_id": recipient,
        "verification": None,
        "stage": None,
        "reason": None,
        "channel": None,
    }
    message = (
        None if recipient == OPERATOR else history.team.inboxes[recipient].find_message(message_id)
    )
    if message and message.status != "delivered":
        view = build_queued_message_view(history.team, message)
        status = "uncertain" if message.status == "uncertain" else "queued"
        reply: DeliveryReply = {
            **sent_fields,
            "status": status,
            "message_status": message.status,
            "waiting_for": view["waiting_for"],
            "detail": view["detail"],
            "action": view["action"],
        }
        if command.until != "stored" or status == "uncertain":
            error = f"{message_id} is stored, but not known to be delivered: {view['detail']}."
            reply |= {"ok": False, "reason": view["waiting_for"], "error": error}
        return reply
    if not history.find_accepted_message(message_id):
        return _build_unsent_reply(history, sent_fields, command)
    return _build_settled_reply(history, sent_fields)


def _get_sender_note(accepted: MessageAccepted, command: SendMessage) -> str | None:
    """Return a note if the message has an effect that its sender may not expect."""
    if command.re is not None and accepted.leg == 1:
        return f"{command.re} was settled, so this is a new task."
    if command.priority == "urgent" and accepted.priority != "urgent":
        return f"It waits its turn: {accepted.recipient} is not at work on a task of yours."
    if command.return_ == "transfer":
        return "It is no longer yours: end your turn."
    return None


def _build_settled_reply(history: Stream, sent_fields: SentMessageFields) -> DeliveryReply:
    """Return the reply for a message that was delivered, has failed or was canceled."""
    message_id = sent_fields["message_id"]
    view = history.build_message_view(message_id)
    status = view["status"]
    reply: DeliveryReply = {
        **sent_fields,
        "status": status,
        "message_status": status,
        "evidence": view["evidence"],
        "verification": view["evidence"],
    }
    if status in ("failed", "canceled"):
        reply |= {
            "ok": False,
            "reason": view["reason"] or status,
            "error": f"{message_id} ended as {status}.",
            "action": "Send it under a new id.",
        }
    return reply


def _build_unsent_reply(
    history: Stream, sent_fields: SentMessageFields, command: SendMessage
) -> DeliveryReply:
    """Return the reply for a message whose route is held, or was canceled while held."""
    route = history.find_route(sent_fields["route_id"])
    assert route
    if route.outcome:
        status = "canceled"
        detail = "it was never sent"
    else:
        status = "held"
        detail = f"it waits for {', '.join(route.pending_prerequisite_ids)}"
    reply: DeliveryReply = {
        **sent_fields,
        "status": status,
        "waiting_for": "prerequisites",
        "detail": detail,
        "action": "teamlog routes",
    }
    if status == "canceled" or command.until != "stored":
        reply |= {"ok": False, "reason": status, "error": f"{route.id} is {status}: {detail}."}
    return reply
