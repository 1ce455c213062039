"""Replies to the commands that request, list and decide approvals."""

from typing import NotRequired, TypedDict

from teamlog.domain.json_types import JsonObject
from teamlog.domain.replies import ErrorReply, Reply, SummaryReply
from teamlog.projections.views.approvals import PendingRequestsView


class PermissionDecision(TypedDict):
    behavior: str
    message: NotRequired[str]  # only with the behavior `deny`
    updatedPermissions: NotRequired[list[JsonObject]]  # the rule that the operator has added


class AskPermissionReply(Reply):
    decision: NotRequired[PermissionDecision]  # absent unless the operator has decided


class DecideApprovalReply(SummaryReply):
    id: str
    agent: str
    status: str
    rule: NotRequired[str]  # the rule that was added


class ApproveManyReply(SummaryReply):
    """The reply to `approve` with several ids."""

    results: list[DecideApprovalReply]


class RefusedDecisionReply(ErrorReply):
    """The request was closed with another outcome than the operator's decision."""

    id: str
    agent: str


class PendingRequestsReply(PendingRequestsView, Reply):
    """The reply to `approvals`."""
