"""Moves a workspace's log to another store, copying each row unchanged."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING

from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.history import list_record_keys
from teamlog.infra.log.backend import MAX_PAGE_BYTES, KeyRow, StoredEventRow
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.selection import require_unshared_store
from teamlog.infra.log.store import EventLog
from teamlog.infra.log_admin.maintenance import require_team_stopped
from teamlog.infra.postgres_url import PostgresUrl, is_same_store
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.projections.replies.log import MoveLogReply

_MAX_BATCH_BYTES = MAX_PAGE_BYTES // 4


def move_log(workspace: Workspace, address: PostgresUrl | None) -> MoveLogReply:
    """Copy the log to `address`, or to SQLite if that is None, and switch the workspace to it.

    The caller must hold the coordinator's lock. The original log is not changed.
    """
    current_url = workspace.store_url
    current_address = PostgresUrl(current_url) if current_url else None
    if is_same_store(address, current_address):
        raise ValidationError(
            reason="same_store",
            message=f"The log is already {workspace.log_display_name}.",
            action="Name the store to move it to.",
        )
    if address:
        require_unshared_store(workspace, address)
    repository = TeamRepository(workspace, writable=False)
    source = repository.log
    streams = repository.streams.values()
    for stream in streams:
        require_team_stopped(stream.team)
    with closing(EventLog(address.url if address else workspace.log_path, writable=True)) as target:
        for team_id in target.list_team_ids():
            _require_prefix(source=source, target=target, team_id=team_id)
        with target.atomic():
            copied_count = 0
            for stream in streams:
                copied_count += _copy_events(source=source, target=target, team_id=stream.id)
            loaded_versions = {stream.id: stream.team.version for stream in streams}
            last_positions = {
                team_id: source.get_last_position(team_id) for team_id in source.list_team_ids()
            }
            if loaded_versions != last_positions:
                raise StateError(
                    reason="log_changed",
                    message="Another host wrote to the log meanwhile. Nothing was moved.",
                    action="Try again.",
                )
    workspace.set_store_url(address.url if address else None)
    return {
        "ok": True,
        "count": copied_count,
        "teams": [
            {"team": stream.id, "version": stream.team.version, "digest": stream.compute_digest()}
            for stream in streams
        ],
        "log": target.name,
        "original": source.name,
    }


def _require_prefix(source: EventLog, target: EventLog, team_id: str) -> None:
    """Raise `StateError` unless the team's events in `target` are a prefix of those in `source`."""
    target_version = target.get_last_position(team_id)
    if team_id not in source.list_team_ids() or (
        source.get_hash(team_id, target_version) != target.get_hash(team_id, target_version)
    ):
        raise StateError(
            reason="other_history",
            message=f"{target.name} holds another history of team {team_id}. Nothing was moved.",
            action="Name another schema; or, if nothing there is needed, remove it first.",
        )


def _copy_events(source: EventLog, target: EventLog, team_id: str) -> int:
    """Append the team's events that `target` lacks, with their keys. Return their number."""
    target_version = target.get_last_position(team_id)
    last_command_id = (
        source.get_record(team_id, target_version).command_id if target_version else None
    )
    copied_count = 0
    batch_bytes = 0
    events: list[StoredEventRow] = []
    keys: list[KeyRow] = []
    for (position, wire_name, encoded), record in source.read_rows(team_id, after=target_version):
        events.append(
            StoredEventRow(
                originator_id=team_id, originator_version=position, topic=wire_name, state=encoded
            )
        )
        keys += [(team_id, key, position) for key in list_record_keys(record, last_command_id)]
        last_command_id = record.command_id
        copied_count += 1
        batch_bytes += len(encoded)
        if batch_bytes > _MAX_BATCH_BYTES:
            target.append(events, keys)
            events = []
            keys = []
            batch_bytes = 0
    if events:
        target.append(events, keys)
    return copied_count
