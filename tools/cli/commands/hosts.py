"""Commands that add, list and remove the hosts of a team."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.domain.errors import TeamlogError
from teamlog.tools.cli.commands.teams import get_launch_environment
from teamlog.tools.cli.context import Context, define_command
from teamlog.tools.formatting.hosts import print_hosts
from teamlog.tools.formatting.terminal import escape_control_characters

if TYPE_CHECKING:
    from teamlog.projections.replies.hosts import HostListReply, JoinHostReply, RemoveHostReply


def _print_join_result(reply: JoinHostReply) -> None:
    team_id = escape_control_characters(reply["team"])
    click.secho(f"This is {reply['host']}, a host of the team {team_id}.", bold=True)
    print_hosts(reply["hosts"])
    click.echo(f"Next: teamlog add-agent --host {reply['host']}")


@define_command("join", _print_join_result)
@click.option("--name", help="The host's name in the team. Default: this machine's host name.")
@click.option(
    "--yes", "-y", "consent", is_flag=True, help="Trust this directory and the team's database."
)
def join_team(context: Context, name: str | None, consent: bool) -> JoinHostReply:
    """Add this machine as a host of the team stored in $TEAMLOG_STORE."""
    from teamlog.infra.log import selection

    environment = get_launch_environment()
    workspace = selection.find_workspace_to_join(context.directory)
    try:
        context.use_workspace(workspace)
    except TeamlogError as error:
        if error.reason == "other_store":
            error.action = "To set that log aside: unset TEAMLOG_STORE; teamlog relink --fresh"
        raise
    reply: JoinHostReply = context.send_command(
        "join", consent=consent, name=name, environment=environment
    )
    if reply.get("reason") == "consent_required" and context.can_prompt:
        click.echo(escape_control_characters(reply["error"]))
        click.confirm("Join?", abort=True)
        reply = context.send_command("join", consent=True, name=name, environment=environment)
    return reply


def _print_hosts_result(reply: HostListReply | RemoveHostReply) -> None:
    if "hosts" not in reply:
        summary = f"{reply['host']} is removed."
        if reply["agents"]:
            agent_names = escape_control_characters(", ".join(reply["agents"]))
            summary += f" These left the team: {agent_names}."
        if reply["routes"]:
            summary += f" Settled: {', '.join(reply['routes'])}."
        click.echo(summary)
    elif reply["hosts"]:
        print_hosts(reply["hosts"])
    else:
        click.echo("The team runs on this machine alone. For others to join it: teamlog move-log")


@define_command("hosts", _print_hosts_result)
@click.argument("action", required=False, metavar="[remove", type=click.Choice(["list", "remove"]))
@click.argument("host", required=False, metavar="HOST]")
def manage_hosts(
    context: Context, action: str | None, host: str | None
) -> HostListReply | RemoveHostReply:
    """List the team's hosts, or remove one with its agents and their tasks."""
    if (action == "remove") != bool(host):
        raise click.UsageError("Give `remove` and a host, or neither.")
    if host:
        return context.send_command("hosts-remove", host=host)

    def read_from_log() -> HostListReply:
        from teamlog.projections.views.hosts import build_host_views

        return {"ok": True, "hosts": build_host_views(context.read_stream().team)}

    reply = context.run_query("status", read_from_log, brief=True)
    if not reply["ok"]:
        return reply
    return {"ok": True, "hosts": reply["hosts"]}
