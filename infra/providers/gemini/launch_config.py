"""Builds the files and account variables of a Gemini CLI launch."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from teamlog.domain.errors import ValidationError
from teamlog.infra import login_files
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.providers.accounts import AccountVariables
from teamlog.infra.providers.base import (
    MAX_TOOL_WAIT_S,
    STARTUP_MARKER_FILE,
    LaunchRequest,
    format_hook_command,
)
from teamlog.infra.providers.gemini import config
from teamlog.infra.providers.gemini.policy import format_policy
from teamlog.infra.providers.tool_names import Toolkit
from teamlog.infra.relay import SERVER_NAME

_EXTENSION_DIRECTORY = "home/.gemini/extensions/teamlog"
# Each item is Gemini's event name, teamlog's event name, and Gemini's matcher.
_HOOK_EVENTS = [
    ("BeforeAgent", "prompt", "*"),
    ("AfterAgent", "end", "*"),
    ("SessionStart", "session", "clear"),  # on a resume, it reports a transcript that stays empty
]
_PROFILE_VARIABLE_NAMES = {
    "BASE_URL": "GOOGLE_GEMINI_BASE_URL",
    "API_KEY": "GEMINI_API_KEY",
    "AUTH_TOKEN": "GEMINI_API_KEY",
    "MODEL": "GEMINI_MODEL",
}
_AUTH_TYPES = {
    "GOOGLE_GENAI_USE_GCA": "oauth-personal",
    "GOOGLE_GENAI_USE_VERTEXAI": "vertex-ai",
    "GEMINI_CLI_USE_COMPUTE_ADC": "compute-default-credentials",
}
ACCOUNT_VARIABLES = AccountVariables(
    aliases={
        "GOOGLE_GEMINI_BASE_URL": "BASE_URL",
        "GEMINI_API_KEY": "API_KEY",
        "GOOGLE_API_KEY": "API_KEY",
    },
    selectors=tuple(_AUTH_TYPES),
    modifiers=(
        "GEMINI_CLI_CUSTOM_HEADERS",
        "GEMINI_API_KEY_AUTH_MECHANISM",
        "GEMINI_DEFAULT_AUTH_TYPE",
        "GOOGLE_VERTEX_BASE_URL",
        "GOOGLE_CLOUD_ACCESS_TOKEN",
        "CODE_ASSIST_ENDPOINT",
    ),
    home_variable="GEMINI_CLI_HOME",
)
_GOOGLE_LOGIN_FILE = "home/.gemini/oauth_creds.json"
LOGIN_FILES = (
    _GOOGLE_LOGIN_FILE,
    "home/.gemini/google_accounts.json",
    "home/.gemini/gemini-credentials.json",
    "home/.gemini/mcp-oauth-tokens.json",
    "home/.gemini/a2a-oauth-tokens.json",
)


def build_files(request: LaunchRequest, user_home: str, toolkit: Toolkit) -> dict[str, str]:
    """Return the content of each file, by path relative to the launch directory."""
    server = {**request.mcp_server_config, "timeout": MAX_TOOL_WAIT_S * 1000}
    extension = {"name": "teamlog", "version": "1", "mcpServers": {SERVER_NAME: server}}
    return {
        login_files.MANIFEST_FILE: json.dumps(get_login_targets(request, user_home)),
        STARTUP_MARKER_FILE: "",
        f"{_EXTENSION_DIRECTORY}/gemini-extension.json": json.dumps(extension),
        f"{_EXTENSION_DIRECTORY}/hooks/hooks.json": json.dumps({"hooks": _build_hooks(request)}),
        f"{_EXTENSION_DIRECTORY}/GEMINI.md": request.system_prompt,
        "home/.gemini/settings.json": json.dumps(_build_settings(request, user_home)),
        "home/.gemini/policies/teamlog.toml": format_policy(request.agent, toolkit),
    }


def get_login_targets(request: LaunchRequest, user_home: str) -> dict[str, str]:
    """Return the user's login files that the launch shares, by path in the launch directory."""
    targets = {path: os.path.abspath(path.replace("home", user_home, 1)) for path in LOGIN_FILES}
    if not _uses_google_login(request):
        del targets[_GOOGLE_LOGIN_FILE]  # or a project's settings could select the user's login
    return targets


