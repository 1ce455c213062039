"""Settling and canceling routes, with the effects on receipts, follow-ups and dependent routes.

These decisions are generators. The caller applies each event to the state before it resumes the
generator, and stores all of them in one commit. So `team.version` after a `yield` is the position
of the event that was yielded.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from teamlog.domain import text
from teamlog.domain.commands.routes import CancelRoute
from teamlog.domain.errors import AuthorizationError, StateError
from teamlog.domain.events.agents import NoticePosted, TurnClosed
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageRerouted
from teamlog.domain.events.routes import (
    OutcomeStatus,
    RouteAnswered,
    RouteDropped,
    RouteHandedOver,
    RouteMarked,
    RouteOpened,
)
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_successor_id
from teamlog.domain.messages import lifecycle
from teamlog.domain.routes import job_rules, ledger, legs, prerequisites
from teamlog.domain.routes.receipts import create_receipt
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

Events = Iterator[Event]


def mark_route(history: TeamHistory, route: Route, marked: RouteMarked) -> Events:
    """Record a question or an error that does not settle `route`, and send its receipt."""
    yield marked
    yield create_receipt(history, route, report_position=history.team.version)


def fail_route(history: TeamHistory, route: Route, status: OutcomeStatus, reason: str) -> Events:
    """Settle `route` with `reason` as the answer, followed by its owner's last final text."""
    body = reason
    if route.progress.final_text_position:
        final_text = history.get_event(route.progress.final_text_position, TurnClosed).last_words
        if final_text:
            body = f"{reason} Its last words:\n{final_text}"
    return settle_route(history, route, status, body)


def settle_route(
    history: TeamHistory,
    route: Route,
    status: OutcomeStatus,
    body: str,
    envelope: dict[str, Any] | None = None,
    needs_receipt: Callable[[Route], bool] = lambda _: True,
) -> Events:
    """Answer `route` or revise its answer, then release or cancel the routes that depend on it.

    `needs_receipt` is called for each route that is answered; if false, no receipt is sent.
    """
    team_ledger = history.team.ledger
    # The ids of a route's dependents are copied before its answer is applied to the ledger.
    settled_stack = [(route, status, list(team_ledger.dependents.get(route.id, ())))]
    yield from _answer_route(
        history,
        route,
        status=status,
        body=body,
        envelope=envelope,
        sends_receipt=needs_receipt(route),
    )
    while settled_stack:
        prerequisite, prerequisite_status, dependent_ids = settled_stack.pop()
        for dependent_id in dependent_ids:
            dependent = team_ledger.routes.get(dependent_id)
            if not dependent or dependent.status != "held":
                continue
            if prerequisite_status != "done":
                next_dependent_ids = list(team_ledger.dependents.get(dependent.id, ()))
                settled_stack.append((dependent, "canceled", next_dependent_ids))
                reason = (
                    f"It was never sent, because {prerequisite.id} ended as {prerequisite_status}."
                )
                yield from _answer_route(
                    history,
                    dependent,
                    status="canceled",
                    body=reason,
                    envelope=None,
                    sends_receipt=needs_receipt(dependent),
                )
            elif not dependent.pending_prerequisite_ids:
                opened = history.get_event(dependent.opened_position, RouteOpened)
                yield from prerequisites.release_held_route(history, opened)


def _answer_route(
    history: TeamHistory,
    route: Route,
    status: OutcomeStatus,
    body: str,
    envelope: dict[str, Any] | None,
    sends_receipt: bool,
) -> Events:
    """Store one answer, dispose of the route's undelivered messages, and send the receipt."""
    parent = history.find_route(route.parent)
    revision = route.outcome.revision + 1 if route.outcome else 1
    unread_follow_ups: list[MessageAccepted] = []
    if status == "done" or envelope:
        unread_follow_ups = legs.list_unread_follow_ups(history, route)
    yield RouteAnswered(
        route_id=route.id,
        owner=route.owner,
        status=status,
        body=text.truncate_text(body),
        revision=revision,
        moved_at=route.moved_position,
        late=revision > 1 or bool(parent and parent.outcome),
        envelope=envelope,
    )
    report_position = history.team.version
    remarks = []
    for follow_up in unread_follow_ups:  # a follow-up to a settled route is a new task
        task_parent = parent if follow_up.sender == route.receiver else None
        request, opened = legs.create_route(
            replace(follow_up, message_id=derive_successor_id(follow_up.message_id)),
            route_id=next(ledger.generate_route_ids(history, task_parent)),
            parent=task_parent,
            deadline=None,
        )
        yield MessageRerouted(
            message_id=follow_up.message_id, recipient=route.owner, successor=request.message_id
        )
        yield opened
        yield request
        remarks.append(f"A follow-up had not been read, and is now the task {opened.route_id}.")
    if inbox := history.team.inboxes.get(route.owner):
        for message_id in list(route.pending_message_ids):
            message = inbox.find_message(message_id)
            if message and (status == "canceled" or message.status == "accepted"):
                yield from lifecycle.withdraw_message(message)
    if sends_receipt:
        answer = history.get_event(report_position, RouteAnswered)
        if _should_notify_receiver(history.team, route, answer):
            yield create_receipt(history, route, report_position, remarks)
    yield RouteHandedOver(route_id=route.id)


