"""The `schedule` commands."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING

import click

from teamlog.infra import client
from teamlog.tools.cli.commands.messages import read_text
from teamlog.tools.cli.context import Context, define_subcommand
from teamlog.tools.formatting.schedules import print_schedule, print_schedules

if TYPE_CHECKING:
    from teamlog.projections.replies.schedules import ScheduleListReply, ScheduleReply

_GATE_TIMEOUT_S = 130

_SCHEDULE_ARGUMENT = click.argument("schedule", metavar="ID|NAME")


@click.group("schedule")
def schedule_group() -> None:
    """Send a task at scheduled times."""


@define_subcommand(schedule_group, "add", print_schedule)
@click.argument("task_parts", nargs=-1, metavar="TASK...")
@click.option("--file", type=click.File("rb"), help="Read the task from a file, or - for stdin.")
@click.option("--cron", metavar="EXPR", help="A cron expression, such as '0 2 * * 1-5'.")
@click.option("--every", metavar="INTERVAL", help="The time between runs, such as 15m.")
@click.option("--at", metavar="WHEN", help="Run once, at 14:05, 2pm, +2h, or a date and time.")
@click.option("--tz", help="A time zone, such as Europe/Berlin. Default: the local time zone.")
@click.option("--name")
@click.option("--agent", help="The recipient. Default: a new ephemeral agent for each run.")
@click.option("--like", metavar="AGENT", help="Give the ephemeral agent this agent's role.")
@click.option(
    "--gate",
    metavar="COMMAND",
    help="Run only if COMMAND exits with status 0. Its output is added to the task.",
)
@click.option("--quiet", is_flag=True, help="Do not forward an answer of QUIET.")
def add_schedule(
    context: Context, task_parts: tuple[str, ...], file: IO[bytes] | None, **options: object
) -> ScheduleReply:
    """Add a schedule, and show its next runs."""
    if bool(file) == bool(task_parts):
        raise click.UsageError("Give the task's text, or --file.")
    task = read_text(file) if file else " ".join(task_parts)
    return context.send_command("schedule-add", task=task, **options)


@define_subcommand(schedule_group, "list", print_schedules)
def show_schedules(context: Context) -> ScheduleListReply:
    """List the schedules, with their next and last runs."""

    def read_from_log() -> ScheduleListReply:
        from teamlog.infra.queries import teams

        return teams.list_schedules(context.read_corrected_stream().team)

    return context.run_query("schedule-list", read_from_log)


@define_subcommand(schedule_group, "pause", print_schedule)
@_SCHEDULE_ARGUMENT
def pause_schedule(context: Context, schedule: str) -> ScheduleReply:
    """Pause a schedule, and cancel its queued run."""
    return context.send_command("schedule-pause", schedule=schedule)


@define_subcommand(schedule_group, "resume", print_schedule)
@_SCHEDULE_ARGUMENT
def resume_schedule(context: Context, schedule: str) -> ScheduleReply:
    """Resume a schedule from its next scheduled time."""
    return context.send_command("schedule-resume", schedule=schedule)


@define_subcommand(schedule_group, "remove", print_schedule)
@_SCHEDULE_ARGUMENT
def remove_schedule(context: Context, schedule: str) -> ScheduleReply:
    """Remove a schedule, and cancel its queued run."""
    return context.send_command("schedule-remove", schedule=schedule)


@define_subcommand(schedule_group, "run", print_schedule)
@_SCHEDULE_ARGUMENT
def run_schedule(context: Context, schedule: str) -> ScheduleReply:
    """Run a schedule once now, including its gate."""
    arguments = {"schedule": schedule}
    return client.send_command(
        context.workspace, context.team_id, "schedule-run", arguments, _GATE_TIMEOUT_S
    )
