"""Converts the `.team/` directory of team-agent into events, without changing that directory."""

from __future__ import annotations

import heapq
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Self

import orjson

from teamlog.domain import limits
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import SessionImported
from teamlog.domain.events.base import (
    ENVELOPE_FIELDS,
    IMPORTED_PREFIX,
    CustomEvent,
    Event,
    EventRecord,
)
from teamlog.domain.events.leadership import OwnerImported
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageCanceled,
    MessageDelivered,
    MessageFailed,
    MessageUncertain,
)
from teamlog.domain.ids import is_valid_id
from teamlog.domain.json_types import JsonObject
from teamlog.domain.log.invariants import InvariantError
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.times import format_timestamp
from teamlog.infra.config.team_files import read_team
from teamlog.infra.log.repository import DEFAULT_TEAM_ID
from teamlog.infra.log_admin import jsonl

if TYPE_CHECKING:
    from teamlog.projections.replies.log import SkippedLine, SkipReport

TimestampedEvent = tuple[str, Event]

_ACTOR = "team-agent"
_LOG_ROTATION_SUFFIXES = (".5", ".4", ".3", ".2", ".1", "")  # oldest first
_DELIVERED_STATUSES = ("delivered", "submitted", "acknowledged", "consumed")
_OWNER_KEYS = (
    "pane_id",
    "provider",
    "machine_fingerprint",
    "leader_session_uuid",
    "owner_epoch",
    "claimed_at",
    "claimed_via",
    "os_user",
)
_MAX_REPORTED_SKIPS = 100
_DEFAULT_TIMESTAMP = format_timestamp(datetime(2000, 1, 1, tzinfo=UTC))


