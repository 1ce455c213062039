"""Decisions on permission requests. Only the operator decides one, and the first decision is final.

Claude Code shows its dialog while a hook waits, so for it the hook returns the decision. The other
CLIs show no dialog until their hooks have exited. For them the dialog itself is the request, and
one key press answers it. The key is pressed only while the screen still shows the exact text that
the operator decided on. Any other outcome leaves the CLI's own dialog open, and never allows.
"""

from collections.abc import Iterator
from hashlib import sha256

from teamlog.domain import limits, text
from teamlog.domain.approvals import rules
from teamlog.domain.commands.approvals import DecideApproval
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.approvals import (
    ApprovalClosed,
    ApprovalDecided,
    ApprovalKeyChosen,
    ApprovalRequested,
)
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages.reasons import explain_reason, get_unreachable_reason
from teamlog.domain.observations import PaneObservation, PermissionDialog
from teamlog.domain.routes import ledger
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.state.agents import COORDINATOR, LEADER, Agent
from teamlog.domain.state.approvals import Approval
from teamlog.domain.state.teams import Team

# How long a screen must be shown before it is acted on. A dialog drops keys while it is being
# drawn, and the input field can appear briefly between two dialogs.
MIN_STABLE_SCREEN_S = 0.3

_KEY_BY_CHOICE = {"allow": "1", "deny": "Escape"}  # neither depends on which option is selected
_KEY_EFFECT_TIMEOUT_S = 3
_MAX_TOOL_CHARACTERS = 80
_STATUS_DESCRIPTIONS = {
    "allow": "was allowed",
    "deny": "was denied",
    "answered_in_pane": "was answered in its pane",
    "withdrawn": "is no longer asked",
}


def create_request(
    team: Team,
    agent_id: str,
    tool: str,
    detail: str,
    dialog_digest: str | None,
    rule: str | None = None,
) -> ApprovalRequested:
    """Return a request with `tool` and `detail` truncated and escaped.

    `dialog_digest` identifies the dialog that a key press answers. It is None if a hook waits.
    """
    tool_name = " ".join(tool[:_MAX_TOOL_CHARACTERS].split())
    truncated_detail = text.truncate_text(detail, limits.MAX_APPROVAL_DETAIL_CHARACTERS)
    return ApprovalRequested(
        approval_id=f"a{team.version + 1}",
        agent_id=agent_id,
        tool=_escape_unprintable_characters(tool_name),
        detail=_escape_unprintable_characters(truncated_detail),
        dialog=dialog_digest,
        rule=rule if rule and agent_id != LEADER and not rules.find_rule_error(rule) else None,
    )


