"""The replies to leadership claims, and the events that record a rejection."""

from collections.abc import Sequence
from typing import NotRequired

from teamlog.domain.errors import StateError
from teamlog.domain.events.base import Event
from teamlog.domain.events.leadership import (
    AttachFailed,
    AutobindSkipped,
    BindRefused,
    ClaimRefused,
    EpochAdvanced,
    Fields,
    LeaderBinding,
    RebindRequired,
)
from teamlog.domain.leadership.claims import (
    LeadershipClaim,
)
from teamlog.domain.replies import Reply
from teamlog.domain.state.leadership import Lease
from teamlog.domain.state.teams import Team


class LeaseReply(Reply):
    """The reply to `claim-leader`, `takeover` and `attach-leader`."""

    status: str
    owner_epoch: int
    bound_pane_id: str | None
    team_owner: Fields | None
    leader_receiver: Fields | None
    # Only with the status `dry_run`:
    would_bind_pane_id: NotRequired[str]
    candidates: NotRequired[list[str]]


LeaseDecision = tuple[list[Event], LeaseReply]
CLAIM_COMMAND = "teamlog claim-leader"
_TAKEOVER_COMMAND = "teamlog takeover --confirm"
_START_LEADER_ACTION = "Run teamlog claude (or another CLI), and then in it: !teamlog claim-leader"
# reason: (message template, action)
_ERROR_TEXTS = {
    "not_in_tmux_pane": (
        "This is not a tmux pane, so no message could be delivered to it.",
        _START_LEADER_ACTION,
    ),
    "caller_pane_missing": ("tmux has no pane {pane_id}.", _START_LEADER_ACTION),
    "caller_not_leader_shaped": (
        "Pane {pane_id} is a worker's, or has no agent CLI in its foreground.",
        _START_LEADER_ACTION,
    ),
    "caller_cwd_mismatch": (
        "The agent in pane {pane_id} runs outside this workspace.",
        "In the workspace directory, run teamlog claude (or another CLI).",
    ),
    "force_confirm_required": (
        "The leader in pane {bound_pane_id} is alive, or cannot be checked.",
        _TAKEOVER_COMMAND,
    ),
    "confirm_required": ("A takeover replaces the current leader.", _TAKEOVER_COMMAND),
    "owner_epoch_advanced": (
        "Another claim came first: pane {bound_pane_id} leads, at epoch {epoch}.",
        f"To lead all the same: {_TAKEOVER_COMMAND}",
    ),
    "caller_not_candidate": (
        "The leader was lost, and only panes {candidates} may now claim.",
        f"In one of them: {CLAIM_COMMAND} --confirm",
    ),
}
_REBIND_REASONS = ("not_in_tmux_pane", "caller_not_leader_shaped", "caller_cwd_mismatch")


def build_binding_reply(events: Sequence[Event]) -> LeaseReply:
    """Return the reply to a command that bound a pane, given the command's `events`."""
    binding = next(event for event in events if isinstance(event, LeaderBinding))
    lease = Lease(owner=binding.team_owner, receiver=binding.leader_receiver)
    reason = next((event.reason for event in events if isinstance(event, EpochAdvanced)), None)
    return {**build_lease_reply(lease, "claimed"), "reason": reason}


def build_lease_reply(lease: Lease, status: str) -> LeaseReply:
    return {
        "ok": True,
        "status": status,
        "owner_epoch": lease.epoch,
        "bound_pane_id": lease.bound_pane_id,
        "team_owner": lease.owner,
        "leader_receiver": lease.receiver,
    }


def build_unbound_fields(lease: Lease, claim: LeadershipClaim, reason: str) -> Fields:
    """Return the fields of a `LeaderNotBoundEvent`."""
    return {
        "reason": reason,
        "old_pane_id": lease.bound_pane_id,
        "new_pane_id": claim.pane_id,
        "uuid_prefix": claim.identity.uuid_prefix,
        "team_id": claim.identity.team_id,
        "host": claim.identity.host,
        "os_user": claim.identity.os_user,
    }


def reject_claim(team: Team, claim: LeadershipClaim, reason: str) -> LeaseDecision:
    lease = team.lease
    error = _create_claim_error(lease, claim, reason)
    event: Event
    if reason == "caller_pane_missing":
        event = BindRefused(reason=reason, caller_pane_id=claim.pane_id or "", hint=error.action)
    elif reason in _REBIND_REASONS:
        event = RebindRequired(**build_unbound_fields(lease, claim, reason))
    elif reason == "force_confirm_required":
        event = ClaimRefused(**build_unbound_fields(lease, claim, "previous_owner_alive_refused"))
    else:
        event = ClaimRefused(**build_unbound_fields(lease, claim, reason))
    return [event], _build_error_reply(lease, error)


def reject_attach(lease: Lease, claim: LeadershipClaim, reason: str, source: str) -> LeaseDecision:
    event: Event
    if source == "manual":
        event = AttachFailed(target=claim.pane_id, reason=reason, source=source)
    else:
        event = AutobindSkipped(pane=claim.pane_id, source=source, error=reason)
    return [event], _build_error_reply(lease, _create_claim_error(lease, claim, reason))


def _create_claim_error(lease: Lease, claim: LeadershipClaim, reason: str) -> StateError:
    message_template, action = _ERROR_TEXTS[reason]
    message = message_template.format(
        pane_id=claim.pane_id,
        bound_pane_id=lease.bound_pane_id,
        epoch=lease.epoch,
        candidates=", ".join(lease.candidates.values()),
    )
    return StateError(reason=reason, message=message, action=action)


def _build_error_reply(lease: Lease, error: StateError) -> LeaseReply:
    return {**build_lease_reply(lease, "refused"), **error.to_reply()}
