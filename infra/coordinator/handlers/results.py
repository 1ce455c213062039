"""Handlers that return answers. Each marks the receipts as taken, so that none is also pasted."""

from __future__ import annotations

import asyncio
import os
from bisect import bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING

from teamlog.domain import text
from teamlog.domain.commands.routes import CollectAnswers, WaitForAnswers
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageConsumed
from teamlog.domain.events.routes import ReceiptsCollected, RouteAnswered, RouteReport
from teamlog.domain.ids import derive_result_id, derive_successor_id
from teamlog.domain.routes import envelopes, obstacle_lookup, waiting
from teamlog.domain.routes.waiting import WaitTarget
from teamlog.domain.state.agents import OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.log.stream import Stream
from teamlog.infra.queries import teams
from teamlog.projections.index_keys import OPERATOR_RECEIPTS_SUBJECT
from teamlog.projections.views import team_agent_compat
from teamlog.projections.views.changes import WorkView, build_work_view
from teamlog.projections.views.waiting import build_answer_view, build_wait_result

if TYPE_CHECKING:
    from teamlog.domain.replies import ErrorFields
    from teamlog.projections.replies.messages import DeliveryReply
    from teamlog.projections.replies.routes import CollectedResult, CollectReply, WaitReply
    from teamlog.projections.views.waiting import AnswerView, WaitResultView

_MAX_RECEIPTS_PER_BATCH = 200
_MAX_NAMES_IN_ERROR = 20
_SUCCESSFUL_STATUSES = ("done", "need")
_TAKE_STEP = "take"  # the commit that marks receipts as taken


@register_handler(WaitForAnswers)
async def wait_for_answers(context: CommandContext, command: WaitForAnswers) -> WaitReply:
    """Wait until `command.need` of the targets have ended, and return a result for each target."""
    caller = await context.authorize_member()
    history = context.history
    take_step = context.create_step(_TAKE_STEP)
    targets = waiting.resolve_targets(history, command, caller)
    if not command.on:
        answered_targets = await _list_answered_targets(take_step)
        targets = list(dict.fromkeys([*answered_targets, *targets]))
    required_count = min(command.need or len(targets), len(targets))

    def have_enough_ended() -> bool:
        has_ended = (waiting.is_wait_over(context.team, target) for target in targets)
        if required_count == len(targets):
            return all(has_ended)
        return sum(has_ended) >= required_count

    def list_notice_ids() -> list[str]:
        """A tool call cannot print progress, so it returns once its caller has a notice to read."""
        if context.request.client_wait.send_progress:
            return []
        return waiting.list_obstacle_notices(context.team, caller, targets)

    if not take_step.is_retry:
        await wait_with_progress(
            context,
            list_targets=lambda: targets,
            is_finished=lambda: have_enough_ended() or bool(list_notice_ids()),
            timeout_s=command.timeout_s,
        )
        await take_step.recheck_authorization()  # so that `execute` sees the state read below
    is_settled = have_enough_ended()
    notice_ids = list_notice_ids()

    def decide_events() -> list[Event]:
        notices = [
            MessageConsumed(message_id=notice_id, recipient=caller) for notice_id in notice_ids
        ]
        return [*waiting.take_receipts(history, caller, targets), *notices]

    taken_ids = _list_taken_ids(await take_step.execute(decide_events))
    results = [build_wait_result(history, caller, target, taken_ids) for target in targets]
    if is_settled:
        reply: WaitReply = {"ok": True, "status": "settled", "results": results}
        if error_fields := _check_results(results, required_count):
            return {**reply, **error_fields}
        return reply
    return _build_unsettled_reply(context.team, results, has_notice=bool(notice_ids))


@register_handler(CollectAnswers)
async def collect_answers(context: CommandContext, command: CollectAnswers) -> CollectReply:
    """Return one batch of the caller's unread answers, oldest first."""
    caller = await context.authorize_member()
    history = context.history
    cursor_position = 0  # only the operator has a cursor
    if caller == OPERATOR:
        receipts, cursor_position = await _scan_operator_receipts(context)
        receipt_ids = [receipt.message_id for receipt in receipts]
    else:
        queue = context.team.inboxes[caller].waiting.values()
        receipt_ids = [message.id for message in queue if message.kind == "receipt"]
        receipt_ids = receipt_ids[:_MAX_RECEIPTS_PER_BATCH]

    def decide_events() -> list[Event]:
        events: list[Event] = [
            MessageConsumed(message_id=receipt_id, recipient=caller)
            for receipt_id in receipt_ids
            if waiting.is_receipt_queued(history, caller, receipt_id)
        ]
        if cursor_position > context.team.ledger.collected_position:
            events.append(ReceiptsCollected(through=cursor_position))
        return events

    events = await context.create_step(_TAKE_STEP).execute(decide_events)
    results = []
    collected_envelopes = []
    for taken_id in _list_taken_ids(events):
        if receipt := history.find_accepted_message(taken_id):
            result, envelope = _build_collected_result(history, receipt)
            results.append(result)
            collected_envelopes.append(envelope)
    return {
        "ok": True,
        "collected": collected_envelopes,
        "collected_results": results,
        "more": len(receipt_ids) == _MAX_RECEIPTS_PER_BATCH,
        "delivered_messages": [],
        "invalid_results": [],
        "results": {**team_agent_compat.count_results(context.team), "collected": len(results)},
        "state_file": context.workspace.log_display_name,
        "coordinator": teams.get_coordinator_status(context.workspace, os.getpid()),
    }


