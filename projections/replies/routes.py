"""Replies to the commands that list, wait for, answer and cancel routes."""

from typing import NotRequired, TypedDict

from teamlog.domain.json_types import JsonObject
from teamlog.domain.replies import Reply
from teamlog.domain.routes.envelopes import Envelope
from teamlog.projections.replies.teams import CoordinatorStatus
from teamlog.projections.views.routes import RouteView
from teamlog.projections.views.team_agent_compat import ResultCountsView
from teamlog.projections.views.teams import QueuedMessageView
from teamlog.projections.views.waiting import AnswerView, WaitResultView


class RouteListReply(Reply):
    routes: list[RouteView]
    more: bool


class HaltedAgentView(TypedDict):
    agent_id: str
    status: str
    detail: str | None
    action: str | None


class StuckListReply(RouteListReply):
    agents: list[HaltedAgentView]
    messages: list[QueuedMessageView]


class WaitReply(Reply):
    status: str
    results: list[WaitResultView]


class CollectedResult(TypedDict):
    agent_id: str
    task_id: str
    status: str
    summary: str
    tests: list[JsonObject]
    result_id: str | None
    route_id: str
    created_at: str
    outcome: AnswerView


class CollectedCounts(ResultCountsView):
    collected: int


class CollectReply(Reply):
    collected: list[Envelope]
    collected_results: list[CollectedResult]
    more: bool
    results: CollectedCounts
    state_file: str
    coordinator: CoordinatorStatus
    # Always empty. Scripts that were written for team-agent read them:
    delivered_messages: list[str]
    invalid_results: list[str]


class ReportResultReply(Reply):
    status: str
    route_id: str
    receiver: str
    # With the status `answered`:
    outcome_status: NotRequired[str]
    revision: NotRequired[int]
    result_id: NotRequired[str]
    note: NotRequired[str]  # with the status `submitted`


class CancelRouteReply(Reply):
    status: str
    routes: list[str]
    message_id: NotRequired[str]  # only if a queued follow-up message was canceled


class UpdateStateReply(Reply):
    agent_id: str


class MuteStuckReply(Reply):
    agent_id: str
    routes: list[str]


class AcknowledgeIdleReply(Reply):
    team: str
    expires_at: str
