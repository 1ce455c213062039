"""Decisions on inbound chat messages. Each allowed user acts as the operator."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from hashlib import sha256
from typing import NamedTuple

from teamlog.domain import names
from teamlog.domain.chat import outbox
from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.commands.routes import ReportResult
from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.domain.events.base import Event
from teamlog.domain.events.chat import ChatInputReceived
from teamlog.domain.history import TeamHistory
from teamlog.domain.messages.reasons import (
    explain_reason,
    get_display_status,
    get_unreachable_reason,
)
from teamlog.domain.routes import sending, settlement, turn_results
from teamlog.domain.state.agents import LEADER, OPERATOR, Agent
from teamlog.domain.state.chat import Post
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks import corrections

PAIRING_TIMEOUT = timedelta(minutes=10)
PAIRED_COMMAND = "/paired"  # stored in place of the pairing phrase

_HELP_TEXT = """\
Write to the leader, or begin with .NAME for another agent. Quote a message to answer it.
/status: who does what
/stop [NAME]: cancel the tasks from this chat
/interrupt NAME [TEXT]: stop a worker's turn, and correct it
/new NAME: give a worker a new conversation
/id: your address, for teamlog chat allow"""

_COMMAND = re.compile(r"/([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)
_ADDRESSED_MESSAGE = re.compile(
    r"[.。．]([^\s.,:，：/\\]+)[,:，：]?(?:\s+|\Z|(?<=[，：]))(.*)", re.DOTALL
)
_POST_HEADING = re.compile(r"([^\s\[]+)(?: · (r[\d.]+))?")  # an agent id, and perhaps a route id
_MAX_STATUS_ROWS = 50


class _Response(NamedTuple):
    """The effect of one inbound message. `events` may be lazy."""

    events: Iterable[Event] = ()
    reply_text: str | None = None


def hash_pairing_phrase(phrase: str) -> str:
    """Hash a pairing phrase, ignoring letter case and punctuation, which phones autocorrect."""
    normalized_phrase = re.sub("[^a-z0-9]", "", phrase.lower())
    return sha256(normalized_phrase.encode()).hexdigest()


def parse_command(text: str | None) -> tuple[str, str]:
    """Return the name and argument of the slash command in `text`, or two empty strings."""
    match = _COMMAND.fullmatch((text or "").strip())
    if not match:
        return "", ""
    argument = match[2] or ""
    return match[1].lower(), argument.removeprefix(".")


def matches_pairing_offer(team: Team, text: str | None, now: datetime) -> bool:
    """Return whether `text`, or its command argument, is the phrase of an unexpired offer."""
    offer = team.chat.pairing
    if not offer or now >= datetime.fromisoformat(offer.expires_at):
        return False
    _, argument = parse_command(text)
    return hash_pairing_phrase(argument or text or "") == offer.digest


def get_public_reply(chat_input: ChatInputReceived) -> str | None:
    """Return the reply to a command that needs no authorization, or None for any other input."""
    command, _ = parse_command(chat_input.text)
    if command in ("help", "start"):
        return _HELP_TEXT
    if command != "id":
        return None
    if chat_input.chat == chat_input.user:
        return f"You are {chat_input.user}."
    return f"You are {chat_input.user}. This chat is {chat_input.chat}."


def handle_chat_input(
    history: TeamHistory, chat_input: ChatInputReceived, quoted_text: str | None, now: datetime
) -> Iterator[Event]:
    """Yield `chat_input`, the events that it causes, and any reply. An error becomes the reply.

    `quoted_text` is the text of the bot's message that the user quoted.
    """
    yield chat_input
    try:
        response = _dispatch_input(history, chat_input, quoted_text, now)
    except TeamlogError as error:
        response = _Response(reply_text=f"{error.message} {error.action}")
    yield from response.events
    if response.reply_text:
        yield outbox.create_reply(
            history.team,
            chat=chat_input.chat,
            text=response.reply_text,
            reply_to_id=chat_input.message_id,
        )


def _dispatch_input(
    history: TeamHistory, chat_input: ChatInputReceived, quoted_text: str | None, now: datetime
) -> _Response:
    team = history.team
    command, argument = parse_command(chat_input.text)
    match command:
        case "":
            return _forward_message(history, chat_input, quoted_text, now)
        case "paired":
            greeting = f"You are paired with the team {team.config.name}.\n{_HELP_TEXT}"
            return _Response(reply_text=greeting)
        case "status":
            return _Response(reply_text=_format_status(team))
        case "stop":
            return _stop_tasks(history, chat=chat_input.chat, agent_name=argument)
        case "interrupt":
            return _interrupt_worker(team, argument, chat_input.message_id)
        case "new":
            # Only validate the name. The reset needs a launch, which a decision cannot perform.
            resolve_worker_to_reset(team, argument)
            return _Response()
        case "resend" | "skip":
            return _release_stalled_posts(team, chat=chat_input.chat, resolution=command)
    if public_reply := get_public_reply(chat_input):
        return _Response(reply_text=public_reply)
    return _Response(reply_text=f"There is no /{command[:32]}.\n{_HELP_TEXT}")


def resolve_worker_to_reset(team: Team, name: str) -> str:
    """Return the id of the worker that `/new NAME` resets. Raise if `name` is not a worker."""
    if names.normalize_name(name) in ("", LEADER):
        raise ValidationError(
            reason="no_recipient",
            message="Name a worker: /new NAME.",
            action=_format_agent_list(team),
        )
    return names.resolve_name(team, name)


def _list_agents(team: Team) -> list[Agent]:
    """Return the leader, if the team has one, and the workers."""
    if team.lease.owner:
        return [team.leader, *team.list_members()]
    return team.list_members()


def _format_agent_list(team: Team) -> str:
    return "The team: " + ", ".join(f".{agent.id}" for agent in _list_agents(team))


def _forward_message(
    history: TeamHistory, chat_input: ChatInputReceived, quoted_text: str | None, now: datetime
) -> _Response:
    """Send the text of `chat_input` to an agent, or answer that agent's open question with it."""
    team = history.team
    if chat_input.text is None:
        return _Response(reply_text="Only text can be passed on.")
    agent_id, text, route = _resolve_recipient(
        team, text=chat_input.text.strip(), quoted_text=quoted_text
    )
    if agent_id == LEADER and not team.lease.owner:
        agent_list = _format_agent_list(team)
        return _Response(reply_text=f"This team has no leader. Begin with a name.\n{agent_list}")
    if route and route.owner == OPERATOR:
        report = ReportResult(summary=text, route=route.id)
        return _Response(events=turn_results.report_result(history, report, OPERATOR))

    command = SendMessage(
        to=agent_id,
        content=text,
        message_id=chat_input.message_id,
        re=route.id if route else None,
        chat=chat_input.chat,
    )
    _, events = sending.accept_messages(
        history, command, sender=OPERATOR, command_id=chat_input.message_id, now=now
    )
    return _Response(events=events, reply_text=_describe_delivery_delay(team, agent_id))


