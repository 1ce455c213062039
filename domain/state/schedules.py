"""State records of schedules."""

from typing import Any

from teamlog.domain.records import mutable


@mutable
class Schedule:
    """A task that is sent at set times."""

    id: str
    owner: str
    name: str | None
    summary: str
    trigger: dict[str, Any]
    agent_id: str | None
    quiet: bool
    added_position: int
    changed_position: int
    next_at: str | None
    paused: bool = False
    is_run_requested: bool = False  # a manual run is pending
    route_id: str | None = None  # of its latest run
    ran_at: str | None = None
    skip_reason: str | None = None  # set if its latest run was skipped
