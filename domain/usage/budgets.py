"""Token budgets: a team's and an agent's for each day, and a job's for its lifetime.

Usage is recorded when a turn ends, before the next message is admitted. So a budget is exceeded by
at most the turns that were running when it was reached.
"""

from collections.abc import Iterator
from typing import NamedTuple

from teamlog.domain import names
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.usage import BudgetKind, BudgetRaised, BudgetReached
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.routes import job_rules, ledger
from teamlog.domain.state.agents import COORDINATOR, OPERATOR, Agent
from teamlog.domain.state.jobs import Job
from teamlog.domain.state.teams import Team

_THRESHOLD_PERCENTS = (100, 80)


class Budget(NamedTuple):
    """A token budget, and how much of it is spent."""

    kind: BudgetKind
    name: str
    limit: int
    spent: int

    @property
    def is_exhausted(self) -> bool:
        return self.spent >= self.limit

    @property
    def title(self) -> str:
        if self.kind == "team":
            return "the team's daily token budget"
        if self.kind == "agent":
            return f"the daily token budget of {self.name}"
        return f"the token budget of {self.name}"

    @property
    def raise_command(self) -> str:
        return f"teamlog budget raise TOKENS{'' if self.kind == 'team' else f' {self.name}'}"


def select_lower_limit(requested: int | None, stored: int | None) -> int | None:
    """Return the stricter of two limits. None is no limit."""
    return min((limit for limit in (requested, stored) if limit), default=None)


def list_charged_agents(team: Team, agent_id: str) -> list[Agent]:
    """Return the worker `agent_id`, and those that spawned it or whose plan it executes."""
    agents: dict[str, Agent] = {}
    agent = team.agents.get(agent_id)
    while agent and agent.id not in agents:
        agents[agent.id] = agent
        job = team.work.jobs.get(agent.spawn.reserved_by or "")
        agent = team.agents.get(job.owner if job else agent.spawn.spawner or "")
    return list(agents.values())


def list_charged_jobs(team: Team, job_id: str | None) -> list[Job]:
    """Return the open job `job_id`, and those that it is nested in."""
    return list(job_rules.iter_job_and_ancestors(team, team.work.jobs.get(job_id or "")))


def find_charged_job_id(history: TeamHistory, route_id: str | None) -> str | None:
    """Return the open job of the route, or of its nearest ancestor that has one."""
    if not any(job.token_budget for job in history.team.work.jobs.values()):
        return None
    # A route can be settled and evicted before its turn ends, so its job is read from the log.
    for route in ledger.iter_route_and_ancestors(history, history.find_route(route_id)):
        if job := job_rules.find_dispatching_job(history, route):
            return job.id
    return None


def _get_daily_limit(configured_limit: int, raised: BudgetRaised | None, now: str) -> int:
    if raised and raised.until and now < raised.until:
        return max(configured_limit, raised.limit)
    return configured_limit


def _find_team_budget(team: Team, now: str) -> Budget | None:
    if not team.settings or not team.settings.daily_token_budget:
        return None
    usage = team.usage
    limit = _get_daily_limit(team.settings.daily_token_budget, usage.team_raise, now)
    spent = usage.day_tokens if now < usage.day_ends_at else 0
    return Budget(kind="team", name=team.id, limit=limit, spent=spent)


def _find_agent_budget(team: Team, agent: Agent, now: str) -> Budget | None:
    if not agent.daily_token_budget:
        return None
    usage = team.usage
    limit = _get_daily_limit(agent.daily_token_budget, usage.raise_by_agent.get(agent.id), now)
    spent = usage.day_tokens_by_agent.get(agent.id, 0) if now < usage.day_ends_at else 0
    return Budget(kind="agent", name=agent.id, limit=limit, spent=spent)


def _find_job_budget(job: Job) -> Budget | None:
    if not job.token_budget:
        return None
    return Budget(kind="job", name=job.id, limit=job.token_budget, spent=job.spent_tokens)


def _collect_budgets(team: Team, agents: list[Agent], jobs: list[Job], now: str) -> list[Budget]:
    budgets = [_find_team_budget(team, now)]
    budgets += [_find_agent_budget(team, agent, now) for agent in agents]
    budgets += [_find_job_budget(job) for job in jobs]
    return [budget for budget in budgets if budget]


def list_budgets(team: Team, now: str) -> list[Budget]:
    """Return every budget of the team, as of the ISO timestamp `now`."""
    return _collect_budgets(team, team.list_members(), list(team.work.jobs.values()), now)


def list_budgets_of_work(team: Team, agent_id: str, job_id: str | None, now: str) -> list[Budget]:
    """Return the budgets that a turn of `agent_id` for the job `job_id` is charged to."""
    agents = list_charged_agents(team, agent_id)
    return _collect_budgets(team, agents, list_charged_jobs(team, job_id), now)


def is_turn_within_budget(
    history: TeamHistory, agent_id: str, route_id: str | None, now: str
) -> bool:
    """Return whether `agent_id` may start a turn that serves `route_id`."""
    job_id = find_charged_job_id(history, route_id)
    budgets = list_budgets_of_work(history.team, agent_id, job_id, now)
    return not any(budget.is_exhausted for budget in budgets)


def describe_threshold(event: BudgetReached) -> str:
    budget = Budget(kind=event.kind, name=event.name, limit=event.limit, spent=event.spent)
    description = (
        f"{event.percent}% of {budget.title} is spent: {event.spent:,} of {event.limit:,}."
    )
    if budget.is_exhausted:
        description += " No new turn starts under it, and its messages wait."
    return f"{description} To raise it: {budget.raise_command}"


def report_threshold(team: Team, previously_spent: int, budget: Budget) -> Iterator[Event]:
    """Tell the operator of the highest threshold that `budget` has just passed, if any."""
    for percent in _THRESHOLD_PERCENTS:
        if previously_spent * 100 < budget.limit * percent <= budget.spent * 100:
            reached = BudgetReached(
                kind=budget.kind,
                name=budget.name,
                limit=budget.limit,
                percent=percent,
                spent=budget.spent,
            )
            yield reached
            yield MessageAccepted(
                message_id=derive_message_id(f"budget {team.version}"),
                recipient=OPERATOR,
                sender=COORDINATOR,
                content=describe_threshold(reached),
                kind="fyi",
                chat=team.chat.default_chat,
            )
            return


def raise_budget(
    team: Team, name: str | None, limit: int, now: str, day_ends_at: str
) -> BudgetRaised:
    """Raise the budget of the agent or job `name`, or else the team's, to `limit`."""
    budget = _resolve_budget(team, name, now)
    minimum_limit = max(budget.limit, budget.spent) + 1
    if limit < minimum_limit:
        raise StateError(
            reason="budget_not_raised",
            message=f"{limit:,} tokens would not raise {budget.title}: its limit is "
            f"{budget.limit:,}, and {budget.spent:,} are spent.",
            action=f"Give the new total, which must be at least {minimum_limit:,}.",
        )
    until = None if budget.kind == "job" else day_ends_at
    return BudgetRaised(kind=budget.kind, name=budget.name, limit=limit, until=until)


def _resolve_budget(team: Team, name: str | None, now: str) -> Budget:
    for budget in list_budgets(team, now):
        if name is None and budget.kind == "team":
            return budget
        is_named = name and names.normalize_name(name) == names.normalize_name(budget.name)
        if is_named and budget.kind != "team":
            return budget
    subject = "The team" if name is None else repr(name[:64])
    raise ValidationError(
        reason="no_budget", message=f"{subject} has no token budget.", action="teamlog budget"
    )
