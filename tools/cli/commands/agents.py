"""Commands that manage the lifecycle of one agent."""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any

import click

from teamlog.tools.cli.commands.messages import read_text
from teamlog.tools.cli.commands.teams import STARTUP_TIMEOUT_OPTION, get_launch_environment
from teamlog.tools.cli.context import SECONDS, Context, FunctionT, define_command, ignore_options
from teamlog.tools.cli.stopping import send_stop_agent
from teamlog.tools.formatting.agents import print_agents
from teamlog.tools.formatting.terminal import escape_control_characters, print_note, print_summary

if TYPE_CHECKING:
    from teamlog.projections.replies.agents import (
        HandoffReply,
        InterruptReply,
        SpawnAgentReply,
        StartAgentReply,
        StopAgentReply,
    )

_CONSENT_OPTION = click.option(
    "--yes",
    "-y",
    "consent",
    is_flag=True,
    help="Trust this directory, and grant what the role requests.",
)


def _add_launch_options(function: FunctionT) -> FunctionT:
    """Add the options of every command that launches an agent's process."""
    return STARTUP_TIMEOUT_OPTION(ignore_options("--no-display")(function))


def _add_spawn_options(function: FunctionT) -> FunctionT:
    """Add the options of every command that creates an agent."""
    for add_option in (
        _CONSENT_OPTION,
        click.option("--detach", is_flag=True, help="Do not make the caller the agent's parent."),
        click.option(
            "--return",
            "return",
            type=click.Choice(["self", "detach", "transfer", "none"]),
            help="The first task's return mode, as in `send`.",
        ),
        click.option("--job", help="Add the first task to one of your jobs."),
        click.option("--task", metavar="TEXT", help="The agent's first task."),
    ):
        function = add_option(function)
    return _add_launch_options(function)


def _print_agent_and_notes(reply: SpawnAgentReply | StartAgentReply) -> None:
    for note in reply.get("notes", ()):
        print_note(note)
    print_agents({reply["agent_id"]: reply})


def _print_spawned_agent(reply: SpawnAgentReply) -> None:
    _print_agent_and_notes(reply)
    if reply["dispatched"] and reply["route_id"]:
        route_id = reply["route_id"]
        click.echo(f"Its task is {route_id}. For the answer: teamlog wait {route_id}")


def _print_started_agent(reply: StartAgentReply) -> None:
    _print_agent_and_notes(reply)
    if not reply["started"]:
        print_note("It was running already. To start it again all the same: --force")
    elif reply["resumed"]:
        click.echo("It goes on in its own conversation.")


@define_command("add-agent", _print_spawned_agent)
@click.argument("new_agent_id", required=False, metavar="[NAME]")
@click.option(
    "--role-file",
    "role_file_path",
    metavar="FILE",
    help="The agent's role file. Other options override its fields.",
)
@click.option("--provider", help="Default: the caller's provider, or the first agent's.")
@click.option("--model")
@click.option("--role", help="A short title. Default: the start of the first task.")
@click.option("--prompt", help="The agent's instructions.")
@click.option("--directory", metavar="DIR", help="The working directory. Default: the workspace.")
@click.option(
    "--worktree/--no-worktree", default=None, help="Create a git worktree and branch for the agent."
)
@click.option("--base", metavar="REF|AGENT", help="Create a worktree that follows this revision.")
@click.option("--profile", help="A profile in the team's profiles/, with API keys and an endpoint.")
@click.option("--command", help="Run this terminal program as the agent.")
@click.option("--host", help="The host that runs the agent. Default: this host.")
@_add_spawn_options
def add_agent(context: Context, **options: Any) -> SpawnAgentReply:
    """Add an agent to the team, and start it. If NAME is omitted, one is generated."""
    for option_name in ("role_file_path", "directory"):
        if options[option_name]:
            options[option_name] = os.path.abspath(options[option_name])
    return context.send_command("add-agent", environment=get_launch_environment(), **options)


@define_command("fork-agent", _print_spawned_agent)
@click.argument("source_agent_id", metavar="SOURCE")
@click.option(
    "--as", "as_agent_id", metavar="NAME", help="The new agent's name. Default: a generated name."
)
@click.option("--label", help="The new agent's role. Default: the role of SOURCE.")
@_add_spawn_options
def fork_agent(context: Context, **options: object) -> SpawnAgentReply:
    """Add an agent that starts with a copy of another agent's conversation."""
    return context.send_command("fork-agent", environment=get_launch_environment(), **options)


