"""Handlers that add an agent to a team, with a new conversation or as a fork of another agent."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from teamlog.domain import authorization, hosts, names
from teamlog.domain.agents import spawning
from teamlog.domain.commands.agents import AddAgent, ForkAgent, SpawnCommand
from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.errors import StateError, TeamlogError, ValidationError, create_argument_error
from teamlog.domain.events.agents import (
    AgentClaimed,
    AgentDefined,
    AgentStartRequested,
    LaunchRequested,
    NoticePosted,
)
from teamlog.domain.events.base import Event
from teamlog.domain.routes import sending
from teamlog.domain.state.agents import COMMAND_PROVIDER, LEADER, OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.domain.teams import consent, definitions
from teamlog.domain.teams.definitions import AgentStart
from teamlog.infra.coordinator import revisions
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.controllers.agents import launch_files
from teamlog.infra.coordinator.environments import Environment
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers import messages
from teamlog.infra.coordinator.handlers.agent_waits import (
    describe_launch_failure,
    wait_for_removal,
    wait_for_start,
)
from teamlog.infra.coordinator.handlers.definitions import get_team_directory
from teamlog.infra.coordinator.handlers.hosts import register_local_host
from teamlog.infra.providers import PROVIDERS
from teamlog.projections.views.teams import build_agent_view

if TYPE_CHECKING:
    from teamlog.projections.replies.agents import SpawnAgentReply

_MAX_DERIVED_ROLE_CHARACTERS = 120


class _SpawnPlan(NamedTuple):
    """How to start the new agent, and notes on its definition for the reply."""

    start: AgentStart
    notes: list[str]


@register_handler(AddAgent)
async def add_agent(context: CommandContext, command: AddAgent) -> SpawnAgentReply:
    if command.base is not None and not context.is_retry:
        if command.worktree is False:
            raise create_argument_error("`base` needs a worktree")
        await context.authorize_member()
        base = await revisions.resolve_base(context, command.base)
        command = replace(command, base=base, worktree=True)
    return await _spawn_agent(context, command, lambda: _plan_new_agent(context, command))


@register_handler(ForkAgent)
async def fork_agent(context: CommandContext, command: ForkAgent) -> SpawnAgentReply:
    return await _spawn_agent(context, command, lambda: _plan_fork(context, command))


# Defining the agent


def _plan_new_agent(context: CommandContext, command: AddAgent) -> _SpawnPlan:
    """Define an agent from the command's fields, its role file and the team's defaults."""
    # Imported here, so that a restarted coordinator does not load YAML before it delivers.
    from teamlog.infra.config import role_files
    from teamlog.infra.config.front_matter import FrontMatterDocument
    from teamlog.infra.config.team_files import read_team_defaults

    team = context.team
    caller = context.caller
    local_host = context.writer.host_name
    root_directory = Path(context.workspace.read_identity()[0])
    team_directory = get_team_directory(context)
    role_context = role_files.RoleContext(
        workspace=root_directory,
        team_directory=team_directory,
        team_id=team.id,
        local_host=local_host,
        default_host=local_host,
    )
    caller_session = team.agents[caller].session if caller in team.agents else None
    role_file = None
    if command.role_file_path:
        caller_directory = caller_session.directory if caller_session else ""
        role_file = root_directory / caller_directory / command.role_file_path
    role_document = FrontMatterDocument(role_file, _build_role_fields(team, command, caller))
    definition = role_files.read_role(
        role_document, read_team_defaults(team_directory), role_context
    )
    host = hosts.resolve_host_name(team, definition.host) if definition.host else local_host
    definition = replace(definition, host=host or None, base=command.base)
    if definition.profile:
        definition = replace(
            definition, profile=hosts.convert_to_stored_path(team, definition.profile)
        )
    if caller_session:
        directory = caller_session.directory if host == local_host else ""
        definition = spawning.inherit_parent_defaults(
            definition, context.history.get_agent_definition(caller), directory
        )
    start = _plan_remote_start(context, definition) or AgentStart(definition=definition)
    return _SpawnPlan(start=start, notes=role_files.list_role_warnings(role_document, definition))


def _build_role_fields(team: Team, command: AddAgent, caller: str) -> dict[str, object]:
    """Return the role file fields that `command` sets. Without a role file, add defaults."""
    agent_id = command.new_agent_id
    role = command.role
    provider = command.provider or None
    if not provider and command.command:
        provider = COMMAND_PROVIDER
    if not command.role_file_path:
        if agent_id is None:
            agent_id = spawning.generate_agent_name(team)
        provider = provider or _get_default_provider(team, caller)
        task_summary = " ".join((command.task or "")[:_MAX_DERIVED_ROLE_CHARACTERS].split())
        role = role or task_summary or None
    existing_agent = spawning.find_agent_by_name(team, agent_id) if agent_id else None
    return {
        "name": existing_agent.id if existing_agent else agent_id,
        "instructions": command.prompt,
        "provider": provider,
        "role": role,
        "model": command.model,
        "directory": command.directory,
        "worktree": command.worktree,
        "profile": command.profile,
        "command": command.command,
        "host": command.host,
    }


def _get_default_provider(team: Team, caller: str) -> str | None:
    """Return the provider of the caller, or else of the first member that runs an agent CLI."""
    agents = list(team.list_members())
    if caller != OPERATOR:
        agents.insert(0, team.get_agent(caller))
    for agent in agents:
        if agent.provider not in ("", COMMAND_PROVIDER):
            return agent.provider
    return None


def _plan_fork(context: CommandContext, command: ForkAgent) -> _SpawnPlan:
    """Define a copy of the source agent, in the same directory and on the same host."""
    team = context.team
    source = team.agents[names.resolve_name(team, command.source_agent_id or context.caller)]
    if source.id != context.caller:
        authorization.require_authority_over_agent(team, context.caller, source, "fork")
    source_definition = context.history.get_agent_definition(source.id)
    if not PROVIDERS[source_definition.provider].supports_fork:
        raise ValidationError(
            reason="fork_unsupported",
            message=f"{source_definition.provider} cannot fork a conversation.",
            action="Add a blank agent, and brief it.",
        )
    if command.as_agent_id is None:
        agent_id = spawning.generate_agent_name(team)
    else:
        agent_id = _normalize_agent_id(command.as_agent_id)
    definition = replace(
        source_definition,
        agent_id=agent_id,
        role=command.label or source_definition.role,
        directory=source.session.directory if source.session else source_definition.directory,
        worktree=None,
        base=None,
        host=source.host or None,
    )
    start = _plan_remote_start(context, definition, source.id)
    if not start:
        start = launch_files.plan_fork(context.history, definition, source.id)
    return _SpawnPlan(start=start, notes=[])


def _normalize_agent_id(agent_id: str) -> str:
    """Return `agent_id` in NFC. Raises `ValidationError` if it is not a valid name."""
    if error := names.find_name_error(agent_id):
        raise create_argument_error(f"name: {error}")
    return unicodedata.normalize("NFC", agent_id)


def _plan_remote_start(
    context: CommandContext, definition: AgentDefined, source_id: str | None = None
) -> AgentStart | None:
    """Return a start request for the agent's host, or None if that is this host."""
    if not definition.host or definition.host == context.writer.host_name:
        return None
    hosts.require_reachable_host(context.team, definition.host)
    start_request = AgentStartRequested(
        agent_id=definition.agent_id, host=definition.host, source=source_id
    )
    return AgentStart(definition=definition, source_agent_id=source_id, start_request=start_request)


