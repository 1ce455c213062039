"""Reads one agent's role, from its file or from a command's arguments."""

import os
import re
import shlex
import unicodedata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from teamlog.domain import names, schema
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.git.worktree_names import format_worktree
from teamlog.infra.config.command_fields import read_command, read_retries
from teamlog.infra.config.front_matter import FrontMatterDocument
from teamlog.infra.config.permission_rules import list_rule_warnings, read_rules
from teamlog.infra.config.restrictions import (
    Restrictions,
    read_restrictions,
    reject_unread_restrictions,
)
from teamlog.infra.config.token_counts import read_token_count
from teamlog.infra.config.yaml_fields import YamlMapping
from teamlog.infra.git import worktrees
from teamlog.infra.git.repository import GitError
from teamlog.infra.providers import PROVIDER_ALIASES, PROVIDERS
from teamlog.infra.providers.fake import Rule, Script

_INHERIT_MODEL = "inherit"  # selects the default model
_SHELL_NAME = re.compile(r"(a|ba|c|da|fi|k|tc|z)?sh|nu|pwsh")
_EFFORT_LEVELS = ("low", "medium", "high", "xhigh", "max")


class RoleContext(NamedTuple):
    """The workspace, team and hosts against which a role's paths are resolved."""

    workspace: Path
    team_directory: Path
    team_id: str
    local_host: str | None = ""
    default_host: str | None = ""


class _AgentLocation(NamedTuple):
    """The fields of `AgentDefined` that say where the agent works."""

    directory: str
    worktree: str | None = None
    worktree_copy: list[str] | None = None
    worktree_prefix: str = ""


def find_child_path(directory: Path, lowercase_name: str) -> Path | None:
    """Return the entry of `directory` whose name is `lowercase_name` in any letter case."""
    if not directory.is_dir():
        return None
    for path in sorted(directory.iterdir()):
        if path.name.lower() == lowercase_name:
            return path
    return None


def read_role(
    role: FrontMatterDocument, team_defaults: FrontMatterDocument, context: RoleContext
) -> AgentDefined:
    """Return the definition that `role` describes, with the defaults in `team_defaults`.

    Raise `ValidationError` for the first invalid field.
    """
    name = unicodedata.normalize("NFC", role.get("name", str, default=role.path.stem))
    if name_problem := names.find_name_error(name):
        raise role.create_error("name", name_problem)
    provider = read_provider(role)
    default_model = _read_provider_models(team_defaults).get(
        provider, read_model(team_defaults, "default_model")
    )
    effort = _read_effort(role, team_defaults)
    host = _read_host(role)
    # Another host checks its own files.
    is_local = (host or context.default_host) == context.local_host
    auth_mode = role.get("auth_mode", str, default="subscription").lower()
    title = role.get_text("role", default=name)
    skip_by_default = team_defaults.get("dangerous_auto_approve", bool, default=False)
    restrictions = read_restrictions(role, skip_by_default)
    _check_enforcement(role, provider, restrictions)
    prompt = role.join_with_body("instructions") or title
    model = read_model(role, "model") or default_model
    script = _read_script(role) if provider == "fake" else None
    profile = _read_profile_path(role, context.team_directory, is_local)
    terminal = _read_terminal_settings(role) if provider == "command" else None
    location = _read_location(role, team_defaults, context, name, is_local)
    check = read_command(role, "check", default=read_command(team_defaults, "check"))
    default_setup = read_command(team_defaults, "worktree_setup")
    worktree_setup = read_command(role, "worktree_setup", default=default_setup)
    retries = read_retries(role, default=read_retries(team_defaults))
    allowed_rules = read_rules(role, team_defaults, "allow")
    denied_rules = read_rules(role, team_defaults, "deny")
    if denied_rules and not PROVIDERS[provider].supports_rules:
        raise role.create_error("provider", f"`deny` cannot be enforced on a `{provider}`")
    transport = read_transport(role, default=read_transport(team_defaults))
    reject_unread_restrictions(role)
    return AgentDefined(
        agent_id=name,
        provider=provider,
        role=title,
        prompt=prompt,
        model=model,
        effort=effort,
        skip_permissions=restrictions.skip_permissions,
        asks_permission=restrictions.asks_permission,
        script=script,
        tools=restrictions.tools,
        allow=allowed_rules,
        deny=denied_rules,
        transport=transport,
        profile=profile,
        auth_mode=None if auth_mode == "subscription" else auth_mode,
        terminal=terminal,
        host=host,
        directory=location.directory,
        worktree=location.worktree,
        worktree_copy=location.worktree_copy,
        worktree_prefix=location.worktree_prefix,
        check=check,
        retries=retries,
        daily_token_budget=read_token_count(role, "daily_token_budget"),
        worktree_setup=worktree_setup if location.worktree else None,
    )


