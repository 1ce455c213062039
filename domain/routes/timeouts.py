"""Time-driven decisions about routes: deadlines, dead owners, nudges and the idle reminder.

Timers call these functions. Each checks the state again, so a stale timer has no effect.
"""

from datetime import datetime, timedelta
from itertools import islice

from teamlog.domain import limits, text
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageFailed
from teamlog.domain.events.routes import (
    IdleAcknowledged,
    IdlePinged,
    IdlePushFailed,
    OutcomeStatus,
    RouteMuted,
    RouteNudged,
    RouteStalled,
)
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages.notices import notify_senders
from teamlog.domain.routes import ledger, settlement
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR, Agent
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

DEAD_AGENT_GRACE_PERIOD_S = 5
_MAX_NUDGES_PER_ROUTE = 2
_MAX_NUDGE_BATCH_SIZE = 10
_IDLE_ACKNOWLEDGMENT_DURATION = timedelta(minutes=30)


def expire_deadline(history: TeamHistory, timer_key: str) -> Events:
    """Fail the route or message whose deadline has passed.

    `timer_key` is `route:ID`, or `message:ID` for a message that has no route.
    """
    team = history.team
    subject_type, _, subject_id = timer_key.partition(":")
    if subject_type == "route":
        route = team.ledger.routes.get(subject_id)
        if route and not route.outcome:
            reason = f"Its deadline passed at {route.deadline}."
            yield from settlement.fail_route(history, route, status="timeout", reason=reason)
    elif subject_type == "message":
        message = team.find_unsettled_message(subject_id)
        if message and message.status == "accepted":
            yield MessageFailed(
                message_id=message.id, recipient=message.recipient, reason="expired"
            )
            yield from notify_senders(
                history.team, [message], status_text="has failed", reason="expired"
            )


def expire_overdue_messages(history: TeamHistory, agent: Agent, now: datetime) -> Events:
    """Expire the messages at the head of the agent's queue whose deadlines have passed.

    No timer runs while the coordinator is down or the machine sleeps, so this check also precedes
    each admission.
    """
    while message := history.team.inboxes[agent.id].peek_next_message():
        route = history.team.ledger.routes.get(message.served_route_id or "")
        if route and message.id in route.pending_message_ids and not route.outcome:
            timer_key = f"route:{route.id}"
            deadline = route.deadline
        else:
            timer_key = f"message:{message.id}"
            deadline = message.deadline
        if not deadline or datetime.fromisoformat(deadline) > now:
            return
        yield from expire_deadline(history, timer_key)


def fail_routes_of_dead_agent(history: TeamHistory, agent: Agent) -> Events:
    """Fail all routes of a removed agent, or those that were delivered to a dead one.

    An undelivered task waits for the agent's restart. If the tmux server was lost, all tasks do.
    """
    is_dead = agent.status == "dead" and not agent.process.server_lost
    reason = f"{agent.id} left the team." if agent.removed else f"{agent.id} died: {agent.reason}."
    for route in list(ledger.iter_assigned_routes(history.team, agent.id)):
        is_unanswered = route.delivered_count and not route.work.submission_position
        if not route.outcome and (agent.removed or (is_dead and is_unanswered)):
            yield from settlement.fail_route(history, route, status="dead", reason=reason)


def settle_undeliverable_routes(history: TeamHistory) -> Events:
    """Settle each route whose request will never be delivered."""
    for route_id, message_status in list(history.team.ledger.undelivered_requests.items()):
        route = history.team.ledger.routes.get(route_id)
        if route and not route.outcome:
            status: OutcomeStatus = "canceled" if message_status == "canceled" else "dead"
            reason = f"The task never reached {route.owner}: its message ended as {message_status}."
            yield from settlement.fail_route(history, route, status=status, reason=reason)


def is_route_stale(team: Team, route: Route) -> bool:
    """Return whether the owner has received `route`, is idle, and awaits nothing for it."""
    if (
        route.status != "open"
        or not route.delivered_count
        or route.pending_message_ids
        or route.owner == OPERATOR
        or route.owner in team.ledger.unverified.values()
    ):
        return False
    owner = team.get_agent(route.owner)
    # A child whose question or error has been read waits for this owner, so it is not awaited.
    awaits_child = any(
        child.unread_receipt_ids or child.status not in ("need", "error")
        for child in ledger.iter_open_children(team, route)
    )
    is_idle = owner.status == "idle" and not (
        owner.is_working or owner.context.handoff or awaits_child
    )
    return is_idle and not team.is_agent_unreachable(owner)


def resume_unfinished_routes(history: TeamHistory, agent: Agent) -> Events:
    """Start a turn for each task whose turn was cut short, or that was read in another's turn."""
    routes = history.team.ledger.routes
    for route_id in list(agent.unfinished_route_ids):
        route = routes.get(route_id)
        if route and route.owner == agent.id and is_route_stale(history.team, route):
            yield RouteNudged(route_id=route.id, reason="resume")
            yield _create_nudge(history, route, "It has not had a whole turn of its own.")


