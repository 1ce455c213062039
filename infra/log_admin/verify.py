"""Reads a whole log without relying on its projections, to verify it or to rebuild them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from teamlog.domain import schema
from teamlog.domain.errors import StorageError
from teamlog.domain.events.base import ENVELOPE_FIELDS, CustomEvent, Event, EventRecord
from teamlog.domain.history import TeamHistory, list_record_keys
from teamlog.domain.log.invariants import InvariantError, Invariants
from teamlog.domain.state.teams import Team
from teamlog.infra.log.index import HistoryIndex
from teamlog.infra.log.repository import select_team
from teamlog.infra.log.snapshots import InvalidSnapshotError, SnapshotStore
from teamlog.infra.log.store import EventLog
from teamlog.infra.log.stream import Stream, compute_state_digest
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.workspace import Workspace
from teamlog.projections.fold import FOLD_ERRORS, apply_record

if TYPE_CHECKING:
    from teamlog.projections.replies.log import RebuildReply, VerifyReply

ProgressCallback = Callable[[int], object]  # receives the number of events since its last call

_PROGRESS_INTERVAL_EVENTS = 5000


def check_event_fields(event: Event) -> None:
    """Raise `InvariantError` if the fields of a decoded event do not match its type."""
    if type(event) is CustomEvent:
        fields = event.fields
        if not isinstance(fields, dict) or not fields.keys().isdisjoint(ENVELOPE_FIELDS):
            raise InvariantError("its data is not an object, or has a reserved field name")
    elif problems := schema.list_field_errors(type(event), event.__dict__, "a field"):
        raise InvariantError("; ".join(problems))


class StreamVerifier(TeamHistory):
    """Folds a team's events from the first, and checks each one."""

    def __init__(self, log: EventLog, team_id: str) -> None:
        self._log = log
        self.team = Team(team_id)
        self.last_consistent_position = 0  # the last position at which no commit was incomplete

    def find_position(self, key: str) -> int | None:
        position = self._log.find_position(self.team.id, key)
        return position if position and position <= self.team.version else None

    def get_record(self, position: int) -> EventRecord:
        return self._log.get_record(self.team.id, position)

    def verify_records(self, check_keys: bool = True) -> Iterator[EventRecord]:
        """Yield each record after it is checked and folded. Raises `StorageError` at a bad one.

        With `check_keys`, each lookup key of an event must be stored with its position.
        """
        team_id = self.team.id
        invariants = Invariants(self, PROVIDERS)
        last_command_id = None
        for record in self._log.read_records(team_id):
            try:
                check_event_fields(record.event)
                invariants.check_event(record.event)
                if check_keys:
                    for key in list_record_keys(record, last_command_id):
                        if self._log.find_position(team_id, key) != record.position:
                            raise InvariantError(f"the table of ids has lost {key!r}")
                apply_record(self.team, record)
            except FOLD_ERRORS as error:
                raise self._log.create_damage_error(error, team_id, record.position) from None
            last_command_id = record.command_id
            if not invariants.pending_requirements:
                self.last_consistent_position = record.position
            yield record
        if invariants.pending_requirements:
            problem = next(iter(invariants.pending_requirements.values()))
            raise self._log.create_damage_error(
                f"it is missing: {problem}", team_id, self.team.version + 1
            )


def verify_log(
    workspace: Workspace, requested_team: str | None, on_progress: ProgressCallback
) -> VerifyReply:
    """Verify a team's events and snapshots, and return its summary. Raises `StorageError`.

    Unless `requested_team` is a team id, all teams are verified, since only a fold shows their
    names and which of them is running.
    """
    log = EventLog(workspace.log_location, writable=False)
    snapshot_store = SnapshotStore(workspace.projections_path, writable=False)
    team_ids = log.list_team_ids()
    if requested_team and requested_team in team_ids:
        team_ids = [requested_team]
    teams = []
    projection_statuses = {}
    for team_id in team_ids:
        team, projection_status = _verify_team(log, snapshot_store, team_id, on_progress)
        teams.append(team)
        projection_statuses[team_id] = projection_status
    selected_team = select_team(teams, requested_team, must_be_started=False)
    return {**_build_summary(selected_team), "projections": projection_statuses[selected_team.id]}


