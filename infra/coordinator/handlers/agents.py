"""Handlers that start, reset, stop and hand off one agent."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from teamlog.domain import authorization, names
from teamlog.domain.agents import handoffs, spawning, stopping
from teamlog.domain.approvals import added_rules
from teamlog.domain.commands.agents import HandOff, ResetAgent, StartAgent, StopAgent
from teamlog.domain.errors import create_argument_error
from teamlog.domain.events.agents import AgentStartRequested, LaunchRequested, WorktreeReleased
from teamlog.domain.events.base import Event
from teamlog.domain.events.handoffs import HandoffBriefed, HandoffEnded, HandoffStarted
from teamlog.domain.events.routes import RouteAnswered
from teamlog.domain.git.worktree_names import get_worktree_branch
from teamlog.domain.state.agents import LEADER, OPERATOR, Agent
from teamlog.domain.teams import consent, definitions
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.controllers.agents import launch_files
from teamlog.infra.coordinator.controllers.agents.launch_files import is_resumable
from teamlog.infra.coordinator.environments import Environment
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.agent_waits import (
    NOT_STARTED_STATUSES,
    describe_launch_failure,
    find_event_since_command,
    wait_for_removal,
    wait_for_start,
    wait_for_stop,
)
from teamlog.infra.coordinator.handlers.definitions import (
    plan_redefinition,
    read_agent_files,
    read_current_definitions,
)
from teamlog.infra.coordinator.handlers.hosts import register_local_host
from teamlog.infra.coordinator.handlers.interrupts import confirm_interrupts
from teamlog.projections.views.teams import build_agent_view

if TYPE_CHECKING:
    from teamlog.projections.replies.agents import (
        ChangeReport,
        HandoffReply,
        StartAgentReply,
        StopAgentReply,
    )

_HANDED_OFF_STAGES = (None, "resuming")


@register_handler(StartAgent)
async def start_agent(context: CommandContext, command: StartAgent) -> StartAgentReply:
    """Start an agent, with those changes to its role file that need no consent."""
    notes: list[str] = []

    def plan_launch(agent_id: str, environment: Environment) -> list[Event]:
        nonlocal notes
        team = context.team
        history = context.history
        if team.agents[agent_id].launch and not command.force:
            return []
        preparer = launch_files.create_launch_preparer(context.workspace, history, environment)
        agent_definitions, notes = read_current_definitions(context, [agent_id])
        consent.authorize_team(
            history,
            team.config,
            agent_definitions,
            context.workspace.read_identity(),
            has_consent=False,
        )
        starts, resume_decisions = definitions.plan_starts(
            team,
            context.writer.host_name,
            agent_definitions,
            is_resumable=is_resumable,
            allow_fresh=command.allow_fresh,
            action=f"teamlog start-agent {agent_id} --allow-fresh",
        )
        changes = definitions.define_team(history, team.config, agent_definitions)
        return [*changes, *resume_decisions, *preparer.prepare_launches(starts)]

    reply = await _launch_agent(context, command, "start", plan_launch)
    return {**reply, "notes": notes}


@register_handler(ResetAgent)
async def reset_agent(context: CommandContext, command: ResetAgent) -> StartAgentReply:
    """Restart an agent. Unlike `start_agent`, apply all of its role file, and TEAM.md."""
    change_report: ChangeReport = {}

    def plan_launch(agent_id: str, environment: Environment) -> list[Event]:
        nonlocal change_report
        team = context.team
        history = context.history
        team_definition = read_agent_files(context, agent_id)
        (definition,) = team_definition.agents
        approved_definitions = []
        if consent.is_covered_by_consent(history, definition):
            approved_definitions.append(history.get_agent_definition(agent_id))
        has_consent = command.consent and context.caller in (LEADER, OPERATOR)
        trust_events = consent.authorize_agent(
            team,
            definition,
            approved_definitions,
            context.workspace.read_identity(),
            has_consent=has_consent,
            settings=team_definition.settings,
        )
        starts, resume_decisions = definitions.plan_starts(
            team,
            context.writer.host_name,
            [definition],
            is_resumable=None if command.discard_session else is_resumable,
            allow_fresh=command.discard_session,
            action=f"teamlog reset-agent {agent_id} --discard-session",
        )
        changes, change_report = plan_redefinition(history, team_definition, starts)
        preparer = launch_files.create_launch_preparer(
            context.workspace,
            history,
            environment,
            settings=team_definition.settings,
            is_newly_trusted=bool(trust_events),
        )
        changes += added_rules.clear_rules(team.agents[agent_id], cleared_by=context.caller)
        launches = replace(preparer, keeps_added_rules=False).prepare_launches(starts)
        return [*changes, *trust_events, *resume_decisions, *launches]

    reply = await _launch_agent(context, command, "reset", plan_launch)
    return {**reply, **change_report}


async def _launch_agent(
    context: CommandContext,
    command: StartAgent | ResetAgent,
    operation: str,
    plan_launch: Callable[[str, Environment], list[Event]],
) -> StartAgentReply:
    """Authorize `operation`, commit `plan_launch(agent_id, environment)` and await the start."""
    caller = await context.authorize_member()
    agent_id = names.resolve_name(context.team, command.agent_id)
    authorization.require_authority_over_agent(
        context.team, caller, context.team.agents[agent_id], operation
    )
    was_running = context.team.running
    await register_local_host(context)
    environment = await context.resolve_environment(command.environment, agent_id)

    def decide_events() -> list[Event]:
        # The team may have been stopped, or the agent removed, during the awaits above.
        definitions.require_not_stopped_since(context.team, was_running)
        return plan_launch(names.resolve_name(context.team, agent_id), environment)

    events = await context.execute(decide_events)
    is_started = any(isinstance(event, LaunchRequested | AgentStartRequested) for event in events)
    if any(isinstance(event, LaunchRequested) for event in events):
        context.team_runtime.environments.set_for_agent(agent_id, environment)
    await wait_for_start(context, agent_id, command.timeout_s)
    context.runtime.remove_stale_launch_files()

    agent = context.team.agents[agent_id]
    launch = find_event_since_command(context, LaunchRequested, agent_id) if is_started else None
    reply: StartAgentReply = {
        "ok": True,
        **build_agent_view(context.team, agent),
        "started": is_started,
        "resumed": bool(launch and launch.resume),
    }
    if reply["status"] in NOT_STARTED_STATUSES:
        launch_id = launch.birth if launch else ""
        return {
            **reply,
            "ok": False,
            "reason": "agent_not_started",
            "error": describe_launch_failure(context.workspace, agent, launch_id),
            "action": f"teamlog peek {agent_id}",
        }
    return reply


@register_handler(StopAgent)
async def stop_agent(context: CommandContext, command: StopAgent) -> StopAgentReply:
    """Interrupt, stop or remove an agent, and wait until that has taken effect."""
    caller = await context.authorize_member()

    def decide_events() -> Iterable[Event]:
        agent_id = names.resolve_name(context.team, command.agent_id)
        return stopping.stop_agent(context.history, context.team.agents[agent_id], command, caller)

    events = await context.execute(decide_events)
    agent = spawning.find_agent_by_name(context.team, command.agent_id.strip())
    assert agent
    reply: StopAgentReply = {
        "ok": True,
        "agent_id": agent.id,
        "status": "interrupted",
        "routes": [event.route_id for event in events if isinstance(event, RouteAnswered)],
        "notes": [],
    }
    if command.mode == "interrupt":
        if error_fields := await confirm_interrupts(context, events):
            reply = {**reply, "status": "canceled", **error_fields}
    elif command.mode == "end":
        await wait_for_stop(context.writer, agent.id, _is_stop_finished)
        reply |= {"status": "stopped", "waiting": len(context.team.inboxes[agent.id].waiting)}
    elif command.mode == "forget":
        await wait_for_removal(context.writer, agent.id)
        released = find_event_since_command(context, WorktreeReleased, agent.id)
        reply["status"] = "removed"
        _add_remaining_files(reply, agent, released)
    context.runtime.remove_stale_launch_files()
    return reply


def _is_stop_finished(agent: Agent) -> bool:
    """Return whether the agent's pane is closed, or the agent has been started again."""
    return not (agent.pane or agent.process.pending_launch_ids) or agent.status != "stopped"


