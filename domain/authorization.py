"""Checks of which caller may change a team.

They prevent accidents. They are not a security boundary between the processes of one OS user.
"""

from collections.abc import Collection

from teamlog.domain.errors import AuthorizationError
from teamlog.domain.state.agents import LEADER, OPERATOR, Agent
from teamlog.domain.state.leadership import Lease
from teamlog.domain.state.teams import Team

# Caller names for leader panes that do not hold the lease. They cannot collide with an agent's
# name, which has no spaces.
FORMER_LEADER = "deposed leader"
OTHER_LEADER = "another leader"


def identify_leader_caller(lease: Lease, ancestor_processes: Collection[str]) -> str | None:
    """Identify a caller by its ancestor processes.

    Return `LEADER` or `FORMER_LEADER` if one of them is the process of a pane that holds or held
    `lease`, and otherwise None.
    """
    if lease.leader_pane and lease.leader_pane.pane_process in ancestor_processes:
        return LEADER
    if any(former_pane.pane_process in ancestor_processes for former_pane in lease.former_panes):
        return FORMER_LEADER
    return None


def require_member(team: Team, caller: str) -> None:
    """Raise `AuthorizationError` if `caller` is a leader pane that does not hold the lease."""
    if caller not in (FORMER_LEADER, OTHER_LEADER):
        return
    lease = team.lease
    caller_status = "no longer leads" if caller == FORMER_LEADER else "does not lead"
    if team.leader.launch is not None:
        current_leader = f"pane {lease.bound_pane_id} does, at epoch {lease.epoch}"
        command = "teamlog takeover --confirm"
    else:
        current_leader = "nobody does"
        command = "teamlog claim-leader"
    raise AuthorizationError(
        reason="team_owner_mismatch",
        message=f"This pane {caller_status} the team: {current_leader}.",
        action=(
            f"To lead from an agent CLI here: {command}. "
            "To act as the operator, use another terminal."
        ),
        team_owner=lease.owner,
    )


def require_leader_or_operator(team: Team, caller: str, operation: str) -> None:
    """Raise `AuthorizationError` unless `caller` is the leader or the operator.

    `operation` completes the sentence "NAME is a worker, and may not ...".
    """
    require_member(team, caller)
    if caller not in (LEADER, OPERATOR):
        raise AuthorizationError(
            reason="team_owner_mismatch",
            message=f"{caller} is a worker, and may not {operation}.",
            action="Ask the leader or the operator to do it.",
            team_owner=team.lease.owner,
        )


def require_authority_over_agent(team: Team, caller: str, agent: Agent, operation: str) -> None:
    """Raise `AuthorizationError` unless `caller` is `agent`'s parent, the leader or operator."""
    if agent.spawn.parent != caller:
        require_leader_or_operator(team, caller, f"{operation} {agent.id}, which it did not spawn")
