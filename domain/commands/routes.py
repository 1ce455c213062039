"""Commands that answer, await, cancel and list routes."""

from teamlog.domain.commands.base import Command


class ReportResult(Command, wire_name="report_result"):
    """Answer a route."""

    summary: str | None = None
    status: str | None = None
    changes: list[object] | None = None
    tests: list[object] | None = None
    risks: list[object] | None = None
    artifacts: list[object] | None = None
    next_actions: list[object] | None = None
    task_id: str | None = None
    envelope: dict[str, object] | None = None
    route: str | None = None


class WaitForAnswers(Command, wire_name="wait"):
    """Wait for the answers of `need` of the routes or agents in `on`."""

    on: str | list[str] | None = None
    need: int | None = None
    timeout_s: float = 900


class CollectAnswers(Command, wire_name="collect"):
    """Return the caller's unread answers."""


class CancelRoute(Command, wire_name="cancel"):
    """Cancel a route, or with `detach` stop waiting for its answer."""

    route: str
    detach: bool = False


class ListRoutes(Command, wire_name="routes"):
    """List the open routes, or with `all` the settled ones too."""

    all: bool = False
    limit: int = 100


class UpdateState(Command, wire_name="update_state"):
    """Set the note that is shown in the calling agent's status."""

    note: str


class ListStuck(Command, wire_name="stuck-list"):
    """List the alerts about stalled routes."""


class MuteStuck(Command, wire_name="stuck-cancel"):
    """Mute the alerts about an agent's stalled routes."""

    agent_id: str


class AcknowledgeIdle(Command, wire_name="acknowledge-idle"):
    """Suppress the leader's idle reminder temporarily."""
