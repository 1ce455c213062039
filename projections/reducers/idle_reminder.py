"""Reducers of the leader's idle reminder, which is sent at most once in each idle period."""

from teamlog.domain.events.agents import AgentBusy, TurnArmed, TurnClosed
from teamlog.domain.events.routes import IdleAcknowledged, IdlePinged
from teamlog.domain.state.agents import LEADER
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(TurnArmed)
def _arm_reminder(team: Team, event: TurnArmed, position: int, timestamp: str) -> None:
    team.ledger.idle_reminder_armed = True
    team.ledger.idle_reminder_sent = False


@register_reducer(AgentBusy, TurnClosed)
def _end_idle_period(
    team: Team, event: AgentBusy | TurnClosed, position: int, timestamp: str
) -> None:
    """Only a worker's activity counts, because the reminder itself makes the leader busy."""
    if event.agent_id != LEADER:
        team.ledger.idle_reminder_sent = False


@register_reducer(IdlePinged)
def _record_reminder(team: Team, event: IdlePinged, position: int, timestamp: str) -> None:
    team.ledger.idle_reminder_sent = True


@register_reducer(IdleAcknowledged)
def _suppress_reminder(team: Team, event: IdleAcknowledged, position: int, timestamp: str) -> None:
    team.ledger.idle_reminder_suppressed_until = event.until
