"""Notes, which agents keep from one conversation to the next, and the advice to write them."""

from collections.abc import Iterator

from teamlog.domain import authorization, limits, names
from teamlog.domain.commands.notes import AddNote
from teamlog.domain.errors import StateError, ValidationError, create_argument_error
from teamlog.domain.events.agents import ContextAdviceIssued, NoticePosted
from teamlog.domain.events.base import Event
from teamlog.domain.events.notes import NoteAccepted, NoteAdded, NoteRemoved
from teamlog.domain.history import TeamHistory
from teamlog.domain.messages.notices import notify_teammates
from teamlog.domain.observations import PaneObservation
from teamlog.domain.state.agents import LEADER, OPERATOR, Agent
from teamlog.domain.state.notes import Note
from teamlog.domain.state.teams import Team

# For each scope. It leaves capacity in a system prompt that must fit in a command-line argument.
_MAX_PROMPT_SECTION_BYTES = 40_000
# Thresholds of context usage, as fractions of the context window or in tokens.
_NOTES_ADVICE_FRACTION = 0.6
_HANDOFF_ADVICE_FRACTION = 0.7
_HANDOFF_ADVICE_TOKENS = 200_000
_SAVE_INSTRUCTION = "Save what you will need later with the note tool."


def add_note(team: Team, command: AddNote, caller: str) -> list[Event]:
    """Add a private or shared note. A worker's shared note is only proposed to the leader.

    The operator's notes are shared, unless they are for one agent. Raise `TeamlogError` if
    `command` is invalid, `caller` may not write the note, or a limit is reached.
    """
    text = " ".join(command.text.split())
    if not text or len(text) > limits.MAX_NOTE_CHARACTERS:
        raise create_argument_error(f"a note has 1 to {limits.MAX_NOTE_CHARACTERS} characters")
    if command.agent and command.shared:
        raise create_argument_error("`shared` cannot be combined with `agent`")
    agent_id = (
        names.resolve_name(team, command.agent, extra_names=[LEADER]) if command.agent else caller
    )
    note_id = f"n{team.version + 1}"
    if agent_id != caller:
        authorization.require_leader_or_operator(team, caller, "write another's notes")
        notice = f"A note for you: {text}"
        if evicted_note := _find_note_to_evict(team, agent_id):
            notice += f" {describe_eviction(evicted_note.id)}"
        events = _add_private_note(team, note_id=note_id, agent_id=agent_id, text=text)
        return [*events, NoticePosted(readers=[agent_id], text=notice)]
    if not command.shared and caller != OPERATOR:
        return _add_private_note(team, note_id=note_id, agent_id=agent_id, text=text)
    if caller in (LEADER, OPERATOR):
        _check_note_limit(team, "shared")
        added = NoteAdded(note_id=note_id, agent_id=caller, scope="shared", text=text)
        return [added, *_announce_shared_note(team, text=text, caller=caller)]
    return _propose_note(team, note_id=note_id, agent_id=caller, text=text)


def _add_private_note(team: Team, note_id: str, agent_id: str, text: str) -> list[Event]:
    added = NoteAdded(note_id=note_id, agent_id=agent_id, scope="private", text=text)
    if evicted_note := _find_note_to_evict(team, agent_id):
        return [NoteRemoved(note_id=evicted_note.id), added]
    return [added]


def _propose_note(team: Team, note_id: str, agent_id: str, text: str) -> list[Event]:
    _check_note_limit(team, "proposed")
    added = NoteAdded(note_id=note_id, agent_id=agent_id, scope="proposed", text=text)
    if not team.lease.owner:
        return [added]
    notice = (
        f'{agent_id} proposes a shared note: "{text}" '
        f'To accept it: note(action="accept", note_id="{note_id}").'
    )
    return [added, NoticePosted(readers=[LEADER], text=notice)]


def _find_note_to_evict(team: Team, agent_id: str) -> Note | None:
    """Return the oldest private note of `agent_id`, if one more would exceed the limit."""
    private_notes = [
        note
        for note in team.notes.values()
        if note.agent_id == agent_id and note.scope == "private"
    ]
    return private_notes[0] if len(private_notes) >= limits.MAX_NOTES else None


def describe_eviction(note_id: str) -> str:
    return f"An agent keeps {limits.MAX_NOTES} notes, so the oldest, {note_id}, was removed."