def _should_notify_receiver(team: Team, route: Route, answer: RouteAnswered) -> bool:
    """A plan's or a merge's result covers its steps, except a node that awaits review."""
    job = job_rules.get_route_job(team, route)
    if job and job.plan and route.node_id and answer.revision == 1:
        return job.plan.nodes[route.node_id].review and answer.succeeded
    if route.is_internal and not route.node_id and answer.revision == 1:
        return False
    return not (route.quiet and answer.succeeded and text.is_quiet(answer.body))


def cancel_route(history: TeamHistory, command: CancelRoute, caller: str) -> Events:
    """Cancel a route and its descendants, detach a route, or withdraw a queued follow-up.

    `command.route` is a route id, an owner's name or a message id. This function is not a
    generator, so it raises `TeamlogError` before any event is applied.
    """
    team = history.team
    request = history.find_sent_message(command.route)
    root = history.find_route(request.route_id) if request and request.leg else None
    if request and root and request.leg > 1 and not command.detach:
        return _withdraw_follow_up(team, request, root, caller)
    if not root:
        root = ledger.resolve_route(history, caller=caller, reference=command.route)
    if command.detach:
        receivers = [root.receiver]
        affected_routes = [root]
    else:
        receivers = [route.receiver for route in ledger.iter_route_and_ancestors(history, root)]
        affected_routes = ledger.list_subtree(team, root)
    if caller not in (LEADER, OPERATOR, *receivers):
        raise ledger.create_not_receiver_error(
            root, action="If you owe it, end your turn with NEED: or RESULT:."
        )
    if all(route.outcome for route in affected_routes):
        raise StateError(
            reason="already_settled",
            message=f"{root.id} is settled already.",
            action="teamlog routes --all",
        )
    if command.detach:
        return iter([RouteDropped(route_id=root.id)])
    return cancel_subtree(history, root, caller)


def _withdraw_follow_up(
    team: Team, follow_up: MessageAccepted, route: Route, caller: str
) -> Events:
    """Cancel the queued message `follow_up`, and leave `route` open."""
    message_id = follow_up.message_id
    if caller not in (LEADER, OPERATOR, follow_up.sender):
        raise AuthorizationError(
            reason="not_receiver",
            message=f"Message {message_id} was sent by {follow_up.sender}, and not by you.",
            action="Cancel only your own messages.",
        )
    message = team.find_unsettled_message(message_id, follow_up.recipient)
    if not message or message.status != "accepted":
        raise StateError(
            reason="not_queued",
            message=f"Message {message_id} is a follow-up to {route.id}, and is not queued.",
            action=f"To cancel the whole task: teamlog cancel {route.id}",
        )
    return iter(lifecycle.withdraw_message(message))


def cancel_subtree(history: TeamHistory, root: Route, caller: str) -> Events:
    """Cancel `root` and its descendants that are unsettled, children before their parents."""
    leaves_first = ledger.list_subtree(history.team, root)[::-1]
    canceled_ids = {route.id for route in leaves_first if not route.outcome}
    # Withdraw unread receipts first, so that only those of the cancellation remain to be delivered.
    for route in leaves_first:
        if route is root and root.outcome:
            continue
        for message_id in list(route.unread_receipt_ids):
            if message := history.team.find_unsettled_message(message_id):
                yield from lifecycle.withdraw_message(message)

    def needs_receipt(route: Route) -> bool:
        """A receipt starts a turn, so omit it for a receiver whose own task is canceled too."""
        return route.receiver != caller and route.parent not in canceled_ids

    for route in leaves_first:
        if route.outcome:
            continue
        yield from settle_route(
            history,
            route,
            status="canceled",
            body=f"{caller} canceled it.",
            needs_receipt=needs_receipt,
        )
        if route.delivered_count and route.owner in history.team.inboxes:
            yield NoticePosted(readers=[route.owner], text=f"{route.id} was canceled.")
