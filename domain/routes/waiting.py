"""Waiting for answers. An answer is either returned by `wait` or pasted, never both."""

from dataclasses import dataclass

from teamlog.domain.commands.routes import WaitForAnswers
from teamlog.domain.errors import ValidationError, create_argument_error
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageCanceled, MessageConsumed
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes import ledger, obstacle_lookup, timeouts
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.teams import Team


@dataclass(frozen=True)
class WaitTarget:
    """A route or an agent that a caller waits for."""

    route_id: str | None  # None: `owner` has had no task from the caller
    owner: str


def resolve_targets(history: TeamHistory, command: WaitForAnswers, caller: str) -> list[WaitTarget]:
    """Return the distinct targets in `command.on`; by default, all pending routes of `caller`."""
    references = [command.on] if isinstance(command.on, str) else command.on
    if command.need is not None and command.need < 1:
        raise create_argument_error(f"`need` must be at least 1, not {command.need}")
    if not references:
        return [
            WaitTarget(route_id=route.id, owner=route.owner)
            for route in ledger.iter_pending_routes(history.team, caller)
        ]
    resolved_targets = [
        _resolve_target(history, caller, reference) for reference in dict.fromkeys(references)
    ]
    distinct_targets = list(dict.fromkeys(resolved_targets))
    target_count = len(distinct_targets)
    if command.need is not None and command.need > target_count:
        raise create_argument_error(
            f"`need` must be from 1 to {target_count}, the number waited on"
        )
    return distinct_targets


def _resolve_target(history: TeamHistory, caller: str, reference: str) -> WaitTarget:
    route = history.find_route(reference)
    owner = route.owner if route else ledger.resolve_owner_name(history.team, caller, reference)
    if owner == caller:
        raise ValidationError(
            reason="wait_on_self",
            message="You cannot wait for yourself.",
            action="Name someone else.",
        )
    if not route:
        route = ledger.find_route_by_owner(history, caller=caller, owner=owner)
    if route and caller not in (route.receiver, LEADER, OPERATOR):
        raise ledger.create_not_receiver_error(route, action="Wait on a task that you sent.")
    return WaitTarget(route_id=route.id if route else None, owner=owner)


def has_answer(team: Team, route_id: str) -> bool:
    """Return whether the route has an outcome, a question or an error, or has been evicted."""
    route = team.ledger.routes.get(route_id)
    return not route or route.status not in ("held", "open")


def is_wait_over(team: Team, target: WaitTarget) -> bool:
    """Return whether `target` has an answer, or will get none without an intervention."""
    if not target.route_id:
        if target.owner == OPERATOR:
            return True
        return team.get_agent(target.owner).status not in ("busy", "starting")
    if has_answer(team, target.route_id):
        return True
    route = team.ledger.routes[target.route_id]
    if route.owner == COORDINATOR:  # an agent that kept waiting would never read a step's question
        return any(child.unread_receipt_ids for child in ledger.iter_children(team, route))
    return (
        timeouts.is_route_stale(team, route)
        and route.id not in team.get_agent(route.owner).unfinished_route_ids
    )


def list_obstacle_notices(team: Team, caller: str, wait_targets: list[WaitTarget]) -> list[str]:
    """Return the ids of the notices queued for `caller` about agents that block `wait_targets`."""
    inbox = team.inboxes.get(caller)
    if not inbox or not inbox.waiting:
        return []
    notice_id_by_agent = {
        agent.id: str(agent.notice_id)
        for agent in (team.leader, *team.agents.values())
        if agent.notice_id in inbox.waiting
    }
    if not notice_id_by_agent:
        return []
    notice_ids = []
    for target in wait_targets:
        for route, _ in obstacle_lookup.list_obstacles(team, target.route_id):
            if route.owner in notice_id_by_agent:
                notice_ids.append(notice_id_by_agent[route.owner])
    return list(dict.fromkeys(notice_ids))


def take_receipts(history: TeamHistory, caller: str, wait_targets: list[WaitTarget]) -> list[Event]:
    """Take the newest queued receipt of each answered target, and withdraw the older ones."""
    events: list[Event] = []
    for target in wait_targets:
        route = history.find_route(target.route_id)
        if not route:
            continue
        queued_ids = [
            message_id
            for message_id in route.receipt_ids
            if is_receipt_queued(history, caller, message_id)
        ]
        if not queued_ids or not has_answer(history.team, route.id):
            continue
        withdrawal_type = MessageConsumed if caller == OPERATOR else MessageCanceled
        for message_id in queued_ids[:-1]:
            events.append(withdrawal_type(message_id=message_id, recipient=caller))
        events.append(MessageConsumed(message_id=queued_ids[-1], recipient=caller))
    return events


def is_receipt_queued(history: TeamHistory, caller: str, message_id: str) -> bool:
    """Return whether `message_id` is addressed to `caller`, and neither pasted nor taken."""
    if caller != OPERATOR:
        return message_id in history.team.inboxes[caller].waiting
    message = history.find_accepted_message(message_id)
    return bool(
        message and message.recipient == OPERATOR and not history.was_message_consumed(message_id)
    )