# Starting it


async def _spawn_agent(
    context: CommandContext, command: SpawnCommand, plan_spawn: Callable[[], _SpawnPlan]
) -> SpawnAgentReply:
    """Commit the spawn, wait for the agent to start, and send it the command's task."""
    caller = await context.authorize_member()
    turn_id = _get_turn_id(context.team, caller)
    was_running = context.team.running
    await register_local_host(context)
    environment = await context.resolve_environment(command.environment, caller)
    plan = await _prepare_spawn(context, command, plan_spawn, was_running)

    def decide_events() -> list[Event]:
        assert plan
        return _build_spawn_events(context, command, plan.start, environment)

    events = await context.execute(decide_events)
    claimed = next(event for event in events if isinstance(event, AgentClaimed))
    agent_id = claimed.agent_id
    context.team_runtime.environments.set_for_agent(agent_id, environment)
    try:
        await wait_for_start(context, agent_id, command.timeout_s, spawn_token=claimed.birth)
        _require_completed_spawn(context, claimed)
        await context.recheck_authorization()
        if _get_turn_id(context.team, caller) != turn_id:
            raise StateError(
                reason="turn_changed",
                message=f"Your turn ended while {agent_id} was starting.",
                action="Try again.",
            )
    except TeamlogError:
        await _roll_back_spawn(context, claimed)
        raise
    finally:
        context.runtime.remove_stale_launch_files()
    reply: SpawnAgentReply = {
        "ok": True,
        **build_agent_view(context.team, context.team.agents[agent_id]),
        "notes": plan.notes if plan else [],
        "dispatched": False,
    }
    if task := _build_task(command, agent_id):
        return await _send_task(context, task, reply)
    return reply


async def _prepare_spawn(
    context: CommandContext,
    command: SpawnCommand,
    plan_spawn: Callable[[], _SpawnPlan],
    was_running: bool,
) -> _SpawnPlan | None:
    """Return a plan for the current state, once no earlier agent occupies its agent id.

    Returns None on a retry.
    """
    while not context.is_retry:
        await context.recheck_authorization()
        team = context.team
        definitions.require_not_stopped_since(team, was_running)
        plan = plan_spawn()
        agent_id = plan.start.definition.agent_id
        if task := _build_task(command, agent_id):
            sending.validate_future_task(context.history, task, context.caller, context.now)
        protected_ids = (context.caller, plan.start.source_agent_id or "")
        eviction_events = spawning.evict_name_holder(team, agent_id, protected_ids, context.now)
        previous_agent = spawning.find_agent_by_name(team, agent_id)
        if not previous_agent:
            return plan
        if not eviction_events and spawning.is_cleaned_up(team, previous_agent):
            return plan
        await context.writer.store_events(eviction_events, context.caller)
        await wait_for_removal(context.writer, previous_agent.id)
    return None


