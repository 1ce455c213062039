"""The `note` commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.cli.context import Context, define_subcommand
from teamlog.tools.formatting.terminal import (
    escape_control_characters,
    format_local_time,
    indent_lines,
    print_table,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.notes import EpisodeListReply, NoteListReply, NoteReply


@click.group("note")
def note_group() -> None:
    """Manage notes, which are added to the agents' system prompts."""


def _print_note_status(reply: NoteReply) -> None:
    click.echo(f"{reply['id']} is {reply['status']}.")


def _print_note_list(reply: NoteListReply) -> None:
    rows = [(note["id"], note["scope"], note["agent"], note["text"]) for note in reply["notes"]]
    print_table(rows, status_column=1)
    if not rows:
        click.echo("There are no notes.")


def _print_episodes(reply: EpisodeListReply) -> None:
    for episode in reply["episodes"]:
        session_id = escape_control_characters(episode["session_id"])
        click.secho(f"{format_local_time(episode['ts'])}, conversation {session_id}", bold=True)
        click.echo(indent_lines(escape_control_characters(episode["text"])))
    if not reply["episodes"]:
        click.echo("It has no episodes.")


@define_subcommand(note_group, "add", _print_note_status)
@click.argument("text_parts", nargs=-1, required=True, metavar="TEXT...")
@click.option(
    "--shared", is_flag=True, help="Share it with the team. From a worker, this is a proposal."
)
@click.option("--agent", help="Add the note for this agent only.")
def add_note(context: Context, text_parts: tuple[str, ...], **options: object) -> NoteReply:
    """Add a note. By default, an agent's note is private and the operator's is shared."""
    return context.send_command("note-add", text=" ".join(text_parts), **options)


@define_subcommand(note_group, "list", _print_note_list)
@click.argument("agent", required=False)
def show_notes(context: Context, agent: str | None) -> NoteListReply:
    """List all notes, or those that AGENT receives."""

    def read_from_log() -> NoteListReply:
        from teamlog.infra.queries import teams

        return teams.list_notes(context.read_stream(), agent, "operator")

    return context.run_query("note-list", read_from_log, agent=agent)


@define_subcommand(note_group, "accept", _print_note_status)
@click.argument("note_id", metavar="ID")
def accept_note(context: Context, note_id: str) -> NoteReply:
    """Share a note that a worker proposed."""
    return context.send_command("note-accept", note_id=note_id)


@define_subcommand(note_group, "remove", _print_note_status)
@click.argument("note_id", metavar="ID")
def remove_note(context: Context, note_id: str) -> NoteReply:
    """Remove a note, or reject a proposed one."""
    return context.send_command("note-remove", note_id=note_id)


@define_subcommand(note_group, "episodes", _print_episodes)
@click.argument("agent")
def show_episodes(context: Context, agent: str) -> EpisodeListReply:
    """Show an agent's latest handoff briefs and closed jobs."""
    from teamlog.infra.queries import teams

    repository = context.open_repository()
    return teams.list_episodes(repository, repository.select_stream(context.team_id), agent)
