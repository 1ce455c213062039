"""Handlers that start, restart, shut down and inspect a team."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from teamlog.domain import authorization
from teamlog.domain.agents import spawning, stopping
from teamlog.domain.commands.teams import GetStatus, QuickStart, RestartTeam, ShutDownTeam
from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.events.agents import AgentDefined, AgentRemoved, AgentSuspended
from teamlog.domain.events.base import Event
from teamlog.domain.events.teams import TeamStopped
from teamlog.domain.state.agents import COMMAND_PROVIDER, OPERATOR, READY_STATUSES, Agent
from teamlog.domain.state.teams import Team
from teamlog.domain.teams import consent, definitions
from teamlog.domain.teams.definitions import AgentStart
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.controllers.agents import launch_files
from teamlog.infra.coordinator.controllers.agents.launch_files import is_resumable
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.agent_waits import NOT_STARTED_STATUSES
from teamlog.infra.coordinator.handlers.definitions import (
    check_session_directories,
    plan_redefinition,
    read_current_definitions,
    read_team_files,
)
from teamlog.infra.coordinator.handlers.hosts import register_local_host
from teamlog.infra.coordinator.handlers.leadership import bind_leader_pane, is_leadership_vacant
from teamlog.infra.queries import teams
from teamlog.infra.queries.liveness import observe_stream
from teamlog.projections.views.teams import build_team_view

if TYPE_CHECKING:
    from teamlog.projections.replies.agents import ChangeReport
    from teamlog.projections.replies.teams import (
        BriefStatusReply,
        ShutdownReply,
        StartedAgentView,
        StartTeamReply,
        StatusReply,
    )

_SHUTDOWN_TIMEOUT_S = 25


@register_handler(QuickStart)
async def start_team(context: CommandContext, command: QuickStart) -> StartTeamReply:
    """Apply the team's files, and start the agents that are not running (with `fresh`, all)."""
    team_directory = Path(command.team_dir)
    context.select_team(context.request.team or team_directory.name)
    team_definition = read_team_files(context, team_directory, command.name)
    await _authorize_team_start(context, "start a team")
    if context.caller != OPERATOR:
        team_definition = definitions.keep_lower_budgets(context.team, team_definition)
    await register_local_host(context)
    environments = context.team_runtime.environments
    change_report: ChangeReport = {"notes": team_definition.warnings}

    def decide_events() -> list[Event]:
        nonlocal change_report
        team = context.team
        history = context.history
        file_agent_ids = [definition.agent_id for definition in team_definition.agents]
        spawned_agent_ids = [
            agent.id
            for agent in team.list_members()
            if agent.spawned and agent.id not in file_agent_ids
        ]
        definitions.check_agent_names(file_agent_ids, spawned_agent_ids)
        agent_definitions = list(team_definition.agents)
        agent_definitions.extend(
            history.get_agent_definition(agent_id) for agent_id in spawned_agent_ids
        )
        trust_events = consent.authorize_team(
            history,
            team_definition.settings,
            agent_definitions,
            context.workspace.read_identity(),
            has_consent=command.consent,
        )
        if not command.fresh:
            agent_definitions = _exclude_started_agents(team, agent_definitions)
        starts, resume_decisions = definitions.plan_starts(
            team,
            context.writer.host_name,
            agent_definitions,
            is_resumable=None if command.fresh else is_resumable,
            allow_fresh=command.fresh,
        )
        changes, change_report = plan_redefinition(history, team_definition, starts)
        removals = _remove_agents_without_role_file(team, file_agent_ids, context.caller)
        preparer = launch_files.create_launch_preparer(
            context.workspace,
            history,
            command.environment,
            settings=team_definition.settings,
            is_newly_trusted=bool(trust_events),
        )
        preparer = replace(preparer, teammate_ids=file_agent_ids + spawned_agent_ids)
        launch_events = _launch_or_suspend_agents(team, preparer, starts)
        started_agent_ids = [start.definition.agent_id for start in starts]
        environments.set_for_team(command.environment, started_agent_ids)
        return [*changes, *removals, *trust_events, *resume_decisions, *launch_events]

    if context.is_retry:  # the coordinator of the first attempt may not have saved it
        environments.set_for_team(command.environment)
    await context.execute(decide_events)
    context.workspace.mark_as_root()
    await _try_bind_leader_pane(context, source="quick_start")
    await _wait_for_agents(context, command.timeout_s)
    reply: StartTeamReply = {**_build_start_reply(context, ready_status="ready"), **change_report}
    if reply["ok"] and (error_fields := check_session_directories(context.history)):
        return {**reply, **error_fields}
    return reply


