"""The `job` commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.cli.context import Context, define_subcommand
from teamlog.tools.cli.token_counts import TOKEN_COUNT
from teamlog.tools.formatting.jobs import print_jobs

if TYPE_CHECKING:
    from teamlog.projections.replies.jobs import JobListReply, JobReply


@click.group("job")
def job_group() -> None:
    """Track a group of related tasks. Add tasks with `send --job`."""


def query_job(context: Context, job_id: str | None) -> JobReply | JobListReply:
    """Return the job or plan `job_id`, or all open ones if it is None."""

    def read_from_log() -> JobReply | JobListReply:
        from teamlog.infra.queries import teams

        return teams.query_jobs(context.read_corrected_stream(), job_id)

    return context.run_query("job-show", read_from_log, job=job_id)


@define_subcommand(job_group, "open", print_jobs)
@click.argument("title_parts", nargs=-1, required=True, metavar="TITLE...")
@click.option(
    "--acceptance",
    type=click.Choice(["none", "result", "artifact"]),
    default="none",
    help="The markers that an answer must contain.",
)
@click.option(
    "--expected", type=click.IntRange(0, 10**6), default=0, help="The expected number of members."
)
@click.option(
    "--budget", type=click.IntRange(1, 10**6), help="The maximum number of tasks and follow-ups."
)
@click.option("--token-budget", type=TOKEN_COUNT, help="Start no turn after this many tokens.")
def open_job(context: Context, title_parts: tuple[str, ...], **options: object) -> JobReply:
    """Open a job."""
    return context.send_command("job-open", title=" ".join(title_parts), **options)


@define_subcommand(job_group, "show", print_jobs)
@click.argument("job", required=False)
def show_job(context: Context, job: str | None) -> JobReply | JobListReply:
    """Show a job's members and task counts. Default: all open jobs."""
    return query_job(context, job)


@define_subcommand(job_group, "close", print_jobs)
@click.argument("job")
@click.option("--cancel", is_flag=True, help="Also cancel the tasks that are in progress.")
def close_job(context: Context, job: str, cancel: bool) -> JobReply:
    """Close a job and its nested jobs, and cancel their unsent tasks."""
    return context.send_command("job-close", job=job, how="cancel" if cancel else "accept")
