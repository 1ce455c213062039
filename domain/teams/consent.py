"""The operator's consent to a workspace directory, and to each privilege that an agent requests.

A grant is a sentence that names an agent and a privilege. Grants are stored in the log and compared
as strings, so their wording must not change.
"""

from collections.abc import Iterable
from dataclasses import replace
from shlex import join

from teamlog.domain.approvals import rules
from teamlog.domain.errors import AuthorizationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.base import Event
from teamlog.domain.events.teams import TeamStarted, TeamTrusted
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.teams import Team
from teamlog.domain.usage import budgets

WorkspaceIdentity = tuple[str, str]  # the directory's path and id


def authorize_team(
    history: TeamHistory,
    settings: TeamStarted,
    definitions: Iterable[AgentDefined],
    workspace: WorkspaceIdentity,
    has_consent: bool | None,
) -> list[Event]:
    """Return the events that store consent to the team's files, unless it is already stored.

    If `has_consent` is False, the team still starts unless it requests privileges. If it does, or
    if `has_consent` is None (the operator has not been asked), raise `AuthorizationError`.
    """
    definitions = list(definitions)
    stored_grants = _get_stored_grants(history.team, workspace)
    requested_grants = _list_grants(definitions) + _list_command_grants(settings, *definitions)
    is_unchanged = all(
        is_covered_by_consent(history, agent) for agent in definitions if _list_privileges(agent)
    )
    if stored_grants is not None and set(requested_grants) <= set(stored_grants) and is_unchanged:
        return []
    if has_consent:
        return [_create_trust_event(workspace, requested_grants)]
    if has_consent is None or requested_grants:
        raise _create_consent_error(
            subject="This team", grants=requested_grants, action="teamlog quick-start --yes"
        )
    return []


def authorize_agent(
    team: Team,
    definition: AgentDefined,
    templates: list[AgentDefined],
    workspace: WorkspaceIdentity,
    has_consent: bool,
    settings: TeamStarted | None = None,
) -> list[Event]:
    """Return the events that store the grants of a new agent's `definition`.

    Without `has_consent`, it may have only the privileges that all `templates` were granted; any
    other raises `AuthorizationError`. Stored grants under its own name do not count: they were for
    an earlier definition. A shell command, also of new `settings`, needs consent only once.
    """
    stored_grants = _get_stored_grants(team, workspace)
    existing_grants = stored_grants or []
    command_grants = _list_command_grants(definition, *([settings] if settings else []))
    requested_grants = _list_grants([definition]) + command_grants
    if not has_consent:
        inherited_grants = _compute_inherited_grants(
            definition.agent_id, templates, existing_grants
        )
        inherited_grants.update(grant for grant in command_grants if grant in existing_grants)
        unapproved_grants = [grant for grant in requested_grants if grant not in inherited_grants]
        if unapproved_grants:
            raise _create_consent_error(
                subject=definition.agent_id,
                grants=unapproved_grants,
                action="The person can run the same teamlog command with --yes.",
            )
    new_grants = [grant for grant in requested_grants if grant not in existing_grants]
    if new_grants or (has_consent and stored_grants is None):
        return [_create_trust_event(workspace, existing_grants + new_grants)]
    return []


def _compute_inherited_grants(
    agent_id: str, templates: list[AgentDefined], stored_grants: list[str]
) -> set[str]:
    """Return, as grants to `agent_id`, the privileges that all `templates` have with consent."""
    if not templates or not set(_list_grants(templates)) <= set(stored_grants):
        return set()
    grant_sets = [
        set(_list_grants([replace(template, agent_id=agent_id)])) for template in templates
    ]
    return set.intersection(*grant_sets)


def is_covered_by_consent(history: TeamHistory, definition: AgentDefined) -> bool:
    """Return whether `definition` is the stored one of its name, or that with fewer privileges.

    A definition with privileges is stored only with consent. Any agent that can write files can
    edit a role file, so another prompt, provider or directory needs consent again.
    """
    if definition.agent_id not in history.team.agents:
        return False
    stored = history.get_agent_definition(definition.agent_id)
    is_same_role = (
        definition.prompt == stored.prompt
        and definition.provider == stored.provider
        and definition.directory == stored.directory
    )
    keeps_restrictions = inherit_restrictions(child=definition, parent=stored) == definition
    adds_no_privilege = set(_list_privileges(definition)) <= set(_list_privileges(stored))
    return is_same_role and keeps_restrictions and adds_no_privilege


