"""Appends the events of a JSON Lines file, all or none."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from teamlog.domain.commands.log import AppendEvents
from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.events.base import CustomEvent, Event
from teamlog.domain.log import manual_append
from teamlog.domain.log.invariants import InvariantError, Invariants
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.stream import Stream
from teamlog.infra.log_admin import jsonl
from teamlog.infra.providers import PROVIDERS
from teamlog.projections.fold import FOLD_ERRORS

if TYPE_CHECKING:
    from teamlog.projections.replies.log import AppendReply

# Errors with these reasons are not caused by one line, so they get no line number.
_NON_LINE_REASONS = ("storage_failed", "log_damaged", "team_owner_mismatch", "unreadable")


def append_events(
    repository: TeamRepository,
    stream: Stream,
    command: AppendEvents,
    command_id: str,
    caller: str,
    user: str,
) -> AppendReply:
    """Validate and store the events in the file `command.path`, and return the reply.

    `caller` is stored as their actor, and `user` as `appended_by`. A repeated `command_id` stores
    nothing.
    """
    if first_position := stream.find_command_position(command_id):
        return _build_repeated_reply(stream, command, command_id, first_position)
    initial_version = stream.team.version
    invariants = Invariants(stream, PROVIDERS)
    if command.expect_version not in (None, initial_version):
        raise StateError(
            reason="version_conflict",
            message=(
                f"The log is at version {initial_version}, not {command.expect_version}. "
                "Nothing was stored."
            ),
            action="Read what is new, and decide again.",
            version=initial_version,
        )
    line_number = 0

    def read_events() -> Iterator[Event]:
        nonlocal line_number
        for line_number, line in jsonl.read_lines(command.path):
            entry = jsonl.parse_line(line)
            seed = f"{command_id} {line_number}"
            yield manual_append.build_appended_event(
                stream, invariants, entry, caller=caller, id_seed=seed
            )
            stream.flush_if_full()
        if invariants.pending_requirements:
            raise InvariantError(next(iter(invariants.pending_requirements.values())))

    with repository.bulk_transaction(stream):
        try:
            stream.stage_events(
                read_events(), actor=caller, command_id=command_id, appended_by=user
            )
        except (*FOLD_ERRORS, TeamlogError) as error:
            if isinstance(error, TeamlogError) and error.reason in _NON_LINE_REASONS:
                raise
            raise jsonl.create_line_error(line_number, error, verb="append") from None
    return _build_reply(
        stream,
        first_position=initial_version + 1,
        event_count=stream.team.version - initial_version,
        status="stored",
    )


def _build_reply(stream: Stream, first_position: int, event_count: int, status: str) -> AppendReply:
    return {
        "ok": True,
        "status": status,
        "team": stream.id,
        "version": first_position + event_count - 1,
        "count": event_count,
    }


def _build_repeated_reply(
    stream: Stream, command: AppendEvents, command_id: str, first_position: int
) -> AppendReply:
    """Return the reply of the command's first run. Raise `StateError` if its events differ."""
    stored_records = takewhile(
        lambda record: record.command_id == command_id,
        stream.log.read_records(stream.id, after=first_position - 1),
    )
    event_count = 0
    try:
        for record, (_, line) in zip(stored_records, jsonl.read_lines(command.path), strict=True):
            event_count += 1
            wire_name, fields = manual_append.parse_entry(jsonl.parse_line(line))
            if not _matches_entry(record.event, wire_name, fields):
                raise InvariantError
    except ValueError:  # an `InvariantError`, or a different number of events
        raise StateError(
            reason="duplicate",
            message=(
                f"The key {command.key!r} belongs to other events, from position {first_position}."
            ),
            action="Choose another key.",
        ) from None
    return _build_reply(
        stream,
        first_position=first_position,
        event_count=event_count,
        status="already_stored" if command.key else "stored",
    )


def _matches_entry(event: Event, wire_name: str, fields: dict[str, Any]) -> bool:
    """Return whether the stored `event` can have come from a line with this name and fields."""
    if isinstance(event, CustomEvent):
        return event.stored_name == wire_name and event.fields == fields
    stored_fields = event.to_dict()
    entry_fields = {name.lower(): value for name, value in fields.items()}
    # Agent names are stored in the team's spelling, which may differ from the line's.
    for name in entry_fields.keys() & {"recipient", "sender"}:
        entry_fields[name] = str(entry_fields[name]).strip().casefold()
        stored_fields[name] = str(stored_fields.get(name)).strip().casefold()
    return event.wire_name == wire_name and entry_fields.items() <= stored_fields.items()
