"""Formats events, timelines, replays and the results of log maintenance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from teamlog.tools.formatting.jobs import print_job_views
from teamlog.tools.formatting.merges import format_commit_origin
from teamlog.tools.formatting.routes import print_route_views
from teamlog.tools.formatting.schedules import print_schedules
from teamlog.tools.formatting.teams import print_team_view
from teamlog.tools.formatting.terminal import (
    colorize_status,
    escape_control_characters,
    format_local_time,
    print_note,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.diagnostics import (
        DiagnosisReply,
        ExplanationReply,
        ReplayReply,
        StateChange,
        StateDiffReply,
        StateVersion,
    )
    from teamlog.projections.replies.log import (
        AppendReply,
        ImportReply,
        RebuildReply,
        SalvageReply,
        VerifyReply,
    )
    from teamlog.projections.views.log import EventView

# Only --json shows the envelope, internal fields, and fields that have their default value.
_ENVELOPE_KEYS = {"position", "event", "ts", "actor", "cause", "command_id", "hash", "elapsed_s"}
_HIDDEN_KEYS = {
    *_ENVELOPE_KEYS,
    "imported_from",
    "team_owner",
    "leader_receiver",
    "seat",
    "held",
    "asker",
    "transcript_offset",
    "told_at",
    "moved_at",
    "defined_at",
    "observed_at",
    "entries",
    "commits",
}
_DEFAULT_FIELD_VALUES = {
    ("priority", "normal"),
    ("leg", 0),
    ("leg", 1),
    ("host", ""),
    ("joining", False),
    ("riding", False),
    ("joined", False),
    ("late", False),
    ("server_lost", False),
}
_MAX_VALUE_CHARACTERS = 72
_ELAPSED_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_MILLISECOND_S = 0.001
_PROJECTION_DESCRIPTIONS = {
    "match": "The projections match a fresh fold.",
    "none": "No projections are stored.",
    "unusable": "The projections are damaged or out of date, and are not used: teamlog rebuild",
}


def format_event_line(event: EventView, use_color: bool = True) -> str:
    """Return the position, time, name and fields of `event` on one line."""
    local_time = format_local_time(event["ts"])
    return f"{event['position']:>5} {local_time} {_format_name_and_fields(event, use_color)}"


def _format_name_and_fields(event: EventView, use_color: bool = True) -> str:
    name = escape_control_characters(event["event"]).ljust(22)
    if use_color:
        name = click.style(name, fg="cyan")
    return f"{name} {format_event_fields(event, use_color)}".rstrip()


def format_event_fields(event: Mapping[str, Any], use_color: bool) -> str:
    """Return the visible fields of `event` as `key=value` pairs."""
    is_custom = event["event"].startswith("x.")
    hidden_keys = _ENVELOPE_KEYS if is_custom else _HIDDEN_KEYS
    dim = "\x1b[2m" if use_color else ""
    reset = "\x1b[0m" if use_color else ""
    pairs = []
    for key, value in event.items():
        is_own_cause = key == "cause" and isinstance(value, str)  # not the envelope's position
        if (key in hidden_keys and not is_own_cause) or value is None:
            continue
        if is_custom or not _is_default_value(key, value):
            pairs.append(f"{dim}{_format_value(key)}={reset}{_format_value(value)}")
    return " ".join(pairs)


def _is_default_value(key: str, value: object) -> bool:
    return isinstance(value, str | int) and (key, value) in _DEFAULT_FIELD_VALUES


def _format_value(value: object) -> str:
    """Return `value` on one line, truncated, and quoted if it is a string that contains spaces."""
    full_text = str(value)
    if full_text.isidentifier() and full_text.isascii() and len(full_text) <= _MAX_VALUE_CHARACTERS:
        return full_text
    text = " ".join(escape_control_characters(full_text[:_MAX_VALUE_CHARACTERS]).split())
    if len(full_text) > _MAX_VALUE_CHARACTERS:
        text += "…"
    if " " in text and isinstance(value, str):
        return f'"{text}"'
    return text


def _format_elapsed(elapsed_s: float) -> str:
    for unit_s, suffix in _ELAPSED_UNITS:
        if abs(elapsed_s) >= unit_s:
            return f"{elapsed_s / unit_s:+.1f} {suffix}"
    return f"{elapsed_s / _MILLISECOND_S:+.1f} ms"


def print_timeline(reply: ExplanationReply) -> None:
    click.echo("\n".join(format_timeline(reply)))


def format_timeline(reply: ExplanationReply, elapsed_width: int = 23) -> Iterator[str]:
    """Yield the lines of a reply to `why`: a heading, the events, and the present state."""
    title = f"{reply['kind'].capitalize()} {escape_control_characters(reply['id'])}"
    heading = f"{click.style(title, bold=True)}: {colorize_status(reply['status'])}"
    if explanation := reply.get("evidence") or reply.get("reason"):
        heading += f" ({explanation})"
    yield heading
    if "origin" in reply:
        yield from format_commit_origin(reply["origin"])
    if reply["more"]:
        yield "        … (teamlog events has the earlier steps)"
    for step in reply["steps"]:
        if step["elapsed_s"] is None:
            time_column = format_local_time(step["ts"])
        else:
            time_column = _format_elapsed(step["elapsed_s"]).rjust(elapsed_width)
        yield f"{step['position']:>7} {time_column} {_format_name_and_fields(step)}"
    if reply["detail"]:
        yield f"{click.style('now:', bold=True)}  {escape_control_characters(reply['detail'])}"
    if reply["action"]:
        yield f"{click.style('next:', bold=True)} {escape_control_characters(reply['action'])}"


def print_diagnosis(reply: DiagnosisReply) -> None:
    for note in reply["notes"]:
        print_note(note)
    for timeline in reply["stuck"]:
        print_timeline(timeline)
        click.echo()
    stuck_count = len(reply["stuck"])
    if not stuck_count:
        click.echo("Nothing is stuck.")
    elif reply["more"]:
        click.echo(f"{stuck_count} and more stuck.")
    else:
        click.echo(f"{stuck_count} stuck.")


def print_replay(reply: ReplayReply | StateDiffReply) -> None:
    """Print the team's state at one position, or the changes between two positions."""
    if "changes" in reply:
        _print_changes(reply)
        return
    click.echo(f"As of {_format_position(reply)}")
    without_counts: ReplayReply = {**reply, "open_routes": 0, "open_jobs": 0, "schedule_count": 0}
    print_team_view(without_counts)
    if reply["jobs"]:
        print_job_views(reply["jobs"])
    if reply["schedules"]:
        click.secho("Schedules", bold=True)
        print_schedules(reply)
    if reply["routes"]:
        click.secho("Routes", bold=True)
        print_route_views(reply["routes"], now=reply["ts"])


