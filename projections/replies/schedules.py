"""Replies to the `schedule` commands."""

from typing import Literal, NotRequired, final

from teamlog.domain.replies import Reply
from teamlog.projections.views.schedules import ScheduleView


class ExistingScheduleReply(ScheduleView, Reply):
    next_runs: list[str]
    running: bool  # whether the team is
    started: NotRequired[bool]  # only in the reply to `schedule run`


@final
class RemovedScheduleReply(Reply):
    id: str
    status: Literal["removed"]  # with `str`, mypy would reduce `ScheduleReply` to this class


ScheduleReply = ExistingScheduleReply | RemovedScheduleReply


class ScheduleListReply(Reply):
    schedules: list[ScheduleView]
