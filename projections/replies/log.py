"""Replies to the commands that watch, append to, verify, copy and delete the log."""

from typing import TypedDict, final

from teamlog.domain.replies import Reply


class WatchLogReply(Reply):
    version: int


class AppendReply(Reply):
    status: str
    team: str
    version: int
    count: int


class TeamDigest(TypedDict):
    team: str
    version: int
    digest: str


@final
class RebuildReply(TeamDigest, Reply):
    pass


class VerifyReply(TeamDigest, Reply):
    projections: str


class ExportReply(Reply):
    count: int
    path: str


class SkippedLine(TypedDict):
    file: str
    line: int
    error: str


class SkipReport(TypedDict, total=False):
    """The keys that only the import of a team-agent directory has."""

    skipped: list[SkippedLine]
    skipped_count: int


class ImportReply(SkipReport, Reply):
    status: str
    team: str
    count: int
    version: int
    agents: list[str]
    uncertain: int


class SalvagedTeam(ImportReply):
    lost: int  # the number of events that were not copied
    fault: str | None


class SalvageReply(Reply):
    """The reply to `rebuild --salvage`."""

    count: int
    teams: list[SalvagedTeam]
    log: str
    original: str


class PurgeReply(Reply):
    team: str
    count: int


class MoveLogReply(Reply):
    count: int
    teams: list[TeamDigest]
    log: str
    original: str
