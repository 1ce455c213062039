"""Gives each plan executor and schedule runner a worktree and branch that no other agent has."""

from dataclasses import replace
from datetime import datetime

from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.git.worktree_names import WORKTREES_DIRECTORY
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.teams import Team


def format_worktree_name(agent_name: str, route_id: str, now: datetime) -> str:
    """Return a unique worktree name.

    It includes `now`, because agent names are reused and route ids restart in a new log.
    """
    return f"{agent_name}-{route_id.replace('.', '-')}-{now:%Y%m%d-%H%M%S}"


def assign_worktree(
    history: TeamHistory,
    definition: AgentDefined,
    owner_id: str,
    template_id: str | None,
    worktree_name: str,
) -> AgentDefined:
    """Return the drafted `definition` in a new worktree, or unchanged if it needs none.

    If `owner_id` is a worker or `template_id` is given, it needs one if that agent's directory is
    in a worktree. Otherwise it needs one if any agent of the team's files has one.
    """
    template = _find_template(history, owner_id=owner_id, template_id=template_id)
    if not template or not template.directory.startswith(f"{WORKTREES_DIRECTORY}/"):
        return definition
    return move_to_new_worktree(definition, template, worktree_name)


def move_to_new_worktree(
    definition: AgentDefined, template: AgentDefined, worktree_name: str
) -> AgentDefined:
    """Return `definition` in a new worktree, with the subdirectory and commands of `template`."""
    # The relative path is TEAM/AGENT or TEAM/AGENT/SUBDIRECTORY.
    relative_path = template.directory.removeprefix(f"{WORKTREES_DIRECTORY}/")
    team_segment, _, agent_path = relative_path.partition("/")
    _, _, subdirectory = agent_path.partition("/")
    worktree = f"{WORKTREES_DIRECTORY}/{team_segment}/{worktree_name}"
    return replace(
        definition,
        directory=f"{worktree}/{subdirectory}".removesuffix("/"),
        worktree=worktree,
        worktree_copy=template.worktree_copy,
        worktree_prefix=template.worktree_prefix,
        worktree_setup=template.worktree_setup,
        check=template.check,
        retries=template.retries,
    )


def _find_template(
    history: TeamHistory, owner_id: str, template_id: str | None
) -> AgentDefined | None:
    """Return the definition whose directory and worktree settings a new agent copies."""
    if owner_id in history.team.agents:
        return history.get_agent_definition(owner_id)
    if template_id:
        return history.get_agent_definition(template_id)
    for member in history.team.list_members():
        definition = history.get_agent_definition(member.id)
        if definition.worktree and not definition.spawned:
            workspace_directory = f"{definition.worktree}/{definition.worktree_prefix}"
            return replace(definition, directory=workspace_directory)
    return None


def find_job_with_accepted_files(team: Team, worktree: str) -> str | None:
    """Return the id of a plan's job that has yet to verify accepted files in `worktree`."""
    for job in team.work.jobs.values():
        if not job.plan:
            continue
        for waiting_node in job.plan.list_nodes("waiting"):
            for prerequisite_id in waiting_node.after:
                accepted_files = job.plan.nodes[prerequisite_id].files or {}
                if any(f"/{worktree}/" in path for path in accepted_files):
                    return job.id
    return None
