"""Handlers for a hook's permission request and for the operator's decision on it."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from teamlog.domain.approvals import added_rules, requests, rules
from teamlog.domain.commands.approvals import AskPermission, DecideApproval
from teamlog.domain.events.approvals import ApprovalClosed, ApprovalDecided, ApprovalRequested
from teamlog.domain.events.base import Event
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.claude.rules import build_permission_update

if TYPE_CHECKING:
    from teamlog.projections.replies.approvals import (
        AskPermissionReply,
        DecideApprovalReply,
        PermissionDecision,
        RefusedDecisionReply,
    )

_DIALOG_TIMEOUT_S = 5
_APPLY_TIMEOUT_S = 5


@register_handler(AskPermission)
async def ask_permission(context: CommandContext, command: AskPermission) -> AskPermissionReply:
    """Return once there is a decision, or none is needed."""
    agent_id = await context.identify_caller()
    if agent_id not in context.team.inboxes:
        return {"ok": True}

    def is_blocked() -> bool:
        return context.team.get_agent(agent_id).status == "blocked"

    def decide_events() -> list[ApprovalRequested]:
        return [
            requests.create_request(
                context.team,
                agent_id,
                tool=command.tool,
                detail=command.detail,
                dialog_digest=None,
                rule=command.rule,
            )
        ]

    if not context.is_retry:
        # Wait for the CLI's dialog. If another hook answers the request, none appears. The
        # timeout starts now: the request may have waited for a coordinator for much longer.
        context.team_runtime.wake_agent(agent_id)
        disconnected = context.request.client_wait.disconnected
        await context.writer.wait_until(is_blocked, _DIALOG_TIMEOUT_S, disconnected)
        if disconnected.done() or not is_blocked():
            return {"ok": True}
    (requested,) = await context.execute(decide_events)
    assert isinstance(requested, ApprovalRequested)

    def is_closed() -> bool:
        return requested.approval_id not in context.team.approvals

    await context.writer.wait_until(
        is_closed, command.timeout_s, context.request.client_wait.disconnected
    )
    withdrawals = []
    if not is_closed():
        withdrawals.append(
            ApprovalClosed(
                approval_id=requested.approval_id, agent_id=agent_id, outcome="withdrawn"
            )
        )
    await context.writer.store_events(withdrawals)

    decided = requests.find_decision(context.history, requested.approval_id)
    if not decided:
        return {"ok": True}
    decision: PermissionDecision = {"behavior": decided.choice}
    if decided.choice == "deny":
        decision["message"] = requests.format_denial(decided.reason)
    if decided.rule:
        decision["updatedPermissions"] = [build_permission_update(decided.rule)]
    return {"ok": True, "decision": decision}


def _decide_request(context: CommandContext, command: DecideApproval, user: str) -> list[Event]:
    """Return the decision, followed by the rule that `command` adds, if any."""
    history = context.history
    decided = requests.decide_approval(history, command, user)
    if not (command.always or command.rule) or command.choice != "allow":
        return [decided]
    approval = context.team.approvals[decided.approval_id]
    if command.rule:
        rule: str | None = rules.normalize_rule(command.rule)
    else:
        rule = history.get_event(approval.requested_position, ApprovalRequested).rule
    rules_changed = added_rules.add_rule(context.team, approval, rule, added_by=user)
    assert rule
    definition = history.get_agent_definition(approval.agent_id)
    provider = PROVIDERS[definition.provider]
    if problem := provider.describe_inexpressible_rule(rule, definition, dict(os.environ)):
        raise added_rules.create_rule_error(approval, problem)
    return [replace(decided, rule=rule), rules_changed]


@register_handler(DecideApproval)
async def decide_approval(
    context: CommandContext, command: DecideApproval
) -> DecideApprovalReply | RefusedDecisionReply:
    """Store the operator's decision, and report whether the agent's CLI has applied it."""
    await context.authorize_operator("decide on a permission")
    user = context.request.caller_environment.get("USER") or OPERATOR
    decided, *_ = await context.execute(lambda: _decide_request(context, command, user))
    assert isinstance(decided, ApprovalDecided)
    approval_id = decided.approval_id
    agent_id = decided.agent_id
    has_left_dialog = False

    def check_dialog() -> bool:
        """A hook's decision closes the request at once, but the CLI may ignore it."""
        nonlocal has_left_dialog
        team = context.team
        if approval_id not in team.approvals:
            agent = team.get_agent(agent_id)
            has_question = agent.turn is not None and agent.turn.phase == "asking"
            if (
                agent.status != "blocked"
                or has_question
                or requests.list_agent_approvals(team, agent_id)
            ):
                has_left_dialog = True
        return has_left_dialog

    await context.writer.wait_until(check_dialog, _APPLY_TIMEOUT_S)
    if approval_id in context.team.approvals:
        summary = f"That is stored, but {agent_id}'s pane takes no key now. Is it scrolled back?"
        return _build_unapplied_reply(decided, summary)
    if not has_left_dialog:
        summary = f"The decision on {approval_id} is stored, but {agent_id} still shows its dialog."
        return _build_unapplied_reply(decided, summary)
    outcome_text = requests.describe_approval_outcome(context.history, approval_id)
    summary = f"{approval_id} of {agent_id} {outcome_text}."
    if requests.get_approval_status(context.history, approval_id) != decided.choice:
        return {
            "ok": False,
            "id": approval_id,
            "agent": agent_id,
            "status": "refused",
            "reason": "not_applied",
            "error": summary,
            "action": "teamlog approvals",
        }
    status = "allowed" if decided.choice == "allow" else "denied"
    reply: DecideApprovalReply = {
        "ok": True,
        "id": approval_id,
        "agent": agent_id,
        "status": status,
        "summary": summary,
    }
    if decided.rule:
        reply["rule"] = decided.rule
        reply["summary"] += f" The rule `{decided.rule}` is added for {agent_id}."
        if context.team.get_agent(agent_id).process.has_outdated_rules:
            reply["summary"] += " Its CLI is restarted with the rule when this turn has ended."
    return reply


def _build_unapplied_reply(decided: ApprovalDecided, summary: str) -> DecideApprovalReply:
    agent_id = decided.agent_id
    action = "Go to the leader's pane." if agent_id == LEADER else f"teamlog attach {agent_id}"
    return {
        "ok": False,
        "id": decided.approval_id,
        "agent": agent_id,
        "status": "decided",
        "summary": summary,
        "reason": "not_applied",
        "error": summary,
        "action": action,
    }