def _escape_unprintable_characters(value: str) -> str:
    """Escape each character that is invisible, or that reorders the visible ones."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in value
    )


def list_agent_approvals(team: Team, agent_id: str) -> list[Approval]:
    """Return the open requests of `agent_id`."""
    return [approval for approval in team.approvals.values() if approval.agent_id == agent_id]


def decide_approval(
    history: TeamHistory, command: DecideApproval, decided_by: str
) -> ApprovalDecided:
    """Return the decision of `command` on a pending request.

    Raise `ValidationError` if the request does not exist, and `StateError` if it is no longer
    pending or its agent is unreachable.
    """
    team = history.team
    approval_id = command.approval_id.strip().lower()
    approval = team.approvals.get(approval_id)
    if approval and not approval.choice:
        # If the agent is unreachable, its dialog may have closed.
        if unreachable_reason := get_unreachable_reason(team, team.get_agent(approval.agent_id)):
            cause, action = explain_reason(team, unreachable_reason, approval.agent_id)
            raise StateError(
                reason=unreachable_reason, message=f"{cause}. Nothing was done.", action=action
            )
        reason = command.reason
        if reason:
            reason = text.truncate_text(reason, limits.MAX_NOTE_CHARACTERS)
        return ApprovalDecided(
            approval_id=approval_id,
            agent_id=approval.agent_id,
            choice=command.choice,
            by=decided_by,
            reason=reason,
        )

    if not history.find_approval_position(approval_id):
        raise ValidationError(
            reason="unknown_approval",
            message=f"There is no request {approval_id[:64]!r}.",
            action="teamlog approvals",
        )
    outcome = describe_approval_outcome(history, approval_id)
    raise StateError(
        reason="already_decided",
        message=f"{approval_id} {outcome} already. Nothing was done.",
        action="teamlog approvals",
        standing=get_approval_status(history, approval_id),
    )


def find_decision(history: TeamHistory, approval_id: str) -> ApprovalDecided | None:
    return history.find_approval_decision(approval_id)


def get_approval_status(history: TeamHistory, approval_id: str) -> str:
    """Return `pending`, `allow`, `deny`, `answered_in_pane` or `withdrawn`."""
    closure = history.find_approval_closure(approval_id)
    if closure and closure.outcome != "applied":
        return closure.outcome
    if decided_event := find_decision(history, approval_id):
        return decided_event.choice
    return "pending" if approval_id in history.team.approvals else "withdrawn"


def describe_approval_outcome(history: TeamHistory, approval_id: str) -> str:
    """Return a phrase such as "was allowed" for a request that is no longer pending."""
    return _STATUS_DESCRIPTIONS[get_approval_status(history, approval_id)]


def withdraw_approvals(team: Team, agent_id: str) -> list[ApprovalClosed]:
    return [
        ApprovalClosed(approval_id=approval.id, agent_id=agent_id, outcome="withdrawn")
        for approval in list_agent_approvals(team, agent_id)
    ]


def reconcile_approvals(
    history: TeamHistory, agent: Agent, observation: PaneObservation
) -> Iterator[Event]:
    """Open and close the requests of `agent` to match its screen, and apply decisions by key."""
    team = history.team
    dialog = observation.screen.permission_dialog
    dialog_digest = _compute_dialog_digest(dialog) if dialog else None
    is_stable = observation.screen_age_s >= MIN_STABLE_SCREEN_S
    is_at_input_field = observation.screen.kind == "box" and is_stable

    for approval in list_agent_approvals(team, agent.id):
        shows_other_dialog = (
            dialog_digest and approval.dialog_digest and dialog_digest != approval.dialog_digest
        )
        if is_at_input_field or shows_other_dialog:
            yield ApprovalClosed(
                approval_id=approval.id,
                agent_id=agent.id,
                outcome="applied" if approval.is_key_chosen else "answered_in_pane",
            )
            yield from _nudge_after_denial(history, agent, approval)
        elif approval.is_key_chosen and observation.waited_s >= _KEY_EFFECT_TIMEOUT_S:
            # The key was lost, or the CLI repeated the request. Either needs a new decision.
            yield ApprovalClosed(approval_id=approval.id, agent_id=agent.id, outcome="withdrawn")
        elif (
            approval.choice
            and dialog_digest
            and not approval.is_key_chosen
            and not observation.input_block_reason
        ):
            yield ApprovalKeyChosen(
                approval_id=approval.id, agent_id=agent.id, key=_KEY_BY_CHOICE[approval.choice]
            )

    if (
        dialog
        and is_stable
        and agent.status == "blocked"
        and not list_agent_approvals(team, agent.id)
    ):
        yield create_request(
            team,
            agent_id=agent.id,
            tool=dialog.tool,
            detail=dialog.detail,
            dialog_digest=dialog_digest,
            rule=dialog.rule,
        )


def _compute_dialog_digest(dialog: PermissionDialog) -> str:
    """Hash the text of `dialog` without its whitespace, which line wrapping adds and removes."""
    return sha256("".join(dialog.text.split()).encode()).hexdigest()


def deny_for_interrupt(team: Team, agent: Agent) -> list[ApprovalDecided]:
    """Deny the pending requests of a canceled turn, whose dialog would block the interrupt."""
    turn = agent.turn
    if not turn or not turn.interrupt or agent is team.leader:
        return []
    route = team.ledger.routes.get(turn.served_route_id or "")
    if not turn.served_route_id or (route and not route.outcome):
        return []  # the interrupt is for an urgent message, which must not decide a request
    return [
        ApprovalDecided(
            approval_id=approval.id,
            agent_id=agent.id,
            choice="deny",
            by=COORDINATOR,
            reason=f"{turn.served_route_id} was canceled. End your turn.",
        )
        for approval in list_agent_approvals(team, agent.id)
        if not approval.choice
    ]


def format_denial(reason: str | None) -> str:
    """Return the text that tells an agent that its request was denied."""
    if reason:
        return f"The person denied this. {reason}"
    return "The person denied this."


def _nudge_after_denial(history: TeamHistory, agent: Agent, approval: Approval) -> Iterator[Event]:
    """Prompt `agent` to continue its route, because the deny key also ends the turn."""
    route = history.find_route(approval.served_route_id)
    decided_event = find_decision(history, approval.id)
    if not approval.is_key_chosen or not decided_event or decided_event.choice != "deny":
        return
    if (
        route
        and route.status == "open"
        and route in ledger.iter_assigned_routes(history.team, agent.id)
    ):
        content = (
            f"You asked for a permission ({approval.tool}). {format_denial(decided_event.reason)} "
            f"Go on with {route.id} without it, or end with NEED:."
        )
        nudge = MessageAccepted(
            message_id=derive_message_id(f"denied {approval.id}"),
            recipient=agent.id,
            sender=COORDINATOR,
            content=content,
            kind="nudge",
        )
        yield create_next_leg(route, nudge)
