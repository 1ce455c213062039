"""Commands that start a leader, or change which pane is the leader."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from teamlog.domain.errors import AuthorizationError, TeamlogError
from teamlog.infra.provider_names import PROVIDER_ENTRIES
from teamlog.tools.cli.commands.teams import get_launch_environment
from teamlog.tools.cli.context import Context, define_command, ignore_options
from teamlog.tools.formatting.leadership import print_lease
from teamlog.tools.formatting.terminal import print_fields, print_note, print_summary

if TYPE_CHECKING:
    from teamlog.domain.leadership.replies import LeaseReply
    from teamlog.projections.replies.leadership import IdentityReply, LaunchLeaderReply
    from teamlog.tools.leader_launcher import LeaderLauncher

_CONFIRM_OPTION = click.option("--confirm", is_flag=True, help="Replace a running leader.")
_EXPECT_EPOCH_OPTION = click.option(
    "--expect-epoch",
    type=click.IntRange(0, 1 << 62),
    help="Fail unless the current epoch has this value.",
)


def _offer_restart(context: Context, launcher: LeaderLauncher) -> None:
    """Restart a team that has died with its tmux server, if the operator agrees."""
    from teamlog.projections.views.teams import describe_lost_agents, get_team_state

    try:
        team = launcher.read_stream().team
    except TeamlogError:  # there may be no team yet; the launch reports any other error
        return
    if get_team_state(team) != "dead":
        return
    print_note(str(describe_lost_agents(team)))
    if not context.can_prompt or not click.confirm("Restart the team?", default=True):
        print_note("To resume the team: teamlog restart")
        return
    reply = context.send_command("restart", environment=get_launch_environment())
    if not reply["ok"]:
        print_note(f"{reply['error']} Next step: {reply['action']}")
        click.pause()  # the leader's CLI clears the screen


def _create_launch_command(provider: str, hidden: bool = False) -> click.Command:
    """Return the command that starts the CLI of `provider` as the leader."""

    @define_command(
        provider,
        print_summary,
        hidden=hidden,
        help=f"Start {provider} as the team's leader. Other arguments are passed to {provider}.",
        context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    @click.option(
        "--attach", is_flag=True, help="Only attach to this workspace's existing leader session."
    )
    @click.option("--attach-session", metavar="SESSION", help="Attach to this tmux session.")
    @click.option("--fresh", is_flag=True, help="Do not resume the leader's last conversation.")
    @click.option("--confirm", is_flag=True, help="Required with --attach-session.")
    @ignore_options("--external-leader")
    def launch_leader(
        context: Context,
        arguments: tuple[str, ...],
        attach: bool,
        attach_session: str | None,
        fresh: bool,
        confirm: bool,
    ) -> LaunchLeaderReply:
        from teamlog.infra.providers import PROVIDERS
        from teamlog.infra.tmux.server import require_tmux
        from teamlog.tools.leader_launcher import LeaderLauncher, is_in_leader_session

        PROVIDERS[provider].locate_executable(None)
        require_tmux()
        if attach_session and not confirm:
            raise AuthorizationError(
                reason="confirm_required",
                message=f"Session {attach_session!r} might not run this workspace's leader.",
                action="Run it again with --confirm.",
            )
        context.ensure_workspace()
        launcher = LeaderLauncher(
            workspace=context.workspace,
            team_id=context.team_id,
            provider=provider,
            arguments=arguments,
            is_fresh=fresh,
        )
        if not is_in_leader_session():
            _offer_restart(context, launcher)
        return launcher.start(requested_session=attach_session, attach_only=attach)

    return launch_leader


LAUNCH_COMMANDS = [
    _create_launch_command(entry.name, hidden=not entry.is_real_cli)
    for entry in PROVIDER_ENTRIES
    if entry.has_leader_command
]


@define_command("claim-leader", print_lease)
@_CONFIRM_OPTION
@_EXPECT_EPOCH_OPTION
def claim_leadership(context: Context, **options: object) -> LeaseReply:
    """Make the agent CLI in this pane the team's leader."""
    return context.send_command("claim-leader", **options)


@define_command("takeover", print_lease)
@_CONFIRM_OPTION
@_EXPECT_EPOCH_OPTION
def take_over_leadership(context: Context, **options: object) -> LeaseReply:
    """Make this pane the team's leader, replacing any current leader."""
    return context.send_command("claim-leader", takeover=True, **options)


@define_command("attach-leader", print_lease)
@click.option("--pane", help="The tmux pane id. Default: the current pane.")
@click.option("--confirm", is_flag=True, help="Redirect the messages of a running leader.")
@ignore_options("--provider", takes_value=True)
def attach_leader(context: Context, **options: object) -> LeaseReply:
    """Deliver the leader's messages to a pane."""
    return context.send_command("attach-leader", **options)


@define_command("identity", print_fields)
def show_identity(context: Context) -> IdentityReply:
    """Show the identity that a leader started here would have."""
    from teamlog.domain.leadership.identity import derive_identity, get_caller_pane
    from teamlog.domain.state.teams import Team
    from teamlog.infra.caller_environment import read_caller_environment
    from teamlog.infra.log.repository import DEFAULT_TEAM_ID

    try:
        team = context.read_stream().team
    except TeamlogError as error:
        if error.reason != "no_team":
            raise
        team = Team(context.team_id or DEFAULT_TEAM_ID)
    identity = derive_identity(
        team, read_caller_environment(), os.uname().nodename, context.directory
    )
    return {
        "ok": True,
        "uuid_prefix": identity.uuid_prefix,
        "machine_fingerprint": identity.fingerprint,
        "workspace_abspath": context.directory,
        "os_user": identity.os_user,
        "team_id": identity.team_id,
        "source": identity.source,
        "current_pane_id": get_caller_pane(read_caller_environment())[0],
        "last_seen_at": (team.lease.receiver or {}).get("attached_at"),
    }
