"""Events of the route ledger, and of the leader's idle reminder."""

from typing import Any, Literal

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event

OutcomeStatus = Literal["done", "partial", "failed", "timeout", "silent", "dead", "canceled"]


class RouteEvent(Event):
    """Base class of the events of one route."""

    route_id: str


class RouteOpened(RouteEvent, wire_name="route.opened", appendable=True):
    """A route was opened: its owner must answer its receiver."""

    owner: str
    receiver: str
    parent: str | None
    kind: str
    request_id: str  # the id of its first message
    task_id: str | None
    summary: str
    asker: str
    deadline: str | None = None
    after: list[str] | None = None
    awaits: list[str] | None = None  # the routes in `after` that have no outcome yet
    held: dict[str, Any] | None = None  # the message, until it is released
    check: str | None = None  # a shell command that must pass; for the kind `run`, the work itself
    retries: int | None = None  # None: the default of its owner
    base: str | None = None  # the git revision that its worktree starts from

    def list_lookup_keys(self) -> tuple[str, ...]:
        route_key = f"{key_prefixes.ROUTE_OPENED}{self.route_id}"
        if self.held:
            return (route_key, f"{key_prefixes.HELD_REQUEST}{self.request_id}")
        return (route_key,)


class RouteReleased(RouteEvent, wire_name="route.released", appendable=True):
    """A held task was sent."""


class RouteReport(RouteEvent):
    """Base class of the events that a receipt reports. `body` is the final text, with markers."""

    owner: str
    status: str
    body: str


class RouteMarked(RouteReport, wire_name="route.marked", appendable=True):
    """A route's owner asked a question, or its CLI reported an error."""

    status: Literal["need", "error"]


class RouteAnswered(RouteReport, wire_name="route.answered", appendable=True):
    """A route has an outcome, or a revision of it."""

    status: OutcomeStatus
    revision: int
    moved_at: int
    late: bool = False
    envelope: dict[str, Any] | None = None

    @property
    def succeeded(self) -> bool:
        """Whether it is a success. Logs up to 0.3.0 store reported failures as `done`."""
        reported = self.envelope["status"] if self.envelope else "success"
        return self.status == "done" and reported not in ("failed", "blocked")

    def list_lookup_keys(self) -> tuple[str, ...]:
        return (f"{key_prefixes.ROUTE_ANSWERED}{self.route_id}:{self.revision}",)


class RouteHandedOver(RouteEvent, wire_name="route.handed", appendable=True):
    """A route's receipt is in an inbox."""


class RouteProgressed(RouteEvent, wire_name="route.progressed", appendable=True):
    """A turn's final text did not settle its route: children or background work are pending."""

    body: str


class RouteMoved(RouteEvent, wire_name="route.moved", appendable=True):
    """A route was transferred to another owner."""

    owner: str
    previous_owner: str


class RouteDropped(RouteEvent, wire_name="route.dropped", appendable=True):
    """A route was detached from its parent."""


class RouteNudged(RouteEvent, wire_name="route.nudged", appendable=True):
    """An idle owner was reminded."""

    reason: Literal["idle", "resume"]


class RouteStalled(RouteEvent, wire_name="route.stalled", appendable=True):
    """A route had no answer after two nudges, and was reported to the operator."""


class RouteMuted(RouteEvent, wire_name="route.muted", appendable=True):
    """`stuck-cancel` disabled a route's nudges."""


class ReceiptsCollected(Event, wire_name="operator.collected", appendable=True):
    """`collect` has read the operator's receipts up to the position `through`."""

    through: int


class IdleClassified(Event, wire_name="idle_takeover.classify", appendable=True):
    """An agent's screen is unknown, or its turn ended in an error."""

    agent_id: str
    provider: str
    state: Literal["unknown", "abnormal"]
    reason: str


class IdlePinged(Event, wire_name="idle_takeover.ping", appendable=True):
    """A reminder to the leader is due."""

    nodes: list[str]
    elapsed_seconds: float


class IdleReminded(Event, wire_name="idle_takeover.reminder", appendable=True):
    """The leader received the idle reminder."""

    reason: str


class IdlePushFailed(Event, wire_name="idle_takeover.push_failed", appendable=True):
    """The idle reminder could not be delivered."""

    error: str


class IdleAcknowledged(Event, wire_name="idle_takeover.acknowledged", appendable=True):
    """`acknowledge-idle` suppressed the idle reminder."""

    until: str
