"""Applies task events (phases, background work, obstacles), for the reducer of agent events."""

from teamlog.domain.events.tasks import (
    BackgroundFinished,
    BackgroundStarted,
    ObstacleReported,
    TaskPhaseChanged,
)
from teamlog.domain.state.agents import Agent, Turn
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks.phases import TRANSITIONS

TaskEvent = TaskPhaseChanged | BackgroundStarted | BackgroundFinished | ObstacleReported


def apply_task_event(team: Team, agent: Agent, event: TaskEvent) -> None:
    match event:
        case TaskPhaseChanged():
            _change_phase(team, agent, event)
        case BackgroundStarted():
            for task_id in event.task_ids:
                agent.background_tasks[task_id] = event.route_id
        case BackgroundFinished():
            for task_id in event.task_ids:
                route_id = agent.background_tasks.pop(task_id)
                if route := team.ledger.routes.get(route_id):
                    route.progress.reminder_count = 0
                    route.progress.reminder_due_at = None
        case ObstacleReported():
            agent.obstacle = event
            agent.notice_id = event.notice_id or agent.notice_id


def finish_task(team: Team, agent: Agent, turn: Turn) -> None:
    """Remove `turn`, and the background tasks of other routes that have left the ledger."""
    del agent.turns[turn.message_id]
    if agent.background_tasks:
        agent.background_tasks = {
            task_id: route_id
            for task_id, route_id in agent.background_tasks.items()
            if route_id in team.ledger.routes or route_id == turn.served_route_id
        }


def _change_phase(team: Team, agent: Agent, event: TaskPhaseChanged) -> None:
    turn = agent.turns[event.message_id]
    if TRANSITIONS[turn.phase].get(event.signal) != event.phase:
        raise ValueError(f"the signal {event.signal} cannot lead {turn.phase} to {event.phase}")
    route = team.ledger.routes.get(turn.served_route_id or "")
    if route and route.owner == agent.id and not route.outcome:
        _update_route_retry_state(route, turn, event)
    turn.phase = event.phase
    turn.turn_index = event.turn_index
    turn.due_at = event.due_at
    turn.delay_s = event.delay_s
    turn.question_id = event.question_id or turn.question_id
    if event.phase == "running" and event.signal != "question_answered":
        turn.reported = False
    elif event.phase == "dismissing":
        turn.interrupt = turn.interrupt or "due"
    elif event.phase == "finished":
        finish_task(team, agent, turn)


def _update_route_retry_state(route: Route, turn: Turn, event: TaskPhaseChanged) -> None:
    """Update the reminder and retry state of `route`. `turn` must still have its old phase."""
    if event.phase == "background":
        route.progress.reminder_due_at = event.due_at
    elif event.phase == "resuming" and turn.phase == "background":
        route.progress.reminder_count += 1
        route.progress.reminder_due_at = None
    elif event.phase == "resuming":
        route.progress.retry_count += 1
    elif event.phase == "running" and event.signal != "cli_turn" and route.status == "need":
        route.status = "open"  # the operator has answered in the pane
