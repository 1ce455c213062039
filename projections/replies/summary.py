"""The reply to `summary`."""

from typing import TypedDict

from teamlog.domain.replies import Reply
from teamlog.projections.replies.usage import UsageRow
from teamlog.projections.views.usage import BudgetView


class AttentionItem(TypedDict):
    """Something that waits for the operator."""

    id: str
    kind: str
    text: str
    action: str | None


class TaskItem(TypedDict):
    id: str
    agent: str
    status: str
    task: str
    detail: str | None  # the start of its answer, or what it waits for


class TaskList(TypedDict):
    count: int
    items: list[TaskItem]  # the newest 200


class MergeItem(TypedDict):
    id: str
    agent: str
    target: str
    commit: str
    commit_count: int
    task: str


class MergeList(TypedDict):
    count: int
    commit_count: int
    items: list[MergeItem]  # the newest 200


class AgentTime(TypedDict):
    working_s: float
    rate_limited_s: float
    blocked_s: float  # at a permission request or another dialog


class SummaryReport(Reply):
    team: str
    since: str
    until: str
    needs_you: list[AttentionItem]
    finished: TaskList
    failed: TaskList
    open: TaskList
    merged: MergeList
    time: dict[str, AgentTime]
    usage: dict[str, UsageRow]
    total_usage: UsageRow
    budgets: list[BudgetView]
