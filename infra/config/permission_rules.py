"""Reads `allow` and `deny` from a role file and TEAM.md."""

import os

from teamlog.domain.approvals import rules
from teamlog.domain.events.agents import AgentDefined
from teamlog.infra.config.yaml_fields import YamlMapping
from teamlog.infra.providers import PROVIDERS


def read_rules(role: YamlMapping, team_defaults: YamlMapping, field: str) -> list[str] | None:
    """Return the team's rules in `field`, followed by those of `role`."""
    return rules.merge_rules(_read_rule_list(team_defaults, field), _read_rule_list(role, field))


def _read_rule_list(mapping: YamlMapping, field: str) -> list[str]:
    value = mapping.get_text(field, default=[], expected_type=list[str] | str)
    texts = [value] if isinstance(value, str) else value
    rule_list = [rules.normalize_rule(text) for text in texts]
    if len(rule_list) > rules.MAX_RULES:
        raise mapping.create_error(field, f"it has more than {rules.MAX_RULES} rules")
    for rule in rule_list:
        if problem := rules.find_rule_error(rule):
            raise mapping.create_error(field, problem)
    return rule_list


def list_rule_warnings(definition: AgentDefined) -> list[str]:
    """Return a warning for each rule in `allow` that the agent's CLI cannot express."""
    provider = PROVIDERS[definition.provider]
    warnings = []
    for rule in definition.allow or ():
        if problem := provider.describe_inexpressible_rule(rule, definition, dict(os.environ)):
            warnings.append(f"`allow`: `{rule}` has no effect, and the CLI still asks: {problem}.")
    return warnings
