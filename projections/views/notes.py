"""The view of a note."""

from typing import TypedDict

from teamlog.domain.history import TeamHistory
from teamlog.domain.notes import load_note_text
from teamlog.domain.state.notes import Note


class NoteView(TypedDict):
    id: str
    agent: str
    scope: str
    text: str
    since: str


def build_note_view(history: TeamHistory, note: Note) -> NoteView:
    return {
        "id": note.id,
        "agent": note.agent_id,
        "scope": note.scope,
        "text": load_note_text(history, note),
        "since": history.get_record(note.written_position).ts,
    }
