"""Formats the status of teams."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.agents import print_agents
from teamlog.tools.formatting.messages import format_wait_reason
from teamlog.tools.formatting.terminal import (
    colorize_status,
    escape_control_characters,
    print_note,
    print_table,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.teams import (
        StartTeamReply,
        StatusReply,
        TeamListReply,
        TeamSummary,
    )
    from teamlog.projections.views.teams import AgentView, QueuedMessageView, TeamView

_MAX_QUEUE_ROWS = 10


def print_started_team(reply: StartTeamReply) -> None:
    """Print the reply to `quick-start` or `restart`."""
    for note in reply.get("notes", ()):
        print_note(note)
    click.secho(escape_control_characters(reply["summary"]), bold=True)
    print_agents(reply["agents"])
    if receiver := reply["leader_receiver"]:
        click.echo(f"The leader's mail goes to pane {receiver['pane_id']}.")
    if reply["ok"] and reply["status"] != "degraded":
        click.echo(f"Next: {reply['next_actions'][0]}, or watch them: teamlog attach")


def print_team_status(reply: StatusReply) -> None:
    print_team_view(reply)
    if reply["running"] and not reply["coordinator"]["pid"]:
        print_note(
            "No coordinator answers, so this is the state as last logged. A send starts one."
        )


def print_team_view(team: TeamView) -> None:
    name = escape_control_characters(team["name"] or team["team"])
    click.secho(f"Team {name}: {team['state']}, {team['version']:,} events", bold=True)
    print_agents(_get_leader_and_workers(team))
    if team["hosts"]:
        host_labels = [
            colorize_status(host["status"], text=f"{host['name']} ({host['status']})")
            for host in team["hosts"]
        ]
        click.echo(f"Hosts: {', '.join(host_labels)}")
    if team["open_routes"]:
        click.echo(f"Answers owed: {team['open_routes']:,} (teamlog routes)")
    if team["open_jobs"]:
        click.echo(f"Open jobs and plans: {team['open_jobs']:,} (teamlog job show)")
    if team["open_merges"]:
        click.echo(f"Merges in the queue: {team['open_merges']:,} (teamlog merges)")
    if team["schedule_count"]:
        click.echo(f"Schedules: {team['schedule_count']:,} (teamlog schedule list)")
    if incident := team["leader_incident"]:
        panes = " or ".join(incident["candidates"])
        print_note(f"The leader was lost. In pane {panes}, run: !teamlog claim-leader --confirm")
    if team["queued_messages"]:
        _print_queued_messages(team["queued_messages"])


def _get_leader_and_workers(team: TeamView) -> dict[str, AgentView]:
    """Return the agents by name. The leader's role is replaced by its pane and epoch."""
    agents_by_name: dict[str, AgentView] = {}
    if team["leader"]:
        pane_id = (team["leader_receiver"] or {}).get("pane_id")
        role = f"pane {pane_id}, epoch {team['owner_epoch']}"
        agents_by_name["leader"] = {**team["leader"], "role": role}
    agents_by_name.update(team["agents"])
    return agents_by_name


def _print_queued_messages(messages: list[QueuedMessageView]) -> None:
    """Print the first rows of the queue, starting with the messages that must be released."""
    click.secho(f"{len(messages):,} undelivered", bold=True)
    messages = sorted(messages, key=lambda message: message["status"] not in ("uncertain", "held"))
    rows = [
        (
            message["message_id"],
            f"{message['sender']} → {message['recipient']}",
            message["status"],
            format_wait_reason(message),
        )
        for message in messages[:_MAX_QUEUE_ROWS]
    ]
    print_table(rows, status_column=2)
    if len(messages) > _MAX_QUEUE_ROWS:
        click.echo(f"  and {len(messages) - _MAX_QUEUE_ROWS:,} more (--json lists them all)")


def print_teams(reply: TeamListReply) -> None:
    rows = [
        (team["workspace"], team["team"], team["status"], _describe_team(team))
        for team in reply["teams"]
    ]
    print_table(rows, status_column=2)
    if not rows:
        click.echo("No team has been started on this machine.")


def _describe_team(team: TeamSummary) -> str:
    description = team.get("error") or ", ".join(team["agents"])
    return f"{description} → {team['action']}" if team["action"] else description