async def wait_with_progress(
    context: CommandContext,
    list_targets: Callable[[], list[WaitTarget]],
    is_finished: Callable[[], bool],
    timeout_s: float,
) -> None:
    """Wait for `is_finished`, and send the client each obstacle of the targets as it appears."""
    send_progress = context.request.client_wait.send_progress
    reported_causes: set[str] = set()

    def report_and_check() -> bool:
        team = context.team
        if send_progress and obstacle_lookup.has_any_obstacle(team):
            for target in list_targets():
                for route, (cause, action) in obstacle_lookup.list_obstacles(team, target.route_id):
                    if cause not in reported_causes:
                        reported_causes.add(cause)
                        send_progress(f"{route.id} is held up: {cause} → {action}")
        return is_finished()

    await context.wait_until(report_and_check, timeout_s)


async def add_answers_to_replies(
    context: CommandContext, replies: list[DeliveryReply], timeout_s: float
) -> list[DeliveryReply]:
    """Wait for the answers to the messages that `replies` describe, and add them to the replies.

    A message whose delivery is blocked is not waited for.
    """
    history = context.history

    def is_answered(reply: DeliveryReply) -> bool:
        if not reply["route_id"]:
            return False
        return waiting.has_answer(context.team, _resolve_target(history, reply).route_id or "")

    pending_replies = [
        reply
        for reply in replies
        if reply["route_id"] and (reply["ok"] or reply["status"] == "canceled")
    ]
    await wait_with_progress(
        context,
        list_targets=lambda: [_resolve_target(history, reply) for reply in pending_replies],
        is_finished=lambda: all(is_answered(reply) for reply in pending_replies),
        timeout_s=timeout_s,
    )
    await context.recheck_authorization()  # also on a retry, which `execute` does not check

    def decide_events() -> list[Event]:
        targets = [_resolve_target(history, reply) for reply in replies if is_answered(reply)]
        return waiting.take_receipts(history, context.caller, targets)

    taken_ids = _list_taken_ids(await context.create_step(_TAKE_STEP).execute(decide_events))
    final_replies = []
    for reply in replies:
        if is_answered(reply):
            final_replies.append(_add_answer(context, reply, taken_ids))
        elif reply["route_id"] and reply in pending_replies:
            final_replies.append({**reply, **_describe_timeout(context.team, [reply["route_id"]])})
        else:
            final_replies.append(reply)
    return final_replies


def _resolve_target(history: Stream, reply: DeliveryReply) -> WaitTarget:
    """Return the route of the message in `reply`, or of its successor if it was rerouted."""
    route_id = reply["route_id"]
    message_id = reply["message_id"]
    if reply["leg"] > 1:
        while successor := history.find_accepted_message(derive_successor_id(message_id)):
            route_id = successor.route_id
            message_id = successor.message_id
    return WaitTarget(route_id=route_id, owner=reply["to"])


def _add_answer(
    context: CommandContext, reply: DeliveryReply, taken_ids: list[str]
) -> DeliveryReply:
    """Return `reply` with its delivery status replaced by its route's outcome."""
    history = context.history
    target = _resolve_target(history, reply)
    route = history.find_route(target.route_id)
    assert route
    if context.caller == OPERATOR:  # it has no pane, so this is its only way to get the answer
        outcome = build_answer_view(history, route, context.caller)
    else:
        outcome = build_wait_result(history, context.caller, target, taken_ids)
    reply = reply.copy()
    reply.pop("error", None)
    reply.pop("action", None)
    reply |= {
        "reason": None,
        "ok": True,
        "status": "answered",
        "route_id": route.id,
        "outcome": outcome,
    }
    status = _get_outcome_status(outcome)
    if status not in _SUCCESSFUL_STATUSES:
        reply |= {
            "ok": False,
            "reason": status,
            "error": f"{route.id} ended as {status}.",
            "action": outcome.get("action") or f"teamlog peek {route.owner}",
        }
    return reply


def _list_taken_ids(events: list[Event]) -> list[str]:
    return [event.message_id for event in events if isinstance(event, MessageConsumed)]


