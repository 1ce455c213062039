"""Formats sent messages, answers and inboxes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.terminal import (
    colorize_status,
    escape_control_characters,
    format_detail_and_action,
    format_local_time,
    indent_lines,
    join_nonempty,
    print_note,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.messages import DeliveryReply, InboxReply, SendReply
    from teamlog.projections.views.messages import MessageView
    from teamlog.projections.views.teams import QueuedMessageView
    from teamlog.projections.views.waiting import AnswerView

# The `waiting_for` codes whose action is only to check the status again. They are not derived from
# `domain.messages.reasons`, because importing it would slow down `teamlog send`.
_REASONS_WITHOUT_ACTION = frozenset(
    {
        "in_progress",
        "recipient_busy",
        "background_work",
        "rate_limited",
        "recipient_starting",
        "recipient_sleeping",
        "verifying",
        "updating_worktree",
        "handing_off",
        "recipient_removed",
        "expired",
        "canceled",
    }
)


def format_wait_reason(message: QueuedMessageView | DeliveryReply) -> str:
    """Return why `message` is undelivered, followed by the action that unblocks it, if any."""
    if message["waiting_for"] in _REASONS_WITHOUT_ACTION:
        return message["detail"]
    return format_detail_and_action(message["detail"], message["action"])


def print_sent_messages(reply: SendReply) -> None:
    """Print the reply to `send`: the answer or the delivery status for each recipient."""
    messages = reply["deliveries"] if "deliveries" in reply else [reply]
    for message in messages:
        if message["note"]:
            print_note(message["note"])
        if "outcome" in message:
            print_answer(
                route_id=message["route_id"],
                owner=message["to"],
                outcome=message["outcome"],
                body_only=message is reply,
            )
        else:
            _print_delivery_status(message)


def _print_delivery_status(message: DeliveryReply) -> None:
    recipient = join_nonempty(" as ", [message["to"], message["route_id"]])
    line = f"{colorize_status(message['status'])} {message['message_id']} → {recipient}"
    if message.get("evidence"):
        line += f" (evidence: {message['evidence']})"
    elif message["ok"] and message.get("waiting_for", "in_progress") != "in_progress":
        line += f" ({format_wait_reason(message)})"
    click.echo(line)


def print_answer(
    route_id: str | None, owner: str, outcome: AnswerView, body_only: bool = False
) -> None:
    """Print a route's outcome. With `body_only`, stdout gets only the body, for use in scripts."""
    heading = click.style(join_nonempty(" from ", [route_id, owner]), bold=True)
    click.echo(f"{heading}: {colorize_status(outcome['status'])}", err=body_only)
    body = escape_control_characters(outcome.get("body") or "")
    click.echo(body if body_only else indent_lines(body))
    if "changes" in outcome:
        click.echo(escape_control_characters(outcome["changes"]["summary"]), err=body_only)
    if "check" in outcome and outcome["check"]["passed"]:
        click.echo(escape_control_characters(outcome["check"]["summary"]), err=body_only)
    if outcome["status"] == "need" and outcome.get("action"):
        click.echo(f"{click.style('next:', bold=True)}  {outcome['action']}", err=True)


def print_inbox(reply: InboxReply) -> None:
    for message in reply["messages"]:
        _print_inbox_message(message)
    if not reply["messages"]:
        click.echo(f"No mail for {reply['agent_id']}.")
    if reply["more"]:
        print_note("Older messages are left out; raise --limit to see them.")


def _print_inbox_message(message: MessageView) -> None:
    local_time = format_local_time(message["created_at"])
    heading = f"{message['message_id']} from {message['sender']}, {local_time}"
    status = colorize_status(message["status"])
    if explanation := message["evidence"] or message["reason"]:
        status += f" ({explanation})"
    click.echo(f"{click.style(heading, bold=True)}: {status}")
    click.echo(indent_lines(escape_control_characters(message["content"]).rstrip()))
    if message["recipient"] == "leader":
        for remark in message["remarks"]:
            click.echo(f"  [teamlog: {escape_control_characters(remark)}]")
    if message["recipient"] == "operator" and message["kind"] == "ask":
        click.echo(f'  To answer: teamlog answer {message["route_id"]} "…"')
