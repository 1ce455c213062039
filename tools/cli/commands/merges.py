"""Commands that show the agents' changes, merge them, and remove their worktrees."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from teamlog.tools.cli.commands.messages import split_comma_separated
from teamlog.tools.cli.context import SECONDS, Context, define_command
from teamlog.tools.formatting.merges import (
    print_diff,
    print_merges,
    print_requested_merges,
    print_worktree_table,
    print_worktrees,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.merges import DiffReply, MergeListReply, WorktreeListReply


@define_command("diff", print_diff)
@click.argument("reference", metavar="AGENT|ROUTE")
@click.option("--stat", "is_stat", is_flag=True, help="Show only the size of each file's changes.")
def show_diff(context: Context, reference: str, is_stat: bool) -> DiffReply:
    """Show what a task changed, or what an agent has that the target branch lacks."""
    from teamlog.infra.queries import changes

    stream = context.read_stream()
    host = stream.team.find_host_by_key(context.workspace.key) or ""
    return changes.read_diff(stream, context.open_git(), host, reference, is_stat)


@define_command("merge", print_requested_merges)
@click.argument("sources", nargs=-1, required=True, metavar="AGENT|ROUTE...")
@click.option("--into", metavar="BRANCH", help="Default: the branch that the team was started on.")
@click.option("--squash", is_flag=True, help="Make one commit of each, with no merge commit.")
@click.option("--wait", is_flag=True, help="Wait, and exit 0 only if all of them have landed.")
@click.option("--timeout", "timeout_s", type=SECONDS, default=86400, show_default=True)
def merge_work(context: Context, sources: tuple[str, ...], **options: Any) -> MergeListReply:
    """Queue work to be merged, checked and landed. A conflict goes back to its agent."""
    if not options["wait"]:
        del options["timeout_s"]
    return context.send_command("merge", sources=split_comma_separated(sources) or [], **options)


@define_command("merges", print_merges)
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    default=20,
    show_default=True,
    help="Show the last N merges, and any earlier one that is unsettled.",
)
def show_merges(context: Context, limit: int) -> MergeListReply:
    """Show the merge queue, and the latest results."""
    from teamlog.infra.queries import changes

    repository = context.open_repository()
    return repository.retry_after_rebuild(
        lambda: changes.list_merges(repository.select_stream(context.team_id), limit)
    )


@define_command("worktrees", print_worktrees)
@click.argument("action", required=False, type=click.Choice(["prune"]), metavar="[prune]")
@click.option("--yes", "-y", is_flag=True, help="With prune: delete ignored files without asking.")
def show_or_prune_worktrees(context: Context, action: str | None, yes: bool) -> WorktreeListReply:
    """List the team's worktrees, and why each is kept. `prune` removes those that are merged."""
    from teamlog.infra.queries import changes

    reply = changes.list_worktrees(context.read_stream(), context.open_git())
    if not action:
        return reply
    worktrees = reply["worktrees"]
    with_ignored_files = [view for view in worktrees if view["status"] == "ignored_files"]
    if with_ignored_files and not yes and context.can_prompt:
        print_worktree_table(with_ignored_files)
        yes = click.confirm("Delete these ignored files too?")
    prunable_statuses = ("removable", "ignored_files") if yes else ("removable",)
    ignored_paths = {
        view["path"]: view["ignored_paths"]
        for view in worktrees
        if view["status"] in prunable_statuses
    }
    if not ignored_paths:
        return reply
    pruned: WorktreeListReply = context.send_command(
        "worktrees-prune", ignored_paths=ignored_paths, timeout_s=600
    )
    if not pruned["ok"]:
        return pruned
    result_by_path = {view["path"]: view for view in pruned["worktrees"]}
    return {"ok": True, "worktrees": [result_by_path.get(view["path"], view) for view in worktrees]}
