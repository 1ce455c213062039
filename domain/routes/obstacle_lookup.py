"""Queries for the blocked and rate-limited agents that keep a route from being answered."""

from collections.abc import Iterator

from teamlog.domain.messages.reasons import Explanation, explain_reason
from teamlog.domain.routes import ledger
from teamlog.domain.state.agents import Agent
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team


def has_any_obstacle(team: Team) -> bool:
    """Return whether any agent is blocked or rate-limited, or any merge is blocked."""
    if any(merge.blocked_cause for merge in team.merge_queue.merges.values()):
        return True
    agents = (team.leader, *team.agents.values())
    return any(agent.status in ("blocked", "rate_limited") for agent in agents)


def list_obstacles(team: Team, route_id: str | None) -> Iterator[tuple[Route, Explanation]]:
    """Yield each route that `route_id` depends on and whose owner is stopped, with the cause."""
    root = team.ledger.routes.get(route_id or "")
    if not root:
        return
    routes = ledger.list_subtree(team, root)
    for route in routes:  # the list grows during the iteration
        if route.status == "held":  # its prerequisites are earlier routes, so the loop terminates
            prerequisites = [
                team.ledger.routes[awaited_id] for awaited_id in route.pending_prerequisite_ids
            ]
            routes += [prerequisite for prerequisite in prerequisites if prerequisite not in routes]
        if merge := team.merge_queue.merges.get(route.id):
            awaited_route = team.ledger.routes.get(merge.awaited_route_id or "")
            if merge.status == "waiting" and awaited_route and awaited_route not in routes:
                routes.append(awaited_route)
            if merge.blocked_cause:
                yield route, Explanation(cause=merge.blocked_cause, action="teamlog merges")
        if route.status != "open" or route.owner not in team.inboxes:
            continue
        agent = team.get_agent(route.owner)
        if agent.obstacle and not agent.is_silent:
            yield route, Explanation(cause=agent.obstacle.detail, action=agent.obstacle.action)
        elif not agent.turn:
            explanation = explain_agent_status(team, agent)
            if explanation:
                yield route, explanation


def explain_agent_status(team: Team, agent: Agent) -> Explanation | None:
    """Explain why `agent` is blocked or rate-limited.

    Return None if it is neither, or if all of its permission requests have been decided.
    """
    if agent.status == "rate_limited":
        return explain_reason(team, reason="rate_limited", agent_id=agent.id)
    if agent.status != "blocked" or not agent.reason:
        return None
    approvals = [approval for approval in team.approvals.values() if approval.agent_id == agent.id]
    if not approvals:
        return explain_reason(team, reason=agent.reason, agent_id=agent.id)
    for approval in approvals:
        if not approval.choice:
            return Explanation(
                cause=f"{agent.id} asks to use {approval.tool} ({approval.id}), and needs a person",
                action=f"teamlog approve {approval.id}, or teamlog deny {approval.id}",
            )
    return None
