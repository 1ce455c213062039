"""Permission rules: the items of `allow` and `deny` in a role file or TEAM.md.

A rule is `edit`, or a command of plain words with an optional final `*` for further arguments.
teamlog never matches a command against a rule. Each provider translates the rules, so that the
CLI's own shell parser decides.
"""

import re
from collections.abc import Iterable, Sequence

from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.records import Frozen

EDIT_RULE = "edit"
MAX_RULES = 200  # in one list; a CLI receives them on its command line

_MAX_RULE_CHARACTERS = 200
_WILDCARD_SUFFIX = " *"
# No character of these words is special to a shell, or to the rule syntax of any CLI.
_PLAIN_COMMAND = re.compile(r"[\w./][\w./+-]*( [\w./=:@%+-]+)*")


class CommandRule(Frozen):
    """A rule for a shell command."""

    command: str
    is_prefix: bool  # it also covers `command` with further arguments


def find_rule_error(rule: str) -> str | None:
    """Return why `rule` is invalid, or None if it is valid."""
    if len(rule) > _MAX_RULE_CHARACTERS:
        return f"a rule has at most {_MAX_RULE_CHARACTERS} characters"
    if _PLAIN_COMMAND.fullmatch(rule.removesuffix(_WILDCARD_SUFFIX)):
        return None
    return (
        f"{rule!r} is not `edit`, nor one command of plain words that may end in ` *`, such as "
        "`make test` or `git commit *`"
    )


def normalize_rule(text: str) -> str:
    """Return `text` with single spaces, and `edit` in lowercase."""
    rule = " ".join(text.split())
    return EDIT_RULE if rule.lower() == EDIT_RULE else rule


def convert_command_to_rule(command: str, is_prefix: bool = False) -> str | None:
    """Return the rule for `command`, or None unless it is one command of plain words."""
    rule = command + _WILDCARD_SUFFIX if is_prefix else command
    is_plain = _PLAIN_COMMAND.fullmatch(command) and not find_rule_error(rule)
    return rule if is_plain and rule != EDIT_RULE else None


def merge_rules(*rule_lists: Iterable[str] | None) -> list[str] | None:
    """Return each rule of `rule_lists` once, in order, or None if there is none."""
    return list(dict.fromkeys(rule for rules in rule_lists for rule in rules or ())) or None


def select_common_rules(rule_lists: Sequence[list[str] | None]) -> list[str] | None:
    """Return the rules that each of `rule_lists` has, in the order of the first."""
    first_rules = rule_lists[0] if rule_lists else None
    return merge_rules(
        rule for rule in first_rules or () if all(rule in (rules or ()) for rules in rule_lists)
    )


def parse_command_rule(rule: str) -> CommandRule:
    return CommandRule(
        command=rule.removesuffix(_WILDCARD_SUFFIX), is_prefix=rule.endswith(_WILDCARD_SUFFIX)
    )


def list_allowed_commands(definition: AgentDefined) -> list[CommandRule]:
    """Return the command rules of `allow`. No rule restores a shell that `tools` withholds."""
    if not _has_tool(definition, "execute_bash"):
        return []
    return [parse_command_rule(rule) for rule in definition.allow or () if rule != EDIT_RULE]


def list_denied_commands(definition: AgentDefined) -> list[str]:
    """Return the commands of `deny`. Each is denied with any further arguments, too."""
    return [parse_command_rule(rule).command for rule in definition.deny or () if rule != EDIT_RULE]


def is_edit_allowed(definition: AgentDefined) -> bool:
    is_available = _has_tool(definition, "fs_write") and not is_edit_denied(definition)
    return is_available and EDIT_RULE in (definition.allow or ())


def is_edit_denied(definition: AgentDefined) -> bool:
    return EDIT_RULE in (definition.deny or ())


def _has_tool(definition: AgentDefined, category: str) -> bool:
    return definition.tools is None or category in definition.tools
