"""Notifications that teamlog sends to agents on its own initiative.

A delivery problem is reported to the sender in an ordinary message. A change in the team is
reported in a notice, which starts no turn: it is attached to each reader's next message.
"""

from collections.abc import Iterable

from teamlog.domain.events.agents import NoticePosted
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages.reasons import explain_reason
from teamlog.domain.state.agents import COORDINATOR, OPERATOR
from teamlog.domain.state.messages import Message
from teamlog.domain.state.teams import Team

_MAX_LISTED_IDS = 5


def notify_teammates(team: Team, text: str, *excluded_ids: str | None) -> list[Event]:
    """Post the notice `text` to all workers and the leader, other than `excluded_ids`."""
    agents = team.list_members()
    if team.lease.owner:
        agents = [*agents, team.leader]
    readers = [agent.id for agent in agents if agent.id not in excluded_ids]
    if not readers:
        return []
    return [NoticePosted(readers=readers, text=text)]


def notify_senders(
    team: Team, messages: Iterable[Message], status_text: str, reason: str, detail: str = ""
) -> list[Event]:
    """Return one notification for each sender of `messages`, which all have the same recipient.

    `status_text` is a phrase such as "has failed", and `reason` is a key of `REASONS`.
    """
    messages_by_destination: dict[tuple[str, str | None], list[Message]] = {}
    for message in messages:
        is_automatic = message.kind in ("receipt", "nudge")  # no agent chose to send these
        sender = OPERATOR if is_automatic else message.sender
        if sender == COORDINATOR:  # notifications about notifications would recurse
            continue
        route = team.ledger.routes.get(message.route_id or "") if sender == OPERATOR else None
        chat = route.chat if route else None
        messages_by_destination.setdefault((sender, chat), []).append(message)
    return [
        _create_notification(
            team,
            sender=sender,
            chat=chat,
            messages=sent_messages,
            status_text=status_text,
            reason=reason,
            detail=detail,
        )
        for (sender, chat), sent_messages in messages_by_destination.items()
    ]


def _create_notification(
    team: Team,
    sender: str,
    chat: str | None,
    messages: list[Message],
    status_text: str,
    reason: str,
    detail: str,
) -> MessageAccepted:
    first_message = messages[0]
    id_listing = ", ".join(message.id for message in messages[:_MAX_LISTED_IDS])
    if len(messages) > _MAX_LISTED_IDS:
        id_listing += f" and {len(messages) - _MAX_LISTED_IDS} more"
    cause, action = explain_reason(
        team, reason=reason, agent_id=first_message.recipient, message_id=first_message.id
    )
    if detail:
        cause = f"{cause}: {detail}"
    is_sender_removed = sender in team.agents and team.agents[sender].removed
    return MessageAccepted(
        message_id=derive_message_id(f"notice {team.version} {first_message.id}"),
        recipient=OPERATOR if is_sender_removed else sender,
        sender=COORDINATOR,
        content=f"Your mail to {first_message.recipient} ({id_listing}) {status_text}: "
        f"{cause} [{reason}]. Next step for a person: {action}",
        kind="fyi",
        chat=chat,
    )
