"""State records of routes."""

from dataclasses import field
from typing import Literal

from teamlog.domain.records import mutable
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.messages import MessageStatus

RouteStatus = Literal["held", "open", "need", "error", "answered", "handed"]
COORDINATOR_ROUTE_KINDS = ("plan", "merge", "run")  # the coordinator owns these routes


@mutable
class Outcome:
    """One revision of a route's result."""

    status: str
    revision: int
    position: int  # of its `RouteAnswered`, which contains its body
    settled_at: str
    late: bool


@mutable
class RouteProgress:
    """The owner's turns on a route that have not answered it, and the prompts that followed."""

    final_text_position: int | None = None  # of the latest turn end that had final text
    empty_turn_count: int = 0  # turns that ended with no final text
    nudge_count: int = 0
    last_prompt_id: str | None = None  # the last message that served the route, other than a nudge
    retry_count: int = 0  # since the last turn that ended without an error
    reminder_count: int = 0  # since one of the route's background tasks last ended
    reminder_due_at: str | None = None


@mutable
class RouteWork:
    """The worktree and the check of a route. See `domain.changes`."""

    is_worktree_updated: bool = False
    start_commit: str | None = None
    submission_position: int | None = None  # of the `AnswerSubmitted` that is being verified
    was_commit_requested: bool = False
    check_count: int = 0
    check_position: int | None = None  # of the latest `CheckFinished`
    changes_position: int | None = None  # of its `ChangesRecorded`


@mutable
class Route:
    """A request that `owner` must answer to `receiver`."""

    id: str
    owner: str
    receiver: str
    parent: str | None  # the receiver's own route, on behalf of which this one was opened
    kind: str
    request_id: str
    task_id: str | None
    summary: str
    asker: str
    deadline: str | None
    pending_prerequisite_ids: list[str]  # the prerequisite routes that have no outcome yet
    created_at: str
    opened_position: int
    changed_position: int
    status: RouteStatus
    moved_position: int = 0
    leg_count: int = 1
    child_sequence: int = 0
    delivered_count: int = 0  # its messages that the current owner has received
    pending_message_ids: list[str] = field(default_factory=list)  # not yet received by the owner
    receipt_ids: list[str] = field(default_factory=list)
    unread_receipt_ids: list[str] = field(default_factory=list)  # its undelivered receipts
    outcome: Outcome | None = None
    first_outcome: Outcome | None = None
    progress: RouteProgress = field(default_factory=RouteProgress)
    alert: Literal["stalled", "muted"] | None = None
    job_id: str | None = None
    node_id: str | None = None  # of that job's plan
    was_answer_rejected: bool = False
    schedule_id: str | None = None
    quiet: bool = False  # an answer of QUIET has no receipt
    is_internal: bool = False  # it is a step of a plan or a merge, whose result covers it
    check: str | None = None
    work: RouteWork = field(default_factory=RouteWork)

    @property
    def chat(self) -> str | None:
        """The chat address from which the operator made the request, if any."""
        return self.asker if ":" in self.asker else None

    @property
    def awaits_operator(self) -> bool:
        """Whether the route waits for an answer from the operator."""
        if self.owner == OPERATOR:
            return self.status == "open"
        return (
            self.receiver == OPERATOR
            and self.status in ("need", "error")
            and bool(self.receipt_ids)
        )


@mutable
class Ledger:
    """The live routes, with indexes that make each operation independent of their number."""

    routes: dict[str, Route] = field(default_factory=dict)
    root_sequence: int = 0
    # The inner dicts of the next three indexes are ordered sets of route ids.
    assigned: dict[str, dict[str, None]] = field(default_factory=dict)  # unsettled routes, by owner
    children: dict[str, dict[str, None]] = field(default_factory=dict)
    dependents: dict[str, dict[str, None]] = field(default_factory=dict)  # held, by prerequisite
    latest_route_ids: dict[str, dict[str, str]] = field(default_factory=dict)  # [receiver][owner]
    # The routes whose request was never delivered, with the final status of that message.
    undelivered_requests: dict[str, MessageStatus] = field(default_factory=dict)
    # The owner of each route whose answer is submitted, or that runs a command, by route id.
    unverified: dict[str, str] = field(default_factory=dict)
    outcome_counts: dict[str, int] = field(default_factory=dict)  # by first outcome status
    latest_answers: list[dict[str, str]] = field(default_factory=list)
    collected_position: int = 0
    idle_reminder_armed: bool = False  # the leader's idle reminder is enabled
    idle_reminder_sent: bool = False  # the reminder was sent in the current idle period
    idle_reminder_suppressed_until: str = ""