class TeamAgentSource:
    """One team of a team-agent directory. Call `read_records` inside a `with` block."""

    def __init__(self, path: str, requested_team: str | None) -> None:
        """`path` is the `.team` directory or its parent."""
        directory = Path(path)
        self._root = directory / ".team" if (directory / ".team").is_dir() else directory
        if not any((self._root / name).is_dir() for name in ("runtime", "logs")):
            raise ValidationError(
                reason="not_a_team_folder",
                message=f"{path} is not a .team directory that team-agent has run in.",
                action="For team files alone: teamlog quick-start",
            )
        self._reported_skips: list[SkippedLine] = []
        self._skipped_count = 0
        self._state, self._team_key = self._read_team_state(requested_team)
        self.team_id = Path(
            str(self._state.get("team_dir") or self._team_key or DEFAULT_TEAM_ID)
        ).name
        self._definition = read_team(self._root / self.team_id)
        agent_ids = (agent.agent_id for agent in self._definition.agents)
        self._known_names = {LEADER, OPERATOR, *agent_ids}

    def __enter__(self) -> Self:
        # SQLite creates files beside a database even to read it, so it gets a copy.
        self._copy_directory = tempfile.TemporaryDirectory()
        for name in ("team.db", "team.db-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(
                    self._root / "runtime" / name, Path(self._copy_directory.name, name)
                )
        return self

    def __exit__(self, *_: object) -> None:
        self._copy_directory.cleanup()

    def build_skip_report(self) -> SkipReport:
        """Return the reply fields that describe the lines and rows that were not imported."""
        return {"skipped": self._reported_skips, "skipped_count": self._skipped_count}

    def _record_skip(self, file: str, line_number: int, cause: object) -> None:
        self._skipped_count += 1
        if len(self._reported_skips) < _MAX_REPORTED_SKIPS:
            self._reported_skips.append({"file": file, "line": line_number, "error": str(cause)})

    def _read_team_state(self, requested_team: str | None) -> tuple[JsonObject, str | None]:
        """Return the selected team's part of `state.json`, and its key there."""
        path = self._root / "runtime" / "state.json"
        state: JsonObject = {}
        try:
            if path.exists():
                state = _coerce_to_dict(orjson.loads(path.read_text(encoding="utf-8-sig")))
        except ValueError as error:
            raise ValidationError(
                reason="bad_state", message=f"{path} cannot be read: {error}.", action="Repair it."
            ) from None
        teams = _coerce_to_dict(state.get("teams"))
        active_key = str(state.get("active_team_key"))
        team_key: str | None
        if requested_team in teams:
            team_key = requested_team
        elif active_key in teams:
            team_key = active_key
        elif len(teams) > 1:
            raise ValidationError(
                reason="team_ambiguous",
                message=f"{path} holds several teams.",
                action=f"Pass --team with one of: {', '.join(teams)}.",
            )
        else:
            team_key = next(iter(teams), None)
        if team_key and team_key != active_key and len(teams) > 1:
            state = {}  # the top level describes the active team, which is another one
        return {**state, **_coerce_to_dict(teams.get(team_key or ""))}, team_key

    def read_records(self) -> Iterator[EventRecord]:
        """Yield the team's history as records without hashes."""
        for position, (timestamp, event) in enumerate(self._read_events(), 1):
            yield EventRecord(
                position=position,
                ts=timestamp,
                actor=_ACTOR,
                cause=None,
                command_id=None,
                hash="",
                event=event,
            )

    def _read_events(self) -> Iterator[TimestampedEvent]:
        """Yield the definitions, then the history in order of time, then the current state."""
        history = heapq.merge(
            self._read_event_logs(), self._read_messages(), self._read_results(), key=itemgetter(0)
        )
        first_entry = next(history, None)
        timestamp = first_entry[0] if first_entry else _DEFAULT_TIMESTAMP
        yield timestamp, self._definition.settings
        for agent in self._definition.agents:
            yield timestamp, agent
        if first_entry:
            yield first_entry
        for timestamp, event in history:
            yield timestamp, event
        for event in self._read_current_state():
            yield timestamp, event

    def _read_event_logs(self) -> Iterator[TimestampedEvent]:
        for suffix in _LOG_ROTATION_SUFFIXES:
            relative_path = f"logs/events.jsonl{suffix}"
            path = self._root / relative_path
            if not path.exists():
                continue
            for line_number, line in jsonl.read_lines(str(path)):
                try:
                    yield _parse_log_line(line)
                except InvariantError as error:
                    self._record_skip(relative_path, line_number, error)

    def _read_table(self, table: str) -> Iterator[tuple[int, str, JsonObject]]:
        """Yield the row id, timestamp and non-BLOB columns of this team's rows, oldest first."""
        with closing(sqlite3.connect(Path(self._copy_directory.name, "team.db"))) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            try:
                columns = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
                if not columns:
                    return
                order = "created_at, rowid" if "created_at" in columns else "rowid"
                cursor = database.execute(f"SELECT rowid, * FROM {table} ORDER BY {order}")
                for row_id, *values in cursor:
                    row = {
                        column: value
                        for column, value in zip(columns, values, strict=True)
                        if not isinstance(value, bytes)
                    }
                    if row.get("owner_team_id") in (None, self._team_key, self.team_id):
                        timestamp = _parse_timestamp(row.get("created_at")) or _DEFAULT_TIMESTAMP
                        yield row_id, timestamp, row
            except sqlite3.Error as error:
                raise ValidationError(
                    reason="bad_database",
                    message=f"{self._root}/runtime/team.db cannot be read: {error}.",
                    action="Repair it, or move it away.",
                ) from None

    def _read_messages(self) -> Iterator[TimestampedEvent]:
        seen_ids = set()
        for row_id, timestamp, row in self._read_table("messages"):
            message_id = row.get("message_id")
            content = row.get("content")
            if (
                not _is_valid_content(content)
                or not is_valid_id(message_id)
                or message_id in seen_ids
            ):
                cause = "its id or its text is not valid"
                self._record_skip("runtime/team.db messages", row_id, cause)
                continue
            seen_ids.add(message_id)
            sender = _normalize_name(row.get("sender"))
            recipient = _normalize_name(row.get("recipient"))
            task_id = row.get("task_id")
            has_known_names = {sender, recipient} <= self._known_names
            has_valid_task_id = task_id is None or is_valid_id(task_id)
            if not has_known_names or not has_valid_task_id:
                # It cannot be a message of this team, but it remains part of the history.
                yield timestamp, _create_imported_event("message", row)
                continue
            accepted = MessageAccepted(
                message_id=str(message_id),
                recipient=str(recipient),
                sender=str(sender),
                content=str(content),
                kind="task" if sender == LEADER else "fyi",
                task_id=task_id,
            )
            yield timestamp, accepted
            if recipient != OPERATOR:
                yield timestamp, _create_outcome_event(accepted, row)

    def _read_results(self) -> Iterator[TimestampedEvent]:
        for row_id, timestamp, row in self._read_table("results"):
            try:
                envelope = jsonl.parse_line(str(row.get("envelope")), limits.MAX_JSON_DEPTH - 1)
                yield timestamp, _create_imported_event("result", {**row, "envelope": envelope})
            except InvariantError as error:
                self._record_skip("runtime/team.db results", row_id, error)

    def _read_current_state(self) -> Iterator[Event]:
        """Yield the sessions that agents can resume, and the team's last owner."""
        agent_states = _coerce_to_dict(self._state.get("agents"))
        for agent in self._definition.agents:
            agent_state = _coerce_to_dict(agent_states.get(agent.agent_id))
            session_id = agent_state.get("session_id")
            transcript = agent_state.get("rollout_path")
            if isinstance(session_id, str) and session_id and not session_id.startswith("-"):
                yield SessionImported(
                    agent_id=agent.agent_id,
                    session_id=session_id,
                    transcript=transcript if isinstance(transcript, str) else None,
                    first_send_at=_parse_timestamp(agent_state.get("first_send_at")),
                )
        owner = _coerce_to_dict(self._state.get("team_owner"))
        receiver = _coerce_to_dict(self._state.get("leader_receiver"))
        epoch = _find_owner_epoch([owner, receiver, self._state])
        if owner or receiver or epoch:
            fields = {key: str(owner.get(key) or receiver.get(key) or "") for key in _OWNER_KEYS}
            yield OwnerImported(team_owner={**fields, "owner_epoch": epoch})