def _resolve_recipient(
    team: Team, text: str, quoted_text: str | None
) -> tuple[str, str, Route | None]:
    """Return the recipient's id, `text` without its address, and the route that it answers."""
    agent_id = LEADER
    quoted_route_id = None
    quoted_heading = _POST_HEADING.match(quoted_text or "")
    if address := _ADDRESSED_MESSAGE.fullmatch(text):
        agent_id = names.resolve_name(team, address[1], [LEADER])
        text = address[2]
    elif quoted_heading and quoted_heading[1] in team.inboxes:
        agent_id = names.resolve_name(team, quoted_heading[1], [LEADER])
        quoted_route_id = quoted_heading[2]

    questions = [
        route
        for route in team.ledger.routes.values()
        if route.awaits_operator and agent_id in (route.owner, route.receiver)
    ]
    if quoted_route_id:
        questions = [route for route in questions if route.id == quoted_route_id]
    else:
        questions = [route for route in questions if route.status != "error"]
    if len(questions) > 1:
        raise ValidationError(
            reason="route_ambiguous",
            message=f"{agent_id} has {len(questions)} questions open.",
            action="Quote the one that you are answering.",
        )
    return agent_id, text, questions[0] if questions else None


def _describe_delivery_delay(team: Team, agent_id: str) -> str | None:
    """Return why a message to `agent_id` must wait. For a dead agent, the sender gets a notice."""
    agent = team.get_agent(agent_id)
    reason: str | None
    if unreachable_reason := get_unreachable_reason(team, agent):
        reason = unreachable_reason
    elif agent is team.leader and not agent.launch:
        reason = "leader_not_attached"
    elif agent.status == "stopped":
        reason = "recipient_stopped"
    elif agent.status == "blocked":
        reason = agent.reason
    else:
        reason = None
    if not reason:
        return None
    return f"It is stored, but waits: {explain_reason(team, reason, agent_id).cause}."


