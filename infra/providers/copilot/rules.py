"""Translates permission rules for Copilot.

It compares an allowed command with the stem of each command: the program, and for some programs
the subcommand. Even without `:*`, a stem allows any arguments. A denied command may be any prefix.
"""

from teamlog.domain.approvals import rules
from teamlog.domain.events.agents import AgentDefined

_STEM_WORD_COUNTS = {"git": 2, "npm": 2, "gh": 3}


def describe_inexpressible_rule(rule: str) -> str | None:
    if rule == rules.EDIT_RULE or _is_stem(rules.parse_command_rule(rule)):
        return None
    return "Copilot allows only a program, or a subcommand of git, gh or npm, followed by ` *`"


def _is_stem(rule: rules.CommandRule) -> bool:
    words = rule.command.split()
    return rule.is_prefix and len(words) <= _STEM_WORD_COUNTS.get(words[0], 1)


def build_rule_options(agent: AgentDefined) -> list[str]:
    options = []
    for rule in filter(_is_stem, rules.list_allowed_commands(agent)):
        options.append(f"--allow-tool=shell({rule.command}:*)")
    for command in rules.list_denied_commands(agent):
        options.append(f"--deny-tool=shell({command}:*)")
    if rules.is_edit_allowed(agent):
        # A write outside the working directory still asks, except in the temporary directory.
        options += ["--allow-tool=write", "--disallow-temp-dir"]
    if rules.is_edit_denied(agent):
        options.append("--deny-tool=write")
    return options
