"""Commands that append to, verify, copy and delete the log."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import click
import orjson

from teamlog.domain.errors import AuthorizationError, StateError, StorageError, ValidationError
from teamlog.infra import client
from teamlog.infra.storage_errors import VersionConflictError
from teamlog.infra.workspace import STORE_VARIABLE, create_unlinked_workspace
from teamlog.tools.cli.commands.history import SINCE_OPTION, UNTIL_OPTION
from teamlog.tools.cli.context import Context, define_command
from teamlog.tools.formatting.log import (
    print_append_result,
    print_import_result,
    print_rebuild_result,
    print_verify_result,
)
from teamlog.tools.time_arguments import parse_log_point

if TYPE_CHECKING:
    from teamlog.projections.replies.log import (
        AppendReply,
        ExportReply,
        ImportReply,
        MoveLogReply,
        PurgeReply,
        RebuildReply,
        SalvageReply,
        VerifyReply,
    )
    from teamlog.projections.replies.teams import StatusReply

_MAINTENANCE_TIMEOUT_S = 3600
_COORDINATOR_EXIT_TIMEOUT_S = 10
_COORDINATOR_EXIT_POLL_INTERVAL_S = 0.02
_MIN_EVENTS_FOR_PROGRESS_BAR = 20_000
_DEFAULT_HTML_LIMIT = 2000


def _run_maintenance_command(context: Context, command_name: str, **arguments: Any) -> Any:
    """Run a command in the coordinator if one is running, else in this process.

    No coordinator is started, because it would also start delivering messages.
    """
    with context.workspace.try_acquire_coordinator_lock() as has_lock:
        if has_lock:
            from teamlog.infra.log_admin.maintenance import MAINTENANCE_COMMANDS

            command_type, handler = MAINTENANCE_COMMANDS[command_name]
            repository = context.open_repository(writable=True)
            try:
                return handler(repository, command_type(**arguments), context.team_id)
            except VersionConflictError:
                raise StorageError(
                    reason="log_changed",
                    message="Another host wrote to the log concurrently. Nothing was stored.",
                    action="Try again.",
                ) from None
            finally:
                repository.close()
    return client.send_command(
        context.workspace, context.team_id, command_name, arguments, _MAINTENANCE_TIMEOUT_S
    )


@contextmanager
def _show_progress_bar(context: Context, label: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar by a number of events."""
    from teamlog.infra.log_admin.verify import count_events

    event_count = count_events(context.workspace)
    hidden = event_count < _MIN_EVENTS_FOR_PROGRESS_BAR or not sys.stderr.isatty()
    with click.progressbar(length=event_count, label=label, file=sys.stderr, hidden=hidden) as bar:
        yield bar.update


@define_command("append", print_append_result)
@click.argument("event", required=False)
@click.option("--data", metavar="JSON", help="The event's fields, as a JSON object.")
@click.option(
    "--expect-version",
    type=click.IntRange(0, 1 << 62),
    help="Fail unless the log is at this version.",
)
@click.option(
    "--key", "--idempotency-key", help="An id of your choice, which makes a repeat idempotent."
)
def append_events(
    context: Context, event: str | None, data: str | None, **options: object
) -> AppendReply:
    """Append EVENT, or JSON Lines from stdin, atomically. Custom event names begin with `x.`."""
    reads_stdin = event in (None, "-")
    if reads_stdin and (data or sys.stdin.isatty()):
        raise click.UsageError("Name an event, or pipe JSON Lines in.")
    context.ensure_workspace()
    with context.workspace.reserve_scratch_path() as spool_path:
        with open(spool_path, "wb") as spool:
            if reads_stdin:
                shutil.copyfileobj(sys.stdin.buffer, spool)
            else:
                spool.write(_encode_event_line(event_name=str(event), data=data or "{}"))
        arguments = {"path": spool_path, **options}
        return client.send_command(
            context.workspace, context.team_id, "append", arguments, _MAINTENANCE_TIMEOUT_S
        )


