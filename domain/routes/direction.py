"""Who may assign a route to whom. The tree of routes has no cycle, and a bounded depth."""

from teamlog.domain import limits
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes import job_rules, ledger
from teamlog.domain.state.agents import COORDINATOR, OPERATOR
from teamlog.domain.state.routes import Route


def check_direction(
    history: TeamHistory, message: MessageAccepted, served_route: Route | None, adds_level: bool
) -> None:
    """Raise `TeamlogError` if the recipient of `message` may not own a route of the sender.

    `served_route` is the route that the sender works on. `adds_level` is whether the message adds a
    level to the tree of routes.
    """
    sender = message.sender
    waiting_agent_ids = [
        route.receiver
        for route in ledger.iter_route_and_ancestors(history, served_route)
        if not route.outcome and route.owner != COORDINATOR and route.receiver != OPERATOR
    ]
    agent = history.team.agents.get(message.recipient)
    if agent and agent.spawn.reserved_by and sender != OPERATOR:
        raise StateError(
            reason="reserved",
            message=f"{agent.id} is reserved by {agent.spawn.reserved_by}.",
            action="Give it to another agent, or send it as kind fyi.",
        )
    if message.kind == "task":
        job_rules.check_direction(history.team, sender=sender, recipient=message.recipient)
    if message.recipient in waiting_agent_ids:
        raise StateError(
            reason="wrong_direction",
            message=f"{message.recipient} is waiting for you, so you cannot assign it a route.",
            action="End your turn with a line that starts NEED:, or send it as kind fyi.",
        )
    depth = len(waiting_agent_ids)
    if adds_level and message.kind == "task" and depth >= limits.MAX_DELEGATION_DEPTH:
        raise ValidationError(
            reason="too_deep",
            message=f"{depth} agents are already above you ({', '.join(waiting_agent_ids)}).",
            action="Do it yourself, transfer your task, or end your turn with NEED:.",
        )
