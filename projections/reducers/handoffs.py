"""Applies handoff events, on behalf of the reducer of agent events."""

from teamlog.domain.events.handoffs import (
    FinalTextWithheld,
    HandoffAdvanced,
    HandoffBriefed,
    HandoffEnded,
    HandoffEvent,
    HandoffStarted,
)
from teamlog.domain.state.agents import Agent, Handoff


def apply_handoff_event(agent: Agent, event: HandoffEvent, position: int) -> None:
    handoff = agent.context.handoff
    match event:
        case HandoffStarted():
            agent.context.handoff = Handoff(
                id=event.handoff_id,
                requested_by=event.requested_by,
                interrupted_message_ids=event.cut,
                session_id=agent.session.id if agent.session else None,
            )
        case HandoffAdvanced() if handoff:
            handoff.stage = event.stage
            if event.stage == "clearing":  # a CLI may first report the id during the briefing
                handoff.session_id = event.session_id
        case HandoffBriefed() if handoff:
            handoff.brief_position = position
        case FinalTextWithheld() if handoff:
            handoff.withheld_positions[event.route_id] = position
        case HandoffEnded():
            agent.context.handoff = None