async def _list_answered_targets(take_step: CommandContext) -> list[WaitTarget]:
    """Return the routes that were answered before this wait, or during an earlier attempt at it."""
    history = take_step.history
    taken_ids = _list_taken_ids(take_step.list_stored_events())
    receipts = [history.find_accepted_message(taken_id) for taken_id in taken_ids]
    if take_step.caller == OPERATOR:
        unread_receipts, _ = await _scan_operator_receipts(take_step)
        receipts.extend(unread_receipts)
    routes = [history.find_route(receipt.route_id) for receipt in receipts if receipt]
    return [WaitTarget(route_id=route.id, owner=route.owner) for route in routes if route]


async def _scan_operator_receipts(context: CommandContext) -> tuple[list[MessageAccepted], int]:
    """Return a batch of the operator's oldest untaken receipts, and the last position scanned."""
    history = context.history
    start_position = context.team.ledger.collected_position
    positions = context.runtime.repository.retry_after_rebuild(
        lambda: history.index.list_positions(OPERATOR_RECEIPTS_SUBJECT, start_position)
    )
    new_positions = positions[bisect_right(positions, start_position) :]
    receipts: list[MessageAccepted] = []
    last_position = start_position
    for scanned_count, position in enumerate(new_positions, start=1):
        last_position = position
        receipt = history.get_event(position, MessageAccepted)
        if not history.was_message_consumed(receipt.message_id):
            receipts.append(receipt)
        if len(receipts) == _MAX_RECEIPTS_PER_BATCH:
            break
        if scanned_count % _MAX_RECEIPTS_PER_BATCH == 0:
            await asyncio.sleep(0)  # a long scan must not block delivery
    return receipts, last_position


def _build_collected_result(
    history: Stream, receipt: MessageAccepted
) -> tuple[CollectedResult, envelopes.Envelope]:
    assert receipt.told_at
    report = history.get_event(receipt.told_at, RouteReport)
    envelope = envelopes.convert_report_to_envelope(report, receipt.task_id or report.route_id)
    answer_id = None
    work_view: WorkView = {}
    if isinstance(report, RouteAnswered):
        answer_id = derive_result_id(report.route_id, report.revision)
        route = history.find_route(report.route_id)
        assert route
        work_view = build_work_view(history, route)
    result: CollectedResult = {
        "agent_id": envelope["agent_id"],
        "task_id": envelope["task_id"],
        "status": envelope["status"],
        "summary": envelope["summary"],
        "tests": envelope["tests"],
        "result_id": answer_id,
        "route_id": report.route_id,
        "created_at": history.get_record(receipt.told_at).ts,
        "outcome": {"status": report.status, "body": text.strip_markers(report.body), **work_view},
    }
    return result, envelope


def _check_results(results: list[WaitResultView], required_count: int) -> ErrorFields | None:
    """Return the reply's error fields if fewer than `required_count` of `results` succeeded."""
    ended_results = [result for result in results if result["status"] != "pending"]
    failures = [
        result
        for result in ended_results
        if result["route_id"]
        and _get_outcome_status(result) not in (*_SUCCESSFUL_STATUSES, "needs_you")
    ]
    if not failures or len(ended_results) - len(failures) >= required_count:
        return None
    failure = failures[0]
    status = _get_outcome_status(failure)
    if status == "stale":
        error = f"{failure['owner']} is idle, and has not answered {failure['route_id']}."
    else:
        error = f"{failure['route_id']} ended as {status}."
    action = failure.get("action") or f"teamlog why {failure['route_id']}"
    return {"ok": False, "reason": status, "error": error, "action": action}


def _get_outcome_status(result: AnswerView) -> str:
    """An answer that was returned or pasted before has its status under `outcome_status`."""
    return result.get("outcome_status") or result["status"]


def _build_unsettled_reply(
    team: Team, results: list[WaitResultView], has_notice: bool
) -> WaitReply:
    """Return the reply to a wait that timed out, or that ended for a notice of an obstacle."""
    pending_results = [result for result in results if result["status"] == "pending"]
    blocked_result = next((result for result in pending_results if "detail" in result), None)
    if has_notice and blocked_result:
        return {
            "status": "held_up",
            "results": results,
            "ok": False,
            "reason": "held_up",
            "error": f"{blocked_result['route_id']} is held up: {blocked_result['detail']}.",
            "action": blocked_result["action"],
        }
    pending_ids = [result["route_id"] or result["owner"] for result in pending_results]
    return {"status": "timeout", "results": results, **_describe_timeout(team, pending_ids)}


def _describe_timeout(team: Team, pending_ids: list[str]) -> ErrorFields:
    """Return the error fields for a timeout on `pending_ids`, which are route or agent ids."""
    listed_ids = " ".join(pending_ids[:_MAX_NAMES_IN_ERROR])
    error = f"Timed out with no answer on {listed_ids}."
    for pending_id in pending_ids:
        for route, (cause, action) in obstacle_lookup.list_obstacles(team, pending_id):
            return {
                "ok": False,
                "reason": "timeout",
                "error": f"{error} {route.id} is held up: {cause}.",
                "action": action,
            }
    return {
        "ok": False,
        "reason": "timeout",
        "error": f"{error} The work continues.",
        "action": f"teamlog wait {listed_ids}",
    }
