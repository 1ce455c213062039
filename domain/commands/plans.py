"""Commands that run plans and review their nodes."""

from teamlog.domain.commands.base import Command


class RunPlan(Command, wire_name="plan-run"):
    """Start the plan that is in `file` or in `yaml`."""

    file: str | None = None
    yaml: str | None = None
    job: str | None = None
    dry_run: bool = False


class RetryPlan(Command, wire_name="plan-retry"):
    """Run again the nodes of a plan that are not done."""

    job: str


class AcceptNode(Command, wire_name="plan-accept"):
    """Accept a node that is under review, and record the digests of its files."""

    job: str
    node: str
    files: list[str] | None = None  # None: the artifacts in the node's answer


class RejectNode(Command, wire_name="plan-reject"):
    """Fail a node that is under review."""

    job: str
    node: str
    reason: str | None = None
