"""Decisions on the leader lease: one owner for each epoch, and one pane that receives messages.

The owner changes only with the epoch, which increases by one. The receiver can also move within an
epoch, to another pane of the same leader. Each decision is made on one version of the log, so if
two decisions race, the second is retried and sees the events of the first.
"""

from collections.abc import Sequence

from teamlog.domain.events.base import Event
from teamlog.domain.events.leadership import (
    AmbiguousCandidatesFound,
    BoundFromCaller,
    ClaimApplied,
    ClaimMessagesRequeued,
    EpochAdvanced,
    FirstTimeSeeded,
    RebindRequired,
    ReceiptRequeued,
    ReceiptsRequeued,
    ReceiverAttached,
    UuidOverridden,
)
from teamlog.domain.leadership.bindings import (
    build_binding,
    build_move_fields,
    change_owner,
    rebind_pane,
    refresh_binding,
)
from teamlog.domain.leadership.claims import (
    LeadershipClaim,
    PaneInfo,
    find_pane_error,
    has_owner_uuid,
    is_bound_pane,
    is_lease_held,
)
from teamlog.domain.leadership.identity import LeaderIdentity
from teamlog.domain.leadership.replies import (
    CLAIM_COMMAND,
    LeaseDecision,
    build_binding_reply,
    build_lease_reply,
    build_unbound_fields,
    reject_attach,
    reject_claim,
)
from teamlog.domain.state.agents import LEADER
from teamlog.domain.state.teams import Team


def claim_leadership(
    team: Team, claim: LeadershipClaim, expected_epoch: int, is_takeover: bool = False
) -> LeaseDecision:
    """Decide `claim-leader` or `takeover`. A rejection is returned as a reply, not raised.

    `expected_epoch` is the epoch at which the facts in `claim` were observed.
    """
    lease = team.lease
    pane = claim.pane
    if is_takeover and not claim.is_confirmed:
        return reject_claim(team, claim, "confirm_required")
    if pane and is_bound_pane(lease, pane):
        return refresh_binding(team, claim, pane), build_lease_reply(lease, "already_bound")
    if pane_error := find_pane_error(claim):
        return reject_claim(team, claim, pane_error)
    assert pane

    incident_id = lease.incident_id if claim.is_incident_open else None
    is_held = is_lease_held(lease, claim)
    if is_held and pane.process in lease.losers:
        return reject_claim(team, claim, "owner_epoch_advanced")
    if incident_id and pane.process not in lease.candidates:
        return reject_claim(team, claim, "caller_not_candidate")
    if incident_id and not claim.is_confirmed:
        return [], {
            **build_lease_reply(lease, "dry_run"),
            "would_bind_pane_id": pane.pane_id,
            "candidates": list(lease.candidates.values()),
            "action": f"{CLAIM_COMMAND} --confirm",
        }
    if is_held and not claim.is_confirmed:
        return reject_claim(team, claim, "force_confirm_required")
    if expected_epoch != lease.epoch:
        return reject_claim(team, claim, "owner_epoch_advanced")

    events = _accept_claim(team, claim, pane, incident_id)
    return events, build_binding_reply(events)


def _accept_claim(
    team: Team, claim: LeadershipClaim, pane: PaneInfo, incident_id: str | None
) -> list[Event]:
    lease = team.lease
    events: list[Event] = []
    if incident_id:
        losing_pane_ids = [
            pane_id for process, pane_id in lease.candidates.items() if process != pane.process
        ]
        events.append(
            ClaimApplied(
                incident_id=incident_id,
                winner_pane_id=pane.pane_id,
                losers=losing_pane_ids,
                owner_epoch=lease.epoch + 1,
            )
        )

    if not lease.bound_pane_id:
        reason = "vacant_acquired"
    elif is_lease_held(lease, claim):
        reason = "previous_owner_displaced"
    else:
        reason = "previous_owner_pane_dead"
    binding = build_binding(
        lease, claim, pane, discovery="claim_leader", claimed_via="claim-leader"
    )
    events += change_owner(lease, claim, binding, reason)

    if waiting_ids := list(team.inboxes[LEADER].waiting):
        events.append(ClaimMessagesRequeued(message_ids=waiting_ids, claimed_pane_id=pane.pane_id))
    for route_id in _list_blocked_route_ids(team):
        events.append(
            ReceiptRequeued(route_id=route_id, trigger="claim_leader", new_pane_id=pane.pane_id)
        )
    return events