@register_handler(RestartTeam)
async def restart_team(context: CommandContext, command: RestartTeam) -> StartTeamReply:
    """Restart every agent, with those changes to its role file that need no consent."""
    await _authorize_team_start(context, "restart the team")
    await register_local_host(context)
    environment = await context.resolve_environment(command.environment, context.caller)
    environments = context.team_runtime.environments
    notes: list[str] = []

    def list_member_ids() -> list[str]:
        return [agent.id for agent in context.team.list_members()]

    def decide_events() -> list[Event]:
        nonlocal notes
        team = context.team
        history = context.history
        preparer = launch_files.create_launch_preparer(context.workspace, history, environment)
        agent_definitions, notes = read_current_definitions(context, list_member_ids())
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
        )
        changes = definitions.define_team(history, team.config, agent_definitions)
        launch_events = _launch_or_suspend_agents(team, preparer, starts)
        environments.set_for_team(environment, list_member_ids())
        return [*changes, *resume_decisions, *launch_events]

    if context.is_retry:  # the coordinator of the first attempt may not have saved it
        environments.set_for_team(environment, list_member_ids())
    await context.execute(decide_events)
    await _try_bind_leader_pane(context, source="restart")
    await _wait_for_agents(context, command.timeout_s)
    reply = _build_start_reply(context, ready_status="restarted")
    return {**reply, "coordinator_started": True, "notes": notes}


@register_handler(ShutDownTeam)
async def shut_down_team(context: CommandContext, command: ShutDownTeam) -> ShutdownReply:
    """Stop the team, and wait until its agents have stopped. Raises `StateError` on a timeout."""
    await context.authorize_leader_or_operator("shut the team down")
    await context.execute(lambda: [TeamStopped()] if context.team.running else [])
    team_runtime = context.team_runtime
    await context.writer.wait_for_stored_effect(
        lambda: context.team.running or not team_runtime.is_active, _SHUTDOWN_TIMEOUT_S
    )
    if team_runtime.is_active:
        raise StateError(
            reason="shutdown_incomplete",
            message="Some agents have not stopped.",
            action="teamlog status",
        )
    # Any host may restart a shared team, which needs the environment in each host's tmux server.
    if not team_runtime.is_shared:
        await team_runtime.get_tmux_session().close()
    context.runtime.remove_stale_launch_files()
    team = context.team
    team_runtimes = context.runtime.team_runtimes.values()
    is_coordinator_needed = any(other.needs_coordinator for other in team_runtimes)
    return {
        "ok": True,
        "team": team.id,
        "session_name": team.config.session_name,
        "session_killed": not team_runtime.is_shared,
        "keep_logs": True,
        "hosts_unreachable": [host.name for host in team.hosts.values() if not host.reachable],
        "waiting": sum(len(inbox.waiting) for inbox in team.inboxes.values()),
        "teams_remaining": [other.writer.team.id for other in team_runtimes if other.is_active],
        "coordinator": {
            "ok": True,
            "pid": os.getpid(),
            "status": "running" if is_coordinator_needed else "stopped",
        },
    }


@register_handler(GetStatus)
async def get_status(context: CommandContext, command: GetStatus) -> BriefStatusReply | StatusReply:
    context.writer.commit_staged_events()
    if command.brief:
        return {"ok": True, **build_team_view(context.team, include_messages=False)}
    history = context.history
    if context.writer.commit_error:  # the stored state may be outdated, so inspect the processes
        history = observe_stream(context.workspace, history, is_log_stalled=True)
    return teams.get_team_status(context.workspace, history, command.agent, os.getpid())


async def _authorize_team_start(context: CommandContext, operation: str) -> None:
    """Require the leader or the operator. If there is no leader, any leader CLI takes that role."""
    caller = await context.identify_caller()
    is_unbound_leader = caller in (authorization.FORMER_LEADER, authorization.OTHER_LEADER)
    if is_unbound_leader and await is_leadership_vacant(context):
        context.assume_leader_role()
    authorization.require_leader_or_operator(context.team, context.caller, operation)


async def _try_bind_leader_pane(context: CommandContext, source: str) -> None:
    with suppress(TeamlogError):  # the team can run without a leader
        await bind_leader_pane(context, source)


def _exclude_started_agents(
    team: Team, agent_definitions: list[AgentDefined]
) -> list[AgentDefined]:
    """Return the definitions of the agents that are neither launched nor suspended."""
    started_ids = {
        agent.id for agent in team.list_members() if agent.launch or agent.status == "sleeping"
    }
    return [
        definition for definition in agent_definitions if definition.agent_id not in started_ids
    ]


