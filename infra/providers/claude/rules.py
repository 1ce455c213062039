"""Translates permission rules for Claude Code."""

from teamlog.domain.approvals import rules
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.json_types import JsonObject

# In an option or a session rule, `/` is the directory in which Claude Code was started.
_WORKING_DIRECTORY_PATTERN = "/**"


def build_rule_options(agent: AgentDefined) -> list[str]:
    """Return the options for the rules of `agent`. Claude Code adds them to the user's own."""
    allowed = []
    for rule in rules.list_allowed_commands(agent):
        allowed.append(f"Bash({rule.command} *)" if rule.is_prefix else f"Bash({rule.command})")
    if rules.is_edit_allowed(agent):
        allowed.append(f"Edit({_WORKING_DIRECTORY_PATTERN})")
    denied = [f"Bash({command} *)" for command in rules.list_denied_commands(agent)]
    if rules.is_edit_denied(agent):
        denied += ["Edit", "Write", "NotebookEdit"]
    options = [f"--allowedTools={rule}" for rule in allowed]
    return options + [f"--disallowedTools={rule}" for rule in denied]


def build_permission_update(rule: str) -> JsonObject:
    """Return the item of a hook's `updatedPermissions` that adds `rule` to the session."""
    if rule == rules.EDIT_RULE:
        claude_rule = {"toolName": "Edit", "ruleContent": _WORKING_DIRECTORY_PATTERN}
    else:
        claude_rule = {"toolName": "Bash", "ruleContent": rule}
    return {
        "type": "addRules",
        "rules": [claude_rule],
        "behavior": "allow",
        "destination": "session",
    }
