"""The reducer of the lease, and of the leader's launch that follows from it."""

from teamlog.domain.events.agents import LaunchRequested
from teamlog.domain.events.leadership import (
    AmbiguousCandidatesFound,
    ClaimApplied,
    ClaimRefused,
    DivergenceRepaired,
    EpochAdvanced,
    LeaderBinding,
    LeadershipEvent,
    OwnerImported,
    RebindRequired,
)
from teamlog.domain.leadership.divergence import apply_latest_epoch
from teamlog.domain.state.agents import LEADER
from teamlog.domain.state.leadership import LeaderPane
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer

_MAX_FORMER_PANES = 64


@register_reducer(LeadershipEvent)
def _apply_leadership_event(
    team: Team, event: LeadershipEvent, position: int, timestamp: str
) -> None:
    lease = team.lease
    match event:
        case LeaderBinding():
            _bind_leader(team, event, position)
        case EpochAdvanced():
            lease.logged_epoch = event.owner_epoch
            lease.owner = apply_latest_epoch(lease.owner, lease)
            lease.receiver = apply_latest_epoch(lease.receiver, lease)
        case OwnerImported():
            lease.logged_epoch = event.team_owner["owner_epoch"]
            lease.owner = event.team_owner
        case AmbiguousCandidatesFound():
            lease.incident_id = event.incident_id
            lease.loss_logged = False
            lease.candidates = dict(zip(event.processes, event.candidates, strict=True))
        case RebindRequired(reason="previous_owner_pane_dead"):
            lease.incident_id = None
            lease.candidates = {}
            lease.loss_logged = True
        case ClaimApplied():
            lease.losers = {
                process: pane_id
                for process, pane_id in lease.candidates.items()
                if pane_id in event.losers
            }
        case ClaimRefused(reason="owner_epoch_advanced"):
            lease.losers = {
                process: pane_id
                for process, pane_id in lease.losers.items()
                if pane_id != event.new_pane_id
            }


def _bind_leader(team: Team, event: LeaderBinding, position: int) -> None:
    lease = team.lease
    leader_pane = LeaderPane(**event.seat)
    former_panes = list(lease.former_panes)
    if lease.leader_pane:
        former_panes.append(lease.leader_pane)
    lease.former_panes = [
        former_pane
        for former_pane in former_panes[-_MAX_FORMER_PANES:]
        if former_pane.pane_process != leader_pane.pane_process
    ]
    lease.owner = event.team_owner
    lease.receiver = event.leader_receiver
    lease.leader_pane = leader_pane
    lease.written_position = position
    if isinstance(event, DivergenceRepaired):
        return
    lease.incident_id = None
    lease.candidates = {}
    lease.loss_logged = False
    leader = team.leader
    leader.provider = event.leader_receiver["provider"]
    leader.changed_position = position
    if not leader.launch or leader.launch.birth != leader_pane.birth:
        leader.launch = LaunchRequested(
            agent_id=LEADER,
            birth=leader_pane.birth,
            provider=leader.provider,
            resume=False,
            session_id=None,
            transcript=None,
        )
        leader.status = "starting"
        leader.reason = None