def nudge_idle_agent(history: TeamHistory, agent: Agent) -> Events:
    """Nudge `agent` about its stale routes, and report as stalled those with no nudges left."""
    team = history.team
    stale_routes = (
        route
        for route in ledger.iter_assigned_routes(team, agent.id)
        if not route.alert and is_route_stale(team, route)
    )
    for route in list(islice(stale_routes, _MAX_NUDGE_BATCH_SIZE)):
        if route.progress.nudge_count < _MAX_NUDGES_PER_ROUTE and not route.node_id:
            yield RouteNudged(route_id=route.id, reason="idle")
            yield _create_nudge(history, route, "You have been idle for a while.")
        else:
            yield from _report_stalled_route(team, route)


def _report_stalled_route(team: Team, route: Route) -> Events:
    yield RouteStalled(route_id=route.id)
    nudge_clause = (
        f" after {route.progress.nudge_count} nudges" if route.progress.nudge_count else ""
    )
    content = (
        f"{route.owner} has not answered {route.id} ({route.summary}){nudge_clause}. "
        f"Next step for a person: teamlog peek {route.owner}, or teamlog cancel {route.id}"
    )
    for recipient in dict.fromkeys([OPERATOR, route.receiver]):
        if team.has_participant(recipient):
            yield MessageAccepted(
                message_id=derive_message_id(f"stalled {team.version}"),
                recipient=recipient,
                sender=COORDINATOR,
                content=content,
                kind="fyi",
                chat=route.chat,
            )


def _create_nudge(history: TeamHistory, route: Route, explanation: str) -> MessageAccepted:
    request = history.find_sent_message(route.request_id)
    assert request
    lines = [
        f"You still owe an answer on {route.id}. {explanation} "
        "Finish it, and end with RESULT: or NEED:."
    ]
    asking_children = list(ledger.iter_open_children(history.team, route))
    if asking_children:
        listing = ledger.format_routes(iter(asking_children))
        lines.append(f"These wait for your follow-up: {listing}")
    lines.append(f"The request ({request.message_id}):")
    lines.append(text.truncate_text(request.content, limits.MAX_NOTE_CHARACTERS))
    message = MessageAccepted(
        message_id=derive_message_id(f"nudge {route.id} {route.leg_count}"),
        recipient=route.owner,
        sender=route.receiver,
        content="\n".join(lines),
        kind="nudge",
    )
    return create_next_leg(route, message)


def send_idle_reminder(team: Team, now: datetime) -> list[Event]:
    """Remind the leader of unanswered routes, once all agents were idle for `idle_reminder_s`.

    An agent whose status is unknown does not count as idle.
    """
    has_leader = team.leader.launch is not None
    agents = team.list_members()
    if has_leader:
        agents = [*agents, team.leader]
    are_all_idle = all(
        agent.status in ("idle", "sleeping") and not (agent.is_working or agent.context.handoff)
        for agent in agents
    )
    is_due = (
        team.ledger.idle_reminder_armed
        and team.ledger.assigned
        and not team.ledger.idle_reminder_sent
        and are_all_idle
        and not (team.ledger.unverified or team.merge_queue.merges)
    )
    if (
        not is_due
        or any(map(team.is_agent_unreachable, agents))
        or now.isoformat() < team.ledger.idle_reminder_suppressed_until
    ):
        return []
    ping = IdlePinged(
        nodes=[agent.id for agent in agents], elapsed_seconds=team.config.idle_reminder_s
    )
    if not has_leader:
        return [ping, IdlePushFailed(error="leader_not_attached")]
    listing = ledger.format_routes(
        route for route in team.ledger.routes.values() if not route.outcome
    )
    content = (
        f"Every agent is idle, and these are unanswered: {listing}. Follow them up, cancel them, "
        "or tell the person. `teamlog acknowledge-idle` silences this for 30 minutes."
    )
    reminder = MessageAccepted(
        message_id=derive_message_id(f"reminder {team.version}"),
        recipient=LEADER,
        sender=COORDINATOR,
        content=content,
        kind="reminder",
    )
    return [ping, reminder]


def acknowledge_idle(now: datetime) -> IdleAcknowledged:
    """Suppress the idle reminder for a fixed duration from `now`."""
    return IdleAcknowledged(until=(now + _IDLE_ACKNOWLEDGMENT_DURATION).isoformat())


def mute_routes(team: Team, owner: str, caller: str) -> list[RouteMuted]:
    """Stop nudges and stall reports for the present routes of `owner` that `caller` receives.

    The leader and the operator mute all present routes of `owner`.
    """
    return [
        RouteMuted(route_id=route.id)
        for route in ledger.iter_assigned_routes(team, owner)
        if caller in (route.receiver, LEADER, OPERATOR)
    ]
