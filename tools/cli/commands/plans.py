"""The `plan` commands."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from teamlog.tools.cli.commands.jobs import query_job
from teamlog.tools.cli.commands.messages import read_text
from teamlog.tools.cli.context import SECONDS, Context, FunctionT, define_subcommand
from teamlog.tools.formatting.jobs import format_job, format_node_rows, print_jobs
from teamlog.tools.formatting.terminal import escape_control_characters, join_nonempty

if TYPE_CHECKING:
    from teamlog.projections.replies.jobs import JobListReply, JobReply
    from teamlog.projections.replies.routes import WaitReply

_PROGRESS_INTERVAL_S = 1
_MIN_REDRAW_INTERVAL_S = 0.05


@click.group("plan")
def plan_group() -> None:
    """Run a dependency graph of tasks."""


def _print_plan(reply: JobReply | JobListReply) -> None:
    print_jobs(reply)
    if "jobs" in reply:
        return
    if reply.get("result"):
        click.echo(f"\n{escape_control_characters(reply['result'])}")
    elif reply["status"] == "running":
        click.echo(f"To follow it: teamlog plan show {reply['id']} --wait")


def _add_wait_options(function: FunctionT) -> FunctionT:
    timeout_option = click.option(
        "--timeout", "timeout_s", type=SECONDS, default=86400, show_default=True
    )
    wait_option = click.option(
        "--wait", is_flag=True, help="Show the plan's progress, and exit with its result."
    )
    return wait_option(timeout_option(function))


def _fetch_plan(context: Context, job_id: str, **options: object) -> JobReply:
    return context.send_command("job-show", job=job_id, **options)


def _follow_plan(context: Context, plan: JobReply, timeout_s: float) -> JobReply:
    """Show the progress of `plan`, and return its final state, as a failure unless it is done."""
    if not plan["ok"] or not plan.get("route_id"):
        return plan
    deadline = time.monotonic() + timeout_s
    if sys.stdout.isatty() and not context.as_json:
        _draw_live_plan(context, plan, deadline)
    wait_reply = _wait_for_plan(context, plan, deadline)
    if wait_reply["status"] == "refused":
        return wait_reply

    plan = _fetch_plan(context, plan["id"])
    if not plan["ok"] or plan["status"] == "done":
        return plan
    plan_id = plan["id"]
    if plan["status"] != "running":
        reason = plan["status"]
        message = f"{plan_id} ended as {plan['status']}."
        action = f"teamlog plan retry {plan_id}"
    elif wait_reply["status"] == "timeout":
        reason = "timeout"
        message = f"{plan_id} is still running, but the timeout of {timeout_s:g} s expired."
        action = f"teamlog plan show {plan_id}"
    else:
        reason = "needs_you"
        message = f"{plan_id} is still running, but a node waits for you."
        action = f"teamlog plan show {plan_id}"
    return {**plan, "ok": False, "reason": reason, "error": message, "action": action}


def _wait_for_plan(context: Context, plan: JobReply, deadline: float) -> Any:
    """Wait for the plan's route until `deadline`, and return the reply to `wait`.

    Node changes are printed meanwhile. Otherwise a script would block at a review with no output.
    The result is `Any`, because the caller passes a refusal on as its own reply.
    """
    printed_rows: set[tuple[str, ...]] = set()
    while True:
        remaining_s = max(0, deadline - time.monotonic())
        timeout_s = remaining_s if context.as_json else min(remaining_s, _PROGRESS_INTERVAL_S)
        reply: WaitReply = context.send_command("wait", on=[plan["route_id"]], timeout_s=timeout_s)
        if reply.get("status") != "timeout" or timeout_s == remaining_s:
            return reply
        current_plan = _fetch_plan(context, plan["id"])
        if current_plan["ok"]:
            _print_changed_nodes(current_plan, printed_rows)


def _print_changed_nodes(plan: JobReply, printed_rows: set[tuple[str, ...]]) -> None:
    """Print to stderr the node rows that are not in `printed_rows`, and add them to it."""
    for _, node_id, status, *details in format_node_rows(plan):
        row = (node_id, status, *details)
        if status != "waiting" and row not in printed_rows:
            printed_rows.add(row)
            click.echo(escape_control_characters(join_nonempty("  ", row)), err=True)


def _draw_live_plan(context: Context, plan: JobReply, deadline: float) -> None:
    """Redraw `plan` in place until it stops running or `deadline` passes."""
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, transient=True) as live:
        while plan.get("status") == "running":
            remaining_s = deadline - time.monotonic()
            if remaining_s <= 0:
                break
            heading, *rows = format_job(plan)
            # If the plan is taller than the terminal, scroll past the leading nodes that are done.
            overflow_row_count = len(rows) - live.console.height + 2
            first_index = max(0, min(_count_leading_done_nodes(plan), overflow_row_count))
            text = "\n".join([heading, *rows[first_index:]])
            live.update(Text.from_ansi(text, no_wrap=True), refresh=True)
            time.sleep(_MIN_REDRAW_INTERVAL_S)
            plan = _fetch_plan(
                context,
                plan["id"],
                changed_since=plan["version"],
                timeout_s=min(remaining_s, _PROGRESS_INTERVAL_S),
            )


def _count_leading_done_nodes(plan: JobReply) -> int:
    for index, node in enumerate(plan["nodes"]):
        if node["status"] != "done":
            return index
    return len(plan["nodes"])


@define_subcommand(plan_group, "run", _print_plan)
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("--job", help="Run the plan in this empty job of yours. Default: a new job.")
@click.option("--dry-run", is_flag=True, help="Validate and show the plan without running it.")
@_add_wait_options
def run_plan(context: Context, file: str, wait: bool, timeout_s: float, **options: Any) -> JobReply:
    """Run the plan in a YAML file."""
    is_pipe = file == "-" or (os.path.exists(file) and not os.path.isfile(file))
    if is_pipe:
        with click.open_file(file, "rb") as pipe:
            source = {"yaml": read_text(pipe)}
    else:
        source = {"file": os.path.abspath(file)}
    reply: JobReply = context.send_command("plan-run", **source, **options)
    return _follow_plan(context, reply, timeout_s) if wait else reply


@define_subcommand(plan_group, "show", _print_plan)
@click.argument("job", required=False)
@_add_wait_options
def show_plan(
    context: Context, job: str | None, wait: bool, timeout_s: float
) -> JobReply | JobListReply:
    """Show a plan's graph. Default: all running plans."""
    reply = query_job(context, job)
    if wait and "jobs" not in reply:
        return _follow_plan(context, reply, timeout_s)
    return reply