def _build_spawn_events(
    context: CommandContext, command: SpawnCommand, start: AgentStart, environment: Environment
) -> list[Event]:
    """Check the limits and the consent, write the launch files, and return the spawn's events."""
    team = context.team
    history = context.history
    caller = context.caller
    source_id = start.source_agent_id
    is_from_worker = caller not in (LEADER, OPERATOR)
    parent_id = None if command.detach or caller == OPERATOR else caller
    spawning.check_agent_limit(team, parent_id)
    previous_agent = spawning.find_agent_by_name(team, start.definition.agent_id)
    agent_id = previous_agent.id if previous_agent else start.definition.agent_id
    definition = replace(start.definition, agent_id=agent_id, spawned=True)

    # The new agent needs no further consent for the privileges that the reference agents have.
    if is_from_worker:
        spawning.check_spawn_depth(team, caller)
        caller_definition = history.get_agent_definition(caller)
        spawning.check_tools_enforceable(definition, caller_definition)
        definition = consent.inherit_restrictions(definition, caller_definition)
        reference_ids = [caller, source_id or caller]
    elif source_id:
        reference_ids = [source_id]
    else:
        reference_ids = [agent.id for agent in team.list_members()]
    trust_events = consent.authorize_agent(
        team,
        definition,
        [history.get_agent_definition(reference_id) for reference_id in reference_ids],
        context.workspace.read_identity(),
        has_consent=command.consent and not is_from_worker,
    )

    preparer = launch_files.create_launch_preparer(
        context.workspace, history, environment, is_newly_trusted=bool(trust_events)
    )
    start_request = replace(start.start_request, agent_id=agent_id) if start.start_request else None
    (launch_event,) = preparer.prepare_launches(
        [replace(start, definition=definition, start_request=start_request)]
    )
    if isinstance(launch_event, LaunchRequested):
        spawn_token = launch_event.birth
    else:  # another host launches it
        spawn_token = f"{agent_id}-{team.version}"
    claimed = AgentClaimed(
        agent_id=agent_id,
        birth=spawn_token,
        parent=parent_id,
        forked_from=source_id,
        spawned_by=caller,
    )
    events = [*definitions.resume_team(team), *trust_events, definition, claimed, launch_event]
    if source_id:  # a CLI keeps the system prompt that the conversation began with
        text = (
            f"You are now {agent_id} ({definition.role}), a fork of {source_id}. "
            "Its tasks are not yours."
        )
        events.append(NoticePosted(readers=[agent_id], text=text))
    return events


def _require_completed_spawn(context: CommandContext, claimed: AgentClaimed) -> None:
    agent = context.team.agents[claimed.agent_id]
    if agent.spawn.launch_id != claimed.birth:
        raise StateError(
            reason="spawn_conflict",
            message=f"{agent.id} was replaced by another agent as it started.",
            action="teamlog status",
        )
    if agent.spawn.is_pending or agent.removed:
        failure = describe_launch_failure(context.workspace, agent, claimed.birth)
        raise StateError(
            reason="agent_not_started",
            message=f"{failure} It was not added.",
            action="Fix the cause, and try again.",
            agent_id=agent.id,
        )


async def _roll_back_spawn(context: CommandContext, claimed: AgentClaimed) -> None:
    agent = context.team.agents[claimed.agent_id]
    await context.writer.store_events(spawning.roll_back_spawn(context.team, agent, claimed.birth))
    if context.team.agents[claimed.agent_id].removed:
        await wait_for_removal(context.writer, claimed.agent_id)


def _get_turn_id(team: Team, caller: str) -> str | None:
    """Return the id of the message that started the caller's current turn."""
    turn = team.find_turn(caller)
    return turn.message_id if turn else None


# Its first task


def _build_task(command: SpawnCommand, agent_id: str) -> SendMessage | None:
    if command.task is None:
        if command.return_ or command.job:
            raise create_argument_error("`return` and `job` need a `task`")
        return None
    return SendMessage(
        to=agent_id, content=command.task, kind="task", return_=command.return_, job=command.job
    )


async def _send_task(
    context: CommandContext, task: SendMessage, reply: SpawnAgentReply
) -> SpawnAgentReply:
    """Send `task`, and return `reply` with the result. A failure does not roll the spawn back."""
    try:
        delivery = await messages.send_message(context.create_step("task"), task)
    except TeamlogError as error:
        return {
            **reply,
            "ok": False,
            "reason": error.reason,
            "error": f"{task.to} has started, and stays, but its task was refused: {error.message}",
            "action": error.action,
        }
    assert "deliveries" not in delivery
    return {
        **reply,
        "dispatched": True,
        "message_id": delivery["message_id"],
        "route_id": delivery["route_id"],
    }
