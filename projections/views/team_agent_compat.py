"""The keys of team-agent's replies, which scripts that were written for it read."""

from collections import Counter
from itertools import chain, islice
from typing import TypedDict

from teamlog.domain.state.agents import READY_STATUSES
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.projections.views.teams import TeamView

_TASK_STATUS_BY_ROUTE_STATUS = {"held": "pending", "need": "blocked", "error": "needs_retry"}
_MAX_TASKS = 100


class AgentHealthView(TypedDict):
    agent_id: str
    status: str
    current_task_id: str | None


class TaskView(TypedDict):
    id: str
    title: str
    assignee: str
    status: str


class ResultCountsView(TypedDict):
    total: int
    by_status: dict[str, int]


class CompatibleStatusView(TypedDict):
    tmux_session_present: bool
    leader_attach_command: str
    ready: bool
    not_ready: list[str]
    agent_health: dict[str, AgentHealthView]
    tasks: list[TaskView]
    messages: dict[str, int]  # undelivered messages, by status
    results: ResultCountsView
    latest_results: list[dict[str, str]]


def build_compatible_status_view(team: Team, view: TeamView) -> CompatibleStatusView:
    """Return the keys that team-agent's `status` has and `view` lacks."""
    agents = view["agents"]
    not_ready = [name for name, agent in agents.items() if agent["status"] not in READY_STATUSES]
    open_route_ids = islice(chain.from_iterable(team.ledger.assigned.values()), _MAX_TASKS)
    return {
        "tmux_session_present": any(agent.is_running for agent in team.agents.values()),
        "leader_attach_command": "teamlog attach",
        "ready": not not_ready,
        "not_ready": not_ready,
        "agent_health": {
            name: {
                "agent_id": name,
                "status": agent["status"].upper(),
                "current_task_id": agent["serves"],
            }
            for name, agent in agents.items()
        },
        "tasks": [_build_task_view(team.ledger.routes[route_id]) for route_id in open_route_ids],
        "messages": Counter(message["status"] for message in view["queued_messages"]),
        "results": count_results(team),
        "latest_results": team.ledger.latest_answers,
    }


def _build_task_view(route: Route) -> TaskView:
    default_status = "running" if route.delivered_count else "ready"
    return {
        "id": route.task_id or route.id,
        "title": route.summary,
        "assignee": route.owner,
        "status": _TASK_STATUS_BY_ROUTE_STATUS.get(route.status, default_status),
    }


def count_results(team: Team) -> ResultCountsView:
    return {
        "total": sum(team.ledger.outcome_counts.values()),
        "by_status": team.ledger.outcome_counts,
    }
