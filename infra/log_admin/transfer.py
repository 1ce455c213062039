"""Exports a team's history, imports one, and salvages the intact part of a damaged log."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal

import orjson

from teamlog.domain import limits, schema
from teamlog.domain.errors import StateError, TeamlogError, ValidationError
from teamlog.domain.events.base import EventRecord
from teamlog.domain.events.teams import TeamImported
from teamlog.domain.log.invariants import InvariantError, Invariants
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.domain.teams import definitions
from teamlog.infra.log import codec
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.store import EventLog
from teamlog.infra.log.stream import Stream
from teamlog.infra.log_admin import jsonl
from teamlog.infra.log_admin.verify import StreamVerifier, check_event_fields
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.workspace import Workspace
from teamlog.projections.fold import FOLD_ERRORS

if TYPE_CHECKING:
    from teamlog.projections.replies.log import ImportReply, SalvagedTeam

_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00")
_ENVELOPE_FIELD_TYPES: dict[str, Any] = {
    "team": str,
    "position": int,
    "event": str,
    "schema": int,
    "ts": str,
    "actor": str,
    "cause": int | None,
    "command_id": str | None,
    "appended_by": str | None,
    "hash": str,
    "data": dict[str, object],
}


def export_lines(stream: Stream) -> Iterator[bytes]:
    """Yield one JSON line per event: its stored fields, after its team, position and wire name."""
    team_json = orjson.dumps(stream.id)
    rows = islice(stream.log.read_rows(stream.id), stream.team.version)
    for (position, wire_name, encoded), _ in rows:
        yield b'{"team":%b,"position":%d,"event":%b,%b\n' % (
            team_json,
            position,
            orjson.dumps(wire_name),
            encoded[1:],  # without the opening brace
        )


class _ExportReader:
    """Reads a file that `teamlog export` wrote, and verifies its hash chain."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.team_id = ""  # set when the first record is read
        self.line_number = 0  # of the last line read

    def read_records(self) -> Iterator[EventRecord]:
        """Raises `InvariantError` at the first invalid line."""
        previous_hash = ""
        for position, (line_number, line) in enumerate(jsonl.read_lines(self._path), 1):
            self.line_number = line_number
            entry = jsonl.parse_line(line, limits.MAX_JSON_DEPTH + 1)
            _check_envelope(entry)
            if entry.pop("position") != position:
                raise InvariantError(
                    f"the event at position {position} is missing, or out of order"
                )
            team_id = entry.pop("team")
            wire_name = entry.pop("event")
            self.team_id = self.team_id or team_id
            row = (position, wire_name, orjson.dumps(entry))
            try:
                record = codec.decode_record(
                    row, previous_hash or codec.compute_genesis_hash(team_id)
                )
            except codec.DamagedEventError as error:
                raise InvariantError(
                    f"the event at position {position} was changed: {error}"
                ) from None
            except codec.UnsupportedEventError as error:
                raise InvariantError(f"{error} is from a newer teamlog") from None
            previous_hash = record.hash
            yield record


def _check_envelope(entry: object) -> None:
    if not isinstance(entry, dict) or not {"team", "schema", "data"} <= entry.keys():
        raise InvariantError("it is not a line that `teamlog export` wrote")
    for name, field_type in _ENVELOPE_FIELD_TYPES.items():
        if not schema.matches_type(entry.get(name), field_type):
            raise InvariantError(f"`{name}` must be {schema.describe_type(field_type)}")
    has_earlier_cause = 0 <= (entry["cause"] or 0) < entry["position"]
    if not _TIMESTAMP_PATTERN.fullmatch(entry["ts"]) or not has_earlier_cause:
        raise InvariantError("`ts` is not a UTC timestamp, or `cause` is not an earlier position")


def import_history(repository: TeamRepository, path: str, team_id: str | None) -> ImportReply:
    """Import an export file or a team-agent directory, as `team_id` or else under its own id."""
    if os.path.isdir(path):
        from teamlog.infra.log_admin.team_agent_import import TeamAgentSource

        with TeamAgentSource(path, requested_team=team_id) as source:
            reply = _import_records(
                repository, team_id or source.team_id, source.read_records(), source="team-agent"
            )
            return {**reply, **source.build_skip_report()}
    reader = _ExportReader(path)
    try:
        records = reader.read_records()
        first_record = next(records, None)
        if not first_record:
            raise ValidationError(
                reason="empty_export",
                message=f"{path} holds no events.",
                action="teamlog export FILE",
            )
        return _import_records(
            repository, team_id or reader.team_id, chain([first_record], records), source="export"
        )
    except FOLD_ERRORS as error:
        raise jsonl.create_line_error(reader.line_number, error, verb="import") from None