def build_account_environment(request: LaunchRequest) -> dict[str, str]:
    """Return the environment variables that apply the profile of `request`."""
    variables = request.build_profile_variables(_PROFILE_VARIABLE_NAMES, ACCOUNT_VARIABLES)
    if _get_auth_type(request) == "gemini-api-key":
        # With no key, Gemini would send the one in the keychain.
        variables["GEMINI_API_KEY"] = variables["GEMINI_API_KEY"] or "none"
    elif request.profile_key:
        variables["GOOGLE_API_KEY"] = request.profile_key  # Vertex AI reads only this name
    if "AUTH_TOKEN" in request.profile:
        variables["GEMINI_API_KEY_AUTH_MECHANISM"] = "bearer"
    return variables


def _get_auth_type(request: LaunchRequest) -> str | None:
    """Return the `selectedType` of the profile's account, or None for the caller's account."""
    if selectors := ACCOUNT_VARIABLES.list_selectors(request.profile):
        return _AUTH_TYPES[selectors[0]]
    return "gemini-api-key" if ACCOUNT_VARIABLES.has_account(request.profile) else None


def _uses_google_login(request: LaunchRequest) -> bool:
    return _get_auth_type(request) in (None, "oauth-personal")


def _build_hooks(request: LaunchRequest) -> dict[str, list[dict[str, Any]]]:
    hooks: dict[str, list[dict[str, Any]]] = {}
    for cli_event, event, matcher in _HOOK_EVENTS:
        hook = _build_hook(name="teamlog", command=format_hook_command(request, event))
        hooks[cli_event] = [{"matcher": matcher, "hooks": [hook]}]

    start_command = shlex.join(["rm", "-f", f"{request.launch_directory}/{STARTUP_MARKER_FILE}"])
    if request.is_resume or request.fork_source or request.arguments:
        # Gemini draws its input field early, and a prompt that it queues then can precede the
        # resume. The resume starts just after this hook does, and discards the field's content.
        start_command = f"sleep 1; {start_command}"
    start_hook = _build_hook(name="teamlog-start", command=start_command)
    hooks["SessionStart"].append({"hooks": [start_hook]})

    if _uses_google_login(request):
        login_hook = _build_hook(name="teamlog-login", command=_format_login_command(request))
        for cli_event in ("SessionStart", "AfterAgent"):
            hooks[cli_event].append({"hooks": [login_hook]})
    return hooks


def _build_hook(name: str, command: str) -> dict[str, str]:
    # A `gemini` that the agent runs from its shell also loads these hooks, and must skip them.
    return {"name": name, "type": "command", "command": f'[ -n "$GEMINI_CLI" ] || {{ {command}; }}'}


def _format_login_command(request: LaunchRequest) -> str:
    """Return a command that starts Python only after Gemini has replaced the login's symlink."""
    path = shlex.quote(f"{request.launch_directory}/{_GOOGLE_LOGIN_FILE}")
    restore_argv = build_isolated_python_command(
        "teamlog.infra.login_files", request.launch_directory
    )
    return f"[ -L {path} ] || [ ! -f {path} ] || {shlex.join(restore_argv)}"


def _build_settings(request: LaunchRequest, user_home: str) -> dict[str, Any]:
    """Return the user's settings, with overrides for those that teamlog depends on."""
    overrides: dict[str, Any] = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "ui": {"dynamicWindowTitle": True, "hideWindowTitle": False},
        "hooksConfig": {"notifications": True},
    }
    if not request.is_leader:
        overrides["general"]["vimMode"] = False  # in insert mode, Esc does not interrupt
    if auth_type := _get_auth_type(request):
        overrides["security"] = {"auth": {"selectedType": auth_type}}

    path = Path(user_home, ".gemini/settings.json")
    try:
        user_settings = config.read_json_with_comments(path) if path.exists() else {}
        settings = {**user_settings}
        for section, section_overrides in overrides.items():
            settings[section] = settings.get(section, {}) | section_overrides
    except (OSError, ValueError, TypeError):
        raise ValidationError(
            reason="bad_provider_settings",
            message=f"{path} cannot be read as Gemini's settings.",
            action="Correct the file, and try again.",
        ) from None
    return settings
