"""Accepting a `SendMessage` command: validation, recipients and deduplication."""

from datetime import datetime

from teamlog.domain import limits, names
from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.errors import AuthorizationError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import check_id, derive_message_id
from teamlog.domain.routes.dispatch import MessageDispatcher
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.teams import Team


def accept_messages(
    history: TeamHistory, command: SendMessage, sender: str, command_id: str, now: datetime
) -> tuple[list[MessageAccepted], list[Event]]:
    """Return one message for each recipient, and the events for those that are not yet stored.

    Raise `TeamlogError` if the message is rejected for any recipient.
    """
    _validate_command(command)
    dispatcher = MessageDispatcher(history, command, sender, now, is_fan_out=is_fan_out(command.to))
    messages: list[MessageAccepted] = []
    events: list[Event] = []
    for recipient in _resolve_recipients(history.team, command.to, sender):
        message_id = _get_message_id(command, command_id, recipient)
        message = history.find_sent_message(message_id)
        if message:
            _require_same_message(command, sender=sender, recipient=recipient, stored=message)
        else:
            check_inbox_capacity(recipient, _count_backlog(history.team, command, recipient))
            message, new_events = dispatcher.dispatch_message(recipient, message_id)
            events.extend(new_events)
        messages.append(message)
    return messages, events


def find_sent_messages(
    history: TeamHistory, command: SendMessage, command_id: str
) -> list[MessageAccepted]:
    """Return the messages that `command` stored when it ran under `command_id`."""
    recipients = (*history.team.agents, LEADER, OPERATOR)
    message_ids = dict.fromkeys(
        _get_message_id(command, command_id, recipient) for recipient in recipients
    )
    return [message for message in map(history.find_sent_message, message_ids) if message]


def _get_message_id(command: SendMessage, command_id: str, recipient: str) -> str:
    if command.message_id is not None and not is_fan_out(command.to):
        return command.message_id
    return derive_message_id(f"{command.message_id or command_id} {recipient}")


def validate_future_task(
    history: TeamHistory, command: SendMessage, sender: str, now: datetime
) -> None:
    """Raise the `TeamlogError` that `command` would raise once its recipient has been spawned."""
    _validate_command(command)
    if sender in history.team.agents and not history.team.config.worker_to_worker:
        raise _create_peer_messages_error()
    dispatcher = MessageDispatcher(history, command, sender, now, is_fan_out=False)
    dispatcher.dispatch_message(recipient=str(command.to), message_id="rehearsal")


def _validate_command(command: SendMessage) -> None:
    if not command.content.strip():
        raise ValidationError(
            reason="empty_message",
            message="The message has no text.",
            action="Send it again with some text.",
        )
    limits.check_body_size(len(command.content.encode()))
    check_id(command.message_id)
    check_id(command.task_id)


def _create_peer_messages_error() -> AuthorizationError:
    return AuthorizationError(
        reason="peer_messages_off",
        message="TEAM.md sets worker_to_worker to false.",
        action="Send it to the leader or the operator.",
    )


def is_fan_out(recipients: str | list[str]) -> bool:
    """Return whether the `to` field of a command is `*` or has several names."""
    return recipients == "*" or len(_split_recipients(recipients)) > 1


def _split_recipients(recipients: str | list[str]) -> list[str]:
    return recipients.split(",") if isinstance(recipients, str) else recipients


def _resolve_recipients(
    team: Team, requested_recipients: str | list[str], sender: str
) -> list[str]:
    """Return the distinct canonical names of the recipients, with `*` expanded."""
    may_message_workers = team.config.worker_to_worker or sender not in team.agents
    requested_names = _split_recipients(requested_recipients)
    if requested_names == ["*"]:
        recipients = [
            agent.id
            for agent in team.list_members()
            if agent.id != sender and not agent.spawn.reserved_by
        ]
        if team.lease.owner and sender in team.agents:
            recipients.append(LEADER)
    else:
        recipients = [
            names.resolve_name(team, name, extra_names=(LEADER, OPERATOR))
            for name in requested_names
        ]
    if not recipients:
        raise ValidationError(
            reason="no_recipient",
            message="The message has no recipient.",
            action="Name a recipient.",
        )
    if sender in recipients:
        raise ValidationError(
            reason="send_to_self",
            message=f"{sender} cannot message itself.",
            action="Name someone else.",
        )
    if not may_message_workers and any(name in team.agents for name in recipients):
        raise _create_peer_messages_error()
    return list(dict.fromkeys(recipients))


def _require_same_message(
    command: SendMessage, sender: str, recipient: str, stored: MessageAccepted
) -> None:
    """Raise `ValidationError` unless `command` repeats the `stored` message that has its id."""
    inherits_task_id = command.task_id is None and stored.leg > 1  # a follow-up has its route's
    is_same = (
        sender == stored.sender
        and recipient == stored.recipient
        and command.content == stored.content
        and (not command.kind or command.kind == stored.kind)
        and (command.task_id == stored.task_id or inherits_task_id)
    )
    if not is_same:
        raise ValidationError(
            reason="duplicate",
            message=f"The id {stored.message_id} belongs to a different message.",
            action="Choose another message id.",
        )


def _count_backlog(team: Team, command: SendMessage, recipient: str) -> int:
    if recipient == OPERATOR and command.kind != "ask":
        return 0
    if command.after or recipient == OPERATOR:  # such a message enters no queue, so count routes
        return len(team.ledger.assigned.get(recipient, ()))
    return len(team.inboxes[recipient].waiting)


def check_inbox_capacity(recipient: str, waiting_count: int) -> None:
    """Raise `ValidationError` if `waiting_count` has reached the limit of waiting messages."""
    limit = limits.MAX_WAITING_MESSAGES
    if waiting_count >= limit:
        raise ValidationError(
            reason="inbox_full",
            message=f"{recipient} has {limit:,} messages waiting, which is the limit.",
            action=f"teamlog status {recipient}",
        )
