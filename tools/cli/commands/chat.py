"""The `chat` commands, which connect a team to a chat service."""

from __future__ import annotations

import secrets
import sys
from typing import TYPE_CHECKING

import click

from teamlog.tools.cli.context import Context, define_subcommand
from teamlog.tools.formatting.terminal import escape_control_characters, print_note, print_table

if TYPE_CHECKING:
    from teamlog.projections.replies.chat import ChatStatusReply

_SERVICE_ARGUMENT = click.argument(
    "service", type=click.Choice(["telegram", "wecom"], case_sensitive=False)
)
_PHRASE_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # without characters that look alike
_PHRASE_GROUP_COUNT = 4
_PHRASE_GROUP_LENGTH = 4
_MAX_SECRET_BYTES = 4096


@click.group("chat")
def chat_group() -> None:
    """Connect the team to Telegram or WeCom."""


def _print_chat_status(reply: ChatStatusReply) -> None:
    if not reply["services"]:
        click.echo("No bot is connected. To connect one: teamlog chat connect")
        return
    if not reply["running"]:
        print_note("The team is stopped, and its bots with it.")
    if phrase := reply.get("phrase"):
        click.echo("Within 10 minutes, send this to the bot in a private chat:\n")
        click.secho(f"  {phrase}", bold=True)
        return
    bot_rows = [
        (service, bot["bot_id"], "down" if bot["fault"] else "ok", bot["fault"])
        for service, bot in reply["services"].items()
    ]
    print_table(bot_rows, status_column=2)
    allowed_addresses = ", ".join(reply["allowed"]) or "nobody (teamlog chat pair)"
    click.echo(f"Allowed: {escape_control_characters(allowed_addresses)}")
    if reply["home"]:
        click.echo(f"Requests and questions go to {escape_control_characters(reply['home'])}.")
    post_rows = [
        (post["id"], post["chat"], post["status"], post["detail"], post["action"])
        for post in reply["outbox"]
    ]
    print_table(post_rows, status_column=2)


def _generate_pairing_phrase() -> str:
    groups = []
    for _ in range(_PHRASE_GROUP_COUNT):
        characters = [secrets.choice(_PHRASE_ALPHABET) for _ in range(_PHRASE_GROUP_LENGTH)]
        groups.append("".join(characters))
    return "-".join(groups)


def _start_pairing(context: Context) -> ChatStatusReply:
    """Send the digest of a new pairing phrase, and return the reply with the phrase added."""
    from teamlog.domain.chat.inbound import hash_pairing_phrase

    phrase = _generate_pairing_phrase()
    reply: ChatStatusReply = context.send_command("chat-pair", digest=hash_pairing_phrase(phrase))
    if not reply["ok"]:
        return reply
    return {**reply, "phrase": phrase}


def _read_secret() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("The bot's token or secret", hide_input=True, err=True)).strip()
    return sys.stdin.buffer.read(_MAX_SECRET_BYTES).decode("utf-8-sig").strip()


@define_subcommand(chat_group, "connect", _print_chat_status)
@_SERVICE_ARGUMENT
@click.option("--bot-id", help="The WeCom BotID. A Telegram token contains its bot id.")
@click.option("--url", help="Override the service's API URL.")
@click.option("--force", is_flag=True, help="Connect the bot even if another team uses it.")
def connect_bot(
    context: Context, service: str, bot_id: str | None, **options: object
) -> ChatStatusReply:
    """Connect a bot. Its token or secret is read from a prompt or from stdin."""
    if service == "wecom" and not bot_id:
        raise click.UsageError("WeCom needs --bot-id.")
    secret = _read_secret()
    if service == "telegram":
        bot_id = secret.partition(":")[0]
        if not bot_id.isdecimal():
            raise click.UsageError("A Telegram token looks like 123456:ABC…, from @BotFather.")
    reply: ChatStatusReply = context.send_command(
        "chat-connect", service=service, bot_id=bot_id, secret=secret, **options
    )
    is_paired = any(address.startswith(service) for address in reply.get("allowed", ()))
    if reply["ok"] and not is_paired:
        return _start_pairing(context)
    return reply


@define_subcommand(chat_group, "pair", _print_chat_status)
def pair_user(context: Context) -> ChatStatusReply:
    """Generate a phrase that authorizes the first user who sends it to the bot."""
    return _start_pairing(context)


@define_subcommand(chat_group, "allow", _print_chat_status)
@click.argument("address")
def allow_address(context: Context, address: str) -> ChatStatusReply:
    """Authorize a user, or all members of a chat. Send /id in the chat to see its address."""
    return context.send_command("chat-allow", address=address)


@define_subcommand(chat_group, "revoke", _print_chat_status)
@click.argument("address")
def revoke_address(context: Context, address: str) -> ChatStatusReply:
    """Remove a user or a chat from the allowlist."""
    return context.send_command("chat-allow", address=address, revoke=True)


@define_subcommand(chat_group, "disconnect", _print_chat_status)
@_SERVICE_ARGUMENT
def disconnect_bot(context: Context, service: str) -> ChatStatusReply:
    """Delete a bot's secret, and the allowlist of its service."""
    return context.send_command("chat-disconnect", service=service)


@define_subcommand(chat_group, "status", _print_chat_status)
def show_chat_status(context: Context) -> ChatStatusReply:
    """Show the bots, the allowlist and the queued posts."""
    from teamlog.projections.views.chat import build_chat_status_view

    return {"ok": True, **build_chat_status_view(context.read_corrected_stream().team)}
