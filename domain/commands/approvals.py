"""Commands that request and decide approvals."""

from typing import Literal

from teamlog.domain.commands.base import Command


class AskPermission(Command, wire_name="ask-permission"):
    """Request approval for a tool call, and wait for the decision. A hook sends it."""

    tool: str
    detail: str
    timeout_s: float
    rule: str | None = None  # the narrowest rule that covers the call


class DecideApproval(Command, wire_name="decide"):
    """Allow or deny a pending permission request."""

    approval_id: str
    choice: Literal["allow", "deny"]
    reason: str | None = None
    always: bool = False  # also add a rule for the agent: `rule`, or else the request's own
    rule: str | None = None
