"""Alerts: what needs the operator, as posts in the outbox that go to a command or a URL.

An alert is sent at most once, like a chat post. All that wait for one address are sent together.
"""

from collections.abc import Iterator
from typing import Literal, TypedDict

from teamlog.domain import text
from teamlog.domain.chat import outbox
from teamlog.domain.events.agents import AgentDied
from teamlog.domain.events.approvals import ApprovalRequested
from teamlog.domain.events.base import Event
from teamlog.domain.events.chat import PostReleased, PostSendFailed, PostSendStarted, PostSent
from teamlog.domain.events.jobs import NodeEnded
from teamlog.domain.events.merges import BatchBlocked
from teamlog.domain.events.messages import MessageAccepted, MessageHeld
from teamlog.domain.events.routes import RouteAnswered, RouteReport, RouteStalled
from teamlog.domain.events.tasks import ObstacleReported
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.events.usage import BudgetReached
from teamlog.domain.history import TeamHistory
from teamlog.domain.messages.reasons import explain_reason
from teamlog.domain.state.agents import SILENCE_REASON
from teamlog.domain.state.chat import ALERT_SERVICE, Post
from teamlog.domain.state.teams import Team
from teamlog.domain.usage import budgets

COMMAND_ADDRESS = f"{ALERT_SERVICE}:command"

_MAX_SEND_ATTEMPTS = 8
_MAX_BATCH_SIZE = 50
_MAX_CAUSE_CHARACTERS = 200
_KIND_BY_OBSTACLE = {"rate_limited": "rate_limited", SILENCE_REASON: "agent_silent"}

SendStatus = Literal["sent", "waiting", "failed", "uncertain"]


class Alert(TypedDict):
    """An element of `alerts` in the input of `notify_command`."""

    kind: str
    id: str  # of the request, route, agent, message or budget
    text: str
    action: str
    position: int
    ts: str


def list_addresses(settings: TeamStarted | None) -> list[str]:
    if not settings:
        return []
    addresses = [COMMAND_ADDRESS] if settings.notify_command else []
    return addresses + [f"{ALERT_SERVICE}:{url_id}" for url_id in settings.notify_url_ids or ()]


def list_posts(team: Team, status: str) -> list[Post]:
    return [post for post in team.chat.iter_service_posts(ALERT_SERVICE) if post.status == status]


def begin_send(history: TeamHistory, address: str) -> Iterator[Event]:
    """Store the intent to send the waiting alerts for `address`, and drop the obsolete ones."""
    is_configured = address in list_addresses(history.team.settings)
    posts = [post for post in list_posts(history.team, "waiting") if post.chat == address]
    for post in posts[:_MAX_BATCH_SIZE]:
        if is_configured and not _is_resolved(history, post):
            yield PostSendStarted(post_id=post.id, chunk=0)
        else:
            yield PostReleased(post_id=post.id, resolution="drop")


def end_send(team: Team, post_ids: list[str], status: SendStatus, cause: str) -> Iterator[Event]:
    """Store the outcome of one attempt to send `post_ids`. `waiting` means: try again."""
    cause = cause[:_MAX_CAUSE_CHARACTERS]
    for post in list_posts(team, "sending"):
        if post.id not in post_ids:
            continue
        if status == "sent":
            yield PostSent(post_id=post.id)
        elif status == "waiting" and post.attempt_count >= _MAX_SEND_ATTEMPTS:
            yield PostSendFailed(post_id=post.id, status="failed", cause=cause)
        else:
            yield PostSendFailed(post_id=post.id, status=status, cause=cause)


def _is_resolved(history: TeamHistory, post: Post) -> bool:
    """Return whether the cause of the alert was dealt with before the alert could be sent."""
    event = history.get_record(post.source_position).event
    if isinstance(event, AgentDied):
        return history.team.get_agent(event.agent_id).status != "dead"
    if isinstance(event, MessageHeld):
        return event.message_id not in history.team.inboxes[event.recipient].held
    return outbox.is_stale(history, event)


def build_alert(history: TeamHistory, post: Post) -> Alert:
    record = history.get_record(post.source_position)
    kind, subject_id, description, action = _describe_event(history, record.event)
    return {
        "kind": kind,
        "id": subject_id,
        "text": description,
        "action": action,
        "position": record.position,
        "ts": record.ts,
    }


def _describe_event(history: TeamHistory, event: Event) -> tuple[str, str, str, str]:
    """Return the `kind`, `id`, `text` and `action` of the alert for `event`."""
    team = history.team
    match event:
        case ApprovalRequested():
            description = f"{event.agent_id} asks to use {event.tool}: {event.detail}"
            return "approval", event.approval_id, description, "teamlog approvals"
        case MessageAccepted():
            description = f"{event.sender} asks: {event.content}"
            if event.told_at:
                report = history.get_event(event.told_at, RouteReport)
                description = f"{report.owner} needs an answer: {text.strip_markers(report.body)}"
            return "question", str(event.route_id), description, "teamlog approvals"
        case NodeEnded():
            description = f"{event.node} of {event.job_id} waits for your review."
            return "review", event.job_id, description, "teamlog approvals"
        case AgentDied():
            action = explain_reason(team, "recipient_dead", event.agent_id).action
            return "agent_dead", event.agent_id, f"{event.agent_id} died: {event.reason}.", action
        case ObstacleReported():
            kind = _KIND_BY_OBSTACLE.get(event.reason, "agent_blocked")
            return kind, event.agent_id, f"{event.detail}.", event.action
        case MessageHeld():
            cause, action = explain_reason(team, event.reason, event.recipient, event.message_id)
            description = f"A message to {event.recipient} is held: {cause}."
            return "message_held", event.message_id, description, action
        case RouteStalled():
            description = f"{event.route_id} has no answer, and its agent is idle."
            return "task_stalled", event.route_id, description, f"teamlog why {event.route_id}"
        case BudgetReached():
            return "budget", event.name, budgets.describe_threshold(event), "teamlog budget"
        case BatchBlocked():
            description = f"The merge into {event.target} waits: {event.detail}"
            return "merge_blocked", event.route_ids[0], description, "teamlog merges"
    assert isinstance(event, RouteAnswered)
    route = history.find_route(event.route_id)
    assert route
    if route.kind == "merge":
        return "merge_failed", route.id, event.body, f"teamlog why {route.id}"
    description = f"The plan {route.request_id} ({route.summary}) ended as {event.status}."
    return "plan_ended", route.request_id, description, "teamlog summary"
