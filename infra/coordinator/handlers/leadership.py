"""Handlers that start a leader and bind the leader's pane."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Literal

from teamlog.domain import authorization
from teamlog.domain.commands.leadership import AttachLeader, ClaimLeader, StartLeader
from teamlog.domain.errors import StateError
from teamlog.domain.events.base import Event
from teamlog.domain.events.leadership import LeaderStarted, UuidOverridden
from teamlog.domain.hosts import require_joined_host
from teamlog.domain.leadership import lease
from teamlog.domain.leadership.claims import LeadershipClaim, PaneInfo
from teamlog.domain.leadership.identity import LeaderIdentity, derive_identity, get_caller_pane
from teamlog.domain.leadership.replies import LeaseDecision, LeaseReply, build_binding_reply
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.leadership import LeaderPane
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.hosts import register_local_host
from teamlog.infra.processes import identity
from teamlog.infra.tmux.server import TmuxUnreachableError
from teamlog.infra.tmux.subprocess_client import resolve_socket_path

if TYPE_CHECKING:
    from teamlog.projections.replies.leadership import StartLeaderReply

_HANDOVER_TIMEOUT_S = 10


@register_handler(ClaimLeader)
async def claim_leadership(context: CommandContext, command: ClaimLeader) -> LeaseReply:
    expected_epoch = command.expect_epoch
    if expected_epoch is None:
        expected_epoch = context.team.lease.epoch
    claim = await _build_claim(context, pane_id=None, confirm=command.confirm)
    decision = lease.claim_leadership(context.team, claim, expected_epoch, command.takeover)
    return await _commit_decision(context, decision)


@register_handler(AttachLeader)
async def attach_leader(context: CommandContext, command: AttachLeader) -> LeaseReply:
    return await bind_leader_pane(
        context, source=command.source, pane_id=command.pane, confirm=command.confirm
    )


@register_handler(StartLeader)
async def start_leader(context: CommandContext, command: StartLeader) -> StartLeaderReply:
    """Record a leader's launch. It may precede the team, so create a log if there is none."""
    context.select_team(context.runtime.repository.select_or_create_stream(context.request.team).id)
    team_id = context.team.id
    leader_identity = _get_leader_identity(context)
    authorization.require_leader_or_operator(
        context.team, context.request.worker_id or OPERATOR, "start a leader"
    )
    require_joined_host(context.team, context.workspace.key)
    context.assume_leader_role()
    root_directory, _ = context.workspace.read_identity()

    def decide_events() -> list[Event]:
        events: list[Event] = [
            LeaderStarted(
                provider=command.provider,
                workspace=root_directory,
                mode=command.mode,
                session_name=command.session_name,
            )
        ]
        if leader_identity.source == "override":
            events.append(UuidOverridden(uuid_prefix=leader_identity.uuid_prefix, team_id=team_id))
        return events

    await context.execute(decide_events)
    exports = {
        "TEAM_AGENT_LEADER_PROVIDER": command.provider,
        "TEAM_AGENT_LEADER_SESSION_UUID": leader_identity.uuid,
        "TEAM_AGENT_MACHINE_FINGERPRINT": leader_identity.fingerprint,
        "TEAM_AGENT_WORKSPACE": root_directory,
        "TEAM_AGENT_TEAM_ID": team_id,
    }
    return {"ok": True, "team": team_id, "exports": exports}


async def bind_leader_pane(
    context: CommandContext, source: str, pane_id: str | None = None, confirm: bool = False
) -> LeaseReply:
    """Try to make `pane_id`, by default the caller's pane, the leader's pane."""
    bind_step = context.create_step("bind")  # quick-start and restart have a commit of their own
    claim = await _build_claim(bind_step, pane_id, confirm)
    if pane_id:
        discovery = "explicit_pane"
    else:
        _, discovery = get_caller_pane(context.request.caller_environment)
    decision = lease.attach_leader(bind_step.team, claim, discovery, source)
    return await _commit_decision(bind_step, decision)


async def is_leadership_vacant(context: CommandContext) -> bool:
    return await _probe_leader_pane(context, context.team.lease.leader_pane) == "dead"


