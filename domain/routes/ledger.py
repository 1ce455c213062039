"""The status transitions of a route, and queries on the ledger of routes.

A route is `open` until it is `answered`, and `handed` once the answer is in its receiver's inbox.
It is `held` while its prerequisites run. `need` and `error` ask the receiver for a follow-up, and
do not settle the route. An answer is immutable; a later answer is stored as a new revision. A
handed route is evicted from memory when its receipts are read and its children are evicted.
"""

from collections.abc import Iterator
from itertools import count

from teamlog.domain import names
from teamlog.domain.errors import AuthorizationError, TeamlogError, ValidationError
from teamlog.domain.events.changes import (
    AnswerSubmitted,
    ChangesRecorded,
    CheckFinished,
    CommitRequested,
    WorktreeUpdated,
)
from teamlog.domain.events.routes import (
    RouteAnswered,
    RouteDropped,
    RouteEvent,
    RouteHandedOver,
    RouteMarked,
    RouteMoved,
    RouteMuted,
    RouteNudged,
    RouteProgressed,
    RouteReleased,
    RouteStalled,
)
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import LEADER, OPERATOR, Turn
from teamlog.domain.state.routes import Route, RouteStatus
from teamlog.domain.state.teams import Team

_ACTIVE_STATUSES: set[RouteStatus] = {"open", "need", "error"}
_MAX_LISTED_ROUTES = 20

# Event type: (the statuses that it may follow, the next status or None if the table sets none).
STATUS_TRANSITIONS: dict[type[RouteEvent], tuple[set[RouteStatus], RouteStatus | None]] = {
    RouteReleased: ({"held"}, "open"),
    RouteMarked: (_ACTIVE_STATUSES, None),  # sets its own status; a follow-up restores `open`
    RouteProgressed: (_ACTIVE_STATUSES, None),
    RouteMoved: (_ACTIVE_STATUSES, "open"),
    RouteNudged: ({"open"}, None),
    RouteStalled: ({"open"}, None),
    RouteMuted: ({"held", *_ACTIVE_STATUSES}, None),
    RouteDropped: ({"held", *_ACTIVE_STATUSES}, None),
    RouteAnswered: ({"held", *_ACTIVE_STATUSES, "handed"}, "answered"),
    RouteHandedOver: ({"answered"}, "handed"),
    WorktreeUpdated: (_ACTIVE_STATUSES, None),
    AnswerSubmitted: (_ACTIVE_STATUSES, "open"),
    CommitRequested: ({"open"}, None),
    CheckFinished: ({"open"}, None),
    ChangesRecorded: ({"open"}, None),
}


def iter_assigned_routes(team: Team, owner: str) -> Iterator[Route]:
    """Iterate over the unsettled routes that `owner` must answer."""
    return (team.ledger.routes[route_id] for route_id in team.ledger.assigned.get(owner, ()))


def iter_pending_routes(team: Team, receiver: str) -> Iterator[Route]:
    """Iterate over the routes of `receiver` that are unsettled or have an unread receipt.

    A step of a plan or of a merge is included only if it has an unread receipt.
    """
    return (
        route
        for route in team.ledger.routes.values()
        if route.receiver == receiver
        and (route.unread_receipt_ids or not (route.outcome or route.is_internal))
    )


def iter_children(team: Team, route: Route) -> Iterator[Route]:
    return (team.ledger.routes[child_id] for child_id in team.ledger.children.get(route.id, ()))


def iter_open_children(team: Team, route: Route) -> Iterator[Route]:
    """Iterate over the children of `route` that are unsettled or have an unread receipt."""
    return (
        child
        for child in iter_children(team, route)
        if not child.outcome or child.unread_receipt_ids
    )


def has_pending_work(team: Team, route: Route) -> bool:
    """Return whether the owner of `route` awaits a child route or a background task of its CLI."""
    if any(iter_open_children(team, route)):
        return True
    if route.owner not in team.inboxes:
        return False
    return bool(team.get_agent(route.owner).list_background_tasks(route.id))


def list_subtree(team: Team, root: Route) -> list[Route]:
    """Return `root` and its descendants, each parent before its children."""
    subtree = [root]
    for route in subtree:  # breadth-first: the list grows during the iteration
        subtree.extend(iter_children(team, route))
    return subtree


def iter_route_and_ancestors(history: TeamHistory, route: Route | None) -> Iterator[Route]:
    """Yield `route`, its parent, and so on up to the root. Yield nothing if `route` is None."""
    while route:
        yield route
        route = history.find_route(route.parent)


