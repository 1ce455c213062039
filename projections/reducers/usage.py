"""The reducers of token usage and of token budgets."""

from teamlog.domain.events.usage import BudgetRaised, UsageRecorded
from teamlog.domain.state.teams import Team
from teamlog.domain.state.usage import UsageCursor
from teamlog.domain.usage import budgets
from teamlog.projections.reducers.registry import register_reducer


def _create_cursor(event: UsageRecorded, timestamp: str) -> UsageCursor:
    return UsageCursor(
        transcript=event.transcript,
        offset=event.offset,
        route_id=event.route_id,
        recorded_at=timestamp,
        context_tokens=event.context_tokens,
        context_window=event.context_window,
    )


@register_reducer(UsageRecorded)
def _apply_usage(team: Team, event: UsageRecorded, position: int, timestamp: str) -> None:
    usage = team.usage
    token_count = event.total_tokens
    agent_id = event.agent_id
    usage.tokens_by_agent[agent_id] = usage.tokens_by_agent.get(agent_id, 0) + token_count
    usage.cursor_by_agent[agent_id] = _create_cursor(event, timestamp)
    for job in budgets.list_charged_jobs(team, event.job_id):
        job.spent_tokens += token_count
    if timestamp < event.day_ends_at:  # otherwise its day ended before it was recorded
        _add_to_day(team, event)


def _add_to_day(team: Team, event: UsageRecorded) -> None:
    """If the hosts' time zones differ, the first event of a day determines when that day ends."""
    usage = team.usage
    if event.at >= usage.day_ends_at:
        usage.day_ends_at = event.day_ends_at
        usage.day_tokens = 0
        usage.day_tokens_by_agent = {}
    usage.day_tokens += event.total_tokens
    for agent in budgets.list_charged_agents(team, event.agent_id):
        previous_count = usage.day_tokens_by_agent.get(agent.id, 0)
        usage.day_tokens_by_agent[agent.id] = previous_count + event.total_tokens


@register_reducer(BudgetRaised)
def _apply_budget_raise(team: Team, event: BudgetRaised, position: int, timestamp: str) -> None:
    match event.kind:
        case "team":
            team.usage.team_raise = event
        case "agent":
            team.usage.raise_by_agent[event.name] = event
        case "job":
            team.work.jobs[event.name].token_budget = event.limit