def _build_summary(team: Team) -> RebuildReply:
    return {
        "ok": True,
        "team": team.id,
        "version": team.version,
        "digest": compute_state_digest(team),
    }


def _verify_team(
    log: EventLog, snapshot_store: SnapshotStore, team_id: str, on_progress: ProgressCallback
) -> tuple[Team, str]:
    """Return the team's folded state, and the status of its projections."""
    last_keyed_position = log.get_last_keyed_position(team_id)
    verifier = StreamVerifier(log, team_id)
    digests, projection_status = _read_snapshot_digests(log, snapshot_store, team_id)
    for record in verifier.verify_records():
        position = record.position
        if position in digests and digests[position] != compute_state_digest(verifier.team):
            raise StorageError(
                reason="projection_differs",
                message=(
                    f"The snapshot of team {team_id} at position {position} disagrees with the log."
                ),
                action="teamlog rebuild",
                position=position,
            )
        if not position % _PROGRESS_INTERVAL_EVENTS:
            on_progress(_PROGRESS_INTERVAL_EVENTS)
    on_progress(verifier.team.version % _PROGRESS_INTERVAL_EVENTS)
    if last_keyed_position > verifier.team.version:
        cause = f"it is missing, and the table of ids goes on to position {last_keyed_position}"
        raise log.create_damage_error(cause, team_id, verifier.team.version + 1)
    return verifier.team, projection_status


def _read_snapshot_digests(
    log: EventLog, snapshot_store: SnapshotStore, team_id: str
) -> tuple[dict[int, str], str]:
    """Return each snapshot's digest by version, and the status `match`, `none` or `unusable`.

    Projections that are detectably damaged are never used, so they do not fail the verification.
    """
    digests: dict[int, str] = {}
    try:
        snapshot = snapshot_store.load(team_id)
        HistoryIndex(snapshot_store, team_id, snapshot).verify_checksums()
        while snapshot:
            version = snapshot.team.version
            if snapshot.head_hash != log.get_hash(team_id, version):
                raise InvalidSnapshotError
            digests[version] = compute_state_digest(snapshot.team)
            snapshot = snapshot_store.load(team_id, max_version=version - 1)
    except InvalidSnapshotError:
        return digests, "unusable"
    return digests, "match" if digests else "none"


def build_projections(
    workspace: Workspace, requested_team: str | None, path: str, on_progress: ProgressCallback
) -> RebuildReply:
    """Build all teams' projections in a new file at `path`, and return one team's summary.

    The current file is not touched, so teams keep running and an interruption is harmless.
    """
    log = EventLog(workspace.log_location, writable=False)
    snapshot_store = SnapshotStore(path, writable=True)
    try:
        streams = [
            Stream(log, snapshot_store, team_id, on_progress) for team_id in log.list_team_ids()
        ]
        for stream in streams:
            stream.save_snapshot()
    finally:
        snapshot_store.close()
    teams = [stream.team for stream in streams]
    return _build_summary(select_team(teams, requested_team, must_be_started=False))


def install_projections(workspace: Workspace, path: str) -> None:
    """Replace the workspace's projections by the file at `path`."""
    snapshot_store = SnapshotStore(workspace.projections_path, writable=True)
    snapshot_store.reset(replacement_path=path)
    snapshot_store.close()


def count_events(workspace: Workspace) -> int:
    """Return the number of events of all teams in the workspace."""
    log = EventLog(workspace.log_location, writable=False)
    return sum(log.get_last_position(team_id) for team_id in log.list_team_ids())