def list_role_warnings(role: FrontMatterDocument, definition: AgentDefined) -> list[str]:
    """Return a warning for each setting of `role` that has no effect on its `definition`."""
    warnings = read_restrictions(role, skip_by_default=False).warnings
    if definition.tools is not None:
        unenforced_tools = PROVIDERS[definition.provider].list_unenforced_tools(definition.tools)
        if unenforced_tools:
            tool_list = ", ".join(unenforced_tools)
            warnings.append(f"`tools`: {definition.provider} cannot be kept from {tool_list}.")
    warnings += list_rule_warnings(definition)
    for field in PROVIDERS[definition.provider].unsupported_role_fields:
        if role.has_field(field):
            warnings.append(f"`{field}` has no effect with the provider {definition.provider}.")
    for field in ("check", "worktree_setup"):
        if role.has_field(field) and not definition.worktree:
            warnings.append(f"`{field}` has no effect without `worktree: true`.")
    return [f"{role.path}: {warning}" for warning in warnings] + role.describe_unread_fields()


def read_provider(mapping: YamlMapping) -> str:
    """Return the required `provider` field, with an alias resolved."""
    spelling = mapping.get("provider", str, default="").lower()
    provider: str = PROVIDER_ALIASES.get(spelling, spelling)
    if provider not in PROVIDERS:
        problem = f"{spelling[:64]!r} is not" if spelling else "it is missing, and must be"
        problem += f" one of {', '.join(PROVIDERS)}.{names.format_suggestion(spelling, PROVIDERS)}"
        raise mapping.create_error("provider", problem)
    return provider


def read_model(mapping: YamlMapping, field: str) -> str | None:
    """Return the model in `field`, or None if it is missing or `inherit`."""
    model: str | None = mapping.get(field, str)
    if model and model.lower() == _INHERIT_MODEL:
        return None
    return model


def _read_provider_models(team_defaults: FrontMatterDocument) -> dict[str, str]:
    models: dict[str, str] = {}
    for key, model in team_defaults.get("provider_models", dict[str, str], default={}).items():
        provider = PROVIDER_ALIASES.get(key.lower(), key.lower())
        if provider not in PROVIDERS:
            suggestion_text = names.format_suggestion(provider, PROVIDERS)
            problem = f"{key[:64]!r} is not one of {', '.join(PROVIDERS)}.{suggestion_text}"
            raise team_defaults.create_error("provider_models", problem)
        if provider in models:
            raise team_defaults.create_error("provider_models", f"{provider} is given twice")
        if model.lower() not in ("", "~", "null", _INHERIT_MODEL):
            models[provider] = model
    return models


def _read_effort(role: FrontMatterDocument, team_defaults: FrontMatterDocument) -> str | None:
    default_effort = team_defaults.get("provider_effort", str, default="")
    effort: str = role.get("effort", str, default=default_effort).lower()
    if effort and effort not in _EFFORT_LEVELS:
        problem = f"it must be one of {', '.join(_EFFORT_LEVELS)}"
        if role.get("effort", str):
            raise role.create_error("effort", problem)
        raise team_defaults.create_error("provider_effort", problem)
    return effort or None


def read_transport(mapping: YamlMapping, default: str = "auto") -> Literal["auto", "paste"]:
    transport = mapping.get("transport", str, default=default).lower()
    if transport not in ("auto", "paste"):
        raise mapping.create_error("transport", "it must be auto or paste")
    return "paste" if transport == "paste" else "auto"


def _read_host(role: FrontMatterDocument) -> str | None:
    host = names.normalize_name(role.get("host", str, default=""))
    if not host:
        return None
    if problem := names.find_name_error(host):
        raise role.create_error("host", problem)
    return host


def _check_enforcement(
    role: FrontMatterDocument, provider: str, restrictions: Restrictions
) -> None:
    """Raise `ValidationError` if `provider` cannot enforce `restrictions`."""
    if restrictions.asks_permission and provider == "command":
        raise role.create_error("provider", "a permission mode cannot be enforced on a `command`")
    if restrictions.tools is not None:
        denied_tools = restrictions.denied_tools
        if problem := PROVIDERS[provider].describe_unenforceable_tools(
            restrictions.tools, denied_tools
        ):
            raise role.create_error(restrictions.tools_field, problem)


