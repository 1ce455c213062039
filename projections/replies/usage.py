"""Replies to `usage` and `budget`, and to queries of the token usage on another host."""

from typing import NotRequired, TypedDict

from teamlog.domain.replies import Reply
from teamlog.projections.views.usage import BudgetView


class AgentUsage(TypedDict):
    """An agent's total tokens, and the size of its current context."""

    tokens: int
    context_tokens: int | None
    context_window: int | None


class AgentUsageReply(Reply):
    agents: dict[str, AgentUsage]


class UsageRow(TypedDict):
    input: int
    cached: int
    output: int
    tokens: int
    responses: int
    estimated_cost_usd: float | None  # of the tokens that have a list price; None if none has
    unpriced_tokens: int
    # Only in the row of an agent that is in the team:
    context_tokens: NotRequired[int | None]
    context_window: NotRequired[int | None]


class UsageReport(Reply):
    """The usage on one or more hosts."""

    total: UsageRow
    agents: dict[str, UsageRow]
    routes: dict[str, UsageRow]
    days: dict[str, UsageRow]
    missing_transcripts: list[str]


class UsageReply(UsageReport):
    hosts_unreachable: list[str]


class BudgetListReply(Reply):
    budgets: list[BudgetView]
