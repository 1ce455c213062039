"""The handler that raises a token budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain.commands.usage import RaiseBudget
from teamlog.domain.events.usage import BudgetRaised
from teamlog.domain.times import format_timestamp
from teamlog.domain.usage import budgets
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.providers.usage_scanner import format_day_end
from teamlog.projections.views.usage import build_budget_views

if TYPE_CHECKING:
    from teamlog.projections.replies.usage import BudgetListReply


@register_handler(RaiseBudget)
async def raise_budget(context: CommandContext, command: RaiseBudget) -> BudgetListReply:
    await context.authorize_operator("raise a budget")
    now = context.now
    timestamp = format_timestamp(now)

    def decide_events() -> list[BudgetRaised]:
        raised = budgets.raise_budget(
            context.team, command.name, command.limit, timestamp, format_day_end(now)
        )
        return [raised]

    await context.execute(decide_events)
    return {"ok": True, "budgets": build_budget_views(context.team, timestamp)}
