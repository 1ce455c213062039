"""Ephemeral agents, which exist for one task: plan executors and schedule runners.

An ephemeral agent is defined as suspended, in the same commit as its task. The ordinary resume path
therefore starts it, and no crash can start it twice. It is reserved for as long as it exists, and
is removed when it has no more work.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from teamlog.domain import limits
from teamlog.domain.agents import spawning, stopping
from teamlog.domain.approvals import rules
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import (
    AgentClaimed,
    AgentDefined,
    AgentRemoved,
    AgentSpawnCompleted,
    AgentSuspended,
)
from teamlog.domain.events.base import Event
from teamlog.domain.history import TeamHistory
from teamlog.domain.observations import PaneObservation
from teamlog.domain.state.agents import COMMAND_PROVIDER, Agent
from teamlog.domain.state.teams import Team
from teamlog.domain.teams import consent

_DEFAULT_ROLE = "Does one task"
_DEFAULT_PROMPT = "You are given one task. Do it, and give its result as your final text."


def draft_definition(
    history: TeamHistory,
    owner_id: str,
    template_id: str | None,
    provider: str | None = None,
    model: str | None = None,
) -> tuple[AgentDefined, list[AgentDefined]]:
    """Return an ephemeral agent's definition, and the templates whose grants it may share.

    With `template_id`, the definition copies that agent's whole role. Otherwise it has only the
    provider and account of its owner, or of the first agent, and it skips permissions only if all
    permanent agents do.
    """
    team = history.team
    permanent_agents = [
        history.get_agent_definition(member.id)
        for member in team.list_members()
        if not member.spawn.reserved_by
    ]
    if template_id:
        if not team.has_participant(template_id):
            raise ValidationError(
                reason="target_not_in_team",
                message=f"{template_id} has left the team.",
                action="teamlog status",
            )
        definition = history.get_agent_definition(template_id)
        templates = [definition]
    else:
        definition, templates = _build_default_definition(
            team, permanent_agents, owner_id=owner_id, provider=provider
        )

    if owner_id in team.agents:
        owner_definition = history.get_agent_definition(owner_id)
        definition = replace(
            consent.inherit_restrictions(child=definition, parent=owner_definition),
            directory=owner_definition.directory,
            host=owner_definition.host,
            skip_permissions=definition.skip_permissions and owner_definition.skip_permissions,
        )
        spawning.check_tools_enforceable(child=definition, parent=owner_definition)
        # With the owner as a template, the agent gets no account or program that the owner lacks.
        templates.append(owner_definition)

    definition = replace(
        definition, model=model or definition.model, worktree=None, base=None, spawned=True
    )
    return definition, templates


def _build_default_definition(
    team: Team, permanent_agents: list[AgentDefined], owner_id: str, provider: str | None
) -> tuple[AgentDefined, list[AgentDefined]]:
    """Return a generic definition, and the agents whose consent covers its privileges.

    It has the rules that all permanent agents have, which include those of TEAM.md.
    """
    if provider:
        candidates = [agent for agent in permanent_agents if agent.provider == provider]
    else:
        candidates = [agent for agent in permanent_agents if agent.provider != COMMAND_PROVIDER]
    candidates.sort(key=lambda agent: agent.agent_id != owner_id)  # the owner first
    template = candidates[0] if candidates else None

    if not provider:
        provider = template.provider if template else team.leader.provider
    if not provider:
        raise ValidationError(
            reason="no_provider",
            message="No agent shows which CLI to use.",
            action="Name one to be `like`.",
        )

    definition = AgentDefined(
        agent_id="",
        provider=provider,
        role=_DEFAULT_ROLE,
        prompt=_DEFAULT_PROMPT,
        allow=rules.select_common_rules([agent.allow for agent in permanent_agents]),
        deny=rules.select_common_rules([agent.deny for agent in permanent_agents]),
        transport=team.config.transport,
    )
    if not template:
        return definition, list(permanent_agents)
    definition = replace(
        definition,
        skip_permissions=all(agent.skip_permissions for agent in permanent_agents),
        model=template.model,
        profile=template.profile,
        script=template.script,
        host=template.host,
    )
    return definition, [template]


def is_name_available(team: Team, name: str) -> bool:
    """Return whether a new agent can take `name` without inheriting any state."""
    existing_agent = spawning.find_agent_by_name(team, name)
    if not existing_agent:
        return True
    return existing_agent.removed and spawning.is_cleaned_up(team, existing_agent)


def find_executor_name(team: Team) -> str:
    candidate_names = (f"executor-{number}" for number in count(1))
    return next(name for name in candidate_names if is_name_available(team, name))


def has_agent_capacity(team: Team) -> bool:
    """Return whether `team` is below the agent limit."""
    return len(team.list_members()) < limits.MAX_AGENTS


def create_agent(
    team: Team, name: str, draft: tuple[AgentDefined, list[AgentDefined]], reserved_by: str
) -> tuple[str, list[Event]]:
    """Return the agent id for `name`, and the events that add the agent as suspended.

    `draft` is the result of `draft_definition`. `reserved_by` is a plan, merge or schedule id.
    """
    definition, templates = draft
    existing_agent = spawning.find_agent_by_name(team, name)
    agent_id = existing_agent.id if existing_agent else name  # keep the stored spelling
    definition = replace(definition, agent_id=agent_id)

    workspace = ("", "")
    if team.trust:
        workspace = (team.trust.workspace, team.trust.folder_id)
    trust_events = consent.authorize_agent(
        team, definition, templates, workspace, has_consent=False
    )

    spawn_token = f"{reserved_by}-{team.version}"
    return agent_id, [
        definition,
        *trust_events,
        AgentClaimed(agent_id=agent_id, birth=spawn_token, parent=None, reserved_by=reserved_by),
        AgentSpawnCompleted(agent_id=agent_id, birth=spawn_token),
        AgentSuspended(agent_id=agent_id),
    ]


def remove_if_finished(
    team: Team, agent: Agent, observation: PaneObservation | None
) -> Iterator[Event]:
    """Remove `agent` if it is ephemeral, and has failed or has no more work.

    It is never removed during a turn, or while a user is using its pane. `observation` is None if
    the agent has no process.
    """
    if not agent.spawn.reserved_by or agent.removed:
        return
    has_failed = agent.status == "dead" and not agent.process.server_lost
    if has_failed or (_is_inactive(agent, observation) and not _is_needed(team, agent)):
        yield AgentRemoved(agent_id=agent.id)


def _is_inactive(agent: Agent, observation: PaneObservation | None) -> bool:
    if not observation or not agent.pane or not agent.pane.ready:
        return True
    is_idle = agent.status in ("idle", "rate_limited") and not agent.is_working
    return observation.is_input_unused and is_idle


def _is_needed(team: Team, agent: Agent) -> bool:
    """Return whether `agent` has pending work, or a plan node that is running or in review."""
    if stopping.has_pending_work(team, agent):
        return True
    job = team.work.jobs.get(agent.spawn.reserved_by or "")
    if not job or not job.plan:
        return False
    return any(node.agent == agent.id for node in job.plan.list_nodes("running", "review"))