def _encode_event_line(event_name: str, data: str) -> bytes:
    """Return one line of JSON Lines input. Raise unless `data` is a JSON object."""
    action = """Write it as '{"name": "value"}'."""
    try:
        fields = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise ValidationError(
            reason="bad_event",
            message=(
                f"--data is not JSON: {error.msg}, at column {error.colno}. Nothing was stored."
            ),
            action=action,
        ) from None
    if not isinstance(fields, dict):
        raise ValidationError(reason="bad_event", message="--data is not an object.", action=action)
    encoded_name = orjson.dumps(event_name.encode(errors="replace").decode())
    # `data` is not serialized again, so that its numbers are validated like those of any line.
    encoded_data = b" ".join(data.encode().splitlines())
    return b'{"event":%b,"data":%b}' % (encoded_name, encoded_data)


@define_command("verify", print_verify_result)
def verify_log(context: Context) -> VerifyReply:
    """Check the hash chain, the invariants and the stored projections."""
    from teamlog.infra.log_admin import verify

    with _show_progress_bar(context, "Verifying") as advance_progress:
        return verify.verify_log(context.workspace, context.team_id, advance_progress)


@define_command("rebuild", print_rebuild_result)
@click.option(
    "--salvage", is_flag=True, help="Copy the intact events of a damaged log to a new log."
)
def rebuild_projections(context: Context, salvage: bool) -> RebuildReply | SalvageReply:
    """Rebuild every projection from the log. The team keeps running."""
    from teamlog.infra.log_admin.verify import build_projections, install_projections

    if salvage:
        return _salvage_log(context)
    with context.workspace.reserve_scratch_path() as path:
        with _show_progress_bar(context, "Folding") as advance_progress:
            reply = build_projections(context.workspace, context.team_id, path, advance_progress)
        with context.workspace.try_acquire_coordinator_lock() as has_lock:
            if has_lock:
                install_projections(context.workspace, path)
                return reply
        adoption_reply = context.send_command("adopt-projections", path=path)
    return reply if adoption_reply["ok"] else adoption_reply


def _salvage_log(context: Context) -> SalvageReply:
    """Copy the intact events to a new workspace, and link the directory to that workspace."""
    from teamlog.infra.log_admin import transfer
    from teamlog.infra.tmux.server import kill_server
    from teamlog.infra.workspace_relink import replace_workspace

    damaged_workspace = context.workspace
    status: StatusReply | None = context.query_coordinator("status")
    if status and status["ok"] and status["state"] != "stopped":
        raise StateError(
            reason="team_running",
            message="The team is still running on this log.",
            action="teamlog shutdown",
        )
    new_workspace = create_unlinked_workspace()
    try:
        teams = transfer.salvage_log(damaged_workspace, new_workspace)
        if not any(team["fault"] for team in teams):
            raise StateError(
                reason="log_whole", message="The log is not damaged.", action="teamlog rebuild"
            )
    except BaseException:
        shutil.rmtree(new_workspace.directory)
        raise
    for team in teams:  # no log tracks the agents on these servers any more
        kill_server(damaged_workspace.get_tmux_socket_path(team["team"]))
    replace_workspace(context.directory, new_workspace)
    return {
        "ok": True,
        "count": sum(team["count"] for team in teams),
        "teams": teams,
        "log": new_workspace.log_display_name,
        "original": damaged_workspace.log_display_name,
    }


def _print_export_result(reply: ExportReply) -> None:
    click.echo(f"Wrote {reply['count']:,} events to {reply['path']}")


@define_command("export", _print_export_result)
@click.argument("path", required=False, metavar="[FILE]")
@click.option("--output", "-o", metavar="FILE", help="The output file. Default: stdout.")
@click.option("--html", is_flag=True, help="Write an HTML page with one lane for each agent.")
@SINCE_OPTION
@UNTIL_OPTION
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    help=f"With --html, show the last N events. Default: {_DEFAULT_HTML_LIMIT:,}.",
)
def export_log(
    context: Context,
    path: str | None,
    output: str | None,
    html: bool,
    since: str | None,
    until: str | None,
    limit: int | None,
) -> ExportReply | None:
    """Write the complete log as JSON Lines for `import`, or as an HTML page."""
    from teamlog.infra.log_admin import transfer

    if not html and any(value is not None for value in (since, until, limit)):
        raise click.UsageError(
            "An export contains the whole log. For a range, use --html or `teamlog events`."
        )
    output_path = output or path or "-"
    repository = context.open_repository()
    stream = repository.select_stream(context.team_id, must_be_started=False)
    with _open_output(output_path) as file:
        if html:
            from teamlog.infra.log import filters
            from teamlog.infra.log.search import EventQuery
            from teamlog.tools.html_export import render_page

            query = EventQuery(
                since=parse_log_point(since), until=parse_log_point(until, end_of_day=True)
            )
            filters.check_range(stream, since=query.since, until=query.until)
            page, event_count = repository.retry_after_rebuild(
                lambda: render_page(stream, query, limit or _DEFAULT_HTML_LIMIT)
            )
            file.write(page.encode())
        else:
            file.writelines(transfer.export_lines(stream))
            event_count = stream.team.version
    if output_path == "-":
        return None
    return {"ok": True, "count": event_count, "path": os.path.abspath(output_path)}


