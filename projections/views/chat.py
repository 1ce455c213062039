"""Views of a team's chat accounts, allowed addresses and outbox."""

from typing import TypedDict

from teamlog.domain.chat.outbox import STALLED_STATUSES
from teamlog.domain.state.chat import Post
from teamlog.domain.state.teams import Team


class PostView(TypedDict):
    id: str
    chat: str
    status: str
    detail: str | None
    action: str | None


class BotView(TypedDict):
    bot_id: str
    fault: str | None


class ChatStatusView(TypedDict):
    running: bool
    services: dict[str, BotView]
    allowed: list[str]
    home: str | None
    outbox: list[PostView]


def build_post_view(post: Post) -> PostView:
    detail = post.cause
    if detail and post.chunk_count > 1:
        detail = f"part {post.sent_count + 1} of {post.chunk_count}: {detail}"
    action = None
    if post.status in STALLED_STATUSES:
        action = f"teamlog release {post.id} --resend (or --drop)"
    return {
        "id": post.id,
        "chat": post.chat,
        "status": post.status,
        "detail": detail,
        "action": action,
    }


def build_chat_status_view(team: Team) -> ChatStatusView:
    chat = team.chat
    return {
        "running": team.running,
        "services": {
            service: {"bot_id": account.bot_id, "fault": account.error}
            for service, account in chat.accounts.items()
        },
        "allowed": chat.allowed_addresses,
        "home": chat.default_chat,
        "outbox": [build_post_view(post) for post in chat.outbox.values()],
    }