@define_subcommand(plan_group, "retry", _print_plan)
@click.argument("job")
@_add_wait_options
def retry_plan(context: Context, job: str, wait: bool, timeout_s: float) -> JobReply:
    """Rerun the failed and skipped nodes, reusing the results of completed nodes."""
    reply: JobReply = context.send_command("plan-retry", job=job)
    return _follow_plan(context, reply, timeout_s) if wait else reply


@define_subcommand(plan_group, "cancel", print_jobs)
@click.argument("job")
def cancel_plan(context: Context, job: str) -> JobReply:
    """Cancel a plan and its running nodes."""
    return context.send_command("job-close", job=job, how="cancel")


@define_subcommand(plan_group, "accept", print_jobs)
@click.argument("job")
@click.argument("node")
@click.option(
    "--file",
    "files",
    multiple=True,
    help="A file to record. Default: the artifacts listed in the node's answer.",
)
@click.option("--no-files", is_flag=True, help="Record no files.")
def accept_node(
    context: Context, job: str, node: str, files: tuple[str, ...], no_files: bool
) -> JobReply:
    """Accept a node under review. Its dependents start only while its files are unchanged."""
    paths = None
    if files or no_files:
        paths = [os.path.abspath(path) for path in files]
    return context.send_command("plan-accept", files=paths, job=job, node=node)


@define_subcommand(plan_group, "reject", print_jobs)
@click.argument("job")
@click.argument("node")
@click.argument("reason_parts", nargs=-1, metavar="[REASON]...")
def reject_node(context: Context, job: str, node: str, reason_parts: tuple[str, ...]) -> JobReply:
    """Mark a node under review as failed."""
    return context.send_command("plan-reject", reason=" ".join(reason_parts), job=job, node=node)
