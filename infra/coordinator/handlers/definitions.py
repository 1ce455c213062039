"""Reads a team's files, updates the stored definitions, and reports changes that cannot apply."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from teamlog.domain import hosts
from teamlog.domain.approvals import rules
from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.base import Event
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.domain.teams import consent, definitions
from teamlog.domain.teams.definitions import AgentStart, TeamDefinition
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.git.repository import Git, GitError
from teamlog.infra.log.stream import Stream

if TYPE_CHECKING:
    from teamlog.domain.replies import ErrorFields
    from teamlog.projections.replies.agents import ChangeReport


def get_team_directory(context: CommandContext) -> Path:
    """Return the path of the team's files on this host."""
    root_directory, _ = context.workspace.read_identity()
    return Path(hosts.relocate_path(context.team, context.team.config.team_dir, root_directory))


def read_team_files(
    context: CommandContext, team_directory: Path, team_name: str | None
) -> TeamDefinition:
    """Parse TEAM.md and the role files, and convert their paths to the stored form."""
    # Imported here, so that a restarted coordinator does not load YAML before it delivers.
    from teamlog.infra.config.role_files import RoleContext
    from teamlog.infra.config.team_files import read_team

    team = context.team
    root_directory, _ = context.workspace.read_identity()
    role_context = RoleContext(
        workspace=Path(root_directory),
        team_directory=team_directory,
        team_id=team.id,
        local_host=context.writer.host_name,
        default_host=team.default_host,
    )
    team_definition = read_team(team_directory, team_name, role_context)
    supports_hosts = bool(team.hosts) or context.runtime.host_controller.has_peer_channel
    agents = []
    for agent in team_definition.agents:
        if agent.host and not supports_hosts:
            raise ValidationError(
                reason="no_hosts",
                message=f"{agent.agent_id} is to run on {agent.host}, but the log is on SQLite.",
                action="Take out `host:`, or: teamlog move-log",
            )
        if agent.profile:
            agent = replace(agent, profile=hosts.convert_to_stored_path(team, agent.profile))
        agents.append(agent)
    stored_directory = hosts.convert_to_stored_path(team, str(team_directory))
    target = team_definition.settings.target or _select_default_target(team, role_context.workspace)
    settings = replace(team_definition.settings, team_dir=stored_directory, target=target)
    return replace(team_definition, settings=settings, agents=agents)


def _select_default_target(team: Team, workspace: Path) -> str | None:
    """Return the branch that is checked out. A running team keeps the one that it started on."""
    if team.running and team.config.target:
        return team.config.target
    try:
        return Git(workspace, os.environ).find_current_branch()
    except GitError:
        return None


def read_agent_files(context: CommandContext, agent_id: str) -> TeamDefinition:
    """Return the settings and one agent's definition from the files, or else from the log."""
    settings = context.team.config
    definition = context.history.get_agent_definition(agent_id)
    team_directory = get_team_directory(context)
    if not definition.spawned and team_directory.is_dir():
        team_definition = read_team_files(context, team_directory, settings.name)
        settings = team_definition.settings
        definition = next(
            (agent for agent in team_definition.agents if agent.agent_id == agent_id), definition
        )
    if context.request.worker_id:
        stored_definition = context.history.get_agent_definition(agent_id)
        denied_rules = rules.merge_rules(definition.deny, stored_definition.deny)
        definition = replace(definition, check=stored_definition.check, deny=denied_rules)
        settings = consent.keep_stored_commands(settings, context.team.config)
    team_definition = TeamDefinition(settings=settings, agents=[definition], warnings=[])
    if context.caller == OPERATOR:
        return team_definition
    return definitions.keep_lower_budgets(context.team, team_definition)


def read_current_definitions(
    context: CommandContext, agent_ids: list[str]
) -> tuple[list[AgentDefined], list[str]]:
    """Return the definitions with which to restart `agent_ids`, and notes on unapplied changes.

    A changed role file applies as far as it needs no consent, so a restriction always does.
    """
    team = context.team
    file_definitions: dict[str, AgentDefined] = {}
    # Another host's copy of the files may be out of date.
    if context.writer.host_name == team.default_host:
        team_directory = get_team_directory(context)
        try:
            team_definition = read_team_files(context, team_directory, team.config.name)
            file_definitions = {agent.agent_id: agent for agent in team_definition.agents}
        except TeamlogError as error:
            if error.reason != "no_team_files":
                raise
    current_definitions = []
    notes = []
    for agent_id in agent_ids:
        definition = context.history.get_agent_definition(agent_id)
        if agent_id in file_definitions and not definition.spawned:
            definition = consent.restrict_to_consent(context.history, file_definitions[agent_id])
            if definition != file_definitions[agent_id]:
                notes.append(
                    f"The role file of {agent_id} asks for more than it had, or for another CLI or "
                    f"account. To apply all of it: teamlog reset-agent {agent_id}"
                )
        current_definitions.append(definition)
    return current_definitions, notes


def plan_redefinition(
    history: Stream, team_definition: TeamDefinition, starts: list[AgentStart]
) -> tuple[list[Event], ChangeReport]:
    """Return the events that apply `team_definition`, and the reply fields that report them."""
    settings = team_definition.settings
    events = definitions.define_team(history, settings, team_definition.agents)
    new_session_agent_ids = {
        start.definition.agent_id
        for start in starts
        if not (start.resumed_session or start.forked_session)
    }
    outdated_sections = definitions.find_changed_prompt_sections(
        history, settings, team_definition.agents, new_session_agent_ids
    )
    notices = [
        definitions.create_prompt_change_notice(agent_id, sections)
        for agent_id, sections in outdated_sections.items()
    ]
    updated_agent_ids = {start.definition.agent_id for start in starts} | outdated_sections.keys()
    notes = list(team_definition.warnings)
    for event in events:
        if isinstance(event, AgentDefined) and event.agent_id not in updated_agent_ids:
            notes.append(
                f"{event.agent_id} is running; its changed role file applies after: teamlog restart"
            )
    notes.extend(notice.text for notice in notices)
    return [*events, *notices], {"notes": notes, "charter_changed": outdated_sections}


def check_session_directories(history: Stream) -> ErrorFields | None:
    """Return error fields if an agent's session is not on its defined host and directory."""
    for agent in history.team.list_members():
        if not agent.session or agent.process.start_request:
            continue
        definition = history.get_agent_definition(agent.id)
        expected_host = definitions.get_configured_host(history.team, definition)
        expected = _format_location(expected_host, definition.directory)
        actual = _format_location(agent.host, agent.session.directory)
        if actual != expected:
            return {
                "ok": False,
                "reason": "directory_pending",
                "error": f"{agent.id} is to work in {expected}, but its conversation is tied "
                f"to {actual}. The change is stored.",
                "action": f"teamlog reset-agent {agent.id} --discard-session",
            }
    return None


def _format_location(host: str, directory: str) -> str:
    path = directory or "."
    return f"{host}:{path}" if host else path