def _add_remaining_files(
    reply: StopAgentReply, agent: Agent, released: WorktreeReleased | None
) -> None:
    """Describe a removed agent's role file and worktree in `reply`."""
    notes = reply["notes"]
    if not agent.spawned:
        notes.append(f"{agent.id} has a role file, so `teamlog quick-start` adds it again.")
    if released:
        branch = get_worktree_branch(released.worktree)
        reply["worktree"] = {"path": released.worktree, "branch": branch, "kept": released.kept}
        if released.kept:
            notes.append(f"{released.worktree} (branch {branch}) is kept: {released.kept}.")


@register_handler(HandOff)
async def hand_off_agent(context: CommandContext, command: HandOff) -> HandoffReply:
    """Start a handoff. Wait for its result, unless the caller is handing off itself."""
    caller = await context.authorize_member()
    if command.agent_id is None and caller == OPERATOR:
        raise create_argument_error("name the agent to hand off")

    def decide_events() -> list[Event]:
        team = context.team
        agent_id = names.resolve_name(team, command.agent_id or caller, extra_names=[LEADER])
        return handoffs.start_handoff(team, team.get_agent(agent_id), caller, command.brief)

    events = await context.execute(decide_events)
    started = events[0]
    assert isinstance(started, HandoffStarted)
    if started.agent_id == caller:
        return {
            "ok": True,
            "agent_id": started.agent_id,
            "handoff_id": started.handoff_id,
            "status": "scheduled",
            "note": "End your turn now. You go on after it.",
        }
    return await _wait_for_handoff(context, started, command.timeout_s)


async def _wait_for_handoff(
    context: CommandContext, started: HandoffStarted, timeout_s: float
) -> HandoffReply:
    """Wait until the handoff has ended or is resuming, and return its result."""
    agent_id = started.agent_id

    def get_stage() -> str | None:
        handoff = context.team.get_agent(agent_id).context.handoff
        return handoff.stage if handoff and handoff.id == started.handoff_id else None

    await context.wait_until(lambda: get_stage() in _HANDED_OFF_STAGES, timeout_s)
    briefed = find_event_since_command(context, HandoffBriefed, agent_id)
    ended = find_event_since_command(context, HandoffEnded, agent_id)
    session = context.team.get_agent(agent_id).session
    reply: HandoffReply = {
        "ok": True,
        "agent_id": agent_id,
        "handoff_id": started.handoff_id,
        "brief": briefed.brief if briefed else None,
        "session_id": session.id if session else None,
        "status": "handed_off",
    }
    stage = get_stage()
    if stage and stage not in _HANDED_OFF_STAGES:
        error = f"Timed out while the handoff of {agent_id} was {stage}. The handoff continues."
        reply = {**reply, "status": stage, "reason": "timeout", "error": error}
    elif ended and ended.failure:
        error = f"The handoff of {agent_id} has failed: {ended.failure}."
        reply = {**reply, "status": "failed", "reason": "handoff_failed", "error": error}
    else:
        return reply
    return {**reply, "ok": False, "action": f"teamlog why {agent_id}"}
