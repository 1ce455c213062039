"""The effect on a route of its task's final text, or of a `report_result` call."""

from teamlog.domain import text
from teamlog.domain.commands.routes import ReportResult
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.agents import TurnEnding
from teamlog.domain.events.changes import AnswerSubmitted
from teamlog.domain.events.jobs import JobAnswerRejected
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import OutcomeStatus, RouteAnswered, RouteMarked, RouteProgressed
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.routes import envelopes, job_rules, ledger, settlement, worktree_rules
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.routes import Route

_MAX_SILENT_TURNS = 3
_UNCHECKED_REMARK = "This answer came after the task had ended, so it was not checked."


def apply_final_text(
    history: TeamHistory, route: Route, ending: TurnEnding, final_text: str
) -> Events:
    """Settle, mark or revise `route` according to how its task's last turn ended.

    The cases are in order of precedence.
    """
    found_markers = text.find_markers(final_text) if ending == "final" else set()
    has_result = "RESULT" in found_markers
    has_question = "NEED" in found_markers
    has_pending_work = ledger.has_pending_work(history.team, route)
    if route.status == "held" or route.work.submission_position or ending in ("interrupted", "cut"):
        return
    if route.outcome:
        is_answer = ending == "final" and not has_question
        if is_answer and _is_revision(
            history, route, final_text, has_result=has_result, has_pending_work=has_pending_work
        ):
            yield from _revise_answer(history, route, "done", final_text, envelope=None)
    elif ending == "error" and (route.is_internal or route.schedule_id):
        # No receiver would follow it up.
        yield from settlement.settle_route(history, route, status="failed", body=final_text)
    elif ending == "error" or has_question:
        marked = RouteMarked(
            route_id=route.id,
            owner=route.owner,
            status="error" if ending == "error" else "need",
            body=text.truncate_text(final_text),
        )
        yield from settlement.mark_route(history, route, marked)
    elif ending == "empty":
        if route.progress.empty_turn_count >= _MAX_SILENT_TURNS:
            reason = f"{route.owner} ended {_MAX_SILENT_TURNS} turns with no final text."
            yield from settlement.fail_route(history, route, status="silent", reason=reason)
    elif has_result or not has_pending_work:
        yield from _submit_answer(history, route, final_text, envelope=None)
    else:
        yield RouteProgressed(route_id=route.id, body=text.truncate_text(final_text))


def _submit_answer(
    history: TeamHistory, route: Route, body: str, envelope: envelopes.Envelope | None
) -> Events:
    """Settle `route`, hold the answer for verification, or return it for the job's acceptance."""
    status = envelopes.get_outcome_status(envelope) if envelope else "done"
    requirement = None
    if status == "done":
        requirement = job_rules.find_unmet_requirement(history.team, route, body, envelope)
    if requirement:
        yield from _reject_answer(route, body, requirement)
    elif route.outcome:
        yield from _revise_answer(history, route, status, body, envelope)
    elif worktree_rules.needs_verification(history.team, route):
        yield AnswerSubmitted(
            route_id=route.id,
            owner=route.owner,
            status=status,
            body=text.truncate_text(body),
            envelope=envelope,
        )
    else:
        yield from settlement.settle_route(
            history, route, status=status, body=body, envelope=envelope
        )


def _revise_answer(
    history: TeamHistory,
    route: Route,
    status: OutcomeStatus,
    body: str,
    envelope: envelopes.Envelope | None,
) -> Events:
    """No check runs for a late answer, so it cannot make a checked task `done`."""
    assert route.outcome
    is_new_success = status == "done" and route.outcome.status != "done"
    if is_new_success and worktree_rules.find_route_check(history, route):
        status = "partial"
        body = f"{body}\n\n{_UNCHECKED_REMARK}"
        if envelope:
            envelope = {**envelope, "status": "partial"}
    return settlement.settle_route(history, route, status=status, body=body, envelope=envelope)


