"""The view of a token budget."""

from typing import TypedDict

from teamlog.domain.state.teams import Team
from teamlog.domain.usage import budgets


class BudgetView(TypedDict):
    kind: str
    name: str
    limit: int
    spent: int
    exhausted: bool
    action: str


def build_budget_views(team: Team, now: str) -> list[BudgetView]:
    return [
        {
            "kind": budget.kind,
            "name": budget.name,
            "limit": budget.limit,
            "spent": budget.spent,
            "exhausted": budget.is_exhausted,
            "action": budget.raise_command,
        }
        for budget in budgets.list_budgets(team, now)
    ]
