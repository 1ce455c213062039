"""Routes that are held until their prerequisites, the routes in `after`, are done."""

from dataclasses import replace

from teamlog.domain import limits, text
from teamlog.domain.errors import AuthorizationError, StateError
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import RouteOpened, RouteReleased, RouteReport
from teamlog.domain.history import TeamHistory
from teamlog.domain.routes import ledger
from teamlog.domain.state.routes import Route


def release_held_route(history: TeamHistory, opened: RouteOpened) -> list[Event]:
    """Send the task that `opened` holds back, with the results of its prerequisites."""
    request = MessageAccepted(**(opened.held or {}))
    request = append_prerequisite_results(history, request, opened.after or [])
    return [RouteReleased(route_id=opened.route_id), request]


def append_prerequisite_results(
    history: TeamHistory, message: MessageAccepted, prerequisite_ids: list[str]
) -> MessageAccepted:
    """Return `message` with the answers of the settled routes `prerequisite_ids` appended."""
    paragraphs = [message.content]
    for route_id in prerequisite_ids:
        route = history.find_route(route_id)
        if not route:
            continue
        assert route.outcome
        body = text.strip_markers(history.get_event(route.outcome.position, RouteReport).body)
        max_characters = limits.MAX_FINAL_TEXT_CHARACTERS // 10 // len(prerequisite_ids)
        heading = f"The result of {route.id}, by {route.owner} ({route.summary}):"
        paragraphs.append(f"{heading}\n{text.truncate_text(body, max_characters)}")
    return replace(message, content="\n\n".join(paragraphs))


def resolve_prerequisite(history: TeamHistory, sender: str, reference: str) -> Route:
    """Return the route that `reference` names. Raise `TeamlogError` if it cannot be awaited."""
    route = ledger.resolve_route(history, caller=sender, reference=reference)
    if route.receiver != sender:
        raise AuthorizationError(
            reason="not_receiver",
            message=f"{route.id} is not a task that you sent.",
            action="Name only your own routes in `after`.",
        )
    if route.outcome and route.outcome.status != "done":
        raise StateError(
            reason="prerequisite_failed",
            message=f"{route.id} has ended as {route.outcome.status}.",
            action="Send that task again first.",
        )
    return route