def _reject_answer(route: Route, body: str, requirement: str) -> Events:
    yield JobAnswerRejected(
        job_id=str(route.job_id), route_id=route.id, body=text.truncate_text(body)
    )
    content = (
        f"Your answer to {route.id} was not passed on. Give all of it again, with {requirement}."
    )
    message = MessageAccepted(
        message_id=derive_message_id(f"bounce {route.id}"),
        recipient=route.owner,
        sender=route.receiver,
        content=content,
        kind="nudge",
    )
    yield create_next_leg(route, message)


def _is_revision(
    history: TeamHistory, route: Route, body: str, has_result: bool, has_pending_work: bool
) -> bool:
    """Return whether `body` supersedes the answer of the settled `route`."""
    assert route.outcome
    previous_answer = history.get_event(route.outcome.position, RouteAnswered)
    previous_text = text.strip_markers(
        previous_answer.body.removesuffix(f"\n\n{_UNCHECKED_REMARK}")
    )
    new_text = text.strip_markers(text.truncate_text(body))
    if previous_answer.status == "canceled" or new_text == previous_text:
        return False
    was_answered_by_owner = previous_answer.status == "done" or previous_answer.envelope is not None
    return has_result or not (was_answered_by_owner or has_pending_work)


def report_result(history: TeamHistory, command: ReportResult, caller: str) -> Events:
    """Answer a route with a report, which counts as a final text that has `RESULT:`.

    Raise `TeamlogError` if the report is malformed, or `caller` has no route that it can answer.
    """
    route = _resolve_reported_route(history, command, caller)
    envelope = envelopes.normalize_report(
        command, agent_id=caller, task_id=route.task_id or route.id
    )
    body = envelopes.format_envelope(envelope)
    if route.outcome and not _is_revision(
        history, route, body, has_result=True, has_pending_work=False
    ):
        raise StateError(
            reason="already_settled",
            message=f"{route.id} has ended as {route.outcome.status}, "
            "and this report does not revise its answer.",
            action="End your turn.",
        )
    return _submit_answer(history, route, body, envelope)


def _resolve_reported_route(history: TeamHistory, command: ReportResult, caller: str) -> Route:
    """Select the route by `route`, by `task_id`, by the caller's turn, or as its only one."""
    team = history.team
    turn = team.find_turn(caller)
    served_route = history.find_route(turn.served_route_id) if turn else None
    if turn and served_route and not ledger.is_current_turn(served_route, caller, turn):
        if command.route in (None, served_route.id):
            raise ledger.create_not_owner_error(team, caller, served_route.id)
        served_route = None
    if command.route is not None:
        route = history.find_route(command.route)
        # The operator can also answer through the leader.
        allowed_owners = (caller, OPERATOR) if caller == LEADER else (caller,)
        if (
            not route
            or route.owner not in allowed_owners
            or not (route.delivered_count or route.outcome)
        ):
            raise ledger.create_not_owner_error(team, caller, command.route)
        return route
    task_id = command.task_id or (command.envelope or {}).get("task_id")
    if served_route and task_id in (None, served_route.task_id, served_route.id):
        return served_route
    delivered_routes = [
        route for route in ledger.iter_assigned_routes(team, caller) if route.delivered_count
    ]
    candidates: list[Route] = []
    if task_id:
        candidates = [route for route in delivered_routes if task_id in (route.task_id, route.id)]
        other_route = None if candidates else history.find_route(str(task_id))
        if other_route:
            raise ledger.create_not_owner_error(team, caller, other_route.id)
    if not candidates:
        candidates = [served_route] if served_route else delivered_routes
    if len(candidates) == 1:
        return candidates[0]
    listing = ledger.format_routes(iter(candidates))
    message = f"This turn serves no route. The routes assigned to you are: {listing}."
    if candidates:
        raise ValidationError(
            reason="route_ambiguous", message=message, action="Name one with `route`."
        )
    raise StateError(reason="no_route", message=message, action="Use send_message to tell someone.")
