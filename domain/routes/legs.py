"""Builds the messages of a route: its request, and each later leg."""

from dataclasses import replace

from teamlog.domain import text
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.routes import Route


def create_route(
    message: MessageAccepted, route_id: str, parent: Route | None, deadline: str | None
) -> tuple[MessageAccepted, RouteOpened]:
    """Return `message` as the first leg of a new route, and the event that opens the route."""
    request = replace(message, route_id=route_id, leg=1, serves=route_id)
    opened = RouteOpened(
        route_id=route_id,
        owner=message.recipient,
        receiver=message.sender,
        parent=parent.id if parent else None,
        kind=message.kind,
        request_id=message.message_id,
        task_id=message.task_id,
        summary=text.summarize_text(message.content),
        asker=parent.asker if parent else (message.chat or OPERATOR),
        deadline=deadline,
    )
    return request, opened


def create_next_leg(route: Route, message: MessageAccepted) -> MessageAccepted:
    """Return a copy of `message` that is the next leg of `route`."""
    task_id = message.task_id or route.task_id
    return replace(
        message, task_id=task_id, route_id=route.id, leg=route.leg_count + 1, serves=route.id
    )


def list_unread_follow_ups(history: TeamHistory, route: Route) -> list[MessageAccepted]:
    """Return the follow-ups to `route` that are still queued or held in its owner's inbox."""
    follow_ups = []
    for message_id in route.pending_message_ids:
        message = history.team.find_unsettled_message(message_id, route.owner)
        if not message or message.status not in ("accepted", "held"):
            continue
        accepted = history.get_event(message.accepted_position, MessageAccepted)
        if accepted.leg > 1 and accepted.kind in ("task", "ask"):
            follow_ups.append(accepted)
    return follow_ups