def is_current_turn(route: Route, agent_id: str, turn: Turn) -> bool:
    """Return whether `turn` may answer `route`: it is the owner's, and no transfer followed it."""
    return route.owner == agent_id and turn.accepted_position > route.moved_position


def generate_route_ids(history: TeamHistory, parent: Route | None) -> Iterator[str]:
    """Generate unused ids for children of `parent`, or for root routes if it is None."""
    if not parent:
        return (f"r{number}" for number in count(history.team.ledger.root_sequence + 1))
    route_ids = (f"{parent.id}.{number}" for number in count(parent.child_sequence + 1))
    # A parent that was evicted from memory has lost its child counter, so skip the ids in use.
    return (
        route_id for route_id in route_ids if not (parent.outcome and history.find_route(route_id))
    )


def format_routes(routes: Iterator[Route]) -> str:
    """Return one line that lists the first routes and counts the rest, or "none"."""
    entries = [
        f"{route.id} ({route.owner} → {route.receiver}, {route.status}: {route.summary})"
        for route in routes
    ]
    omitted_count = len(entries) - _MAX_LISTED_ROUTES
    if omitted_count > 0:
        entries = [*entries[:_MAX_LISTED_ROUTES], f"and {omitted_count} more"]
    return "; ".join(entries) or "none"


def resolve_route(
    history: TeamHistory, caller: str, reference: str, prefer_receipts: bool = False
) -> Route:
    """Return the route that `reference` names: a route id, or the name of the route's owner.

    See `find_route_by_owner` for `prefer_receipts`. Raise `ValidationError` unless exactly one
    route matches.
    """
    if route := history.find_route(reference):
        return route
    owner = resolve_owner_name(history.team, caller, reference)
    if route := find_route_by_owner(
        history, caller=caller, owner=owner, prefer_receipts=prefer_receipts
    ):
        return route
    raise _create_unknown_route_error(
        history.team, caller, f"{reference} has had no task from you."
    )


def resolve_owner_name(team: Team, caller: str, name: str) -> str:
    """Return the canonical spelling of `name`. Raise `ValidationError` if it is unknown."""
    try:
        return names.resolve_name(team, name, extra_names=(LEADER, OPERATOR))
    except TeamlogError:
        message = f"There is no route or agent {name[:64]!r}."
        raise _create_unknown_route_error(team, caller, message) from None


def find_route_by_owner(
    history: TeamHistory, caller: str, owner: str, prefer_receipts: bool = False
) -> Route | None:
    """Return the unsettled route from `caller` to `owner`, or else the latest one.

    With `prefer_receipts`, a route whose receipt the caller's current turn received takes
    precedence. Raise `ValidationError` if several routes match.
    """
    team = history.team
    turn = team.find_turn(caller)
    candidates: list[Route] = []
    if turn and prefer_receipts:
        receipt_routes = map(history.find_route, turn.receipt_route_ids)
        candidates = [route for route in receipt_routes if route and route.owner == owner]
    if not candidates:
        candidates = [
            route for route in iter_assigned_routes(team, owner) if route.receiver == caller
        ]
    if len(candidates) > 1:
        raise ValidationError(
            reason="route_ambiguous",
            message=f"{owner} could mean several routes: {format_routes(iter(candidates))}.",
            action="Name one by its id.",
            candidates=[route.id for route in candidates],
        )
    if candidates:
        return candidates[0]
    return history.find_route(team.ledger.latest_route_ids.get(caller, {}).get(owner))


def _create_unknown_route_error(team: Team, caller: str, message: str) -> ValidationError:
    pending_routes = format_routes(iter_pending_routes(team, caller))
    return ValidationError(
        reason="unknown_route", message=message, action=f"You await: {pending_routes}."
    )


def create_not_owner_error(team: Team, caller: str, route_id: str) -> AuthorizationError:
    """Return the error for a `caller` that acts as the owner of a route that it does not own."""
    delivered_routes = (
        route for route in iter_assigned_routes(team, caller) if route.delivered_count
    )
    return AuthorizationError(
        reason="not_owner",
        message=f"{route_id[:64]!r} is not an unsettled route that was delivered to you.",
        action=f"You owe: {format_routes(delivered_routes)}.",
    )


def create_not_receiver_error(route: Route, action: str) -> AuthorizationError:
    """Return the error for a caller that is not the receiver of `route`."""
    return AuthorizationError(
        reason="not_receiver",
        message=f"The receiver of route {route.id} is {route.receiver}, not you.",
        action=action,
    )
