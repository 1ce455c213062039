"""Reads a profile: an agent's own keys and endpoint, in a file of `NAME=value` lines.

No value may reach the log, a command line or any output, so errors have only locations and names.
"""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined
from teamlog.infra.config.text_files import read_text
from teamlog.infra.providers import CLI_PROVIDERS, PROVIDERS
from teamlog.infra.providers.accounts import ACCOUNT_NAMES, KEY_NAMES, AccountVariables

# Each provider gives these to its CLI under the CLI's own names. The rest are plain variables.
_COMMON_NAMES = (*ACCOUNT_NAMES, "MODEL")
_LABEL_NAMES = ("AUTH_MODE", "PROFILE_NAME")
_VARIABLE_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^${}]*))?\}", re.ASCII)
_SHELL_SYNTAX = re.compile(r"\$[({]|(?<![\w$])\$[A-Z_][A-Z0-9_]*\b")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_ENDPOINT_NAME = re.compile(r"(.*_)?(BASE_?UR[LI]|API_(BASE|URL)|ENDPOINT)", re.IGNORECASE)
_KEY_NAME = re.compile(r".*_(KEY|TOKEN)(_BEDROCK|_COMMAND)?")
# The AWS SDK combines these, so the caller's would be mixed with the profile's.
_AWS_CREDENTIALS = re.compile(
    r"AWS_(PROFILE|ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|BEARER_TOKEN_BEDROCK)"
)


@dataclass(frozen=True)
class Profile:
    """The result of applying a profile to the caller's environment."""

    environment: dict[str, str]  # the caller's without its account, plus the profile's variables
    settings: dict[str, str] = field(default_factory=dict)  # common names and variables


def load_profile(path: str, agent: AgentDefined, caller_environment: dict[str, str]) -> Profile:
    """Apply the profile at `path` to `caller_environment`, for the CLI of `agent`.

    Raise `ValidationError` if a key could reach the wrong endpoint, or the caller's account could
    be used in place of the one that the profile describes.
    """
    provider = PROVIDERS[agent.provider]
    account = provider.account_variables
    values = read_profile(path, caller_environment)
    if not values:
        raise _create_profile_error(path, "it sets nothing")
    settings = _resolve_aliases(path, values, account)
    if agent.provider in CLI_PROVIDERS:
        _check_account(path, settings, account)
        for auth_mode in (agent.auth_mode, values.get("AUTH_MODE")):
            _check_auth_mode(path, auth_mode, settings, account)

    if _has_key(settings) and "BASE_URL" not in settings and not account.list_selectors(settings):
        endpoint_source = next((name for name in settings if _ENDPOINT_NAME.fullmatch(name)), None)
        if not endpoint_source:
            endpoint_source = provider.find_endpoint(caller_environment)
        if endpoint_source and agent.provider in CLI_PROVIDERS:
            problem = f"it has a key and no BASE_URL, while {endpoint_source} names an endpoint"
            problem += "; set BASE_URL to the endpoint that the key is for"
            raise _create_profile_error(path, problem)

    environment = caller_environment
    if account.has_account(settings) or account.home_variable in settings:
        environment = {
            name: value
            for name, value in environment.items()
            if name in account.shared_variables or not account.includes_variable(name)
        }
    if any(_AWS_CREDENTIALS.fullmatch(name) for name in settings):
        environment = {
            name: value
            for name, value in environment.items()
            if not _AWS_CREDENTIALS.fullmatch(name)
        }
    variables = {name: value for name, value in settings.items() if name not in _COMMON_NAMES}
    return Profile(environment=environment | variables, settings=settings)


def read_profile(path: str, environment: Mapping[str, str] = {}) -> dict[str, str]:
    """Return the file's values. `${NAME}` is taken from an earlier line, or from `environment`."""
    from dotenv.parser import parse_stream  # imported lazily: few teams have a profile

    content = read_text(Path(path), lambda problem, _: _create_profile_error(path, problem))
    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(content)):
        name = binding.key
        value = binding.value
        text = binding.original.string  # it includes the blank lines before the binding
        blank_line_count = text[: -len(text.lstrip())].count("\n")
        location = f"{path}:{binding.original.line + blank_line_count}"
        is_malformed = name and (value is None or "\0" in text or "=" in name)
        if binding.error or is_malformed:
            raise _create_profile_error(location, "expected NAME=value")
        if not name or value is None:
            continue
        if not _SINGLE_QUOTED.match(text):
            value = _expand_references(location, value, {**environment, **values})
        if name.upper() in (*_COMMON_NAMES, *_LABEL_NAMES):
            name = name.upper()
        values[name] = value
    return values


