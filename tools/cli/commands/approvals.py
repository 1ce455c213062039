"""Commands that list and decide the requests that wait for the operator."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.cli.context import Context, define_command
from teamlog.tools.formatting.terminal import (
    escape_control_characters,
    indent_lines,
    print_note,
    print_summary,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.approvals import (
        ApproveManyReply,
        DecideApprovalReply,
        PendingRequestsReply,
    )

_PREDICATE_BY_QUESTION_KIND = {"ask": "asks", "need": "needs an answer", "error": "met an error"}


def _print_request(heading: str, text: str | None, action: str | None) -> None:
    click.secho(escape_control_characters(heading), bold=True)
    click.echo(indent_lines(escape_control_characters(text).strip(), prefix="  │ "))
    click.echo(f"  → {escape_control_characters(action)}")


def _print_pending_requests(reply: PendingRequestsReply) -> None:
    for approval in reply["approvals"]:
        heading = f"{approval['id']}: {approval['agent']} asks to use {approval['tool']}"
        _print_request(heading, text=approval["detail"], action=approval["action"])
        if approval["rule"]:
            click.echo(f"    With --always, this rule is added: {approval['rule']}")
    for question in reply["questions"]:
        predicate = _PREDICATE_BY_QUESTION_KIND[question["kind"]]
        heading = f"{question['id']}: {question['agent']} {predicate}"
        _print_request(heading, text=question["text"], action=question["action"])
    for review in reply["reviews"]:
        if "node" in review:
            predicate = f"has done {review['node']} of {review['job']}"
        else:
            predicate = "proposes a note"
        heading = f"{review['id']}: {review['agent']} {predicate}"
        _print_request(heading, text=review["text"], action=review["action"])
    for post in reply["posts"]:
        heading = f"{post['id']} to {post['chat']}: {post['status']}"
        _print_request(heading, text=post["detail"], action=post["action"])
    if not (reply["approvals"] or reply["questions"] or reply["reviews"] or reply["posts"]):
        click.echo("Nothing waits for you.")
    if reply["more"]:
        print_note("Newer questions are left out; answer these, or name an agent.")


@define_command("approvals", _print_pending_requests)
@click.argument("agent", required=False)
def show_approvals(context: Context, agent: str | None) -> PendingRequestsReply:
    """Show pending permission requests, questions and reviews."""
    from teamlog.domain import names
    from teamlog.infra.queries import teams

    stream = context.read_corrected_stream()
    agent_id = names.resolve_name(stream.team, agent, ["leader"]) if agent else None
    return teams.list_approvals(stream, agent_name=agent_id)


@define_command("approve", print_summary)
@click.argument("approval_ids", nargs=-1, required=True, metavar="ID...")
@click.option("--always", is_flag=True, help="Also add the request's rule for its agent.")
@click.option("--rule", help="Add this rule instead, such as 'git commit *'. Implies --always.")
def approve_requests(
    context: Context, approval_ids: tuple[str, ...], always: bool, rule: str | None
) -> DecideApprovalReply | ApproveManyReply:
    """Allow permission requests. One that fails does not keep the others from being allowed."""
    results: list[DecideApprovalReply] = [
        context.send_command(
            "decide", approval_id=approval_id, choice="allow", always=always, rule=rule
        )
        for approval_id in dict.fromkeys(approval_ids)
    ]
    if len(approval_ids) == 1:
        return results[0]
    summaries = [result["summary"] for result in results if result["ok"]]
    reply: ApproveManyReply = {"ok": True, "results": results, "summary": "\n".join(summaries)}
    if errors := [result["error"] for result in results if not result["ok"]]:
        error = " ".join([*errors, *summaries])
        return {
            **reply,
            "ok": False,
            "reason": "not_all_allowed",
            "error": error,
            "action": "teamlog approvals",
        }
    return reply


@define_command("deny", print_summary)
@click.argument("approval_id", metavar="ID")
@click.argument("reason_parts", nargs=-1, metavar="[REASON]...")
def deny_request(
    context: Context, approval_id: str, reason_parts: tuple[str, ...]
) -> DecideApprovalReply:
    """Deny a permission request. REASON is sent to the agent."""
    reason = " ".join(reason_parts) or None
    return context.send_command("decide", approval_id=approval_id, choice="deny", reason=reason)
