"""Replies to the `note` commands."""

from typing import TypedDict

from teamlog.domain.replies import Reply
from teamlog.projections.views.notes import NoteView


class NoteEviction(TypedDict, total=False):
    """The keys that report that a new note has evicted the oldest one."""

    removed: str
    warning: str


class NoteReply(NoteEviction, Reply):
    """The reply to a command that adds, accepts or removes a note."""

    id: str
    status: str


class NoteListReply(Reply):
    notes: list[NoteView]


class EpisodeView(TypedDict):
    ts: str
    session_id: str | None
    text: str


class EpisodeListReply(Reply):
    agent_id: str
    episodes: list[EpisodeView]