def _expand_references(location: str, value: str, environment: Mapping[str, str]) -> str:
    """Expand each `${NAME}` and `${NAME:-default}` in `value`. Reject other shell syntax."""
    if _SHELL_SYNTAX.search(_VARIABLE_REFERENCE.sub("", value)):
        problem = "write a variable as ${NAME}, or put a value with a literal $ in single quotes"
        raise _create_profile_error(location, problem)

    def expand_reference(match: re.Match[str]) -> str:
        expansion = environment.get(match[1]) or match[2]
        if expansion is None:
            raise _create_profile_error(
                location, f"{match[1]} is not set in the environment, or is empty"
            )
        return expansion

    return _VARIABLE_REFERENCE.sub(expand_reference, value)


def _resolve_aliases(
    path: str, values: dict[str, str], account: AccountVariables
) -> dict[str, str]:
    """Return `values` without labels, with each endpoint and key also under its common name."""
    settings: dict[str, str] = {}
    empty_names: dict[str, str] = {}
    for name, value in values.items():
        common_name = account.aliases.get(name, name)
        if name in _LABEL_NAMES:
            continue
        if common_name in _COMMON_NAMES and not value.strip():
            empty_names[name] = common_name
        elif settings.get(common_name, value) != value:
            problem = f"{name} contradicts an earlier line that sets the {common_name}"
            raise _create_profile_error(path, problem)
        else:
            settings[name] = value
            settings[common_name] = value

    has_credential = _has_key(settings) or bool(account.list_selectors(settings))
    missing_names = []
    for name, common_name in empty_names.items():
        is_missing_endpoint = common_name == "BASE_URL" and common_name not in settings
        is_missing_key = common_name in KEY_NAMES and not has_credential
        if is_missing_endpoint or is_missing_key:
            missing_names.append(name)
    if not account.has_account(settings):
        missing_names += [name for name in account.selectors if settings.get(name) == ""]
    if missing_names:
        problem = f"there is no value for {' and '.join(missing_names)}"
        raise _create_profile_error(path, f"{problem}; give one, or remove the line")
    return settings


def _has_key(settings: dict[str, str]) -> bool:
    return any(name in settings for name in KEY_NAMES)


def _check_account(path: str, settings: dict[str, str], account: AccountVariables) -> None:
    """Reject an invalid `BASE_URL`, and an endpoint or key for an account that is not selected."""
    if "BASE_URL" in settings and not re.match(r"https?://\S", settings["BASE_URL"], re.IGNORECASE):
        raise _create_profile_error(path, "BASE_URL must begin with http:// or https://")
    if account.has_account(settings):
        return
    for name in settings:
        if account.includes_variable(name) and (
            _ENDPOINT_NAME.fullmatch(name) or _KEY_NAME.fullmatch(name)
        ):
            required_names = ", ".join(["BASE_URL", *account.selectors])
            raise _create_profile_error(
                path, f"{name} also needs the variable that selects it: {required_names}"
            )


def _check_auth_mode(
    path: str, auth_mode: str | None, settings: dict[str, str], account: AccountVariables
) -> None:
    """Reject `settings` that lack the endpoint or key that `auth_mode` requires."""
    auth_mode = (auth_mode or "subscription").lower().replace("-", "_")
    if auth_mode == "subscription" or account.list_selectors(settings):
        return
    if auth_mode == "compatible_api" and "BASE_URL" not in settings:
        raise _create_profile_error(
            path, "BASE_URL is missing, which the auth mode compatible_api needs"
        )
    if not account.has_account(settings):
        raise _create_profile_error(
            path, "API_KEY is missing, which an auth mode other than subscription needs"
        )


def _create_profile_error(location: str, problem: str) -> ValidationError:
    return ValidationError(
        reason="bad_profile",
        message=f"{location}: {problem}.",
        action="Correct the file, and try again.",
    )
