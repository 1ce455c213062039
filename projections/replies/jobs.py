"""Replies to the `job` and `plan` commands."""

from typing import NotRequired, final

from teamlog.domain.replies import Reply
from teamlog.projections.views.jobs import ExplainedJobView


@final
class JobReply(ExplainedJobView, Reply):
    # Absent from the reply to a dry run:
    result: NotRequired[str | None]
    version: NotRequired[int]


class JobListReply(Reply):
    status: str
    jobs: list[ExplainedJobView]