@define_command("start-agent", _print_started_agent)
@click.argument("agent_id", metavar="AGENT")
@click.option("--force", is_flag=True, help="Stop the agent first, if it is running.")
@click.option(
    "--allow-fresh", is_flag=True, help="Start a new conversation if it cannot be resumed."
)
@_add_launch_options
def start_agent(context: Context, **options: object) -> StartAgentReply:
    """Start an agent, resume its conversation, and deliver its queued messages."""
    return context.send_command("start-agent", environment=get_launch_environment(), **options)


@define_command("reset-agent", _print_started_agent)
@click.argument("agent_id", metavar="AGENT")
@click.option("--discard-session", is_flag=True, help="Start a new conversation.")
@_CONSENT_OPTION
@_add_launch_options
def reset_agent(context: Context, **options: object) -> StartAgentReply:
    """Reload an agent's role file, and restart the agent. Its tasks are kept."""
    return context.send_command("reset-agent", environment=get_launch_environment(), **options)


def _print_stopped_agent(reply: StopAgentReply) -> None:
    for note in reply["notes"]:
        print_note(note)
    name = escape_control_characters(reply["agent_id"])
    summary = f"{name} is {reply['status']}."
    if reply["routes"]:
        summary += f" Canceled: {', '.join(reply['routes'])}."
    click.echo(summary)
    if reply["status"] == "stopped":
        click.echo(f"New mail waits for it. To go on: teamlog start-agent {name}")


@define_command("stop-agent", _print_stopped_agent)
@click.argument("agent_id", metavar="AGENT")
@click.option(
    "--interrupt", is_flag=True, help="Only cancel the tasks you sent. The agent keeps running."
)
@click.option("--force", is_flag=True, help="With --interrupt, also cancel the task in progress.")
def stop_agent(context: Context, agent_id: str, interrupt: bool, force: bool) -> StopAgentReply:
    """Cancel an agent's tasks and close its pane. Its conversation is kept."""
    if interrupt:
        return context.send_command("stop-agent", mode="interrupt", agent_id=agent_id, force=force)
    return send_stop_agent(context, agent_id=agent_id, force=force)


@define_command("remove-agent", _print_stopped_agent)
@click.argument("agent_id", metavar="AGENT")
@click.option(
    "--force", "--confirm", "force", is_flag=True, help="Remove the agent even if it is busy."
)
@ignore_options("--from-spec")
def remove_agent(context: Context, **options: object) -> StopAgentReply:
    """Remove an agent from the team. Changes that exist only in its worktree are kept."""
    return context.send_command("stop-agent", mode="forget", **options)


def _print_handoff(reply: HandoffReply) -> None:
    if reply["ok"]:
        name = escape_control_characters(reply["agent_id"])
        click.echo(reply.get("note") or f"{name} goes on from this:", err=True)
    if reply.get("brief"):
        click.echo(escape_control_characters(reply["brief"]))


@define_command("handoff", _print_handoff)
@click.argument("agent_id", required=False, metavar="[AGENT]")
@click.option("--brief", help="The text of the brief. Default: the agent is asked to write it.")
@click.option("--file", type=click.File("rb"), help="Read the brief from a file, or - for stdin.")
@click.option("--timeout", "timeout_s", type=SECONDS, default=1800, show_default=True)
def hand_off_context(
    context: Context, brief: str | None, file: IO[bytes] | None, **options: object
) -> HandoffReply:
    """Replace an agent's context with a brief. Its pane and tasks are kept."""
    if brief and file:
        raise click.UsageError("Give one of --brief and --file.")
    if file:
        brief = read_text(file)
    return context.send_command("handoff", brief=brief, **options)


@define_command("interrupt", print_summary)
@click.argument("agent_id", metavar="AGENT")
@click.argument("text_parts", nargs=-1, metavar="[TEXT]...")
def interrupt_agent(context: Context, agent_id: str, text_parts: tuple[str, ...]) -> InterruptReply:
    """Stop an agent's turn, and continue its task with TEXT. Without TEXT, it reports and waits."""
    return context.send_command("interrupt", agent_id=agent_id, correction=" ".join(text_parts))
