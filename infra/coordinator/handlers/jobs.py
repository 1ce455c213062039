"""Handlers that open, show and close jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain import jobs
from teamlog.domain.commands.jobs import CloseJob, OpenJob, ShowJob
from teamlog.domain.events.base import Event
from teamlog.domain.events.jobs import JobEvent
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.queries import teams

if TYPE_CHECKING:
    from teamlog.projections.replies.jobs import JobListReply, JobReply


def build_job_reply(context: CommandContext, events: list[Event]) -> JobReply:
    """Return the status of the job of the last job event in `events`."""
    job_events = [event for event in events if isinstance(event, JobEvent)]
    return teams.get_job(context.history, job_events[-1].job_id)


@register_handler(OpenJob)
async def open_job(context: CommandContext, command: OpenJob) -> JobReply:
    caller = await context.authorize_member()
    events = await context.execute(lambda: [jobs.open_job(context.history, command, caller)])
    return build_job_reply(context, events)


@register_handler(ShowJob)
async def show_job(context: CommandContext, command: ShowJob) -> JobReply | JobListReply:
    """Return a job's status, after waiting up to `timeout_s` for a change."""
    job_id = (command.job or "").strip().lower()

    def has_changed() -> bool:
        job = context.team.work.jobs.get(job_id)
        return not job or job.changed_position > (command.changed_since or 0)

    await context.wait_until(has_changed, command.timeout_s)
    return teams.query_jobs(context.history, command.job, context.request.worker_id)


@register_handler(CloseJob)
async def close_job(context: CommandContext, command: CloseJob) -> JobReply:
    caller = await context.authorize_member()
    events = await context.execute(
        lambda: jobs.close_job(context.history, command.job, command.how, caller)
    )
    return build_job_reply(context, events)
