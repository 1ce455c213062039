"""Builds the events that bind a pane as the leader's."""

from dataclasses import asdict, replace
from typing import TypedDict

from teamlog.domain.events.base import Event
from teamlog.domain.events.leadership import (
    EpochAdvanced,
    Fields,
    OwnerAdopted,
    RebindApplied,
)
from teamlog.domain.leadership.claims import LeadershipClaim, PaneInfo, find_pane_error
from teamlog.domain.leadership.identity import UUID_PREFIX_LENGTH
from teamlog.domain.state.leadership import Lease
from teamlog.domain.state.teams import Team


def refresh_binding(team: Team, claim: LeadershipClaim, pane: PaneInfo) -> list[Event]:
    """Rebind the bound `pane` if it runs a new CLI process."""
    stored_pane = team.lease.leader_pane
    # Ignore the host name, which can change with the network. `marks` contains the host's key.
    is_unchanged = (
        stored_pane
        and pane.leader_pane
        and replace(pane.leader_pane, host=stored_pane.host) == stored_pane
    )
    if (is_unchanged and team.leader.launch) or find_pane_error(claim):
        return []
    return [rebind_pane(team.lease, claim, pane)]


def rebind_pane(lease: Lease, claim: LeadershipClaim, pane: PaneInfo) -> RebindApplied:
    """Move the receiver to `pane`, within the current epoch."""
    binding = build_binding(lease, claim, pane, discovery="rediscovered", claimed_via=None)
    return RebindApplied(**binding, **build_move_fields(lease, claim, binding, "rediscovered"))


class _BindingFields(TypedDict):
    """The fields of a `LeaderBinding` event."""

    team_owner: Fields
    leader_receiver: Fields
    seat: Fields


def build_binding(
    lease: Lease, claim: LeadershipClaim, pane: PaneInfo, discovery: str, claimed_via: str | None
) -> _BindingFields:
    """Return the lease with `pane` as its receiver.

    With `claimed_via`, or if there is no owner, `pane` also becomes the owner, in the next epoch.
    """
    assert pane.leader_pane
    owner = lease.owner
    if claimed_via or not owner:
        owner = {
            "pane_id": pane.pane_id,
            "provider": pane.provider,
            "machine_fingerprint": claim.identity.fingerprint,
            "leader_session_uuid": claim.identity.uuid,
            "owner_epoch": lease.epoch + 1,
            "claimed_at": claim.now,
            "claimed_via": claimed_via,
            "os_user": claim.identity.os_user,
        }
    receiver = {
        "mode": "direct_tmux",
        "status": "attached",
        "provider": pane.provider,
        **pane.fields,
        "leader_session_uuid": owner["leader_session_uuid"],
        "owner_epoch": owner["owner_epoch"],
        "attached_at": claim.now,
        "discovery": discovery,
    }
    return {"team_owner": owner, "leader_receiver": receiver, "seat": asdict(pane.leader_pane)}


class _MoveFields(TypedDict):
    """The fields of a `LeaderMoveEvent`."""

    reason: str
    old_pane_id: str | None
    new_pane_id: str
    owner_epoch: int
    uuid_prefix: str
    team_id: str


def build_move_fields(
    lease: Lease, claim: LeadershipClaim, binding: _BindingFields, reason: str
) -> _MoveFields:
    receiver = binding["leader_receiver"]
    return {
        "reason": reason,
        "old_pane_id": lease.bound_pane_id,
        "new_pane_id": receiver["pane_id"],
        "owner_epoch": receiver["owner_epoch"],
        "uuid_prefix": receiver["leader_session_uuid"][:UUID_PREFIX_LENGTH],
        "team_id": claim.identity.team_id,
    }


def change_owner(
    lease: Lease, claim: LeadershipClaim, binding: _BindingFields, reason: str
) -> list[Event]:
    """Return the events that store `binding` and begin its epoch."""
    move_fields = build_move_fields(lease, claim, binding, reason)
    events: list[Event] = []
    if reason == "previous_owner_pane_dead":
        identity = claim.identity
        events.append(OwnerAdopted(**move_fields, host=identity.host, os_user=identity.os_user))
    events.append(RebindApplied(**binding, **move_fields))
    events.append(EpochAdvanced(**move_fields))
    return events
