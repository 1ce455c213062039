"""Reducers of the route ledger, and of the turns that serve its routes."""

from teamlog.domain.events.agents import TurnClosed
from teamlog.domain.events.messages import (
    EvidenceWithdrawn,
    MessageAccepted,
    MessageDelivered,
    MessageEvent,
    MessageRerouted,
)
from teamlog.domain.events.routes import (
    ReceiptsCollected,
    RouteAnswered,
    RouteDropped,
    RouteEvent,
    RouteHandedOver,
    RouteMarked,
    RouteMoved,
    RouteMuted,
    RouteNudged,
    RouteOpened,
    RouteStalled,
)
from teamlog.domain.history import create_route, record_outcome
from teamlog.domain.routes.ledger import STATUS_TRANSITIONS, is_current_turn
from teamlog.domain.state.agents import OPERATOR, Agent, Turn
from teamlog.domain.state.messages import Message
from teamlog.domain.state.routes import Ledger, Route
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers import changes, jobs, tasks
from teamlog.projections.reducers.registry import register_reducer

_RouteIndex = dict[str, dict[str, None]]  # an ordered set of route ids for each key

_MAX_LATEST_ANSWERS = 5


def _add_to_index(index: _RouteIndex, key: str | None, route_id: str) -> None:
    if key:
        index.setdefault(key, {})[route_id] = None


def _remove_from_index(index: _RouteIndex, key: str | None, route_id: str) -> None:
    if key and key in index:
        index[key].pop(route_id, None)
        if not index[key]:
            del index[key]


@register_reducer(RouteEvent)
def _apply_route_event(team: Team, event: RouteEvent, position: int, timestamp: str) -> None:
    ledger = team.ledger
    if type(event) is RouteOpened:
        _add_route(ledger, create_route(event, position, timestamp))
        return
    if type(event) is RouteAnswered and event.owner in team.inboxes:
        _update_owner_turns(team.get_agent(event.owner), event)
    if event.route_id not in ledger.routes and _may_follow_eviction(event):
        return
    route = ledger.routes[event.route_id]
    allowed_statuses, next_status = STATUS_TRANSITIONS[type(event)]
    if route.status not in allowed_statuses:
        raise ValueError(f"{event.wire_name} cannot follow {route.status}")
    route.status = next_status or route.status
    route.changed_position = position
    match event:
        case RouteAnswered():
            _answer_route(team, route, event, position, timestamp)
        case RouteHandedOver():
            _evict_finished_routes(ledger, route)
        case RouteMarked():
            route.status = event.status
        case RouteMoved():
            _transfer_route(team, route, event.owner, position)
        case RouteDropped():
            parent_id = route.parent
            _remove_from_index(ledger.children, parent_id, route.id)
            route.parent = None
            _evict_finished_routes(ledger, ledger.routes.get(parent_id or ""))
        case RouteNudged(reason="idle"):
            route.progress.nudge_count += 1
        case RouteStalled():
            route.alert = "stalled"
        case RouteMuted():
            route.alert = "muted"


@register_reducer(ReceiptsCollected)
def _apply_receipts_collected(
    team: Team, event: ReceiptsCollected, position: int, timestamp: str
) -> None:
    team.ledger.collected_position = event.through


def _may_follow_eviction(event: RouteEvent) -> bool:
    """Return whether `event` can be part of revising an outcome that has left the ledger."""
    return type(event) is RouteHandedOver or (type(event) is RouteAnswered and event.revision > 1)


def _add_route(ledger: Ledger, route: Route) -> None:
    if route.id in ledger.routes:
        return
    ledger.routes[route.id] = route
    if not route.parent:
        ledger.root_sequence += 1
    elif parent := ledger.routes.get(route.parent):
        parent.child_sequence += 1
    if route.kind == "run":
        ledger.unverified[route.id] = route.owner
    _add_to_index(ledger.children, route.parent, route.id)
    for prerequisite_id in route.pending_prerequisite_ids:
        _add_to_index(ledger.dependents, prerequisite_id, route.id)
    _index_by_owner(ledger, route)


