"""Commands that create, start and stop a team."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from teamlog.domain.errors import AuthorizationError, StateError, ValidationError
from teamlog.infra.provider_names import LEADER_PROVIDER_NAMES
from teamlog.infra.workspace import Workspace, is_worker_process, resolve_workspace_directory
from teamlog.tools.cli.context import SECONDS, Context, define_command, ignore_options
from teamlog.tools.cli.stopping import send_shutdown
from teamlog.tools.formatting.teams import print_started_team
from teamlog.tools.formatting.terminal import escape_control_characters, print_note, print_summary

if TYPE_CHECKING:
    from teamlog.projections.replies.teams import (
        DemoReply,
        EmergencyShutdownReply,
        InitReply,
        RelinkReply,
        ShutdownReply,
        StartTeamReply,
    )

STARTUP_TIMEOUT_OPTION = click.option(
    "--timeout",
    "timeout_s",
    type=SECONDS,
    default=60,
    show_default=True,
    help="Seconds to wait for the agents to start.",
)


def get_launch_environment() -> dict[str, str]:
    """Check that tmux is usable, and return the environment to launch agents with.

    It is decoded as Latin-1, so that any bytes can be sent as JSON.
    """
    from teamlog.infra.tmux.server import require_tmux

    require_tmux()
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in os.environb.items()}


@define_command("init", print_summary)
@click.option(
    "--provider",
    type=click.Choice(LEADER_PROVIDER_NAMES),
    help="The agents' provider. Default: the installed agent CLIs.",
)
def initialize_team(context: Context, provider: str | None) -> InitReply:
    """Write a team template to .team/current/."""
    from teamlog.tools.team_template import write_team_template

    return write_team_template(
        resolve_workspace_directory(context.requested_directory or "."), provider
    )


@define_command("quick-start", print_started_team)
@click.argument("team_directory", required=False, metavar="[TEAM_DIR]")
@click.option(
    "--yes",
    "-y",
    "assume_yes",
    is_flag=True,
    help="Trust this directory, and grant what the team's files request.",
)
@click.option("--fresh", is_flag=True, help="Start every agent in a new conversation.")
@click.option("--name", help="The team's display name. Default: the name in TEAM.md.")
@click.option("--team-id", help="The team's id. Default: the name of the team's directory.")
@STARTUP_TIMEOUT_OPTION
@ignore_options("--no-display")
@ignore_options("--backend", takes_value=True)
def start_team(
    context: Context,
    team_directory: str | None,
    assume_yes: bool,
    team_id: str | None,
    **options: object,
) -> StartTeamReply:
    """Start the team in TEAM_DIR (default: .team/current). Running agents are unaffected."""
    context.team_id = team_id or context.team_id
    if team_directory:
        team_directory = os.path.abspath(team_directory)
        if not context.requested_directory:
            context.requested_directory = _infer_workspace_directory(team_directory)
    else:
        team_directory = _get_default_team_directory(context)
    if not os.path.isdir(team_directory):
        raise ValidationError(
            reason="no_team_files",
            message=f"The team directory {team_directory} does not exist.",
            action="teamlog init",
        )
    environment = get_launch_environment()
    context.ensure_workspace()

    def send_quick_start(consent: bool | None) -> StartTeamReply:
        return context.send_command(
            "quick-start",
            team_dir=team_directory,
            environment=environment,
            consent=consent,
            **options,
        )

    if assume_yes:
        reply = send_quick_start(consent=True)
    elif context.can_prompt:
        reply = send_quick_start(consent=None)  # the operator has not been asked yet
    else:
        reply = send_quick_start(consent=False)
    if context.can_prompt and reply.get("reason") == "consent_required":
        reply = send_quick_start(consent=_prompt_for_consent(context.directory, reply["grants"]))
    return reply


def _get_default_team_directory(context: Context) -> str:
    teams_directory = f"{context.directory}/.team"
    if context.team_id and os.path.isdir(f"{teams_directory}/{context.team_id}"):
        return f"{teams_directory}/{context.team_id}"
    return f"{teams_directory}/current"


def _infer_workspace_directory(team_directory: str) -> str:
    parent = os.path.dirname(team_directory)
    return os.path.dirname(parent) if os.path.basename(parent) == ".team" else parent


def _prompt_for_consent(directory: str, grants: list[str]) -> bool:
    click.echo(
        f"The agents will read, edit and run files in {escape_control_characters(directory)}."
    )
    for grant in grants:
        click.secho(f"  The team's files say: {escape_control_characters(grant)}.", fg="yellow")
    return click.confirm("Do you trust this folder?")


@define_command("restart", print_started_team)
@click.argument("directory", required=False, metavar="[WORKSPACE]")
@click.option(
    "--allow-fresh", is_flag=True, help="Start a new conversation if one cannot be resumed."
)
@STARTUP_TIMEOUT_OPTION
@ignore_options("--no-display")
def restart_team(context: Context, directory: str | None, **options: object) -> StartTeamReply:
    """Restart every agent, resuming its conversation."""
    context.requested_directory = directory or context.requested_directory
    return context.send_command("restart", environment=get_launch_environment(), **options)


def _print_shutdown_result(reply: ShutdownReply | EmergencyShutdownReply) -> None:
    summary = "The team is stopped."
    if reply["waiting"]:
        summary += f" Undelivered mail is kept ({reply['waiting']:,})."
    click.echo(f"{summary} To go on where it left off: teamlog restart")
    for host_name in reply["hosts_unreachable"]:
        print_note(f"{host_name} cannot be reached. Its agents are stopped once it can.")


@define_command("shutdown", _print_shutdown_result)
@click.option("--keep-logs", is_flag=True, hidden=True, expose_value=False)  # always in effect
def shut_down_team(context: Context) -> ShutdownReply | EmergencyShutdownReply:
    """Stop every agent. The log, conversations and queued messages are kept."""
    return send_shutdown(context)


@define_command("relink", print_summary)
@click.option("--fresh", is_flag=True, help="Start a new log. The previous log stays on disk.")
def relink_workspace(context: Context, fresh: bool) -> RelinkReply:
    """Link a moved or replaced workspace directory to its log."""
    from teamlog.infra.workspace_relink import get_relinkable_workspace, relink_directory

    if is_worker_process():
        raise AuthorizationError(
            reason="people_only",
            message="A worker may not relink its workspace.",
            action="The operator can run it in their own terminal.",
        )
    previous_workspace = get_relinkable_workspace(context.directory)
    if fresh:
        _require_no_running_team(previous_workspace)
    log_name = relink_directory(context.directory, previous_workspace, fresh=fresh).log_display_name
    return {"ok": True, "log": log_name, "summary": f"{context.directory} now uses {log_name}"}


def _require_no_running_team(workspace: Workspace) -> None:
    """Raise if a team runs: once unlinked, no command could reach its agents or schedules."""
    from teamlog.infra.queries.liveness import list_running_teams

    if team_ids := list_running_teams(workspace):
        raise StateError(
            reason="team_running",
            message=f"A team is still running on the current log: {', '.join(team_ids)}.",
            action="teamlog shutdown",
        )


@define_command("demo")
def show_demo(context: Context) -> DemoReply | None:
    """Show fake agents finishing a task after a coordinator crash. Needs no account."""
    from teamlog.tools.demo import run_demo

    reply = run_demo(verbose=not context.as_json)
    if context.as_json or not reply["ok"]:
        return reply
    return None
