"""Folds event records into a team's state, and determines the cause of a new event."""

from teamlog.domain.events.agents import AgentEvent
from teamlog.domain.events.approvals import ApprovalEvent
from teamlog.domain.events.base import Event, EventRecord
from teamlog.domain.events.messages import MessageAccepted, MessageEvent
from teamlog.domain.events.routes import RouteEvent, RouteReport
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import list_reducers, load_reducers

# The exceptions that `apply_record` raises for an event that cannot follow those before it.
FOLD_ERRORS = (ValueError, LookupError, TypeError, AttributeError)

load_reducers()


def apply_record(team: Team, record: EventRecord) -> None:
    """Update `team` in place, by calling each reducer that is registered for the record's event."""
    event = record.event
    event_type: type = type(event)
    for reducer in list_reducers(event_type):
        reducer(team, event, record.position, record.ts)
    team.version = record.position


def find_cause_position(team: Team, event: Event) -> int | None:
    """Return the position of the event that leads to `event`, which is not yet folded.

    That is usually the latest event of the same message, route, agent or approval.
    """
    if isinstance(event, MessageAccepted):
        return _find_new_message_cause(team, event)
    if isinstance(event, MessageEvent):
        inbox = team.inboxes.get(event.recipient)
        message = inbox.find_message(event.message_id) if inbox else None
        return message.changed_position if message else None
    if isinstance(event, RouteEvent) and (route := team.ledger.routes.get(event.route_id)):
        if isinstance(event, RouteReport) and route.progress.final_text_position:
            return max(route.changed_position, route.progress.final_text_position)
        return route.changed_position
    if isinstance(event, AgentEvent) and event.agent_id in team.inboxes:
        return team.get_agent(event.agent_id).changed_position
    if isinstance(event, ApprovalEvent):
        approval = team.approvals.get(event.approval_id)
        return (
            approval.requested_position
            if approval
            else team.get_agent(event.agent_id).changed_position
        )
    return None


def _find_new_message_cause(team: Team, message: MessageAccepted) -> int | None:
    if message.told_at:
        return message.told_at
    route = team.ledger.routes.get(message.route_id) if message.route_id else None
    if route and route.changed_position > route.opened_position:
        return route.changed_position
    return team.version if message.sender == COORDINATOR else None
