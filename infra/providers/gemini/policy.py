"""Translates an agent's tools and permission rules to a Gemini CLI policy."""

import json
import re

from teamlog.domain.approvals import rules
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.observations import PermissionDialog
from teamlog.infra.providers.tool_names import Toolkit
from teamlog.infra.relay import SERVER_NAME

_PolicyRule = dict[str, object]

_SHELL_TOOL = "run_shell_command"
_COMMAND_DIALOG = re.compile(r"\? Shell .*\n(.+)\nAllow execution of \[Shell\]\?")
# Excludes every option that writes a file or runs a program. The quote ends the command's JSON.
_GIT_DIFF_PATTERN = r'git diff( (--(stat|cached|staged|name-only|name-status)?|[\w./][\w./~^-]*))*"'
# The highest matching priority decides. `allow` has the lowest, so the user's own policies win.
_DENY_PRIORITY = 999
_GIT_DIFF_PRIORITY = 998
_WITHHELD_PRIORITY = 997
_ALLOW_PRIORITY = 0


def suggest_rule(dialog: PermissionDialog) -> str | None:
    if dialog.tool in ("WriteFile", "Edit"):
        return rules.EDIT_RULE
    match = _COMMAND_DIALOG.fullmatch(dialog.detail)
    return rules.convert_command_to_rule(match[1]) if match else None


def format_policy(agent: AgentDefined, toolkit: Toolkit) -> str:
    """Return a TOML policy that allows teamlog's tools, and applies the limits of `agent`."""
    policy_rules = [
        _build_rule("*", "allow", _DENY_PRIORITY, mcpName=SERVER_NAME),
        *_list_tool_rules(agent, toolkit),
        *_list_permission_rules(agent, toolkit),
    ]
    lines = []
    for rule in policy_rules:
        lines.append("[[rule]]\n")
        for key, value in rule.items():
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}\n")
    return "".join(lines)


def _build_rule(tool_name: str, decision: str, priority: int, **conditions: str) -> _PolicyRule:
    return {"toolName": tool_name, "decision": decision, "priority": priority, **conditions}


def _list_tool_rules(agent: AgentDefined, toolkit: Toolkit) -> list[_PolicyRule]:
    if agent.tools is None:
        return []
    withheld_names = toolkit.list_withheld_names(agent.tools)
    policy_rules = [_build_rule(name, "deny", _WITHHELD_PRIORITY) for name in withheld_names]
    if "git_diff" in agent.tools and "execute_bash" not in agent.tools:
        decision = "allow" if agent.skip_permissions else "ask_user"
        policy_rules.append(
            _build_rule(_SHELL_TOOL, decision, _GIT_DIFF_PRIORITY, commandRegex=_GIT_DIFF_PATTERN)
        )
    return policy_rules


def _list_permission_rules(agent: AgentDefined, toolkit: Toolkit) -> list[_PolicyRule]:
    policy_rules = []
    for rule in rules.list_allowed_commands(agent):
        if rule.is_prefix:
            condition = {"commandPrefix": rule.command}
        else:
            condition = {"commandRegex": re.escape(rule.command) + '"'}
        policy_rules.append(_build_rule(_SHELL_TOOL, "allow", _ALLOW_PRIORITY, **condition))
    for command in rules.list_denied_commands(agent):
        policy_rules.append(_build_rule(_SHELL_TOOL, "deny", _DENY_PRIORITY, commandPrefix=command))
    for name in toolkit.list_allowed_names(["fs_write"]):
        if rules.is_edit_allowed(agent):  # these tools refuse a path outside the workspace
            policy_rules.append(_build_rule(name, "allow", _ALLOW_PRIORITY))
        elif rules.is_edit_denied(agent):
            policy_rules.append(_build_rule(name, "deny", _DENY_PRIORITY))
    return policy_rules
