"""The reducers of chat accounts, allowed addresses, and the outbox of posts and alerts."""

from teamlog.domain.approvals import requests
from teamlog.domain.chat import alerts
from teamlog.domain.events.agents import AgentDied
from teamlog.domain.events.approvals import ApprovalRequested
from teamlog.domain.events.base import Event
from teamlog.domain.events.chat import (
    ChatAllowed,
    ChatConnected,
    ChatConnectionChanged,
    ChatDisconnected,
    ChatEvent,
    ChatInputReceived,
    ChatReplied,
    ChatRevoked,
    PairingOffered,
    PostChunked,
    PostEvent,
    PostReleased,
    PostSendFailed,
    PostSendStarted,
    PostSent,
)
from teamlog.domain.events.jobs import NodeEnded
from teamlog.domain.events.merges import BatchBlocked
from teamlog.domain.events.messages import MessageAccepted, MessageHeld
from teamlog.domain.events.routes import RouteAnswered, RouteStalled
from teamlog.domain.events.tasks import ObstacleReported
from teamlog.domain.events.usage import BudgetReached
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.chat import Account, Chat, Post, get_address_service
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer

_MAX_POSTS_WITH_ALERTS = 1000  # alerts that keep failing must not grow the state without bound


@register_reducer(ChatEvent)
def _apply_chat_event(team: Team, event: ChatEvent, position: int, timestamp: str) -> None:
    chat = team.chat
    chat.changed_position = position
    match event:
        case ChatReplied():
            enqueue_post(chat, post_id=event.post_id, address=event.chat, position=position)
        case PostEvent():
            _apply_post_event(chat, chat.outbox[event.post_id], event, position)
        case ChatConnected():
            chat.accounts[event.service] = Account(
                bot_id=event.bot_id, connected_position=position, host=event.host
            )
        case ChatDisconnected():
            del chat.accounts[event.service]
            allowed = [
                address
                for address in chat.allowed_addresses
                if get_address_service(address) != event.service
            ]
            _restrict_addresses(chat, allowed)
        case ChatConnectionChanged():
            chat.accounts[event.service].error = event.fault
        case PairingOffered():
            chat.pairing = event
        case ChatAllowed():
            if event.address not in chat.allowed_addresses:
                chat.allowed_addresses = [*chat.allowed_addresses, event.address]
            if event.paired:
                chat.pairing = None
            chat.default_chat = chat.default_chat or event.address
        case ChatRevoked():
            allowed = [address for address in chat.allowed_addresses if address != event.address]
            _restrict_addresses(chat, allowed)
        case ChatInputReceived() if event.chat in chat.allowed_addresses:
            chat.default_chat = event.chat
        case ChatInputReceived():
            chat.user_by_chat[event.chat] = event.user


def _restrict_addresses(chat: Chat, allowed: list[str]) -> None:
    """Allow only the addresses in `allowed`, and discard the state that depends on any other."""
    chat.allowed_addresses = allowed
    chat.user_by_chat = {
        address: user for address, user in chat.user_by_chat.items() if user in allowed
    }
    if chat.default_chat not in allowed:
        chat.default_chat = next(iter(allowed), None)
    chat.outbox = {
        post_id: post for post_id, post in chat.outbox.items() if chat.can_post_to(post.chat)
    }


def _apply_post_event(chat: Chat, post: Post, event: PostEvent, position: int) -> None:
    match event:
        case PostChunked():
            post.chunked_position = position
            post.chunk_count = len(event.chunks)
        case PostSendStarted() if post.status == "waiting" and post.sent_count == event.chunk:
            post.status = "sending"
            post.attempt_count += 1
        case PostSendFailed() if post.status == "sending":
            post.status = event.status
            post.cause = event.cause
        case PostReleased(resolution="drop"):
            post.sent_count = post.chunk_count
        case PostReleased(resolution="resend"):
            _reset_send_state(post)
        case PostSent() | PostReleased():
            post.sent_count += 1
            _reset_send_state(post)
        case _:
            raise ValueError(f"{event.wire_name} cannot follow {post.status}")
    if post.sent_count >= post.chunk_count:
        del chat.outbox[post.id]


def _reset_send_state(post: Post) -> None:
    post.status = "waiting"
    post.attempt_count = 0
    post.cause = None


def enqueue_post(chat: Chat, post_id: str, address: str | None, position: int) -> None:
    """Add a post of the event at `position` to the outbox, if `address` may be posted to."""
    if address and chat.can_post_to(address):
        chat.outbox[post_id] = Post(id=post_id, chat=address, source_position=position)
        chat.changed_position = position


def enqueue_operator_message(team: Team, message: MessageAccepted, position: int) -> None:
    """Post a message to the operator in a chat, if it has one.

    An answer goes to the chat in which it was requested. A question, or the answer of a scheduled
    run, goes to the default chat.
    """
    address = message.chat
    route = team.ledger.routes.get(message.route_id or "")
    if not address and route and (route.awaits_operator or route.schedule_id):
        address = team.chat.default_chat
    enqueue_post(team.chat, post_id=message.message_id, address=address, position=position)
    if route and route.awaits_operator:
        _enqueue_alert(team, position)


@register_reducer(
    AgentDied,
    ApprovalRequested,
    BatchBlocked,
    BudgetReached,
    MessageHeld,
    NodeEnded,
    ObstacleReported,
    RouteAnswered,
    RouteStalled,
)
def _apply_alert_cause(team: Team, event: Event, position: int, timestamp: str) -> None:
    if alerts.list_addresses(team.settings) and _needs_operator(team, event):
        _enqueue_alert(team, position)


def _needs_operator(team: Team, event: Event) -> bool:
    match event:
        case AgentDied():
            return event.agent_id != LEADER  # the operator closes the leader's CLI
        case NodeEnded():
            return event.status == "review" and team.work.jobs[event.job_id].owner == OPERATOR
        case ObstacleReported():  # a permission request has an alert of its own
            return bool(event.notice_id) and not requests.list_agent_approvals(team, event.agent_id)
        case RouteAnswered():
            route = team.ledger.routes.get(event.route_id)
            if not route or event.status == "canceled":
                return False
            return route.kind == "plan" or (route.kind == "merge" and event.status != "done")
    return True


def _enqueue_alert(team: Team, position: int) -> None:
    for index, address in enumerate(alerts.list_addresses(team.settings)):
        if len(team.chat.outbox) < _MAX_POSTS_WITH_ALERTS:
            post_id = f"alert-{position}-{index + 1}"
            enqueue_post(team.chat, post_id=post_id, address=address, position=position)