def _check_note_limit(team: Team, scope: str) -> None:
    """Raise `ValidationError` if `scope` is full. Only an agent's own private notes are evicted."""
    note_count = sum(1 for note in team.notes.values() if note.scope == scope)
    if note_count >= limits.MAX_NOTES:
        raise ValidationError(
            reason="too_many_notes",
            message=f"The team has {limits.MAX_NOTES} {scope} notes, which is the limit.",
            action="teamlog note list, then teamlog note remove ID",
        )


def _announce_shared_note(team: Team, text: str, caller: str) -> list[Event]:
    return notify_teammates(team, f"A new shared note: {text}", caller)


def _resolve_note(team: Team, note_id: str, reader: str) -> Note:
    for note in list_visible_notes(team, reader):
        if note.id == note_id.strip().lower():
            return note
    raise ValidationError(
        reason="unknown_note",
        message=f"There is no note {note_id[:64]!r}.",
        action="teamlog note list",
    )


def accept_note(history: TeamHistory, note_id: str, caller: str) -> list[Event]:
    """Share a proposed note. Only the leader and the operator may."""
    team = history.team
    authorization.require_leader_or_operator(team, caller, "accept a shared note")
    note = _resolve_note(team, note_id=note_id, reader=caller)
    if note.scope != "proposed":
        raise StateError(
            reason="not_proposed",
            message=f"Note {note.id} is {note.scope}; only a proposed note can be accepted.",
            action="teamlog note list",
        )
    _check_note_limit(team, "shared")
    notices = _announce_shared_note(team, text=load_note_text(history, note), caller=caller)
    return [NoteAccepted(note_id=note.id), *notices]


def remove_note(team: Team, note_id: str, caller: str) -> list[Event]:
    """Remove a note. A worker may remove only its own private and proposed notes."""
    note = _resolve_note(team, note_id=note_id, reader=caller)
    if note.agent_id != caller or note.scope == "shared":
        authorization.require_leader_or_operator(team, caller, "remove that note")
    return [NoteRemoved(note_id=note.id)]


def list_visible_notes(team: Team, reader: str) -> list[Note]:
    """Return shared and own notes; also all proposals for the leader, and all for the operator."""
    return [
        note
        for note in team.notes.values()
        if note.scope == "shared"
        or reader in (note.agent_id, OPERATOR)
        or (note.scope == "proposed" and reader == LEADER)
    ]


def load_note_text(history: TeamHistory, note: Note) -> str:
    return history.get_event(note.written_position, NoteAdded).text


def format_notes_for_prompt(history: TeamHistory, agent_id: str) -> str:
    """Return the shared and private notes of `agent_id`, as text to append to its system prompt.

    The oldest notes of a section are omitted if it exceeds its size limit.
    """
    visible_notes = list_visible_notes(history.team, agent_id)
    sections = []
    for heading, scope in (("The team's notes", "shared"), ("Your own notes", "private")):
        lines = [
            f"- {load_note_text(history, note)}" for note in visible_notes if note.scope == scope
        ]
        omitted_count = 0
        while len("".join(lines).encode()) > _MAX_PROMPT_SECTION_BYTES:
            del lines[0]
            omitted_count += 1
        if omitted_count:
            lines.insert(0, f'({omitted_count} older notes are omitted: note(action="list").)')
        if lines:
            sections.append("\n".join([f"\n\n{heading}:", *lines]))
    return "".join(sections)


def advise_on_context_usage(agent: Agent, observation: PaneObservation) -> Iterator[Event]:
    """As its context fills, advise `agent` to save notes, then to hand off; each once a session."""
    used_tokens = observation.context_tokens
    window_tokens = observation.context_window or agent.context.window_tokens
    session = agent.session
    if not used_tokens or not session or agent.spawn.reserved_by or agent.context.handoff:
        return
    used_fraction = 0.0
    usage = f"Your context holds {used_tokens:,} tokens"
    if window_tokens:
        used_fraction = used_tokens / window_tokens
        usage += f", {used_fraction:.0%} of its window"
    needs_handoff = (
        used_fraction >= _HANDOFF_ADVICE_FRACTION or used_tokens >= _HANDOFF_ADVICE_TOKENS
    )
    if needs_handoff and session.last_advice != "handoff":
        yield ContextAdviceIssued(agent_id=agent.id, advice="handoff", tokens=used_tokens)
        yield NoticePosted(
            readers=[agent.id], text=f"{usage}. {_SAVE_INSTRUCTION} At a good point, call handoff."
        )
    elif used_fraction >= _NOTES_ADVICE_FRACTION and not session.last_advice:
        yield ContextAdviceIssued(agent_id=agent.id, advice="notes", tokens=used_tokens)
        yield NoticePosted(readers=[agent.id], text=f"{usage}. {_SAVE_INSTRUCTION}")