def _remove_agents_without_role_file(
    team: Team, file_agent_ids: list[str], caller: str
) -> list[Event]:
    """Return the events that remove agents whose role file is gone. Raise if one is working."""
    events: list[Event] = []
    for agent in team.list_members():
        if agent.spawned or agent.id in file_agent_ids:
            continue
        action = (
            f"Its role file is gone. Restore it, wait, or: teamlog remove-agent {agent.id} --force"
        )
        stopping.require_agent_idle(team, agent, action=action)
        events += spawning.remove_agent(team, agent, AgentRemoved(agent_id=agent.id), caller)
    return events


def _launch_or_suspend_agents(
    team: Team, preparer: launch_files.LaunchPreparer, starts: list[AgentStart]
) -> list[Event]:
    """Return the events for `starts`. Agents beyond `max_panes` begin suspended.

    An agent that must discard its conversation is always launched, because suspending keeps it.
    """
    agent_ids_with_session = {agent.id for agent in team.agents.values() if agent.session}
    may_suspend: dict[str, bool] = {}
    for start in starts:
        agent_id = start.definition.agent_id
        discards_session = agent_id in agent_ids_with_session and not start.resumed_session
        is_command_agent = start.definition.provider == COMMAND_PROVIDER
        may_suspend[agent_id] = not (is_command_agent or discards_session)
    suspended_ids = stopping.select_initially_suspended_ids(
        team, may_suspend, preparer.settings.max_panes
    )
    immediate_starts = [start for start in starts if start.definition.agent_id not in suspended_ids]
    suspensions = [AgentSuspended(agent_id=agent_id) for agent_id in suspended_ids]
    return [*preparer.prepare_launches(immediate_starts), *suspensions]


async def _wait_for_agents(context: CommandContext, timeout_s: float) -> None:
    """Wait until no reachable, permanent agent is still starting."""

    def is_starting(agent: Agent) -> bool:
        return agent.status == "starting" and not (
            agent.spawn.reserved_by or context.team.is_agent_unreachable(agent)
        )

    await context.writer.wait_until(
        lambda: not any(is_starting(agent) for agent in context.team.list_members()), timeout_s
    )
    await context.team_runtime.save_environments()
    context.runtime.remove_stale_launch_files()


def _build_start_reply(context: CommandContext, ready_status: str) -> StartTeamReply:
    """Report the agents' readiness. The status is `ready_status` if all of them are ready."""
    team = context.team
    team_view = build_team_view(team)
    agent_views: dict[str, StartedAgentView] = {}
    for agent in team.list_members():
        if not agent.spawn.reserved_by:  # the ephemeral agents of plans and schedules are omitted
            is_resumed = bool(agent.launch and agent.launch.resume)
            agent_views[agent.id] = {**team_view["agents"][agent.id], "resumed": is_resumed}
    ready_ids = [
        agent_id for agent_id, view in agent_views.items() if view["status"] in READY_STATUSES
    ]
    failed_views = [view for view in agent_views.values() if view["status"] in NOT_STARTED_STATUSES]
    are_all_ready = len(ready_ids) == len(agent_views)
    next_actions = [view["action"] for view in agent_views.values() if view["action"]]
    if ready_ids and not next_actions:
        next_actions = [f'teamlog send {ready_ids[0]} "…"']
    reply: StartTeamReply = {
        "ok": not failed_views,
        "status": ready_status if are_all_ready else "degraded",
        "summary": f"Team {team_view['name']}: {len(ready_ids)} of {len(agent_views)} agents ready",
        "team": team_view["team"],
        "session_name": team_view["session_name"],
        "agents": agent_views,
        "leader_receiver": team_view["leader_receiver"],
        "tmux_socket": context.workspace.get_tmux_socket_path(team.id),
        "team_dir": team.config.team_dir,
        "dry_run": False,
        "worker_readiness": {"state": "ready" if are_all_ready else "degraded"},
        "coordinator": teams.get_coordinator_status(context.workspace, os.getpid()),
        "next_actions": next_actions,
    }
    if failed_views:
        agent_id = failed_views[0]["agent_id"]
        cause = failed_views[0]["detail"] or "it was not ready in time"
        return {
            **reply,
            "reason": "agent_not_started",
            "error": f"{agent_id} did not start: {cause}.",
            "action": f"teamlog peek {agent_id}",
        }
    return reply