def _read_script(role: FrontMatterDocument) -> dict[str, Any] | None:
    """Return the validated script of a `fake` agent."""
    script: dict[str, Any] | None = role.get("script", dict[str, object])
    try:
        for rule in schema.build_record(Script, script or {}).rules or ():
            schema.build_record(Rule, rule)
    except TeamlogError as error:
        raise role.create_error("script", error.message) from None
    return script


def _read_profile_path(
    role: FrontMatterDocument, team_directory: Path, is_local: bool
) -> str | None:
    """Return the path of the role's profile. The file must exist only if the agent `is_local`."""
    name = role.get("profile", str)
    auth_mode = role.get("auth_mode", str, default="subscription")
    if not name:
        if auth_mode.lower() != "subscription":
            raise role.create_error("auth_mode", f"{auth_mode[:64]} needs a `profile`")
        return None
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise role.create_error("profile", "use only letters, digits, _, . and -")
    directory = find_child_path(team_directory, "profiles") or team_directory / "profiles"
    if path := find_child_path(directory, f"{name.lower()}.env"):
        return str(path)
    expected_path = f"{directory / name}.env"
    if is_local:
        raise role.create_error("profile", f"there is no file {expected_path}")
    return expected_path


def _read_terminal_settings(role: FrontMatterDocument) -> dict[str, Any]:
    """Return how to run a `command` agent and read its screen."""
    command = role.get_text("command", expected_type=str | list[str])
    if isinstance(command, str):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise role.create_error("command", f"it cannot be read: {error}") from None
    if not command or "\0" in "".join(command):
        raise role.create_error("command", "it must name the program to run")
    is_shell = _SHELL_NAME.fullmatch(os.path.basename(command[0]))
    if is_shell and all(argument.startswith("-") for argument in command[1:]):
        raise role.create_error("command", "a shell would run each message")

    settings = {"command": command, "multiline": role.get("multiline", bool, default=False)}
    for field in ("ready_pattern", "busy_pattern"):
        # Unlike `str`, the type `str | None` keeps trailing spaces.
        if pattern := role.get_text(field, expected_type=str | None):
            try:
                re.compile(pattern)
            except re.error as error:
                raise role.create_error(field, f"it is not a regular expression: {error}") from None
            settings[field] = pattern
    return settings


def _read_location(
    role: FrontMatterDocument,
    team_defaults: FrontMatterDocument,
    context: RoleContext,
    agent_id: str,
    is_local: bool,
) -> _AgentLocation:
    """Return the role's directory and worktree. A path within the workspace is relative to it."""
    default_directory = role.get_text("working_directory", default="")
    configured_directory = role.get_text("directory", default=default_directory)
    # Use `os.path`, because pathlib raises for a symlink loop or a name that is too long.
    real_path = Path(os.path.realpath(context.workspace / os.path.expanduser(configured_directory)))
    if is_local and not os.path.isdir(real_path):
        raise role.create_error("directory", f"{real_path} is not a directory")
    is_in_workspace = real_path.is_relative_to(context.workspace)
    directory = os.path.relpath(real_path, context.workspace) if is_in_workspace else str(real_path)

    default_patterns = team_defaults.get("worktree_copy", list[str], default=[])
    copy_patterns = role.get("worktree_copy", list[str], default=default_patterns)
    default_uses_worktree = team_defaults.get("worktree", bool, default=False)
    if not role.get("worktree", bool, default=default_uses_worktree):
        return _AgentLocation(directory="" if directory == "." else directory)

    if not is_in_workspace:
        raise role.create_error("directory", "with a worktree, it must be inside the workspace")
    try:
        prefix = worktrees.get_workspace_prefix(context.workspace)
    except GitError as error:
        source_document = role if role.get("worktree", bool) else team_defaults
        problem = f"it needs a git repository with a commit ({error})"
        raise source_document.create_error("worktree", problem) from None
    worktree = format_worktree(context.team_id, agent_id)
    return _AgentLocation(
        directory=os.path.normpath(f"{worktree}/{prefix}{directory}"),
        worktree=worktree,
        worktree_copy=copy_patterns,
        worktree_prefix=prefix,
    )
