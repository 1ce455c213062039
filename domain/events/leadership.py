"""Events of a team's leadership: the lease, its epochs, and claims to it."""

from typing import Any

from teamlog.domain.events.base import Event, Subject

Fields = dict[str, Any]  # a JSON object that is nested in an event


class LeadershipEvent(Event):
    """Base class of leadership events."""

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        return (("agent", "leader"),)


class LeaderBinding(LeadershipEvent):
    """Base class of the events that overwrite the whole lease."""

    team_owner: Fields
    leader_receiver: Fields
    seat: Fields


class ReceiverAttached(LeaderBinding, wire_name="leader_receiver.attached"):
    """A pane was attached, by `attach-leader` or at a start."""

    pane_id: str
    session_name: str
    window_index: str
    window_name: str
    pane_index: str
    pane_tty: str
    pane_current_command: str
    tmux_socket: str
    provider: str
    discovery: str
    source: str
    first_time: bool
    owner_epoch: int


class DivergenceRepaired(LeaderBinding, wire_name="leader_receiver.state_divergence_repaired"):
    """A snapshot or a pane's options were rewritten from the log."""

    owner_epoch: int
    where: str
    differed: Fields


class LeaderMoveEvent(LeadershipEvent):
    """Base class of the events that record a change of the leader's pane or epoch."""

    reason: str
    old_pane_id: str | None
    new_pane_id: str
    owner_epoch: int
    uuid_prefix: str
    team_id: str


class RebindApplied(LeaderBinding, LeaderMoveEvent, wire_name="leader_receiver.rebind_applied"):
    """The lease was written by a claim, an adoption or a rediscovery."""


class EpochAdvanced(LeaderMoveEvent, wire_name="owner_epoch_advanced", appendable=True):
    """A new epoch began."""


class OwnerAdopted(LeaderMoveEvent, wire_name="owner.adopted_on_restart", appendable=True):
    """A team owner whose process had exited was replaced."""

    host: str
    os_user: str


class LeaderNotBoundEvent(LeadershipEvent):
    """Base class of the events that record why a pane was not bound as the leader."""

    reason: str
    old_pane_id: str | None
    new_pane_id: str | None
    uuid_prefix: str
    team_id: str
    host: str
    os_user: str


class RebindRequired(
    LeaderNotBoundEvent, wire_name="leader_receiver.rebind_required", appendable=True
):
    """The leader's pane was lost, or a claim came from a pane that cannot lead."""


class ClaimRefused(LeaderNotBoundEvent, wire_name="leader_receiver.claim_refused", appendable=True):
    """A claim was refused."""


class BindRefused(LeadershipEvent, wire_name="owner.bind_refused", appendable=True):
    """A claim named a pane that does not exist."""

    reason: str
    caller_pane_id: str
    hint: str


class AttachFailed(LeadershipEvent, wire_name="leader_receiver.attach_failed", appendable=True):
    """`attach-leader` was refused."""

    target: str | None
    reason: str
    source: str


class AutobindSkipped(
    LeadershipEvent, wire_name="leader_receiver.autobind_skipped", appendable=True
):
    """A start had no pane that it could bind."""

    pane: str | None
    source: str
    error: str


class FirstTimeSeeded(
    LeadershipEvent, wire_name="leader_receiver.first_time_env_seeded", appendable=True
):
    """The first attach stored the leader's identity in the pane's options."""

    pane_id: str
    session_name: str
    ok: bool


class BoundFromCaller(LeadershipEvent, wire_name="owner.bound_from_caller_pane", appendable=True):
    """`quick-start` bound its caller's pane as the leader."""

    caller_pane_id: str
    caller_current_command: str
    team_id: str


class AmbiguousCandidatesFound(
    LeadershipEvent, wire_name="leader_receiver.ambiguous_candidates", appendable=True
):
    """Several panes match the lost leader, so an incident was opened."""

    incident_id: str
    old_pane_id: str | None
    candidates: list[str]
    processes: list[str]  # the pane process of each of `candidates`


class ClaimApplied(LeadershipEvent, wire_name="leader_receiver.claim_applied", appendable=True):
    """A candidate won an incident."""

    incident_id: str
    winner_pane_id: str
    losers: list[str]
    owner_epoch: int


class ClaimMessagesRequeued(
    LeadershipEvent, wire_name="leader_receiver.claim_requeue", appendable=True
):
    """A claim requeued the messages that were waiting for a leader."""

    message_ids: list[str]
    claimed_pane_id: str


class UuidOverridden(LeadershipEvent, wire_name="leader_session_uuid.override", appendable=True):
    """A launch or attach took its uuid from the environment."""

    uuid_prefix: str
    team_id: str


class LeaderStarted(LeadershipEvent, wire_name="leader.start", appendable=True):
    """A leader was launched, or its tmux session was attached."""

    provider: str
    workspace: str
    mode: str
    session_name: str | None


class ReceiptRequeued(LeadershipEvent, wire_name="result_watcher.requeued", appendable=True):
    """A route's receipt was requeued for a new leader."""

    route_id: str
    trigger: str
    new_pane_id: str


class ReceiptsRequeued(
    LeadershipEvent, wire_name="leader_receiver.requeued_exhausted_watchers", appendable=True
):
    """An attach requeued the receipts of these routes."""

    ids: list[str]
    count: int


class OwnerImported(LeadershipEvent, wire_name="owner.imported"):
    """The last owner and epoch were imported from team-agent."""

    team_owner: Fields
