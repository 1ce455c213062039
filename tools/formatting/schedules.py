"""Formats schedules."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.terminal import print_note, print_table

if TYPE_CHECKING:
    from teamlog.domain.json_types import JsonObject
    from teamlog.projections.replies.schedules import ScheduleListReply, ScheduleReply
    from teamlog.projections.views.schedules import ScheduleView


def format_schedule_row(schedule: ScheduleView) -> tuple[str, ...]:
    """Return (id, title, status, trigger, next run, last run)."""
    next_run = ""
    if schedule["next_at"]:
        next_run = f"next {_format_run_time(schedule['next_at'], schedule['trigger'])}"
    last_run = ""
    if schedule["skipped"]:
        last_run = f"skipped: {schedule['skipped']}"
    elif schedule["route_id"]:
        last_run = f"last {schedule['route_id']}"
    title = schedule["name"] or schedule["summary"]
    trigger = _format_trigger(schedule["trigger"])
    return schedule["id"], title, schedule["status"], trigger, next_run, last_run


def _format_trigger(trigger: JsonObject) -> str:
    if "cron" in trigger:
        return f"{trigger['cron']} ({trigger['tz']})"
    if "every_s" in trigger:
        return f"every {trigger['every_s']:g} s"
    return "once"


def _format_run_time(timestamp: str, trigger: JsonObject) -> str:
    """Return `timestamp` in the time zone of `trigger`."""
    from datetime import datetime
    from zoneinfo import ZoneInfo

    run_time = datetime.fromisoformat(timestamp).astimezone(ZoneInfo(trigger["tz"]))
    return f"{run_time:%a %Y-%m-%d %H:%M:%S %Z}"


def print_schedules(reply: ScheduleListReply) -> None:
    print_table([format_schedule_row(schedule) for schedule in reply["schedules"]], status_column=2)
    if not reply["schedules"]:
        click.echo("There are no schedules.")


def print_schedule(reply: ScheduleReply) -> None:
    """Print the reply to a command that adds, changes or runs one schedule."""
    heading = f"{reply['id']} is {reply['status']}."
    if "trigger" not in reply:  # it was removed
        click.echo(heading)
        return
    if reply.get("started"):
        route_id = reply["route_id"]
        click.echo(f"It runs as {route_id}. For the answer: teamlog wait {route_id}")
        return
    if reply["next_runs"]:
        heading += " Its next runs:"
    click.echo(heading)
    if reply["status"] == "finished" and reply["skipped"]:
        print_note(f"Its run was skipped: {reply['skipped']}")
    for timestamp in reply["next_runs"]:
        click.echo(f"  {_format_run_time(timestamp, reply['trigger'])}")
    if not reply["running"]:
        print_note("The team is stopped, so nothing runs.")
