"""Decisions on outbound chat posts.

Each post is frozen into chunks, which are sent in order, each at most once.

    waiting ─▶ sending ─▶ (the next chunk, or done)
       ▲          ├─ rejected ─▶ waiting; or failed, if the rejection is permanent
       │          └─ no response, or a crash ─▶ uncertain
       └── the operator releases a post that is failed or uncertain

A post that needs the operator blocks only its own later chunks.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

from teamlog.domain.chat import chunks
from teamlog.domain.errors import StateError
from teamlog.domain.events.approvals import ApprovalRequested
from teamlog.domain.events.base import Event
from teamlog.domain.events.chat import (
    ChatReplied,
    PostChunked,
    PostReleased,
    PostSendFailed,
    PostSendStarted,
)
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteMarked, RouteReport
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.chat import Post
from teamlog.domain.state.teams import Team
from teamlog.domain.text import strip_markers

SYSTEM_HEADING = "[teamlog]"  # no agent's name has brackets
# The statuses from which only the operator releases a post.
STALLED_STATUSES = (
    "failed",
    "uncertain",
)

_MAX_CHUNK_BYTES = 3800
_MAX_CHUNKS = 20
_MAX_SEND_ATTEMPTS = 20
_MAX_HEADING_BYTES = 400
_MAX_CHUNK_COUNTER_BYTES = 20  # the part of a heading that is reserved for " (2/3)"
_MAX_CAUSE_CHARACTERS = 200
_HEADING_SUFFIX_BY_STATUS = {"done": "", "need": " needs an answer"}

_Chunk = str | dict[str, Any]  # a text, or the fields of a card


def create_reply(team: Team, chat: str, text: str, reply_to_id: str | None = None) -> ChatReplied:
    """Return a post from teamlog itself. `reply_to_id` is the id of an inbound message."""
    post_id = derive_message_id(f"post {team.version}")
    return ChatReplied(post_id=post_id, chat=chat, text=text, answers=reply_to_id)


def get_card_id(history: TeamHistory, approval_id: str) -> str:
    """Return the id of the card for `approval_id`, or "" if there is no such request.

    The id includes the event's hash, so that a card from another log allows nothing in this one.
    """
    position = history.find_approval_position(approval_id)
    if not position:
        return ""
    return f"{approval_id}-{history.get_record(position).hash[:16]}"


def begin_send(history: TeamHistory, post: Post, max_card_characters: int) -> Iterator[Event]:
    """Yield the events that must be stored before the next chunk of `post` is sent."""
    source_event = history.get_record(post.source_position).event
    if not post.chunked_position:
        if is_stale(history, source_event):
            yield PostReleased(post_id=post.id, resolution="drop")
            return
        yield PostChunked(
            post_id=post.id,
            chunks=_build_chunks(history, source_event, max_card_characters),
            answers=_find_reply_target_id(history, source_event),
        )
    yield PostSendStarted(post_id=post.id, chunk=post.sent_count)


def is_stale(history: TeamHistory, source_event: Event) -> bool:
    """Return whether `source_event` is a question that has since been answered elsewhere."""
    if isinstance(source_event, ApprovalRequested):
        return source_event.approval_id not in history.team.approvals
    if not isinstance(source_event, MessageAccepted):
        return False
    route = history.find_route(source_event.route_id)
    if not route:
        return False
    report = None
    if source_event.told_at:
        report = history.get_event(source_event.told_at, RouteReport)
    is_question = source_event.kind == "ask" or isinstance(report, RouteMarked)
    return is_question and not route.awaits_operator


def _find_reply_target_id(history: TeamHistory, source_event: Event) -> str | None:
    """Return the id of the message to which the post of `source_event` replies."""
    if isinstance(source_event, MessageAccepted):
        route = history.find_route(source_event.route_id)
        return route.request_id if route else None
    if isinstance(source_event, ChatReplied):
        return source_event.answers
    return None


def _build_chunks(
    history: TeamHistory, source_event: Event, max_card_characters: int
) -> list[_Chunk]:
    if isinstance(source_event, ApprovalRequested):
        return _build_approval_chunks(history, source_event, max_card_characters)
    if isinstance(source_event, ChatReplied):
        return _build_text_chunks(
            heading=SYSTEM_HEADING, text=source_event.text, full_text_command="teamlog status"
        )
    assert isinstance(source_event, MessageAccepted)
    return _build_message_chunks(history, source_event)


def _build_approval_chunks(
    history: TeamHistory, request: ApprovalRequested, max_card_characters: int
) -> list[_Chunk]:
    """Return a card, preceded by text chunks if the request's detail does not fit in the card."""
    title = f"{request.approval_id}: {request.agent_id} asks to use {request.tool}"
    card = {
        "id": get_card_id(history, request.approval_id),
        "title": title,
        "detail": request.detail,
    }
    if len(request.detail) <= max_card_characters:
        return [card]
    text_chunks = _build_text_chunks(
        heading=f"{SYSTEM_HEADING} {title}",
        text=request.detail,
        full_text_command="teamlog approvals",
    )
    card["detail"] = f"The whole of {request.approval_id} is shown above."
    return [*text_chunks, card]


