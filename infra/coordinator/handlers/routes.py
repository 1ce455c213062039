"""Handlers that answer, cancel and list routes, and that mute alerts about them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain import authorization, limits, names
from teamlog.domain.commands.routes import (
    AcknowledgeIdle,
    CancelRoute,
    ListRoutes,
    ListStuck,
    MuteStuck,
    ReportResult,
    UpdateState,
)
from teamlog.domain.errors import AuthorizationError, ValidationError
from teamlog.domain.events.agents import AgentNoteUpdated
from teamlog.domain.events.base import Event
from teamlog.domain.events.changes import AnswerSubmitted
from teamlog.domain.events.jobs import JobAnswerRejected
from teamlog.domain.events.routes import IdleAcknowledged, RouteAnswered, RouteDropped, RouteMuted
from teamlog.domain.ids import derive_result_id
from teamlog.domain.routes import settlement, timeouts, turn_results
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.interrupts import confirm_interrupts
from teamlog.infra.queries import teams

if TYPE_CHECKING:
    from teamlog.projections.replies.routes import (
        AcknowledgeIdleReply,
        CancelRouteReply,
        MuteStuckReply,
        ReportResultReply,
        RouteListReply,
        StuckListReply,
        UpdateStateReply,
    )


@register_handler(ReportResult)
async def report_result(context: CommandContext, command: ReportResult) -> ReportResultReply:
    """Answer a route. Raises `ValidationError` if the route's job rejects the answer."""
    caller = await context.authorize_member()
    events = await context.execute(
        lambda: turn_results.report_result(context.history, command, caller)
    )
    event = events[0]
    if isinstance(event, JobAnswerRejected):
        raise ValidationError(
            reason="not_accepted",
            message=f"{event.job_id} accepts no answer without `artifacts`, "
            "so it was not passed on.",
            action="Report again, with them. That answer stands.",
        )
    assert isinstance(event, AnswerSubmitted | RouteAnswered)
    route = context.history.find_route(event.route_id)
    assert route
    if isinstance(event, AnswerSubmitted):
        return {
            "ok": True,
            "status": "submitted",
            "route_id": route.id,
            "receiver": route.receiver,
            "note": "End your turn. The answer is passed on with your commits, after any check.",
        }
    return {
        "ok": True,
        "status": "answered",
        "route_id": route.id,
        "receiver": route.receiver,
        "outcome_status": event.status,
        "revision": event.revision,
        "result_id": derive_result_id(route.id, event.revision),
    }


@register_handler(CancelRoute)
async def cancel_route(context: CommandContext, command: CancelRoute) -> CancelRouteReply:
    """Cancel or detach a route, and wait until the turns that work on it have ended."""
    caller = await context.authorize_member()
    events = await context.execute(
        lambda: settlement.cancel_route(context.history, command, caller)
    )
    route_ids = [
        event.route_id for event in events if isinstance(event, RouteAnswered | RouteDropped)
    ]
    status = "detached" if command.detach else "canceled"
    reply: CancelRouteReply = {"ok": True, "status": status, "routes": route_ids}
    if not route_ids:  # `command.route` is the id of a queued follow-up message
        return {**reply, "message_id": command.route}
    if error_fields := await confirm_interrupts(context, events):
        return {**reply, **error_fields}
    return reply


@register_handler(ListRoutes)
async def list_routes(context: CommandContext, command: ListRoutes) -> RouteListReply:
    reader = await context.identify_caller()
    if reader in (authorization.FORMER_LEADER, authorization.OTHER_LEADER):
        reader = OPERATOR
    context.writer.commit_staged_events()
    return teams.list_routes(context.runtime.repository, context.history, command, reader)


@register_handler(UpdateState)
async def update_agent_note(context: CommandContext, command: UpdateState) -> UpdateStateReply:
    caller = await context.authorize_member()
    if caller == OPERATOR:
        raise AuthorizationError(
            reason="not_an_agent",
            message="Only an agent has a state.",
            action="Call it as an agent.",
        )
    if len(command.note) > limits.MAX_NOTE_CHARACTERS:
        raise ValidationError(
            reason="note_too_long",
            message=f"The note is over the limit of {limits.MAX_NOTE_CHARACTERS} characters.",
            action="Shorten it.",
        )

    def decide_events() -> list[Event]:
        if context.team.get_agent(caller).note == command.note:
            return []
        return [AgentNoteUpdated(agent_id=caller, note=command.note)]

    await context.execute(decide_events)
    return {"ok": True, "agent_id": caller}


@register_handler(ListStuck)
async def list_stall_alerts(context: CommandContext, command: ListStuck) -> StuckListReply:
    context.writer.commit_staged_events()
    return teams.list_stuck_work(context.team, context.request.worker_id or OPERATOR)


@register_handler(MuteStuck)
async def mute_stall_alerts(context: CommandContext, command: MuteStuck) -> MuteStuckReply:
    caller = await context.authorize_member()
    owner_id = names.resolve_name(context.team, command.agent_id, extra_names=[LEADER])
    events = await context.execute(lambda: timeouts.mute_routes(context.team, owner_id, caller))
    route_ids = [event.route_id for event in events if isinstance(event, RouteMuted)]
    return {"ok": True, "agent_id": owner_id, "routes": route_ids}


@register_handler(AcknowledgeIdle)
async def acknowledge_idle_reminder(
    context: CommandContext, command: AcknowledgeIdle
) -> AcknowledgeIdleReply:
    caller = await context.authorize_member()
    authorization.require_leader_or_operator(context.team, caller, "silence the leader's reminder")
    (acknowledged,) = await context.execute(lambda: [timeouts.acknowledge_idle(context.now)])
    assert isinstance(acknowledged, IdleAcknowledged)
    return {"ok": True, "team": context.team.id, "expires_at": acknowledged.until}
