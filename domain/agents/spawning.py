"""Decisions on spawning an agent. Its name is claimed under a spawn token before any pane exists.

The spawn is pending until the agent's CLI has started, and is rolled back if the agent loses its
process first. The rollback is derived from the state, so it also cleans up after a coordinator that
crashed during a spawn.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from teamlog.domain import limits, names
from teamlog.domain.errors import AuthorizationError, StateError, ValidationError
from teamlog.domain.events.agents import AgentDefined, AgentRemoved, AgentSpawnCompleted
from teamlog.domain.events.base import Event
from teamlog.domain.messages.notices import notify_teammates
from teamlog.domain.state.agents import COMMAND_PROVIDER, Agent
from teamlog.domain.state.teams import Team

_EVICTION_IDLE_TIME = timedelta(hours=24)
_PROVIDERS_WITH_MANDATORY_SHELL = ("codex", COMMAND_PROVIDER)
_DEFAULT_NAMES = """
ada alan amara anders anika aram asha astrid ayla basil bea bruno carmen cato chen chidi clara dara
dario devi dmitri edith efe elias emi enzo esme farah felix finn freya gita goran greta hana hugo
ida idris ilya imani ines iris ivo jamal jana joel jonas juno kai kamal kenji kira kofi lars leila
lena leo lina luca mai malik mara mateo mika milo mina nadia nico nils nina noor odile olga omar
oscar otto paloma pavel petra pia priya quinn rafa ravi remy rhea rosa sana sara selim sofia soren
tariq tess theo tomas uma vera viktor wanda wei willa xavi yara yuki yusuf zara zeno zoe
"""


def find_agent_by_name(team: Team, name: str) -> Agent | None:
    """Return the agent, even a removed one, whose id equals `name` after case folding."""
    folded_name = names.normalize_name(name)
    for agent in team.agents.values():
        if names.normalize_name(agent.id) == folded_name:
            return agent
    return None


def generate_agent_name(team: Team) -> str:
    """Return the first unused default name. Removed agents count, so none is returned twice."""
    used_names = {names.normalize_name(name) for name in team.agents}
    round_number = 1
    while True:
        suffix = str(round_number) if round_number > 1 else ""
        for base_name in _DEFAULT_NAMES.split():
            if base_name + suffix not in used_names:
                return base_name + suffix
        round_number += 1


def evict_name_holder(
    team: Team, name: str, protected_ids: tuple[str, ...], now: datetime
) -> list[Event]:
    """Return the events that evict the agent that has `name`, if there is one.

    Raise `StateError` unless that agent was spawned, has been idle for `_EVICTION_IDLE_TIME`, has
    no pending work, and is not in `protected_ids`.
    """
    holder = find_agent_by_name(team, name)
    if not holder or holder.removed:
        return []
    if holder.spawn.is_pending:
        raise StateError(
            reason="name_taken",
            message=f"{holder.id} is being started.",
            action="Choose another name.",
        )

    idle_time = now - datetime.fromisoformat(holder.active_at)
    has_work = (
        holder.id in team.ledger.assigned
        or team.inboxes[holder.id].waiting
        or holder.context.handoff
    )
    is_busy = holder.status in ("starting", "busy", "blocked")
    is_protected = has_work or is_busy or holder.id in protected_ids
    if holder.spawned and idle_time > _EVICTION_IDLE_TIME and not is_protected:
        return remove_agent(team, holder, AgentRemoved(agent_id=holder.id, reason="evicted"))
    raise StateError(
        reason="name_taken",
        message=f"The team has an agent named {holder.id}, which is {holder.status}.",
        action=f"Send it the task, choose another name, or: teamlog remove-agent {holder.id}",
        alive=holder.launch is not None,
        busy=is_busy,
        idle_s=0 if is_busy else max(0, round(idle_time.total_seconds())),
    )


def remove_agent(
    team: Team, agent: Agent, removal: AgentRemoved, *informed_ids: str
) -> list[Event]:
    """Return `removal`, and a notice of it for each teammate that is not in `informed_ids`."""
    if agent.spawn.is_pending:  # its teammates were never told that it joined
        return [removal]
    notices = notify_teammates(team, f"{agent.id} has left the team.", agent.id, *informed_ids)
    return [removal, *notices]


def is_cleaned_up(team: Team, agent: Agent) -> bool:
    """Return whether the removed `agent` has no state that a new agent of its name would get."""
    if agent.pane or agent.process.pending_launch_ids or agent.worktree:
        return False
    inbox = team.inboxes[agent.id]
    return not (inbox.waiting or inbox.held or agent.id in team.ledger.assigned)


def check_agent_limit(team: Team, parent_id: str | None) -> None:
    """Raise `ValidationError` if `team`, or the worker `parent_id`, is at its agent limit."""
    members = team.list_members()
    if len(members) >= limits.MAX_AGENTS:
        raise ValidationError(
            reason="too_many_agents",
            message=f"The team has {limits.MAX_AGENTS} agents, which is the limit.",
            action="Remove one first.",
        )
    if not parent_id:
        return
    live_child_ids = [
        member.id
        for member in members
        if member.spawn.parent == parent_id and member.status not in ("stopped", "dead")
    ]
    if len(live_child_ids) >= limits.MAX_LIVE_CHILDREN:
        child_list = ", ".join(live_child_ids)
        raise ValidationError(
            reason="too_many_children",
            message=f"You have {limits.MAX_LIVE_CHILDREN} live agents, the limit: {child_list}.",
            action="Give the task to one of them, or stop one.",
        )


def check_spawn_depth(team: Team, spawner_id: str) -> None:
    """Raise `ValidationError` if `spawner_id` is at the spawn depth limit.

    Every spawn by a worker counts, whether or not a route or a parent links the two agents.
    """
    if (
        spawner_id in team.agents
        and team.agents[spawner_id].spawn.depth >= limits.MAX_DELEGATION_DEPTH
    ):
        raise ValidationError(
            reason="too_deep",
            message=(
                f"{spawner_id} was spawned through {limits.MAX_DELEGATION_DEPTH} workers, "
                "which is the limit."
            ),
            action="Do it yourself, or end your turn with NEED:.",
        )


def check_tools_enforceable(child: AgentDefined, parent: AgentDefined) -> None:
    """Raise `AuthorizationError` if `child` would have a shell that `parent.tools` withholds."""
    parent_lacks_shell = parent.tools is not None and "execute_bash" not in parent.tools
    if (
        parent_lacks_shell
        and child.provider != parent.provider
        and child.provider in _PROVIDERS_WITH_MANDATORY_SHELL
    ):
        raise AuthorizationError(
            reason="tools_not_enforceable",
            message=(
                f"{parent.agent_id} has no execute_bash, and {child.provider} cannot withhold it."
            ),
            action=f"Use the provider {parent.provider}, or ask the leader to add the agent.",
        )


def inherit_parent_defaults(
    child: AgentDefined, parent: AgentDefined, directory: str
) -> AgentDefined:
    """Return `child` with the directory and profile of `parent`, unless it has its own."""
    inherited_profile = parent.profile if child.provider == parent.provider else None
    return replace(
        child, directory=child.directory or directory, profile=child.profile or inherited_profile
    )


def complete_spawn(team: Team, agent: Agent) -> list[Event]:
    """Complete a pending spawn once the CLI has started, even if it is blocked at a dialog."""
    if not agent.spawn.is_pending or not agent.spawn.launch_id or agent.status == "starting":
        return []
    notice = f"{agent.id} ({agent.role}) has joined the team."
    return [
        AgentSpawnCompleted(agent_id=agent.id, birth=agent.spawn.launch_id),
        *notify_teammates(team, notice, agent.id, agent.spawn.parent),
    ]


def roll_back_spawn(team: Team, agent: Agent, spawn_token: str | None) -> list[Event]:
    """Remove `agent` if `spawn_token` is current. A later spawn may have taken its name."""
    if agent.removed or agent.spawn.launch_id != spawn_token:
        return []
    return remove_agent(team, agent, AgentRemoved(agent_id=agent.id, reason="rolled_back"))
