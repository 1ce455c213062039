"""Translates permission rules for Codex, which reads them only from `rules/` in its home."""

import json
import re
from pathlib import Path

from teamlog.domain.approvals import rules
from teamlog.domain.events.agents import AgentDefined
from teamlog.infra.providers.codex.config import get_config_directory, load_config

KEYRING_PROBLEM = (
    "Codex takes rules only from another home directory, in which it cannot find a login that is "
    'in the keyring; set cli_auth_credentials_store = "file" in its config.toml, and log in again'
)
_COMMAND_DIALOG = re.compile(
    r"Would you like to run the following command\?\n(?:Environment: .*\n)?(?:Reason: .*\n)?\$ (.+)"
)


def suggest_rule(dialog_text: str) -> str | None:
    match = _COMMAND_DIALOG.fullmatch(dialog_text)
    return rules.convert_command_to_rule(match[1], is_prefix=True) if match else None


def has_keyring_login(environment: dict[str, str]) -> bool:
    """Return whether Codex looks its login up by the path of its home, which must then stay."""
    config = load_config(environment, working_directory="/", arguments=[])
    store = config.get("cli_auth_credentials_store")
    has_login_file = Path(get_config_directory(environment), "auth.json").exists()
    return store == "keyring" or (store == "auto" and not has_login_file)


def is_sandbox_read_only(agent: AgentDefined) -> bool:
    lacks_write_tool = agent.tools is not None and "fs_write" not in agent.tools
    return lacks_write_tool or rules.is_edit_denied(agent)


def format_rules(agent: AgentDefined) -> str:
    """Return the text of a `.rules` file. An allowed command runs outside the sandbox."""
    lines = [_format_rule(command, "forbidden") for command in rules.list_denied_commands(agent)]
    if not is_sandbox_read_only(agent):
        for rule in rules.list_allowed_commands(agent):
            if rule.is_prefix:
                lines.append(_format_rule(rule.command, "allow"))
    return "".join(lines)


def _format_rule(command: str, decision: str) -> str:
    pattern = json.dumps(command.split(), ensure_ascii=False)
    return f'prefix_rule(pattern={pattern}, decision="{decision}")\n'
