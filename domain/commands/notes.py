"""Commands that edit notes, and list notes and episodes."""

from teamlog.domain.commands.base import Command


class AddNote(Command, wire_name="note-add"):
    """Add a note."""

    text: str
    shared: bool = False
    agent: str | None = None


class ListNotes(Command, wire_name="note-list"):
    """List the notes that the caller may read."""

    agent: str | None = None


class NoteCommand(Command):
    """The arguments of a command that changes one note."""

    note_id: str


class AcceptNote(NoteCommand, wire_name="note-accept"):
    """Make a proposed note a shared note."""


class RemoveNote(NoteCommand, wire_name="note-remove"):
    """Remove a note."""


class ListEpisodes(Command, wire_name="note-episodes"):
    """List an agent's archived conversations."""

    agent: str | None = None
