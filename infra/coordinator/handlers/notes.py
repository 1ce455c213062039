"""Handlers that edit notes, and list notes and episodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain import notes
from teamlog.domain.commands.notes import AcceptNote, AddNote, ListEpisodes, ListNotes, RemoveNote
from teamlog.domain.events.base import Event
from teamlog.domain.events.notes import NoteAdded, NoteEvent, NoteRemoved
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.queries import teams

if TYPE_CHECKING:
    from teamlog.projections.replies.notes import (
        EpisodeListReply,
        NoteEviction,
        NoteListReply,
        NoteReply,
    )


@register_handler(AddNote)
async def add_note(context: CommandContext, command: AddNote) -> NoteReply:
    """Add a note. If that evicts an older one, the reply has a warning."""
    caller = await context.authorize_member()
    previous_notes = dict(context.team.notes)
    events = await context.execute(lambda: notes.add_note(context.team, command, caller))
    eviction: NoteEviction = {}
    for event in events:
        if isinstance(event, NoteRemoved):
            warning = notes.describe_eviction(event.note_id)
            if evicted := previous_notes.get(event.note_id):  # absent if the command is a retry
                warning += f' Its text: "{notes.load_note_text(context.history, evicted)}"'
            eviction = {"removed": event.note_id, "warning": warning}
    added = next(event for event in events if isinstance(event, NoteAdded))
    return {"ok": True, **eviction, "id": added.note_id, "status": added.scope}


@register_handler(AcceptNote)
async def accept_note(context: CommandContext, command: AcceptNote) -> NoteReply:
    caller = await context.authorize_member()
    events = await context.execute(
        lambda: notes.accept_note(context.history, command.note_id, caller)
    )
    return _build_note_reply(events, status="shared")


@register_handler(RemoveNote)
async def remove_note(context: CommandContext, command: RemoveNote) -> NoteReply:
    caller = await context.authorize_member()
    events = await context.execute(lambda: notes.remove_note(context.team, command.note_id, caller))
    return _build_note_reply(events, status="removed")


@register_handler(ListNotes)
async def list_notes(context: CommandContext, command: ListNotes) -> NoteListReply:
    caller = await context.authorize_member()
    context.writer.commit_staged_events()
    return teams.list_notes(context.history, command.agent, caller)


@register_handler(ListEpisodes)
async def list_episodes(context: CommandContext, command: ListEpisodes) -> EpisodeListReply:
    """List an agent's episodes. A worker always gets its own."""
    caller = await context.authorize_member()
    context.writer.commit_staged_events()
    agent_id = context.request.worker_id or command.agent or caller
    return teams.list_episodes(context.runtime.repository, context.history, agent_id)


def _build_note_reply(events: list[Event], status: str) -> NoteReply:
    event = events[0]
    assert isinstance(event, NoteEvent)
    return {"ok": True, "id": event.note_id, "status": status}
