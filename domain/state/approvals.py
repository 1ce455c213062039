"""State records of approvals."""

from teamlog.domain.records import mutable


@mutable
class Approval:
    """An open permission request."""

    id: str
    agent_id: str
    tool: str
    dialog_digest: str | None  # the digest of the dialog; None if a hook awaits the decision
    served_route_id: str | None
    requested_position: int  # of its `ApprovalRequested`, which contains its detail
    created_at: str
    choice: str | None = None  # the decision, until a key has applied it to the dialog
    is_key_chosen: bool = False
