"""What all commands share: the common options, the workspace, and printing the reply."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import click

from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.infra import client
from teamlog.infra.workspace import (
    STORE_VARIABLE,
    Workspace,
    create_no_team_error,
    find_or_create_workspace,
    find_unverified_workspace,
    find_workspace,
    resolve_workspace_directory,
)
from teamlog.tools.formatting.terminal import (
    print_error,
    print_json,
    print_note,
)

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.infra.git.repository import Git
    from teamlog.infra.log.repository import TeamRepository
    from teamlog.infra.log.stream import Stream

ReplyT = TypeVar("ReplyT", bound="Reply")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

SECONDS = click.FloatRange(0, 86400)

_COMMON_OPTIONS: list[click.Parameter] = [
    click.Option(
        ["--workspace", "workspace_directory"],
        metavar="DIR",
        help="The workspace directory. Default: the nearest enclosing workspace.",
    ),
    click.Option(["--team", "team"], help="The team id, if the workspace has several teams."),
    click.Option(["--json", "as_json"], is_flag=True, help="Print the reply as JSON."),
]


class Context:
    """The common options of one CLI invocation, and its access to the coordinator and the log."""

    def __init__(self, requested_directory: str | None, team_id: str | None, as_json: bool) -> None:
        self.requested_directory = requested_directory
        self.team_id = team_id
        self.as_json = as_json
        self.warning: str | None = None  # added to the reply
        self._workspace: Workspace | None = None
        self._printed_progress: set[str] = set()

    @property
    def directory(self) -> str:
        """The workspace directory."""
        return resolve_workspace_directory(self.requested_directory)

    @property
    def workspace(self) -> Workspace:
        """The workspace, found on first use. Raises `no_team` if the directory has none."""
        if self._workspace is None:
            workspace = find_workspace(self.directory)
            if not workspace:
                raise create_no_team_error()
            self.use_workspace(workspace)
            return workspace
        return self._workspace

    @property
    def coordinator_log_path(self) -> str | None:
        """The path of the coordinator's diagnostic log, if the workspace has been found."""
        return self._workspace.coordinator_log_path if self._workspace else None

    @property
    def can_prompt(self) -> bool:
        """Whether the command may ask the operator a question."""
        return sys.stdin.isatty() and not self.as_json

    def use_workspace(self, workspace: Workspace) -> None:
        """Apply TEAMLOG_STORE to `workspace`, and use it for the rest of the command."""
        _apply_store_variable(workspace)
        self._workspace = workspace

    def ensure_workspace(self) -> None:
        """Use the directory's workspace, creating it if there is none."""
        self.use_workspace(find_or_create_workspace(self.directory))

    def allow_changed_workspace(self) -> None:
        """Find a running team even if its directory was deleted, moved or replaced.

        For commands that only show or stop a team, and so need not trust the directory.
        """
        try:
            if workspace := find_workspace(self.directory):
                self.use_workspace(workspace)
        except TeamlogError as error:
            workspace = find_unverified_workspace(self.directory)
            if not workspace:
                raise
            _apply_store_variable(workspace)
            from teamlog.infra.queries.liveness import list_running_teams

            if not list_running_teams(workspace):
                raise
            self._workspace = workspace
            self.warning = f"{error.message} {error.action}"

    def send_command(self, command_name: str, /, **arguments: Any) -> Any:
        """Send a command to the coordinator, starting the coordinator if none is running.

        The caller's annotation gives the reply its type. A refused command returns an `ErrorReply`
        instead, so check `ok` before reading any key that `Reply` does not have.
        """
        wait_s = arguments.get("timeout_s", 0)
        return client.send_command(
            self.workspace, self.team_id, command_name, arguments, wait_s, self._print_progress
        )

    def _print_progress(self, text: str) -> None:
        """Print `text` once. A command resent after a coordinator restart repeats its lines."""
        if text not in self._printed_progress:
            self._printed_progress.add(text)
            print_note(text)

    def query_coordinator(self, command_name: str, /, **arguments: Any) -> Any:
        """Send a read-only command. Return None if no coordinator answers."""
        return client.send_query(self.workspace, self.team_id, command_name, arguments)

    def run_query(
        self, command_name: str, read_from_log: Callable[[], ReplyT], /, **arguments: Any
    ) -> ReplyT:
        """Return the coordinator's reply to a read-only command, else `read_from_log()`."""
        reply: ReplyT | None = self.query_coordinator(command_name, **arguments)
        return reply or read_from_log()

    def open_repository(self, writable: bool = False) -> TeamRepository:
        from teamlog.infra.log.repository import TeamRepository

        return TeamRepository(self.workspace, writable)

    def open_git(self) -> Git:
        """Return a `Git` for the workspace, in the caller's environment, that runs no hooks."""
        from pathlib import Path

        from teamlog.infra.git.repository import Git

        root_directory, _ = self.workspace.read_identity()
        return Git(Path(root_directory), os.environ).without_hooks()

    def read_stream(self) -> Stream:
        """Return the team's stream exactly as it is logged."""
        return self.open_repository().select_stream(self.team_id)

    def read_corrected_stream(self) -> Stream:
        """Return the team's stream, corrected by `correct_liveness`."""
        return self.correct_liveness(self.read_stream())

    def correct_liveness(self, stream: Stream, is_log_stalled: bool = False) -> Stream:
        """Return `stream` corrected for agents that died unlogged, and set `warning` if needed."""
        from teamlog.infra.queries.liveness import observe_stream
        from teamlog.projections.views.teams import describe_lost_agents

        corrected_stream = observe_stream(self.workspace, stream, is_log_stalled)
        if description := describe_lost_agents(corrected_stream.team):
            self.warning = f"{description} To resume: teamlog restart"
        return corrected_stream


