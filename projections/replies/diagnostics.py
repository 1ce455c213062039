"""Replies to `why`, `diagnose`, `replay` and `doctor`."""

from typing import NotRequired, TypedDict, final

from teamlog.domain.replies import Reply
from teamlog.projections.replies.merges import CommitOrigin
from teamlog.projections.views.jobs import ExplainedJobView
from teamlog.projections.views.log import EventView
from teamlog.projections.views.routes import RouteView
from teamlog.projections.views.schedules import ScheduleView
from teamlog.projections.views.teams import TeamView


class StepView(EventView):
    elapsed_s: float | None  # since the previous step


class SubjectStatus(TypedDict):
    """The current status of the subject of `why`. Its kind determines the optional keys."""

    status: str
    waiting_for: NotRequired[str | None]
    detail: NotRequired[str | None]
    action: NotRequired[str | None]
    evidence: NotRequired[str | None]
    reason: NotRequired[str | None]
    origin: NotRequired[CommitOrigin]


class ExplanationReply(Reply):
    """The reply to `why`."""

    kind: str
    id: str
    status: str
    waiting_for: str | None
    detail: str | None
    action: str | None
    evidence: NotRequired[str | None]
    origin: NotRequired[CommitOrigin]  # only for a commit
    steps: list[StepView]
    more: bool


class DiagnosisReply(Reply):
    team: str
    stuck: list[ExplanationReply]
    more: bool
    notes: list[str]


class StateVersion(TypedDict):
    version: int
    digest: str
    ts: str | None


@final
class ReplayReply(TeamView, StateVersion, Reply):
    routes: list[RouteView]
    jobs: list[ExplainedJobView]
    schedules: list[ScheduleView]


# The class syntax cannot declare the key `from`.
StateChange = TypedDict("StateChange", {"path": str, "from": object, "to": object})
_VersionRange = TypedDict("_VersionRange", {"from": StateVersion, "to": StateVersion})


class StateDiffReply(_VersionRange, StateVersion, Reply):
    """The reply to `replay --diff`. The keys of `StateVersion` repeat those of `to`."""

    changes: list[StateChange]


class CheckResult(TypedDict):
    name: str
    status: str
    detail: str


class DoctorReply(Reply):
    checks: list[CheckResult]
