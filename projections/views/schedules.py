"""The view of a schedule."""

from typing import TypedDict

from teamlog.domain.json_types import JsonObject
from teamlog.domain.state.schedules import Schedule


class ScheduleView(TypedDict):
    id: str
    name: str | None
    owner: str
    summary: str
    trigger: JsonObject  # as stored in `ScheduleAdded`
    agent: str | None
    quiet: bool
    route_id: str | None
    ran_at: str | None
    skipped: str | None
    status: str
    next_at: str | None


def build_schedule_view(schedule: Schedule) -> ScheduleView:
    if schedule.paused:
        status = "paused"
    elif schedule.next_at:
        status = "active"
    else:
        status = "finished"
    return {
        "id": schedule.id,
        "name": schedule.name,
        "owner": schedule.owner,
        "summary": schedule.summary,
        "trigger": schedule.trigger,
        "agent": schedule.agent_id,
        "quiet": schedule.quiet,
        "route_id": schedule.route_id,
        "ran_at": schedule.ran_at,
        "skipped": schedule.skip_reason,
        "status": status,
        "next_at": None if schedule.paused else schedule.next_at,
    }
