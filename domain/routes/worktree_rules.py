"""When a route waits for git or for a check. `domain.changes` has the decisions that follow."""

from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import Agent
from teamlog.domain.state.messages import Message
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team


def find_route_to_update(team: Team, agent: Agent, message: Message) -> Route | None:
    """Return the task that `message` begins, if the agent's worktree must be updated first."""
    if not agent.own_worktree:
        return None
    route = team.ledger.routes.get(message.served_route_id or "")
    if not route or route.owner != agent.id or route.outcome or route.kind != "task":
        return None
    if route.delivered_count or route.work.is_worktree_updated:
        return None
    return route


def is_worktree_task(team: Team, route: Route) -> bool:
    owner = team.agents.get(route.owner)
    return owner is not None and route.kind == "task" and owner.own_worktree is not None


def needs_verification(team: Team, route: Route) -> bool:
    """Return whether an answer to `route` is submitted, rather than settling it at once."""
    return route.check is not None or is_worktree_task(team, route)


def find_route_check(history: TeamHistory, route: Route) -> str | None:
    """Return the route's own check, or else the default one of an owner that has a worktree."""
    if route.check or not is_worktree_task(history.team, route):
        return route.check
    return history.get_agent_definition(route.owner).check
