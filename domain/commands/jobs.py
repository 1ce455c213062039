"""Commands that open, show and close jobs."""

from typing import Literal

from teamlog.domain.commands.base import Command


class OpenJob(Command, wire_name="job-open"):
    """Open a job, which groups routes."""

    title: str
    acceptance: Literal["none", "result", "artifact"] = "none"
    expected: int = 0
    budget: int | None = None
    token_budget: int | None = None


class ShowJob(Command, wire_name="job-show"):
    """Return the status of a job."""

    job: str | None = None  # None: all open jobs
    changed_since: int | None = None  # wait for a change after this version
    timeout_s: float = 0


class CloseJob(Command, wire_name="job-close"):
    """Accept or cancel a job."""

    job: str
    how: Literal["accept", "cancel"] = "accept"