def _index_by_owner(ledger: Ledger, route: Route) -> None:
    _add_to_index(ledger.assigned, route.owner, route.id)
    ledger.latest_route_ids.setdefault(route.receiver, {})[route.owner] = route.id


def _transfer_route(team: Team, route: Route, new_owner: str, position: int) -> None:
    jobs.transfer_membership(team, route, new_owner)
    _remove_from_index(team.ledger.assigned, route.owner, route.id)
    route.owner = new_owner
    route.moved_position = position
    route.delivered_count = 0
    route.pending_message_ids = []
    route.progress.retry_count = 0
    route.progress.reminder_count = 0
    route.progress.reminder_due_at = None
    route.progress.empty_turn_count = 0
    route.progress.nudge_count = 0
    route.alert = None
    route.progress.final_text_position = None
    route.work.is_worktree_updated = False
    route.work.start_commit = None
    changes.withdraw_submission(team, route)
    _index_by_owner(team.ledger, route)


def _answer_route(
    team: Team, route: Route, answer: RouteAnswered, position: int, timestamp: str
) -> None:
    expected_revision = route.outcome.revision + 1 if route.outcome else 1
    if answer.revision != expected_revision:
        raise ValueError(f"{route.id} cannot have revision {answer.revision} now")
    _unindex_settled_route(team.ledger, route)
    changes.withdraw_submission(team, route)
    team.merge_queue.merges.pop(route.id, None)
    if not route.outcome:
        jobs.record_member_outcome(team, route, answer, position)
        _count_first_outcome(team.ledger, route, answer, timestamp)
    record_outcome(route, answer, position, timestamp)


def _unindex_settled_route(ledger: Ledger, route: Route) -> None:
    _remove_from_index(ledger.assigned, route.owner, route.id)
    ledger.undelivered_requests.pop(route.id, None)
    if not ledger.assigned:
        ledger.idle_reminder_armed = False
    for prerequisite_id in route.pending_prerequisite_ids:
        _remove_from_index(ledger.dependents, prerequisite_id, route.id)
    for dependent_id in ledger.dependents.pop(route.id, ()):
        ledger.routes[dependent_id].pending_prerequisite_ids.remove(route.id)


def _count_first_outcome(
    ledger: Ledger, route: Route, answer: RouteAnswered, timestamp: str
) -> None:
    ledger.outcome_counts[answer.status] = ledger.outcome_counts.get(answer.status, 0) + 1
    summary = {
        "route_id": route.id,
        "agent_id": answer.owner,
        "status": answer.status,
        "task_id": route.task_id or route.id,
        "created_at": timestamp,
    }
    ledger.latest_answers = [summary, *ledger.latest_answers[: _MAX_LATEST_ANSWERS - 1]]


def _update_owner_turns(owner: Agent, answer: RouteAnswered) -> None:
    if answer.route_id in owner.unfinished_route_ids:
        owner.unfinished_route_ids.remove(answer.route_id)
    for turn in owner.turns.values():
        if turn.served_route_id != answer.route_id:
            continue
        if answer.envelope is not None:
            turn.reported = True
        if answer.status == "canceled":
            turn.interrupt = turn.interrupt or "due"


def _evict_finished_routes(ledger: Ledger, route: Route | None) -> None:
    """Remove `route` and then its ancestors, while each has no unread receipt and no child."""
    while route and route.status == "handed" and not route.unread_receipt_ids:
        if route.id in ledger.children:
            return
        del ledger.routes[route.id]
        _remove_from_index(ledger.children, route.parent, route.id)
        route = ledger.routes.get(route.parent or "")