def _parse_log_line(line: str) -> TimestampedEvent:
    """Convert a line of `events.jsonl`, or raise `InvariantError`."""
    fields = _coerce_to_dict(jsonl.parse_line(line))
    name = fields.pop("event", None)
    timestamp = _parse_timestamp(fields.pop("ts", None))
    if not isinstance(name, str) or not is_valid_id(name) or not timestamp:
        raise InvariantError("it has no `event` and `ts`")
    if len(line.encode()) > limits.MAX_EVENT_BYTES - 1024:
        raise InvariantError("it is over the limit of 8 MiB for an event")
    return timestamp, _create_imported_event(name, fields)


def _is_valid_content(content: object) -> bool:
    if not isinstance(content, str) or not content.strip():
        return False
    return len(content.encode()) <= limits.MAX_BODY_BYTES


def _normalize_name(name: object) -> object:
    return LEADER if name == "Leader" else name


def _find_owner_epoch(candidates: list[JsonObject]) -> int:
    """Return the first valid `owner_epoch` in `candidates`, or 0."""
    for candidate in candidates:
        epoch = candidate.get("owner_epoch")
        if type(epoch) is int and 0 < epoch < 1 << 62:
            return epoch
    return 0


def _create_outcome_event(accepted: MessageAccepted, row: JsonObject) -> Event:
    """Return the event that corresponds to the message's status in `row`."""
    message_id = accepted.message_id
    recipient = accepted.recipient
    status = row.get("status")
    if status in _DELIVERED_STATUSES:
        return MessageDelivered(message_id=message_id, recipient=recipient, evidence="imported")
    if status == "stored_only":
        return MessageCanceled(message_id=message_id, recipient=recipient)
    # team-agent may still have sent a message that failed because no leader was attached.
    if status == "failed" and row.get("error") != "leader_not_attached":
        return MessageFailed(message_id=message_id, recipient=recipient, reason="imported")
    return MessageUncertain(message_id=message_id, recipient=recipient, reason="imported")


def _create_imported_event(name: str, fields: JsonObject) -> CustomEvent:
    """Return a custom event. A field that has the name of an envelope field gets a trailing `_`."""
    renamed_fields = {
        (f"{key}_" if key in ENVELOPE_FIELDS else key): value for key, value in fields.items()
    }
    return CustomEvent(stored_name=IMPORTED_PREFIX + name, fields=renamed_fields)


def _coerce_to_dict(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _parse_timestamp(value: object) -> str | None:
    """Convert an ISO time, UTC by default, to the log's format. Return None if it is invalid."""
    if not isinstance(value, str):
        return None
    try:
        parsed = datetime.fromisoformat(value)
        return format_timestamp(parsed.replace(tzinfo=parsed.tzinfo or UTC))
    except (TypeError, ValueError, OverflowError):
        return None
