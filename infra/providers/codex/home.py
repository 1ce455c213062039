"""The home overlay of a Codex launch, for the settings that no command-line option carries."""

import json
import os
from pathlib import Path
from typing import Any

from teamlog.domain.approvals import rules
from teamlog.domain.errors import ValidationError
from teamlog.infra import login_files
from teamlog.infra.providers import home_overlay
from teamlog.infra.providers.accounts import PROFILE_KEY_VARIABLE, AccountVariables
from teamlog.infra.providers.base import LaunchRequest, LaunchSpec
from teamlog.infra.providers.codex.config import format_toml, get_config_directory, load_config
from teamlog.infra.providers.codex.rules import KEYRING_PROBLEM, format_rules, has_keyring_login

ACCOUNT_VARIABLES = AccountVariables(
    aliases={
        "OPENAI_BASE_URL": "BASE_URL",
        "OPENAI_API_KEY": "API_KEY",
        "CODEX_API_KEY": "API_KEY",
    },
    selectors=("CODEX_ACCESS_TOKEN", "OPENAI_FEDERATION_RULE_ID"),
    modifier_pattern=r"OPENAI_(ORGANIZATION|PROJECT|(IDENTITY|SPIFFE|WORKLOAD)_\w+)|CODEX_OSS_\w+",
    home_variable="CODEX_HOME",
)
_LOGIN_FILE = "home/auth.json"


def _needs_overlay(request: LaunchRequest) -> bool:
    if ACCOUNT_VARIABLES.has_account(request.profile):
        return True
    return bool(format_rules(request.agent)) and not has_keyring_login(request.environment)


def relocate_hook_states(request: LaunchRequest) -> dict[str, Any]:
    """Return the user's `hooks.state` entries, whose keys are paths, with the overlay's paths.

    Without them, Codex would ask to review the hooks that the user has already trusted.
    """
    if not _needs_overlay(request):
        return {}
    user_home = get_config_directory(request.environment)
    overlay = os.path.realpath(f"{request.launch_directory}/home")
    config = load_config(request.environment, working_directory="/", arguments=[])
    states = {}
    for key, state in config.get("hooks", {}).get("state", {}).items():
        for directory in (os.path.abspath(user_home), os.path.realpath(user_home)):
            if key.startswith(f"{directory}/"):
                states[overlay + key.removeprefix(directory)] = state
    return states


def add_home_overlay(launch_spec: LaunchSpec, request: LaunchRequest) -> LaunchSpec:
    """Return `launch_spec` with a home that has the agent's account and rules, if it has any.

    Raise `ValidationError` if a denied command cannot be enforced.
    """
    if not _needs_overlay(request):
        if rules.list_denied_commands(request.agent):
            raise ValidationError(
                reason="rules_unenforceable",
                message=f"{request.agent.agent_id} cannot have `deny`: {KEYRING_PROBLEM}.",
                action="Do that, or use a profile or another provider.",
            )
        return launch_spec

    has_account = ACCOUNT_VARIABLES.has_account(request.profile)
    user_home = Path(get_config_directory(request.environment)).absolute()
    argv = list(launch_spec.argv)
    environment = {
        "CODEX_HOME": os.path.realpath(f"{request.launch_directory}/home"),
        "CODEX_SQLITE_HOME": request.environment.get("CODEX_SQLITE_HOME", str(user_home)),
    }
    files = {}
    if rules_text := format_rules(request.agent):
        # Codex skips a rules file that is a symlink, so the user's are copied.
        for path in user_home.glob("rules/*.rules"):
            files[f"home/rules/{path.name}"] = path.read_text(encoding="utf-8")
        files["home/rules/teamlog-launch.rules"] = rules_text
    if has_account:
        argv.append("--profile=teamlog")
        files["home/teamlog.config.toml"] = _format_profile_layer(request)
        if request.profile_key:
            environment[PROFILE_KEY_VARIABLE] = request.profile_key

    # The directory must exist to be linked, so that sessions outlive the launch directory.
    (user_home / "sessions").mkdir(parents=True, exist_ok=True)
    links = home_overlay.build_overlay_links(
        source_directory=str(user_home), overlay_path="home", excluded_paths=[*files, _LOGIN_FILE]
    )
    if not has_account:  # an agent with its own account neither uses nor refreshes the user's login
        links[_LOGIN_FILE] = str(user_home / "auth.json")
        files[login_files.MANIFEST_FILE] = json.dumps({_LOGIN_FILE: links[_LOGIN_FILE]})
    return LaunchSpec(
        argv=argv, files=launch_spec.files | files, environment=environment, links=links
    )


def _format_profile_layer(request: LaunchRequest) -> str:
    """Return a configuration file with the profile's endpoint and model."""
    profile = request.profile
    layer: dict[str, Any] = {}
    if "MODEL" in profile:
        layer["model"] = profile["MODEL"]
    if ACCOUNT_VARIABLES.list_selectors(profile) and not request.profile_key:
        layer["model_provider"] = "openai"
        layer["openai_base_url"] = profile.get("BASE_URL", "")  # empty: the vendor's endpoint
    else:
        model_provider = {"name": "teamlog"}
        if "BASE_URL" in profile:
            model_provider["base_url"] = profile["BASE_URL"]
        if request.profile_key:
            model_provider["env_key"] = PROFILE_KEY_VARIABLE
        layer["model_provider"] = "teamlog"
        layer["model_providers"] = {"teamlog": model_provider}
    return "".join(f"{key}={format_toml(value)}\n" for key, value in layer.items())
