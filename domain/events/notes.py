"""Events of notes."""

from typing import Literal

from teamlog.domain.events.base import Event


class NoteEvent(Event):
    """Base class of the events of one note."""

    note_id: str


class NoteAdded(NoteEvent, wire_name="note.added"):
    """A note was added, for one agent or for the whole team."""

    agent_id: str
    scope: Literal["private", "proposed", "shared"]
    text: str


class NoteAccepted(NoteEvent, wire_name="note.accepted"):
    """A proposed note was accepted, and is now shared."""


class NoteRemoved(NoteEvent, wire_name="note.removed"):
    """A note was removed, and is omitted from later system prompts."""