def _apply_store_variable(workspace: Workspace) -> None:
    if requested_store := os.environ.get(STORE_VARIABLE):
        from teamlog.infra.log import selection

        selection.apply_store_setting(workspace, requested_store)


@overload
def define_command(
    name: str, print_reply: None = None, **settings: Any
) -> Callable[[Callable[..., Reply | None]], click.Command]: ...


@overload
def define_command(
    name: str, print_reply: Callable[[ReplyT], None], **settings: Any
) -> Callable[[Callable[..., ReplyT | None]], click.Command]: ...


def define_command(
    name: str, print_reply: Callable[[Any], None] | None = None, **settings: Any
) -> Callable[[Callable[..., Reply | None]], click.Command]:
    """Return a decorator that turns a function into a command with the common options.

    The function takes a `Context` and its own options, and returns a reply or None.
    `print_reply` prints that reply unless --json is given. `settings` go to `click.command`.
    """

    def decorate(function: Callable[..., Reply | None]) -> click.Command:
        @functools.wraps(function)
        def run_command(
            workspace_directory: str | None, team: str | None, as_json: bool, **arguments: Any
        ) -> None:
            context = Context(
                requested_directory=workspace_directory, team_id=team, as_json=as_json
            )
            try:
                reply = function(context, **arguments)
                if reply is not None:
                    _report_reply(reply, context, print_reply)
            except TeamlogError as error:
                _report_reply(error.to_reply(), context)
            except (click.ClickException, click.Abort, BrokenPipeError):
                raise
            except Exception as error:
                if os.environ.get("TEAMLOG_DEBUG"):
                    raise
                _report_reply(_wrap_unexpected_error(error).to_reply(), context)

        command: click.Command = click.command(name, **settings)(run_command)
        command.params += _COMMON_OPTIONS
        return command

    return decorate


def define_subcommand(
    group: click.Group, name: str, print_reply: Callable[[ReplyT], None], **settings: Any
) -> Callable[[Callable[..., ReplyT]], None]:
    """Like `define_command`, for a command of `group`.

    The decorator returns None, because each command in a module's namespace is a top-level one.
    """

    def decorate(function: Callable[..., ReplyT]) -> None:
        group.add_command(define_command(name, print_reply, **settings)(function))

    return decorate


def ignore_options(*flags: str, takes_value: bool = False) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that accepts the team-agent options `flags`, which have no effect."""

    def warn_if_given(_: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            print_note(f"{option.opts[0]} has no effect in teamlog.")

    def decorate(function: FunctionT) -> FunctionT:
        for flag in flags:
            add_option = click.option(
                flag,
                is_flag=not takes_value,
                hidden=True,
                expose_value=False,
                callback=warn_if_given,
            )
            function = add_option(function)
        return function

    return decorate


def _wrap_unexpected_error(error: Exception) -> TeamlogError:
    if isinstance(error, OSError) and error.filename:
        path = os.fsencode(error.filename2 or error.filename).decode(errors="replace")
        return ValidationError(
            reason="file_error", message=f"{error.strerror}: {path}", action="Check that path."
        )
    return TeamlogError(
        reason="failed", message=f"{type(error).__name__}: {error}", action="teamlog doctor"
    )


def _find_undecodable_argument() -> str | None:
    """Return the first argument that is not UTF-8. No reply can hold its surrogate characters."""
    for argument in sys.argv:
        if argument.encode(errors="ignore").decode() != argument:
            return argument
    return None


def _report_reply(
    reply: Reply, context: Context, print_reply: Callable[[Any], None] | None = None
) -> None:
    """Print `reply` as JSON or as text. If it is a failure, exit with status 1."""
    if not reply["ok"] and (argument := _find_undecodable_argument()):
        reply = ValidationError(
            reason="not_utf8",
            message=f"The argument {os.fsencode(argument)[:64]!r} is not UTF-8 text.",
            action="Pass it as UTF-8.",
        ).to_reply()
    if context.warning:
        reply = {**reply, "warning": context.warning}
    if context.as_json:
        print_json(reply if reply["ok"] else {"log": context.coordinator_log_path, **reply})
    else:
        if print_reply and reply.get("status") != "refused":
            print_reply(reply)
        if warning := reply.get("warning"):
            print_note(warning)
        if not reply["ok"]:
            print_error(reply)
    if not reply["ok"]:
        sys.exit(1)
