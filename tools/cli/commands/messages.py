"""Commands that send, list and release messages."""

from __future__ import annotations

import re
import sys
from typing import IO, TYPE_CHECKING, Any

import click

from teamlog.domain import limits
from teamlog.domain.errors import ValidationError
from teamlog.tools.cli.context import SECONDS, Context, define_command, ignore_options
from teamlog.tools.formatting.messages import print_inbox, print_sent_messages

if TYPE_CHECKING:
    from teamlog.projections.replies.messages import InboxReply, ReleaseMessageReply, SendReply

_DEFAULT_INBOX_LIMIT = 20
_DEFAULT_DELIVERY_TIMEOUT_S = 30
_DEFAULT_ANSWER_TIMEOUT_S = 900


# Text can start with a dash, as a Markdown list does, so `_reject_unknown_options` replaces
# click's own check.
@define_command(
    "send",
    print_sent_messages,
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@click.argument("arguments", nargs=-1, metavar="TO [TEXT... | -]")
@click.option("--to", "--targets", "recipients", help="The recipients, if not given as TO.")
@click.option("--file", "file", type=click.File("rb"), help="Read the text from a file.")
@click.option("--message-id", help="An id of your choice, which makes a repeated send idempotent.")
@click.option("--task", "task_id", help="A task id, shown in the message's first line.")
@click.option("--kind", type=click.Choice(["task", "ask", "fyi"]))
@click.option("--priority", type=click.Choice(["normal", "now", "urgent"]), default="normal")
@click.option("--re", metavar="ROUTE", help="Follow up on a task, or answer its question.")
@click.option(
    "--after", multiple=True, metavar="ROUTE", help="Hold the message until these routes are done."
)
@click.option("--for", "for", metavar="ROUTE", help="The parent route, which is assigned to you.")
@click.option("--return", "return", type=click.Choice(["self", "detach", "transfer", "none"]))
@click.option("--job", help="Add the task to one of your jobs.")
@click.option(
    "--role",
    type=click.Choice(["lead", "executor", "reviewer"]),
    help="The recipient's role in that job.",
)
@click.option("--check", metavar="COMMAND", help="The task is done only once this command passes.")
@click.option("--retries", type=int, help="How often a failed check is sent back. Default: 2.")
@click.option(
    "--base", metavar="REF|AGENT", help="The commit that the task's worktree starts from."
)
@click.option("--deadline", "deadline_s", type=SECONDS, help="Seconds until the task times out.")
@click.option(
    "--watch-result", is_flag=True, help="Send it as a task, so that the answer is returned."
)
@click.option(
    "--until",
    type=click.Choice(["stored", "delivered", "answered"]),
    default="stored",
    show_default=True,
)
@click.option(
    "--timeout",
    "timeout_s",
    type=SECONDS,
    help=(
        f"Seconds to wait. Default: {_DEFAULT_DELIVERY_TIMEOUT_S} for delivery, "
        f"{_DEFAULT_ANSWER_TIMEOUT_S} for an answer."
    ),
)
@ignore_options("--requires-ack", "--no-ack", "--no-wait", "--confirm-human", "--mailbox")
@ignore_options("--sender", takes_value=True)
def send_message(
    context: Context,
    arguments: tuple[str, ...],
    recipients: str | None,
    file: IO[bytes] | None,
    watch_result: bool,
    **options: Any,
) -> SendReply:
    """Send a message to one agent, to several (a,b) or to all ('*')."""
    if "--" not in sys.argv:
        _reject_unknown_options(arguments)
    text_parts = arguments
    if recipients is None and arguments:
        recipients = arguments[0]
        text_parts = arguments[1:]
    if recipients is None or bool(file) == bool(text_parts):
        raise click.UsageError("Give a recipient, and then the text, - or --file.")
    if text_parts == ("-",):
        file = sys.stdin.buffer
    content = read_text(file) if file else " ".join(text_parts)
    limits.check_body_size(len(content.encode(errors="replace")))

    options["after"] = split_comma_separated(options["after"])
    waits_for_answer = options["until"] == "answered"
    if options["timeout_s"] is None:
        options["timeout_s"] = (
            _DEFAULT_ANSWER_TIMEOUT_S if waits_for_answer else _DEFAULT_DELIVERY_TIMEOUT_S
        )
    if watch_result or waits_for_answer:
        options["return"] = options["return"] or "self"

    recipients = _apply_address_prefix(context, recipients)
    reply: SendReply = context.send_command("send", to=recipients, content=content, **options)
    if not reply["ok"]:
        return reply
    if watch_result:
        reply["watch_result"] = True
        reply["watch"] = {"status": "registered"}
    reply["content"] = content
    return reply


def _reject_unknown_options(arguments: tuple[str, ...]) -> None:
    for argument in arguments:
        if re.fullmatch(r"--?[A-Za-z][\w-]*(=\S*)?", argument):
            raise click.UsageError(f"No such option: {argument}. If it is text, put -- before it.")


def _apply_address_prefix(context: Context, address: str) -> str:
    """Apply a leading `TEAM/` or `WORKSPACE::TEAM/` to `context`, and return the remainder."""
    prefix, _, recipients = address.rpartition("/")
    directory, _, team_id = prefix.rpartition("::")
    context.requested_directory = directory or context.requested_directory
    context.team_id = team_id or context.team_id
    return recipients


def split_comma_separated(values: tuple[str, ...]) -> list[str]:
    """Return the items of `values`, each of which can be a comma-separated list."""
    return [item for value in values for item in value.split(",")]


def read_text(file: IO[bytes]) -> str:
    """Return the contents of `file`. Raise if it exceeds the body size limit or is not UTF-8."""
    data = file.read(limits.MAX_BODY_BYTES + 1)
    limits.check_body_size(len(data))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValidationError(
            reason="not_utf8",
            message=f"{file.name} is not UTF-8 text (at byte {error.start}).",
            action="Save it as UTF-8.",
        ) from None


@define_command("inbox", print_inbox)
@click.argument("agent")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    help=f"Show the last N messages. Default: {_DEFAULT_INBOX_LIMIT}, or all with --since.",
)
@click.option("--since", metavar="TIME", help="The earliest time to show: 2h, 14:05, or ISO 8601.")
@click.option("--message", "message_id", metavar="ID", help="Show only this message.")
def show_inbox(
    context: Context, agent: str, limit: int | None, since: str | None, message_id: str | None
) -> InboxReply:
    """Show the latest messages to an agent, `leader` or `operator`."""
    from teamlog.infra.queries import teams
    from teamlog.tools.time_arguments import parse_log_point

    start_timestamp = parse_log_point(since) or ""
    if not isinstance(start_timestamp, str):
        raise click.BadParameter("it is not a time.", param_hint="--since")
    if limit is None and since is None:
        limit = _DEFAULT_INBOX_LIMIT
    agent_id, messages = teams.read_inbox(
        context.open_repository(),
        context.team_id,
        agent,
        limit=None if limit is None else limit + 1,  # the extra one shows that there are more
        since=start_timestamp,
        message_id=message_id,
    )
    has_more = limit is not None and len(messages) > limit
    if has_more:
        del messages[0]
    return {
        "ok": True,
        "agent_id": agent_id,
        "messages": messages,
        "since": since,
        "more": has_more,
    }


def _print_release_result(reply: ReleaseMessageReply) -> None:
    click.echo(f"{reply['status']} {reply['message_id']}")


@define_command("release", _print_release_result)
@click.argument("message_id")
@click.option(
    "--resend",
    "--continue",
    "resend",
    is_flag=True,
    help="Deliver the message, because it was not received or is held.",
)
@click.option("--drop", is_flag=True, help="Discard the message. Also cancels a queued message.")
def release_message(
    context: Context, message_id: str, resend: bool, drop: bool
) -> ReleaseMessageReply:
    """Resend or drop an uncertain or held message."""
    if resend == drop:
        raise click.UsageError("Give one of --resend (or --continue) and --drop.")
    resolution = "drop" if drop else "resend"
    return context.send_command("release", message_id=message_id, resolution=resolution)
