"""A pane's claim to lead, and how that pane relates to the current lease."""

from typing import Literal

from teamlog.domain.leadership.identity import LeaderIdentity
from teamlog.domain.records import Frozen
from teamlog.domain.state.leadership import LeaderPane, Lease


class PaneInfo(Frozen):
    """A pane as tmux and the process table report it."""

    fields: dict[str, str]  # `pane_id` to `tmux_socket`, in the order of the receiver record
    process: str
    leader_pane: LeaderPane | None = None  # None if it is a worker's pane, or runs no agent CLI
    provider: str = ""
    is_in_workspace: bool = False
    uuid: str | None = None  # from the environment of its CLI

    @property
    def pane_id(self) -> str:
        return self.fields["pane_id"]


class LeadershipClaim(Frozen):
    """A pane's request to lead, with the facts that the coordinator observed for it."""

    identity: LeaderIdentity
    now: str
    pane_id: str | None
    pane: PaneInfo | None  # None if `pane_id` does not exist
    bound_pane_status: Literal["alive", "dead", "unknown"]  # the status of the currently bound pane
    is_confirmed: bool = False
    is_incident_open: bool = False  # some candidate pane of the open incident still exists


def find_pane_error(claim: LeadershipClaim) -> str | None:
    """Return the reason code if the claiming pane cannot lead."""
    if not claim.pane_id:
        return "not_in_tmux_pane"
    if not claim.pane:
        return "caller_pane_missing"
    if not claim.pane.leader_pane:
        return "caller_not_leader_shaped"
    if not claim.pane.is_in_workspace:
        return "caller_cwd_mismatch"
    return None


def is_bound_pane(lease: Lease, pane: PaneInfo) -> bool:
    return lease.leader_pane is not None and lease.leader_pane.pane_process == pane.process


def is_lease_held(lease: Lease, claim: LeadershipClaim) -> bool:
    """Return whether a pane is bound on a usable socket, and is not known to be dead."""
    socket = (lease.receiver or {}).get("tmux_socket", "default")
    is_socket_usable = socket == "default" or socket.startswith("/")
    return (
        lease.bound_pane_id is not None and is_socket_usable and claim.bound_pane_status != "dead"
    )


def has_owner_uuid(lease: Lease, pane: PaneInfo) -> bool:
    """Return whether `pane` is the owner's. A former leader has the same uuid, but is excluded."""
    if any(former_pane.pane_process == pane.process for former_pane in lease.former_panes):
        return False
    return pane.uuid is not None and pane.uuid == lease.get_stored_value("leader_session_uuid")
