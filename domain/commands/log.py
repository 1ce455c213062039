"""Commands that watch and maintain the event log."""

from teamlog.domain.commands.base import Command


class WatchLog(Command, wire_name="watch"):
    """Wait until the log's version differs from `after`."""

    after: int
    timeout_s: float = 60


class AdoptProjections(Command, wire_name="adopt-projections"):
    """Replace the stored projections with the file at `path`."""

    path: str


class AppendEvents(Command, wire_name="append"):
    """Append a file of events to the log, all or none."""

    path: str  # a JSON Lines file
    expect_version: int | None = None
    key: str | None = None


class ImportEvents(Command, wire_name="import"):
    """Import the log at `path`."""

    path: str


class PurgeTeam(Command, wire_name="purge"):
    """Delete the log of a stopped team."""