def _get_leader_identity(context: CommandContext) -> LeaderIdentity:
    root_directory, _ = context.workspace.read_identity()
    return derive_identity(
        context.team, context.request.caller_environment, socket.gethostname(), root_directory
    )


async def _build_claim(
    context: CommandContext, pane_id: str | None, confirm: bool
) -> LeadershipClaim:
    """Inspect `pane_id`, by default the caller's pane, and the current leader's pane."""
    request = context.request
    if not pane_id:
        pane_id, _ = get_caller_pane(request.caller_environment)
    pane_info: PaneInfo | None = None
    await register_local_host(context)
    if request.worker_id:  # a worker's claim is for its own pane, whichever pane it names
        worker_pane = context.team.agents[request.worker_id].pane
        pane_id = worker_pane.id if worker_pane else request.worker_id
        pane_info = PaneInfo(fields={"pane_id": pane_id}, process="")
    elif pane_id:
        tmux_socket = resolve_socket_path(request.caller_environment)
        try:
            pane_info = await context.team_runtime.pane_finder.find_pane(tmux_socket, pane_id)
        except TmuxUnreachableError:
            raise StateError(
                reason="tmux_unreachable",
                message=f"The tmux server at {tmux_socket} does not answer.",
                action="Try again once it does.",
            ) from None
    while True:  # probe again if the lease moved during the probe
        leader_pane = context.team.lease.leader_pane
        leader_liveness = await _probe_leader_pane(context, leader_pane)
        if leader_pane == context.team.lease.leader_pane:
            break
    # This host may have been removed since.
    require_joined_host(context.team, context.workspace.key)
    has_live_candidate = any(
        identity.is_running(process) for process in context.team.lease.candidates
    )
    return LeadershipClaim(
        identity=_get_leader_identity(context),
        now=context.now.isoformat(),
        pane_id=pane_id,
        pane=pane_info,
        bound_pane_status=leader_liveness,
        is_confirmed=confirm,
        is_incident_open=has_live_candidate,
    )


async def _probe_leader_pane(
    context: CommandContext, leader_pane: LeaderPane | None
) -> Literal["alive", "dead", "unknown"]:
    """Return whether a leader CLI still runs in `leader_pane`."""
    if not leader_pane:
        return "dead"
    team = context.team
    # By the host's key, which survives a change of hostname.
    host_name = team.get_leader_pane_host(leader_pane)
    if host_name != context.writer.host_name:
        if not team.is_host_reachable(host_name):
            return "unknown"
        return "alive" if team.leader.launch else "dead"
    if not identity.is_running(leader_pane.pane_process):
        return "dead"
    try:
        pane_info = await context.team_runtime.pane_finder.find_pane(
            leader_pane.socket, leader_pane.pane_id
        )
    except TmuxUnreachableError:
        return "unknown"
    if not pane_info or pane_info.process != leader_pane.pane_process:
        return "dead"
    if identity.is_running(leader_pane.cli_process) or (
        pane_info.leader_pane and pane_info.is_in_workspace
    ):
        return "alive"
    return "dead"


async def _commit_decision(context: CommandContext, decision: LeaseDecision) -> LeaseReply:
    """Commit a lease decision that was made on the current state, and wait for the handover.

    Only a successful claim is stored under the command id, so that any other is decided again on
    a retry.
    """
    events, reply = decision
    is_retry = context.is_retry
    if is_retry or reply["status"] == "claimed":
        context.assume_leader_role()
        stored_events = await context.execute(lambda: events)
        if is_retry:
            reply = build_binding_reply(stored_events)
    elif reply["ok"]:
        await context.writer.store_events(events, LEADER)
    else:
        await context.writer.store_events(events, context.request.worker_id or OPERATOR)

    def is_handover_finished() -> bool:
        """The old pane is fenced before the new pane's options are set."""
        leader = context.team.leader
        return leader.launch is None or leader.is_running

    if reply["status"] in ("claimed", "already_bound"):
        context.team_runtime.wake_agent(LEADER)
        await context.writer.wait_until(is_handover_finished, _HANDOVER_TIMEOUT_S)
    return reply