@contextmanager
def _open_output(path: str) -> Iterator[IO[bytes]]:
    """Open `path` for writing. A regular file is replaced atomically, with the log's mode, 0600."""
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with click.open_file(path, "wb") as pipe:
            yield pipe
        return
    from tempfile import TemporaryDirectory

    real_path = os.path.realpath(path)
    with TemporaryDirectory(dir=os.path.dirname(real_path)) as temporary_directory:
        temporary_path = f"{temporary_directory}/new"
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            yield file
        os.replace(temporary_path, real_path)


@define_command("import", print_import_result)
@click.argument("path", type=click.Path(exists=True, allow_dash=True))
def import_log(context: Context, path: str) -> ImportReply:
    """Import an exported log, or a team-agent .team/ directory, as a stopped team."""
    context.ensure_workspace()
    with context.workspace.reserve_scratch_path() as spool_path:
        if os.path.isfile(path) or os.path.isdir(path):
            source_path = os.path.realpath(path)
        else:
            with click.open_file(path, "rb") as pipe, open(spool_path, "wb") as spool:
                shutil.copyfileobj(pipe, spool)
            source_path = spool_path
        reply: ImportReply = _run_maintenance_command(context, "import", path=source_path)
    if reply["ok"]:
        context.workspace.mark_as_root()
    return reply


def _print_purge_result(reply: PurgeReply) -> None:
    click.echo(f"Deleted team {reply['team']}: {reply['count']:,} events.")


@define_command("purge", _print_purge_result)
@click.option("--confirm", "--yes", "-y", is_flag=True, help="Do not prompt for confirmation.")
def purge_team(context: Context, confirm: bool) -> PurgeReply:
    """Permanently delete all events of a stopped team."""
    team = context.open_repository().select_stream(context.team_id, must_be_started=False).team
    if not confirm and not team.running:  # the command itself rejects a running team
        warning = f"This deletes all {team.version:,} events of team {team.id}, for good."
        if not (context.can_prompt and click.confirm(f"{warning} Go on?")):
            raise AuthorizationError(
                reason="confirm_required", message=warning, action="teamlog purge --confirm"
            )
    context.team_id = team.id
    return _run_maintenance_command(context, "purge")


def _print_move_result(reply: MoveLogReply) -> None:
    click.echo(f"Copied {reply['count']:,} events. The log is now {reply['log']}")
    click.echo(f"{reply['original']} was left as it is.")


@define_command("move-log", _print_move_result)
@click.argument("store", required=False, metavar="[postgresql://... | sqlite | -]")
def move_log(context: Context, store: str | None) -> MoveLogReply:
    """Move the stopped teams to another store. Default: $TEAMLOG_STORE, else read from stdin."""
    from teamlog.infra.log import selection
    from teamlog.infra.log_admin import maintenance, migrate

    # While the variable names another store, opening the workspace would fail.
    store_from_environment = os.environ.pop(STORE_VARIABLE, None)
    store = store or store_from_environment or "-"
    if store == "-":
        store = _read_store_from_stdin()
    destination = selection.parse_store_setting(store.strip())
    # The coordinator of a running team must not be stopped.
    for stream in context.open_repository().streams.values():
        maintenance.require_team_stopped(stream.team)
    deadline = time.monotonic() + _COORDINATOR_EXIT_TIMEOUT_S
    while time.monotonic() < deadline:
        with context.workspace.try_acquire_coordinator_lock() as has_lock:
            if has_lock:
                return migrate.move_log(context.workspace, destination)
        client.stop_coordinator(context.workspace)
        time.sleep(_COORDINATOR_EXIT_POLL_INTERVAL_S)
    raise StateError(
        reason="workspace_busy",
        message="The log is in use. Nothing was moved.",
        action="Try again.",
    )


def _read_store_from_stdin() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Store", hide_input=True, err=True))
    return sys.stdin.readline()
