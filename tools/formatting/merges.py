"""Formats merges, diffs, worktrees and the origin of a commit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.terminal import (
    escape_control_characters,
    indent_lines,
    join_nonempty,
    print_note,
    print_table,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.merges import (
        CommitOrigin,
        DiffReply,
        MergeListReply,
        WorktreeListReply,
    )
    from teamlog.projections.views.changes import WorktreeView

_MAX_LISTED_PATHS = 50
_COLOR_BY_DIFF_PREFIX = {"+": "green", "-": "red", "@": "cyan"}


def print_merges(reply: MergeListReply) -> None:
    rows = [
        (
            merge["id"],
            f"{join_nonempty(' ', [merge['agent'], merge['task']])} → {merge['target']}",
            merge["status"],
            merge["detail"].partition("\n")[0],
        )
        for merge in reply["merges"]
    ]
    print_table(rows, status_column=2)
    if not rows:
        click.echo("No merge has been requested.")


def print_requested_merges(reply: MergeListReply) -> None:
    """Print the reply to `merge`, with the whole cause of each failure."""
    print_merges(reply)
    for merge in reply["merges"]:
        if merge["status"] == "failed" and "\n" in merge["detail"]:
            click.echo(f"\n{merge['id']}:")
            click.echo(indent_lines(escape_control_characters(merge["detail"])))
    if reply["status"] == "queued":
        route_ids = " ".join(merge["id"] for merge in reply["merges"])
        click.echo(f"For the result: teamlog wait {route_ids}")


def print_diff(reply: DiffReply) -> None:
    lines = escape_control_characters(reply["diff"]).split("\n")[:-1]
    colored_lines = [_color_diff_line(line) for line in lines]
    if lines:
        click.echo("\n".join(colored_lines))
    if reply["untracked"]:
        print_note(f"Untracked files are not shown: {_format_paths(reply['untracked'])}")
    elif not lines:
        print_note("There are no changes.")


def _color_diff_line(line: str) -> str:
    color = _COLOR_BY_DIFF_PREFIX.get(line[:1])
    return click.style(line, fg=color) if color else line


def _format_paths(paths: list[str]) -> str:
    listing = ", ".join(paths[:_MAX_LISTED_PATHS])
    if len(paths) > _MAX_LISTED_PATHS:
        listing += f" and {len(paths) - _MAX_LISTED_PATHS:,} more (--json lists them all)"
    return listing


def print_worktree_table(worktrees: list[WorktreeView]) -> None:
    rows = []
    for worktree in worktrees:
        detail = join_nonempty(": ", [worktree["detail"], _format_paths(worktree["ignored_paths"])])
        rows.append((worktree["path"], worktree["status"], detail))
    print_table(rows, status_column=1)


def print_worktrees(reply: WorktreeListReply) -> None:
    print_worktree_table(reply["worktrees"])
    statuses = {worktree["status"] for worktree in reply["worktrees"]}
    if not statuses:
        click.echo("The team has no worktrees.")
    elif "ignored_files" in statuses:
        click.echo(
            "To remove what is merged, with its ignored files: teamlog worktrees prune --yes"
        )
    elif "removable" in statuses:
        click.echo("To remove what is merged: teamlog worktrees prune")


def format_commit_origin(origin: CommitOrigin) -> Iterator[str]:
    """Yield a labeled line for the agent, the task, its check and the merge."""
    task = origin["task"]
    merge = origin["merge"]
    lines = {"agent": origin["agent"]}
    if task:
        lines["task"] = f"{task['route_id']} ({task['status']}): {task['summary']}"
        lines["asked by"] = task["asked_by"]
        lines["check"] = task["check"]["summary"] if task["check"] else "The task had none."
    lines["merge"] = "It has not been through the merge queue."
    if merge:
        lines["merge"] = f"{merge['id']}, for {merge['asked_by']}: {merge['detail']}"
    for label, text in lines.items():
        yield f"{click.style(f'{label}:'.ljust(9), bold=True)} {escape_control_characters(text)}"