def _build_message_chunks(history: TeamHistory, message: MessageAccepted) -> list[_Chunk]:
    text = message.content
    if message.told_at:
        report = history.get_event(message.told_at, RouteReport)
        suffix = _HEADING_SUFFIX_BY_STATUS.get(report.status, f" ended as {report.status}")
        heading = f"{report.owner} · {report.route_id}{suffix}"
        text = strip_markers(report.body)
    elif message.kind == "ask":
        heading = f"{message.sender} · {message.route_id} asks"
    elif message.sender == COORDINATOR:
        heading = SYSTEM_HEADING
    else:
        heading = message.sender
    return _build_text_chunks(
        heading=heading,
        text=text,
        full_text_command=f"teamlog inbox operator --message {message.message_id}",
    )


def _build_text_chunks(heading: str, text: str, full_text_command: str) -> list[_Chunk]:
    """Split `text` into chunks that begin with `heading`, which also addresses a quoting reply.

    After `_MAX_CHUNKS` chunks, a last one refers to `full_text_command`.
    """
    bounded_text = text[: _MAX_CHUNK_BYTES * _MAX_CHUNKS * 2]
    max_body_bytes = _MAX_CHUNK_BYTES - _MAX_HEADING_BYTES
    bodies = list(islice(chunks.split_text(bounded_text, max_body_bytes), _MAX_CHUNKS + 1))
    if len(bodies) > _MAX_CHUNKS:
        bodies[-1] = f"There is more: {full_text_command}"

    heading_bytes = heading.encode()[: _MAX_HEADING_BYTES - _MAX_CHUNK_COUNTER_BYTES]
    heading = heading_bytes.decode(errors="ignore")
    if len(bodies) == 1:
        return [f"{heading}\n{bodies[0]}"]
    return [
        f"{heading} ({number}/{len(bodies)})\n{body}" for number, body in enumerate(bodies, start=1)
    ]


def record_send_failure(
    history: TeamHistory, post: Post, status: Literal["waiting", "failed", "uncertain"], cause: str
) -> Iterator[Event]:
    """Yield the events for a chunk of `post` that the service did not confirm."""
    if status == "waiting" and post.attempt_count >= _MAX_SEND_ATTEMPTS:
        status = "failed"
    yield PostSendFailed(post_id=post.id, status=status, cause=cause[:_MAX_CAUSE_CHARACTERS])

    source_event = history.get_record(post.source_position).event
    # A notice about an undelivered notice could recurse without end.
    is_stalled_notice = status in STALLED_STATUSES and isinstance(source_event, ChatReplied)
    if is_stale(history, source_event) or is_stalled_notice:
        yield PostReleased(post_id=post.id, resolution="drop")
    elif status == "uncertain":
        subject = "A message"
        if post.chunk_count > 1:
            subject = f"Part {post.sent_count + 1} of {post.chunk_count} of a message"
        text = f"{subject} may not have reached you. /resend sends it again; /skip does not."
        yield create_reply(history.team, chat=post.chat, text=text)


def recover_interrupted_sends(history: TeamHistory, service: str) -> Iterator[Event]:
    """Mark as uncertain each post on `service` that was being sent when the coordinator stopped."""
    for post in list(history.team.chat.iter_service_posts(service)):
        if post.status == "sending":
            yield from record_send_failure(
                history, post, status="uncertain", cause="teamlog stopped while it was being sent"
            )


def release_post(post: Post, resolution: str) -> list[Event]:
    """Resend the current chunk of `post` if `resolution` is `resend`, or else discard it.

    An uncertain chunk may have arrived, so the later chunks follow it. In any other status the
    whole post is dropped. Raise `StateError` if the post is being sent.
    """
    if post.status == "sending" or (post.status == "waiting" and resolution == "resend"):
        raise StateError(
            reason="not_uncertain",
            message=(
                f"Post {post.id} to {post.chat} has status {post.status!r}; "
                "there is nothing to release."
            ),
            action="teamlog chat status",
        )
    if resolution == "resend":
        return [PostReleased(post_id=post.id, resolution="resend")]
    if post.status == "uncertain":
        return [PostReleased(post_id=post.id, resolution="skip")]
    return [PostReleased(post_id=post.id, resolution="drop")]