def restrict_to_consent(history: TeamHistory, file_definition: AgentDefined) -> AgentDefined:
    """Return as much of a changed `file_definition` as a restart may apply without new consent."""
    stored = history.get_agent_definition(file_definition.agent_id)
    restricted = replace(
        inherit_restrictions(child=file_definition, parent=stored),
        skip_permissions=file_definition.skip_permissions and stored.skip_permissions,
        check=stored.check,
        worktree_setup=stored.worktree_setup,
        daily_token_budget=budgets.select_lower_limit(
            file_definition.daily_token_budget, stored.daily_token_budget
        ),
    )
    is_same_account = (
        restricted.provider == stored.provider and restricted.profile == stored.profile
    )
    if is_same_account and (
        not _list_privileges(restricted) or is_covered_by_consent(history, restricted)
    ):
        return restricted
    return replace(
        stored,
        tools=restricted.tools,
        skip_permissions=restricted.skip_permissions,
        asks_permission=restricted.asks_permission,
        allow=restricted.allow,
        deny=restricted.deny,
        daily_token_budget=restricted.daily_token_budget,
    )


def inherit_restrictions(child: AgentDefined, parent: AgentDefined) -> AgentDefined:
    """Return `child`, restricted to the `tools`, permission mode and rules of `parent`.

    This keeps a worker from bypassing its own restrictions by spawning an agent.
    """
    child = replace(
        child,
        allow=rules.select_common_rules([child.allow, parent.allow]),
        deny=rules.merge_rules(child.deny, parent.deny),
    )
    if parent.asks_permission:
        child = replace(child, asks_permission=True)
    if parent.tools is None:
        return child
    requested_tools = parent.tools if child.tools is None else child.tools
    return replace(child, tools=[tool for tool in requested_tools if tool in parent.tools])


def _get_stored_grants(team: Team, workspace: WorkspaceIdentity) -> list[str] | None:
    """Return the grants of `team`, or None if `workspace` is not trusted."""
    path, directory_id = workspace
    if team.trust and team.is_directory_trusted(path, directory_id):
        return team.trust.grants
    return None


def _list_grants(definitions: Iterable[AgentDefined]) -> list[str]:
    grants = []
    for definition in definitions:
        for privilege in _list_privileges(definition):
            grants.append(f"{definition.agent_id} {privilege}")
    return grants


def _format_command_grant(command: str) -> str:
    return f"teamlog runs `{command}` outside any sandbox, on the agents' code"


def _list_command_grants(*sources: TeamStarted | AgentDefined) -> list[str]:
    commands = []
    for source in sources:
        commands += [source.check, source.worktree_setup]
        if isinstance(source, TeamStarted) and source.checks:
            commands += source.checks.values()
    grants = [_format_command_grant(command) for command in dict.fromkeys(commands) if command]
    for source in sources:
        if isinstance(source, TeamStarted):
            grants += _list_alert_grants(source)
    return grants


def _list_alert_grants(settings: TeamStarted) -> list[str]:
    grants = [
        f"teamlog sends alerts to the URL {url_id}" for url_id in settings.notify_url_ids or ()
    ]
    if settings.notify_command:
        grants.append(f"teamlog runs `{settings.notify_command}` outside any sandbox, for alerts")
    return grants


def are_alerts_granted(team: Team) -> bool:
    return team.trust is not None and set(_list_alert_grants(team.config)) <= set(team.trust.grants)


def is_command_granted(team: Team, command: str) -> bool:
    return team.trust is not None and _format_command_grant(command) in team.trust.grants


def keep_stored_commands(settings: TeamStarted, stored: TeamStarted) -> TeamStarted:
    """Return `settings` with the checks and alerts of `stored`, which no worker may remove."""
    return replace(
        settings,
        target=stored.target,
        check=stored.check,
        checks=stored.checks,
        notify_command=stored.notify_command,
        notify_url_ids=stored.notify_url_ids,
        worktree_setup=stored.worktree_setup,
    )


def _list_privileges(definition: AgentDefined) -> list[str]:
    privileges = []
    if definition.skip_permissions:
        privileges.append("runs commands without asking for permission")
    for rule in definition.allow or ():
        if rule == rules.EDIT_RULE:
            privileges.append("edits the files in its directory without asking")
        else:
            privileges.append(f"runs `{rule}` without asking")
    if definition.terminal:
        privileges.append(f"is the program {join(definition.terminal['command'])}")
    script_rules = (definition.script or {}).get("rules") or ()
    if any(rule.get("shell") for rule in script_rules):
        privileges.append("runs the shell commands of its script")
    if definition.profile:
        privileges.append(f"uses the endpoint, keys and variables in {definition.profile}")
    return privileges


def _create_trust_event(workspace: WorkspaceIdentity, grants: list[str]) -> TeamTrusted:
    path, directory_id = workspace
    return TeamTrusted(workspace=path, folder_id=directory_id, grants=grants)


def _create_consent_error(subject: str, grants: list[str], action: str) -> AuthorizationError:
    message = "; ".join([f"{subject} needs your agreement", *grants]) + "."
    return AuthorizationError(
        reason="consent_required", message=message, action=action, grants=grants
    )