def attach_leader(team: Team, claim: LeadershipClaim, discovery: str, source: str) -> LeaseDecision:
    """Decide an attach. A rejection is returned as a reply, not raised.

    `source` is `manual` for `attach-leader`. Any other source binds only if the lease is not held.
    """
    lease = team.lease
    pane = claim.pane
    if pane_error := find_pane_error(claim):
        return reject_attach(lease, claim, reason=pane_error, source=source)
    assert pane
    if is_bound_pane(lease, pane):
        return refresh_binding(team, claim, pane), build_lease_reply(lease, "already_bound")
    if is_lease_held(lease, claim):
        may_rebind = source == "manual" and (claim.is_confirmed or has_owner_uuid(lease, pane))
        if not may_rebind:
            return reject_attach(lease, claim, reason="force_confirm_required", source=source)

    events = _accept_attach(team, claim, pane, discovery=discovery, source=source)
    return events, build_binding_reply(events)


def _accept_attach(
    team: Team, claim: LeadershipClaim, pane: PaneInfo, discovery: str, source: str
) -> list[Event]:
    lease = team.lease
    is_held = is_lease_held(lease, claim)
    is_first_attach = not lease.bound_pane_id
    if not is_first_attach and not is_held:
        discovery = "attach_readopt"
    claimed_via = None if is_held else "attach-leader"
    binding = build_binding(lease, claim, pane, discovery=discovery, claimed_via=claimed_via)
    events: list[Event] = [
        ReceiverAttached(
            **binding,
            pane_id=pane.pane_id,
            session_name=pane.fields["session_name"],
            window_index=pane.fields["window_index"],
            window_name=pane.fields["window_name"],
            pane_index=pane.fields["pane_index"],
            pane_tty=pane.fields["pane_tty"],
            pane_current_command=pane.fields["pane_current_command"],
            tmux_socket=pane.fields["tmux_socket"],
            provider=pane.provider,
            discovery=discovery,
            source=source,
            first_time=is_first_attach,
            owner_epoch=binding["team_owner"]["owner_epoch"],
        )
    ]

    if is_first_attach:
        events.append(
            FirstTimeSeeded(pane_id=pane.pane_id, session_name=pane.fields["session_name"], ok=True)
        )
        events.append(EpochAdvanced(**build_move_fields(lease, claim, binding, "vacant_acquired")))
    elif not is_held:
        events += change_owner(lease, claim, binding, "previous_owner_pane_dead")

    if route_ids := _list_blocked_route_ids(team):
        for route_id in route_ids:
            events.append(
                ReceiptRequeued(
                    route_id=route_id, trigger="attach_leader", new_pane_id=pane.pane_id
                )
            )
        events.append(ReceiptsRequeued(ids=route_ids, count=len(route_ids)))
    if source == "quick_start":
        events.append(
            BoundFromCaller(
                caller_pane_id=pane.pane_id,
                caller_current_command=pane.fields["pane_current_command"],
                team_id=team.id,
            )
        )
    if claim.identity.source == "override":
        events.append(UuidOverridden(uuid_prefix=claim.identity.uuid_prefix, team_id=team.id))
    return events


def rediscover_leader(
    team: Team, panes: Sequence[PaneInfo], identity: LeaderIdentity, now: str
) -> list[Event]:
    """Search `panes`, those of the lost leader's tmux server, for the same leader.

    A single match is bound. Several matches open an incident, which a claim resolves.
    """
    lease = team.lease
    eligible_panes = [pane for pane in panes if pane.leader_pane and pane.is_in_workspace]
    matches = [pane for pane in eligible_panes if is_bound_pane(lease, pane)]
    if not matches:
        matches = [pane for pane in eligible_panes if has_owner_uuid(lease, pane)]

    claim = LeadershipClaim(
        identity=identity, now=now, pane_id=None, pane=None, bound_pane_status="dead"
    )
    if len(matches) == 1:
        return [rebind_pane(lease, claim, matches[0])]
    if not matches:
        if lease.loss_logged:
            return []
        return [RebindRequired(**build_unbound_fields(lease, claim, "previous_owner_pane_dead"))]

    candidates = {pane.process: pane.pane_id for pane in matches}
    if candidates == lease.candidates:
        return []
    return [
        AmbiguousCandidatesFound(
            incident_id=lease.incident_id or f"incident_{team.version + 1}",
            old_pane_id=lease.bound_pane_id,
            candidates=list(candidates.values()),
            processes=list(candidates),
        )
    ]


def _list_blocked_route_ids(team: Team) -> list[str]:
    """Return the ids of the routes whose receipts are waiting for a leader."""
    return [
        message.route_id
        for message in team.inboxes[LEADER].waiting.values()
        if message.kind == "receipt" and message.is_block_logged and message.route_id
    ]