def _format_position(log_point: StateVersion) -> str:
    text = f"position {log_point['version']:,}"
    if log_point["ts"]:
        text += f" ({format_local_time(log_point['ts'])})"
    return text


def _print_changes(reply: StateDiffReply) -> None:
    heading = f"From {_format_position(reply['from'])} to {_format_position(reply['to'])}"
    click.secho(heading, bold=True)
    for change in reply["changes"]:
        _print_change(change)
    if not reply["changes"]:
        click.echo("  No change.")


def _print_change(change: StateChange) -> None:
    path = escape_control_characters(change["path"])
    before = change["from"]
    after = change["to"]
    value = before or after
    if isinstance(value, dict):  # an entire record was added or removed
        sign = click.style("-", fg="red") if before else click.style("+", fg="green")
        summary = " ".join(
            _format_value(value[key]) for key in ("pane_id", "status", "summary") if value.get(key)
        )
        click.echo(f"{sign} {path} {summary}")
    elif not path.endswith((".action", ".detail")):
        click.echo(f"  {path}: {_format_value(before)} → {_format_value(after)}")


def print_append_result(reply: AppendReply) -> None:
    label = "Stored" if reply["status"] == "stored" else "Already stored"
    click.echo(f"{label}: {reply['count']:,}, up to version {reply['version']:,}.")


def print_verify_result(reply: VerifyReply) -> None:
    click.echo(f"{reply['version']:,} events: the hash chain and the invariants hold.")
    click.echo(f"{_PROJECTION_DESCRIPTIONS[reply['projections']]} Digest: {reply['digest']}")


def print_rebuild_result(reply: RebuildReply | SalvageReply) -> None:
    """Print the reply to `rebuild`. It has the key `teams` only with --salvage."""
    if "teams" not in reply:
        click.echo(f"Folded {reply['version']:,} events. Digest: {reply['digest']}")
        return
    for team in reply["teams"]:
        if team["fault"]:
            print_note(f"{team['fault']} Events left behind: {team['lost']:,}.")
        print_import_result(team)
    click.echo(f"The new log is {reply['log']}. The old one stays at {reply['original']}")


def print_import_result(reply: ImportReply) -> None:
    skipped_lines = reply.get("skipped", ())
    for skipped in skipped_lines:
        print_note(f"{skipped['file']}, line {skipped['line']}, is left out: {skipped['error']}.")
    unlisted_count = reply.get("skipped_count", 0) - len(skipped_lines)
    if unlisted_count > 0:
        print_note(f"So are {unlisted_count:,} more.")
    team_id = escape_control_characters(reply["team"])
    if reply["status"] == "already_imported":
        click.echo(f"Team {team_id} has this history already. Nothing was stored.")
        return
    agent_names = ", ".join(reply["agents"]) or "no agents"
    click.echo(f"Team {team_id} ({agent_names}) has {reply['count']:,} events, and is stopped.")
    if reply["uncertain"]:
        click.echo(f"Messages of unknown fate: {reply['uncertain']:,}. See: teamlog status")
    click.echo("To go on where it left off: teamlog restart")
