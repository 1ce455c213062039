"""The rules that `approve --always` adds to an agent's `allow`, until the agent is reset."""

from dataclasses import replace

from teamlog.domain.approvals import rules
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.agents import AgentDefined, AgentRulesChanged
from teamlog.domain.events.base import Event
from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.state.approvals import Approval
from teamlog.domain.state.teams import Team


def add_rule(team: Team, approval: Approval, rule: str | None, added_by: str) -> AgentRulesChanged:
    """Return the event that adds `rule` for the agent of `approval`, or raise `ValidationError`."""
    agent = team.get_agent(approval.agent_id)
    if agent.id == LEADER:
        raise ValidationError(
            reason="no_rule",
            message="The leader has no rules: it runs under your own CLI settings.",
            action="Choose the option that does not ask again, in the leader's pane.",
        )
    if not rule:
        raise ValidationError(
            reason="no_rule",
            message=f"{approval.id} has no rule of its own. Nothing was done.",
            action=f"Name the rule, as in: teamlog approve {approval.id} --rule 'git commit *'",
        )
    added_rules = rules.merge_rules(agent.added_rules, [rule]) or []
    problem = rules.find_rule_error(rule)
    if len(added_rules) > rules.MAX_RULES:
        problem = f"{agent.id} has {rules.MAX_RULES} added rules already"
    if problem:
        raise create_rule_error(approval, problem)
    return AgentRulesChanged(
        agent_id=agent.id,
        rules=added_rules,
        by=added_by,
        needs_restart=approval.dialog_digest is not None,  # a hook passes the rule to the CLI
    )


def create_rule_error(approval: Approval, problem: str) -> ValidationError:
    return ValidationError(
        reason="bad_rule",
        message=f"The rule cannot be added: {problem}. Nothing was done.",
        action=f"Name another with --rule, or allow it once: teamlog approve {approval.id}",
    )


def clear_rules(agent: Agent, cleared_by: str) -> list[Event]:
    if not agent.added_rules:
        return []
    return [AgentRulesChanged(agent_id=agent.id, rules=[], by=cleared_by)]


def apply_added_rules(team: Team, definition: AgentDefined) -> AgentDefined:
    """Return `definition` with its agent's added rules in `allow`, for a launch."""
    agent = team.agents.get(definition.agent_id)
    if not agent or not agent.added_rules:
        return definition
    return replace(definition, allow=rules.merge_rules(definition.allow, agent.added_rules))
