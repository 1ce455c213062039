"""Receipts: the messages that carry a route's answer to its receiver, or to an ancestor's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from shlex import quote
from typing import NamedTuple

from teamlog.domain import text
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageCanceled, MessageRerouted
from teamlog.domain.events.routes import RouteAnswered, RouteMarked, RouteReport
from teamlog.domain.git.results import describe_changes, describe_command
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import (
    derive_message_id,
    derive_receipt_id,
    derive_result_id,
    derive_successor_id,
)
from teamlog.domain.routes import job_rules, ledger
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

# With these statuses, the body of a report is the owner's own text.
_OWNER_AUTHORED_STATUSES = ("done", "need")


class _Destination(NamedTuple):
    """Where a receipt is sent."""

    recipient: str
    served_route_id: str | None  # the recipient's own route, which the receipt's turn serves
    removed_receivers: list[str]  # skipped, because they have left the team
    is_dead_letter: bool = False  # no receiver remains, so the recipient is the default one


def create_receipt(
    history: TeamHistory, route: Route, report_position: int, remarks: Sequence[str] = ()
) -> MessageAccepted:
    """Return the receipt for the `RouteReport` at `report_position`, with `remarks` appended."""
    report = history.get_event(report_position, RouteReport)
    destination = _find_destination(history, route)
    if isinstance(report, RouteAnswered):
        message_id = derive_receipt_id(route.id, report.revision)
    else:
        message_id = derive_message_id(f"receipt {route.id} at {report_position}")
    has_envelope = isinstance(report, RouteAnswered) and report.envelope is not None
    is_from_owner = has_envelope or report.status in _OWNER_AUTHORED_STATUSES
    paragraphs = [
        _format_header(history.team, route, report, destination),
        text.strip_markers(report.body),
        _describe_work(history, route) if isinstance(report, RouteAnswered) else "",
        *remarks,
        *_iter_next_steps(history, route, report, destination),
    ]
    return MessageAccepted(
        message_id=message_id,
        recipient=destination.recipient,
        sender=report.owner if is_from_owner else COORDINATOR,
        content="\n\n".join(paragraph for paragraph in paragraphs if paragraph),
        kind="receipt",
        task_id=route.task_id,
        route_id=route.id,
        serves=destination.served_route_id,
        told_at=report_position,
        chat=route.chat if destination.recipient == OPERATOR else None,
    )


def _describe_work(history: TeamHistory, route: Route) -> str:
    """Return what teamlog itself observed: the route's commits, and its check if that passed."""
    sentences = []
    if changes := history.find_changes(route):
        sentences.append(describe_changes(changes))
    check = history.find_last_check(route)
    if check and check.has_passed and route.owner != COORDINATOR:
        sentences.append(f"The check {describe_command(check)}.")
    return " ".join(sentences)


def _format_header(team: Team, route: Route, report: RouteReport, destination: _Destination) -> str:
    lines = [
        f"Route {route.id} by {report.owner}: {report.status} (asked by {route.asker}).",
        f"Task: {route.summary}",
    ]
    if isinstance(report, RouteAnswered):
        if report.envelope:
            lines.append(f"Result id: {derive_result_id(route.id, report.revision)}")
        if report.revision > 1:
            lines.append(f"Late: revision {report.revision} replaces the last.")
    if job := job_rules.get_route_job(team, route):
        progress = job_rules.format_outcome_counts(job_rules.count_outcomes(job))
        lines.append(f"Job {job.id} ({job.title}): {progress}.")
    if destination.removed_receivers:
        receivers = ", ".join(destination.removed_receivers)
        prefix = "Dead letter: " if destination.is_dead_letter else ""
        lines.append(f"{prefix}{receivers} left the team, so this comes to you.")
    return "\n".join(lines)


def _find_destination(history: TeamHistory, route: Route) -> _Destination:
    """Find the nearest receiver that is still in the team, from `route` up to its root."""
    team = history.team
    removed_receivers: list[str] = []
    for ancestor in ledger.iter_route_and_ancestors(history, route):
        receiver = ancestor.receiver
        if team.has_participant(receiver) and not (removed_receivers and receiver == OPERATOR):
            served_route_id = ancestor.parent
            parent = history.find_route(ancestor.parent)
            while parent and parent.owner == COORDINATOR:  # no turn serves a plan or a merge
                served_route_id = parent.parent
                parent = history.find_route(parent.parent)
            return _Destination(
                recipient=receiver,
                served_route_id=served_route_id,
                removed_receivers=removed_receivers,
            )
        if receiver != OPERATOR:
            removed_receivers.append(receiver)
    return _Destination(
        recipient=LEADER if team.lease.owner and route.owner != LEADER else OPERATOR,
        served_route_id=None,
        removed_receivers=removed_receivers,
        is_dead_letter=True,
    )


def _iter_next_steps(
    history: TeamHistory, route: Route, report: RouteReport, destination: _Destination
) -> Iterator[str]:
    """Yield the paragraphs that tell the recipient of a receipt what to do next."""
    if isinstance(report, RouteMarked):
        yield f"It waits for you: {format_follow_up_hint(route, destination.recipient)}"
    elif (
        route.node_id
        and job_rules.get_route_job(history.team, route)
        and route.outcome == route.first_outcome
    ):
        hint = format_review_hint(
            job_id=str(route.job_id), node_id=route.node_id, reader=destination.recipient
        )
        yield f"It waits for your review: {hint}"
    served_route = history.find_route(destination.served_route_id)
    if not served_route:
        return
    if not served_route.outcome:
        yield (
            f"You owe {served_route.id} to {served_route.receiver}. "
            "Once you await nothing more for it, your final text answers it."
        )
    elif served_route.outcome.status == "canceled":
        yield f"Late: your own {served_route.id} was canceled, so nothing more is needed."
    else:
        yield (
            f"Late: your own {served_route.id} is settled. "
            f"A RESULT: now goes to {served_route.receiver}."
        )


def format_follow_up_hint(route: Route, reader: str) -> str:
    """Return the command or tool call with which `reader` follows up `route`."""
    if reader == OPERATOR:
        return f'teamlog send {route.owner} --re {route.id} "…"'
    return f'send_message(to="{route.owner}", re="{route.id}", content=…), or cancel it.'


def format_review_hint(job_id: str, node_id: str, reader: str) -> str:
    """Return the command or tool call with which `reader` accepts or rejects a plan node."""
    if reader == OPERATOR:
        return f"teamlog plan accept {job_id} {quote(node_id)} (or reject)"
    return f'plan(action="accept" or "reject", job="{job_id}", node="{node_id}")'


def reroute_receipts(history: TeamHistory, agent_id: str) -> Iterator[Event]:
    """Send the receipts that are queued for the removed agent `agent_id` to the next receiver."""
    for message in list(history.team.inboxes[agent_id].waiting.values()):
        if message.kind != "receipt":
            continue
        route = history.find_route(message.route_id)
        if not route:
            continue
        report_position = history.get_event(message.accepted_position, MessageAccepted).told_at
        assert report_position
        new_receipt = replace(
            create_receipt(history, route, report_position),
            message_id=derive_successor_id(message.id),
        )
        if (
            new_receipt.recipient == OPERATOR
            and history.get_event(report_position, RouteReport).status == "canceled"
        ):
            yield MessageCanceled(message_id=message.id, recipient=agent_id)
        else:
            yield new_receipt  # first, so that the route is not evicted from memory
            yield MessageRerouted(
                message_id=message.id, recipient=agent_id, successor=new_receipt.message_id
            )