def _import_records(
    repository: TeamRepository,
    team_id: str,
    records: Iterable[EventRecord],
    source: Literal["export", "team-agent", "salvage"],
) -> ImportReply:
    """Store `records` as the history of a new team, followed by events that stop the team.

    If the team's history already starts with `records`, nothing is stored.
    """
    if not team_id or team_id != team_id.strip() or len(team_id) > 255 or not team_id.isprintable():
        raise ValidationError(
            reason="bad_team_id",
            message=f"{team_id[:64]!r} is not a valid team id.",
            action="Pass --team.",
        )
    stream = repository.get_stream(team_id)
    if stream.team.version:
        status = "already_imported"
        record_count = _count_already_imported(stream, records)
    else:
        status = "imported"
        with repository.bulk_transaction(stream):
            record_count = _stage_records(stream, records)
            stop_events = definitions.finalize_import(stream.team, TeamImported(source=source))
            stream.stage_events(stop_events, actor=OPERATOR)
        stream.save_snapshot()
    return {
        "ok": True,
        "status": status,
        "team": team_id,
        "count": record_count,
        "version": stream.team.version,
        "agents": [agent.id for agent in stream.team.list_members()],
        "uncertain": _count_uncertain_messages(stream.team),
    }


def _count_uncertain_messages(team: Team) -> int:
    message_count = 0
    for inbox in team.inboxes.values():
        for message in inbox.in_flight.values():
            if message.status == "uncertain":
                message_count += 1
    return message_count


def _stage_records(stream: Stream, records: Iterable[EventRecord]) -> int:
    """Validate and stage `records` in the empty `stream`, and return their number."""
    invariants = Invariants(stream, PROVIDERS)
    last_command_id = None
    for record in records:
        check_event_fields(record.event)
        invariants.check_event(record.event)
        command_id = record.command_id
        if (
            command_id is not None
            and command_id != last_command_id
            and stream.has_command(command_id)
        ):
            raise InvariantError(f"the command {command_id} is there twice")
        last_command_id = command_id
        stream.stage_record(record)
        stream.flush_if_full()
    if invariants.pending_requirements:
        problem = next(iter(invariants.pending_requirements.values()))
        raise InvariantError(f"the history ends halfway through a commit: {problem}")
    return stream.team.version


def _count_already_imported(stream: Stream, records: Iterable[EventRecord]) -> int:
    """Return the number of `records`. Raise `StateError` unless `stream` starts with them."""
    head_hash = codec.compute_genesis_hash(stream.id)
    record_count = 0
    for record_count, record in enumerate(records, 1):
        rehashed_record, _, _ = codec.encode_record(record, head_hash)
        head_hash = rehashed_record.hash
        if record_count > stream.team.version:
            break
    if stream.log.get_hash(stream.id, record_count) != head_hash:
        raise StateError(
            reason="team_exists",
            message=(
                f"This workspace has a team {stream.id}, with another history. Nothing was stored."
            ),
            action="Import it under another id, with --team; or first: teamlog purge",
        )
    return record_count


def salvage_log(source: Workspace, target: Workspace) -> list[SalvagedTeam]:
    """Copy each team's complete commits before its first damaged event from `source` to `target`.

    The log of `source` is only read. Returns one import reply for each team.
    """
    log = EventLog(source.log_location, writable=False)
    repository = TeamRepository(target, writable=True)
    salvaged_teams: list[SalvagedTeam] = []
    for team_id in log.list_team_ids():
        verifier = StreamVerifier(log, team_id)
        damage_message = None
        try:
            for _ in verifier.verify_records(check_keys=False):
                pass
        except TeamlogError as error:
            if error.reason != "log_damaged":
                raise
            damage_message = error.message
        last_position = verifier.team.version
        with suppress(TeamlogError):
            last_position = log.get_last_position(team_id)
        intact_records = islice(log.read_records(team_id), verifier.last_consistent_position)
        reply = _import_records(repository, team_id, intact_records, source="salvage")
        salvaged_teams.append(
            {**reply, "lost": last_position - reply["count"], "fault": damage_message}
        )
    repository.close()
    return salvaged_teams