def record_accepted_message(team: Team, message: MessageAccepted) -> None:
    """Add `message` to its route, if that is in the ledger."""
    route = team.ledger.routes.get(message.route_id or "")
    if not route:
        return
    if message.kind == "receipt":
        route.receipt_ids.append(message.message_id)
        if message.recipient != OPERATOR:
            route.unread_receipt_ids.append(message.message_id)
        return
    if message.chat and message.sender == route.receiver == OPERATOR:
        route.asker = message.chat  # the operator has moved to that chat
    route.leg_count = max(route.leg_count, message.leg)
    if route.status in ("need", "error"):
        route.status = "open"
    if message.recipient == OPERATOR:
        route.delivered_count += 1
    else:
        route.pending_message_ids.append(message.message_id)


def record_message_progress(team: Team, message: Message, event: MessageEvent) -> None:
    """Update the turns and the route of a message that was settled, or lost its evidence."""
    ledger = team.ledger
    agent = team.get_agent(message.recipient)
    route = ledger.routes.get(message.route_id or "")
    if type(event) is MessageDelivered:
        _begin_turn(team, agent, message, event.joined)
    elif type(event) is EvidenceWithdrawn:
        agent.turns.pop(message.id, None)
    if not route:
        return
    if message.kind == "receipt":
        if message.id in route.unread_receipt_ids and type(event) is not EvidenceWithdrawn:
            route.unread_receipt_ids.remove(message.id)
            _evict_finished_routes(ledger, route)
    elif type(event) is EvidenceWithdrawn and message.accepted_position > route.moved_position:
        route.pending_message_ids.append(message.id)
        route.delivered_count -= 1
    elif message.id in route.pending_message_ids:
        route.pending_message_ids.remove(message.id)
        if type(event) is MessageDelivered:
            route.delivered_count += 1
            if route.status in ("need", "error"):
                route.status = "open"
        elif type(event) is not MessageRerouted:
            can_proceed = route.delivered_count or route.outcome or route.pending_message_ids
            if not can_proceed:
                ledger.undelivered_requests[route.id] = message.status


def _begin_turn(team: Team, agent: Agent, message: Message, joined: bool) -> None:
    """Start a turn for a delivered message, unless it joined or was batched into another."""
    receipt_route_ids = []
    if message.kind == "receipt" and message.route_id:
        receipt_route_ids.append(message.route_id)
    served_route = team.ledger.routes.get(message.served_route_id or "")
    if served_route and message.kind != "nudge":
        served_route.progress.last_prompt_id = message.id
    if message.served_route_id in agent.unfinished_route_ids:
        agent.unfinished_route_ids.remove(message.served_route_id)
    if joined:
        if served_route and not served_route.outcome:
            agent.unfinished_route_ids.append(served_route.id)
    elif message.is_batched and agent.turn:
        agent.turn.receipt_route_ids.extend(receipt_route_ids)
    else:
        agent.turns[message.id] = Turn(
            message_id=message.id,
            served_route_id=message.served_route_id,
            accepted_position=message.accepted_position,
            transcript_offset=message.transcript_offset,
            receipt_route_ids=receipt_route_ids,
            interrupt="due" if message.cancel_requested else None,
        )


def end_turn(team: Team, agent: Agent, event: TurnClosed, position: int) -> None:
    """Apply the end of a turn to its task, and to the route that it serves."""
    turn = agent.turns[event.message_id]
    if not event.task_continues:
        tasks.finish_task(team, agent, turn)
    route = team.ledger.routes.get(turn.served_route_id or "")
    if not route or route.outcome or not is_current_turn(route, agent.id, turn):
        return
    if event.last_words:
        route.progress.final_text_position = position
    if event.ending == "empty" and not event.task_continues:
        route.progress.empty_turn_count += 1
    if event.ending != "error" or not event.task_continues:
        route.progress.retry_count = 0
    if event.ending == "cut" and route.id not in agent.unfinished_route_ids:
        agent.unfinished_route_ids.append(route.id)
