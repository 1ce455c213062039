"""Moves a route to another owner."""

from dataclasses import replace

from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageRerouted
from teamlog.domain.events.routes import RouteMoved
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_successor_id
from teamlog.domain.routes import ledger
from teamlog.domain.routes.direction import check_direction
from teamlog.domain.routes.legs import create_next_leg, list_unread_follow_ups
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.routes import Route


def transfer_route(
    history: TeamHistory, message: MessageAccepted, served_route: Route | None
) -> tuple[MessageAccepted, list[Event]]:
    """Move `served_route`, and its unread follow-ups, to the recipient of `message`."""
    sender = message.sender
    route = _require_transferable_route(history, sender, served_route)
    new_owner = message.recipient
    if new_owner == OPERATOR:
        raise ValidationError(
            reason="wrong_direction",
            message="A task cannot be transferred to the operator.",
            action="End with NEED:.",
        )
    check_direction(history, message, route, adds_level=False)
    message = create_next_leg(route, replace(message, kind=route.kind))
    moved = RouteMoved(route_id=route.id, owner=new_owner, previous_owner=sender)
    events: list[Event] = [moved, message]
    follow_ups = list_unread_follow_ups(history, route)
    for leg, follow_up in enumerate(follow_ups, start=message.leg + 1):
        new_message_id = derive_successor_id(follow_up.message_id)
        events.append(
            MessageRerouted(
                message_id=follow_up.message_id,
                recipient=follow_up.recipient,
                successor=new_message_id,
            )
        )
        events.append(replace(follow_up, message_id=new_message_id, recipient=new_owner, leg=leg))
    return message, events


def _require_transferable_route(history: TeamHistory, sender: str, route: Route | None) -> Route:
    """Return `route`, which `sender` serves. Raise `StateError` if it cannot be moved."""
    if not route or route.outcome:
        assigned_routes = ledger.iter_assigned_routes(history.team, sender)
        raise StateError(
            reason="nothing_to_transfer",
            message=f"{route.id} is settled." if route else "This turn serves no route.",
            action=f"Name one with `for`. You owe: {ledger.format_routes(assigned_routes)}.",
        )
    if route.work.submission_position:
        raise StateError(
            reason="nothing_to_transfer",
            message=f"{route.id} has been answered, and is being verified.",
            action="End your turn.",
        )
    if route.is_internal:
        raise StateError(
            reason="plan_node",
            message=f"{route.id} is a step of a plan or of a merge.",
            action="Do it, delegate a part of it, or end with NEED:.",
        )
    child_ids = [child.id for child in ledger.iter_open_children(history.team, route)]
    if child_ids:
        raise StateError(
            reason="open_children",
            message=f"{route.id} still awaits {', '.join(child_ids)}.",
            action="Wait for them or cancel them first.",
        )
    return route
