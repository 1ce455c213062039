"""Reducers of notes."""

from dataclasses import replace

from teamlog.domain import limits
from teamlog.domain.events.agents import AgentClaimed
from teamlog.domain.events.notes import NoteAccepted, NoteAdded, NoteRemoved
from teamlog.domain.state.notes import Note
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(NoteAdded)
def _apply_note_added(team: Team, event: NoteAdded, position: int, timestamp: str) -> None:
    """Add the note, and evict the agent's oldest private notes in excess of `MAX_NOTES`."""
    team.notes[event.note_id] = Note(
        id=event.note_id, agent_id=event.agent_id, scope=event.scope, written_position=position
    )
    for evicted_note in _list_private_notes(team, event.agent_id)[: -limits.MAX_NOTES]:
        del team.notes[evicted_note.id]


@register_reducer(NoteAccepted)
def _apply_note_accepted(team: Team, event: NoteAccepted, position: int, timestamp: str) -> None:
    team.notes[event.note_id].scope = "shared"


@register_reducer(NoteRemoved)
def _apply_note_removed(team: Team, event: NoteRemoved, position: int, timestamp: str) -> None:
    del team.notes[event.note_id]


@register_reducer(AgentClaimed)
def _initialize_agent_notes(team: Team, claim: AgentClaimed, position: int, timestamp: str) -> None:
    """Set the private notes of a new agent.

    It inherits those of the name's previous holder, except that a plan's executor has none, and a
    fork has copies of its source's, if there are any.
    """
    source_notes = _list_private_notes(team, claim.forked_from or "")
    is_executor = (
        claim.reserved_by in team.work.jobs or claim.reserved_by in team.merge_queue.merges
    )
    if source_notes or is_executor:
        for note in _list_private_notes(team, claim.agent_id):
            del team.notes[note.id]
    for number, note in enumerate(source_notes, start=1):
        note_id = f"n{position}.{number}"
        team.notes[note_id] = replace(note, id=note_id, agent_id=claim.agent_id)


def _list_private_notes(team: Team, agent_id: str) -> list[Note]:
    return [
        note
        for note in team.notes.values()
        if note.agent_id == agent_id and note.scope == "private"
    ]
