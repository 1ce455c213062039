"""The streams of all teams in one workspace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.state.teams import Team
from teamlog.infra.log.snapshots import InvalidSnapshotError, SnapshotStore
from teamlog.infra.log.store import EventLog
from teamlog.infra.log.stream import Stream
from teamlog.infra.workspace import Workspace, create_no_team_error

T = TypeVar("T")

DEFAULT_TEAM_ID = "current"
MAX_FOLLOWED_EVENTS = 1000  # a stream that is further behind the log is reloaded instead


class TeamRepository:
    """Opens a workspace's log and snapshot store, and holds one `Stream` for each team."""

    def __init__(self, workspace: Workspace, writable: bool) -> None:
        self.workspace_key = workspace.key
        self.log = EventLog(workspace.log_location, writable)
        self._snapshot_store = SnapshotStore(workspace.projections_path, writable)
        self.streams: dict[str, Stream] = {}
        # Set when a reload fails. From then on, the state in memory may differ from the log.
        self.load_error: TeamlogError | None = None
        self.on_load_error: Callable[[TeamlogError], object] = lambda _: None
        for team_id in self.log.list_team_ids():
            self.get_stream(team_id)

    def close(self) -> None:
        """Save a snapshot of each team, unless a reload has failed, and close both stores."""
        if not self.load_error:
            for stream in self.streams.values():
                stream.save_snapshot()
        self._snapshot_store.close()
        if self._snapshot_store.writable:
            self.log.checkpoint_wal()  # closing does not checkpoint while a reader is connected
        self.log.close()

    def get_stream(self, team_id: str) -> Stream:
        """Return the stream of `team_id`, loading it on first use. It is empty for a new team."""
        if team_id not in self.streams:
            self.streams[team_id] = self.retry_after_rebuild(
                lambda: Stream(self.log, self._snapshot_store, team_id)
            )
        return self.streams[team_id]

    def retry_after_rebuild(self, operation: Callable[[], T]) -> T:
        """Return `operation()`. If it finds the projections invalid, rebuild them and retry."""
        try:
            return operation()
        except InvalidSnapshotError:
            self.rebuild_projections()
            return operation()

    def rebuild_projections(self, replacement_path: str | None = None) -> None:
        """Discard the snapshot store and reload every stream.

        `replacement_path` is a projections file built from this log, to continue from.
        """
        for stream in self.streams.values():
            stream.commit()
        self._snapshot_store.reset(replacement_path)
        with self._record_load_error():
            for stream in self.streams.values():
                if replacement_path:
                    self.retry_after_rebuild(stream.load)
                else:
                    stream.load()

    def reload_stream(self, stream: Stream) -> None:
        """Reload `stream` after a failed commit. If the log is unreadable, set `load_error`."""
        with suppress(TeamlogError), self._record_load_error():
            self.retry_after_rebuild(stream.load)

    def follow_log(self, stream: Stream, version: int | None) -> list[Event] | None:
        """Discard the staged events, and fold those that other hosts stored, up to `version`.

        A `version` of None means the end of the log. Returns the folded events, or None if the
        stream was reloaded instead.
        """
        with suppress(TeamlogError, InvalidSnapshotError, StopIteration):
            if version is None:
                version = self.log.get_last_position(stream.id)
            if 0 <= version - stream.stored_version <= MAX_FOLLOWED_EVENTS:
                if stream.stored_version < stream.team.version:
                    stream.roll_back()
                return [record.event for record in stream.follow_log(version)]
        self.reload_stream(stream)
        return None

    @contextmanager
    def _record_load_error(self) -> Iterator[None]:
        """Keep and report the first `TeamlogError` that the block raises, and re-raise it."""
        try:
            yield
        except TeamlogError as error:
            if not self.load_error:
                self.load_error = error
                self.on_load_error(error)
            raise

    @contextmanager
    def bulk_transaction(self, stream: Stream) -> Iterator[None]:
        """Store all events that the block stages, or none. After a failure, reload `stream`."""
        try:
            with stream.bulk_transaction():
                yield
        except InvalidSnapshotError:
            # The log has every event; only the projections could not be stored.
            self.rebuild_projections()
        except BaseException:
            self.reload_stream(stream)
            raise

    def purge_team(self, stream: Stream) -> None:
        """Delete the team's events and its projections."""
        self.log.purge_team(stream.id)
        self.rebuild_projections()

    def select_stream(self, requested_team: str | None, must_be_started: bool = True) -> Stream:
        """Return the stream of the team that `select_team` selects."""
        teams = (stream.team for stream in self.streams.values())
        return self.streams[select_team(teams, requested_team, must_be_started=must_be_started).id]

    def select_or_create_stream(self, requested_team: str | None) -> Stream:
        """Select a stream, or create an empty one, for a command that may precede its team."""
        try:
            return self.select_stream(requested_team, must_be_started=False)
        except TeamlogError as error:
            if error.reason == "team_ambiguous":
                raise
            return self.get_stream(requested_team or DEFAULT_TEAM_ID)


def select_team(teams: Iterable[Team], id_or_name: str | None, must_be_started: bool) -> Team:
    """Return the team with `id_or_name`; without one, the only running team, or the only team.

    A log can hold events before its team is started. With `must_be_started`, such a team is
    ignored. Raises `TeamlogError` unless exactly one team matches.
    """
    candidates = [team for team in teams if team.settings or (team.version and not must_be_started)]
    if not candidates:
        raise create_no_team_error()
    started_teams = [team for team in candidates if team.settings]
    if id_or_name:
        matches = [team for team in candidates if team.id == id_or_name]
        if not matches:
            matches = [team for team in started_teams if team.config.name == id_or_name]
    else:
        running_teams = [team for team in candidates if team.running]
        matches = running_teams or started_teams or candidates
    if len(matches) == 1:
        return matches[0]
    if matches:
        reason = "team_ambiguous"
        message = "This workspace has several teams."
    else:
        reason = "unknown_team"
        message = f"There is no team {id_or_name!r} here."
    team_ids = [team.id for team in matches or candidates]
    raise ValidationError(
        reason=reason,
        message=message,
        action=f"Pass --team with one of: {', '.join(team_ids)}.",
        teams=team_ids,
    )
