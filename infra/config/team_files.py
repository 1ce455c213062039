"""Reads a team from its `TEAM.md` and `agents/*.md`."""

import re
from pathlib import Path

from teamlog.domain import limits, names
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.teams.definitions import TeamDefinition
from teamlog.infra.config import alert_urls
from teamlog.infra.config.command_fields import read_command, read_named_commands
from teamlog.infra.config.front_matter import FrontMatterDocument
from teamlog.infra.config.restrictions import reject_unread_restrictions
from teamlog.infra.config.role_files import (
    RoleContext,
    find_child_path,
    list_role_warnings,
    read_role,
    read_transport,
)
from teamlog.infra.config.token_counts import read_token_count

# A file with one of these suffixes was probably meant to be a role file.
_MISTAKEN_ROLE_SUFFIXES = (".markdown", ".txt", ".yaml", ".yml")


def read_team(
    directory: Path, name: str | None = None, context: RoleContext | None = None
) -> TeamDefinition:
    """Return the team that the files in `directory` define. `name` overrides the team's name.

    Raise `ValidationError` if a file is missing or invalid.
    """
    team_path = find_child_path(directory, "team.md")
    entry_paths = _list_agents_directory(directory)
    role_paths = [
        path
        for path in entry_paths
        if path.suffix.lower() == ".md" and not path.name.startswith(".")
    ]
    if not team_path or not role_paths:
        missing_name = "agents/*.md" if team_path else "TEAM.md"
        raise ValidationError(
            reason="no_team_files",
            message=f"There is no {missing_name} in {directory}.",
            action="teamlog init",
        )
    if len(role_paths) > limits.MAX_AGENTS:
        raise ValidationError(
            reason="too_many_agents",
            message=(
                f"{directory} has {len(role_paths)} agents, and the limit is {limits.MAX_AGENTS}."
            ),
            action="Split the team.",
        )

    team_document = FrontMatterDocument(team_path)
    if not context:
        context = RoleContext(
            workspace=_infer_workspace(directory).resolve(),
            team_directory=directory,
            team_id=directory.name,
        )
    settings = _read_settings(team_document, directory, name)

    agent_by_folded_id: dict[str, AgentDefined] = {}
    warnings = []
    for path in role_paths:
        role = FrontMatterDocument(path)
        agent = read_role(role, team_document, context)
        folded_id = names.normalize_name(agent.agent_id)
        if folded_id in agent_by_folded_id:
            raise role.create_error("name", f"another role file has the name {agent.agent_id}")
        agent_by_folded_id[folded_id] = agent
        warnings += list_role_warnings(role, agent)
    reject_unread_restrictions(team_document)
    for path in entry_paths:
        if path.suffix.lower() in _MISTAKEN_ROLE_SUFFIXES or path.is_dir():
            warnings.append(f"{path} is not read: a role file is agents/NAME.md.")
    return TeamDefinition(
        settings=settings,
        agents=list(agent_by_folded_id.values()),
        warnings=team_document.describe_unread_fields() + warnings,
    )


def read_team_defaults(directory: Path) -> FrontMatterDocument:
    """Return the `TEAM.md` in `directory`, as the defaults of an agent that is added by itself."""
    return FrontMatterDocument(find_child_path(directory, "team.md"))


def _list_agents_directory(team_directory: Path) -> list[Path]:
    agents_directory = find_child_path(team_directory, "agents")
    if not agents_directory or not agents_directory.is_dir():
        return []
    return sorted(agents_directory.iterdir())


def _infer_workspace(team_directory: Path) -> Path:
    """Return the parent of `team_directory`, or its grandparent if the parent is `.team`."""
    if team_directory.parent.name == ".team":
        return team_directory.parents[1]
    return team_directory.parents[0]


def _read_settings(
    document: FrontMatterDocument, directory: Path, name_override: str | None
) -> TeamStarted:
    configured_name = document.get_text("name", default=_infer_workspace(directory).name)
    name = name_override or configured_name
    default_session_name = "team-" + re.sub(r"[\W_]+", "-", name).strip("-")
    session_name = document.get("session_name", str, default=default_session_name)
    if not re.fullmatch(r"\w[\w-]*", session_name):
        raise document.create_error("session_name", "use only letters, digits, _ and -")
    max_panes = document.get("max_panes", int)
    if max_panes is not None and max_panes < 1:
        raise document.create_error("max_panes", "it must be at least 1")
    max_message_chain = document.get("max_message_chain", int, default=50)
    if max_message_chain < 1:
        raise document.create_error("max_message_chain", "it must be at least 1")
    return TeamStarted(
        name=name,
        objective=document.join_with_body("objective"),
        session_name=session_name,
        team_dir=str(directory),
        worker_to_worker=document.get("worker_to_worker", bool, default=True),
        evidence_timeout_s=document.get("evidence_timeout_sec", float, default=10),
        startup_retry_s=document.get("startup_retry_sec", list[float], default=[5, 15, 30]),
        nudge_after_s=document.get("nudge_after_sec", float, default=600),
        idle_reminder_s=document.get("idle_reminder_sec", float, default=60),
        max_panes=max_panes,
        handoff_timeout_s=document.get("handoff_timeout_sec", float, default=600),
        background_wait_s=document.get("background_wait_sec", float, default=120),
        api_retry_s=document.get("api_retry_sec", float, default=15),
        max_message_chain=max_message_chain,
        target=document.get_text("target"),
        check=read_command(document, "check"),
        checks=read_named_commands(document, "checks"),
        check_timeout_s=document.get("check_timeout_sec", float, default=1800),
        worktree_setup=read_command(document, "worktree_setup"),
        worktree_copy=document.get("worktree_copy", list[str]),
        daily_token_budget=read_token_count(document, "daily_token_budget"),
        crash_retry_s=document.get("crash_retry_sec", list[float]),
        silence_report_s=document.get("silence_report_sec", float, default=1200),
        transport=read_transport(document),
        notify_command=read_command(document, "notify_command"),
        notify_url_ids=list(alert_urls.read_urls(document)) or None,
    )
