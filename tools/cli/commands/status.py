"""Commands that inspect a team. They write nothing, and need no coordinator."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from teamlog.tools.cli.context import Context, define_command, ignore_options
from teamlog.tools.formatting.teams import print_team_status, print_teams
from teamlog.tools.formatting.terminal import escape_control_characters, print_table

if TYPE_CHECKING:
    from teamlog.projections.replies.agents import AttachReply, ScreenReply
    from teamlog.projections.replies.diagnostics import DoctorReply
    from teamlog.projections.replies.teams import StatusReply, TeamListReply


@define_command("status", print_team_status)
@click.argument("agent", required=False)
@ignore_options("--summary", "--detail")
def show_status(context: Context, agent: str | None) -> StatusReply:
    """Show each agent's status, and why each queued message is undelivered."""
    context.allow_changed_workspace()
    reply = _query_status(context, agent)
    if reply["ok"] and any(view["branch"] for view in reply["agents"].values()):
        _add_divergence(context, reply)
    return reply


def _add_divergence(context: Context, reply: StatusReply) -> None:
    """Read the worktrees here, so that a large repository does not delay the coordinator."""
    from teamlog.infra.git.divergence import read_divergence

    branches = {name: view["branch"] for name, view in reply["agents"].items() if view["branch"]}
    for name, view in read_divergence(context.open_git(), branches, reply["target"]).items():
        reply["agents"][name]["git"] = view


def _query_status(context: Context, agent: str | None) -> StatusReply:
    reply: StatusReply | None = context.query_coordinator("status", agent=agent)
    # After a storage failure such as a full disk, a SQLite log can still be read directly.
    if reply and (reply.get("reason") != "storage_failed" or context.workspace.store_url):
        return reply
    from teamlog.infra.queries import teams

    stream = context.correct_liveness(context.read_stream(), is_log_stalled=bool(reply))
    return teams.get_team_status(context.workspace, stream, agent, None)


@define_command("teams", print_teams)
def show_teams(context: Context) -> TeamListReply:
    """List every team on this machine."""
    from teamlog.infra.queries import teams

    return teams.list_teams()


def _print_screen(reply: ScreenReply) -> None:
    click.echo(escape_control_characters(reply["text"]))


@define_command("peek", _print_screen)
@click.argument("agent")
@click.option(
    "--tail", type=click.IntRange(1, 10_000), help="Print the last N lines, including scrollback."
)
# This option is always in effect.
@click.option("--allow-raw-screen", is_flag=True, hidden=True, expose_value=False)
def show_screen(context: Context, agent: str, tail: int | None) -> ScreenReply:
    """Print an agent's screen."""
    from teamlog.infra.queries import screens

    context.allow_changed_workspace()
    team = context.read_corrected_stream().team
    agent_id, text = screens.read_screen_by_name(context.workspace, team, agent, tail or 0)
    lines = text.rstrip().split("\n")
    if tail:
        lines = lines[-tail:]
    return {"ok": True, "agent_id": agent_id, "text": "\n".join(lines)}


@define_command("attach")
@click.argument("agent", required=False)
def attach_session(context: Context, agent: str | None) -> AttachReply:
    """Attach to the team's tmux session, or switch to the leader's pane. Ctrl-b d detaches."""
    from teamlog.infra.queries import screens

    context.allow_changed_workspace()
    argv = screens.build_attach_command(
        context.workspace, context.read_corrected_stream().team, agent
    )
    if not context.as_json:
        if "attach-session" in argv:
            os.environ.pop("TMUX", None)  # the session is on another server, so nesting is safe
        os.execvp(argv[0], argv)
    return {"ok": True, "command": argv}


def _print_checks(reply: DoctorReply) -> None:
    rows = [(check["name"], check["status"], check["detail"]) for check in reply["checks"]]
    print_table(rows, status_column=1)


@define_command("doctor", _print_checks)
@ignore_options("--fix", "--fix-schema", "--cleanup-orphans", "--confirm")
@ignore_options("--gate", takes_value=True)
def run_doctor(context: Context) -> DoctorReply:
    """Check tmux, the agent CLIs, the team's files and the log."""
    from teamlog.tools.doctor import run_checks

    return run_checks(context.directory)


@define_command("mcp-server")
def serve_mcp(context: Context) -> None:
    """Serve the MCP tools on stdio, with the caller's identity."""
    from teamlog.infra import relay

    token = os.environ.get("TEAMLOG_TOKEN", "")
    relay.main(context.workspace.directory, token, context.team_id or "")