def _stop_tasks(history: TeamHistory, chat: str, agent_name: str) -> _Response:
    """Cancel the open routes of `chat`: those of `agent_name`, or else those of the operator."""
    team = history.team
    routes = [
        route for route in team.ledger.routes.values() if route.chat == chat and not route.outcome
    ]
    if agent_name:
        owner_id = names.resolve_name(team, agent_name, [LEADER])
        routes = [route for route in routes if route.owner == owner_id]
    else:
        routes = [route for route in routes if route.receiver == OPERATOR]
    if not routes:
        return _Response(reply_text="No task from this chat is open.")
    route_list = ", ".join(route.id for route in routes)
    return _Response(events=_cancel_routes(history, routes), reply_text=f"Canceled: {route_list}.")


def _interrupt_worker(team: Team, argument: str, message_id: str) -> _Response:
    agent_name, *correction = argument.split(maxsplit=1) or [""]
    agent = team.agents[names.resolve_name(team, agent_name)]
    events = corrections.interrupt_task(team, agent, "".join(correction), OPERATOR, message_id)
    return _Response(events=events, reply_text=f"Interrupting {agent.id}.")


def _cancel_routes(history: TeamHistory, routes: list[Route]) -> Iterator[Event]:
    for route in routes:
        if not route.outcome:  # it may have been canceled in the subtree of an earlier route
            yield from settlement.cancel_subtree(history, route, OPERATOR)


def _release_stalled_posts(team: Team, chat: str, resolution: str) -> _Response:
    posts = [
        post
        for post in team.chat.outbox.values()
        if post.chat == chat and post.status in outbox.STALLED_STATUSES
    ]
    if not posts:
        return _Response(reply_text="No message is in doubt.")
    return _Response(events=_release_posts(posts, resolution))


def _release_posts(posts: list[Post], resolution: str) -> Iterator[Event]:
    for post in posts:
        yield from outbox.release_post(post, resolution)


def _format_status(team: Team) -> str:
    rows = []
    for approval in team.approvals.values():
        rows.append(f"{approval.id}: {approval.agent_id} asks to use {approval.tool}")
    for route in team.ledger.routes.values():
        if route.awaits_operator:
            rows.append(f"{route.id} waits for your answer")
    for agent in _list_agents(team):
        rows.append(_format_agent_status(team, agent))

    lines = [f"Team {team.config.name}", *rows[:_MAX_STATUS_ROWS]]
    if len(rows) > _MAX_STATUS_ROWS:
        lines.append(f"and {len(rows) - _MAX_STATUS_ROWS:,} more")
    return "\n".join(lines)


def _format_agent_status(team: Team, agent: Agent) -> str:
    row = f"{agent.id}: {get_display_status(team, agent)}"
    route_id = agent.turn.served_route_id if agent.turn else None
    if route := team.ledger.routes.get(route_id or ""):
        row += f", {route.id} {route.summary}"
    if waiting_count := len(team.inboxes[agent.id].waiting):
        row += f" ({waiting_count:,} waiting)"
    return row
