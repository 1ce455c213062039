"""Events of a permission request, from the CLI's request to the operator's decision."""

from typing import Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event

ApprovalChoice = Literal["allow", "deny"]


class ApprovalEvent(Event):
    """Base class of the events of one permission request."""

    approval_id: str
    agent_id: str


class ApprovalRequested(ApprovalEvent, wire_name="approval.requested"):
    """An agent's CLI requested a permission. Secrets in `detail` are masked."""

    tool: str
    detail: str
    dialog: str | None = None  # the digest of the dialog; None if a hook awaits the decision
    rule: str | None = None  # the rule that `approve --always` would add

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.APPROVAL_REQUESTED}{self.approval_id}",)


class ApprovalDecided(ApprovalEvent, wire_name="approval.decided"):
    """The operator allowed a request, or denied it."""

    choice: ApprovalChoice
    by: str
    reason: str | None = None
    rule: str | None = None  # the rule that was added with it

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.APPROVAL_DECIDED}{self.approval_id}",)


class ApprovalKeyChosen(ApprovalEvent, wire_name="approval.key_chosen"):
    """The intent to press the key that applies the decision."""

    key: str


class ApprovalClosed(ApprovalEvent, wire_name="approval.closed"):
    """The CLI is no longer waiting for a decision."""

    outcome: Literal["applied", "answered_in_pane", "withdrawn"]

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.APPROVAL_CLOSED}{self.approval_id}",)
