"""Dialogs that block a worker during a task, other than permission requests.

A question sets the route's status to `need`. Its dialog stays open, for the operator to answer in
the pane, until a message is queued for the agent. An API error dialog is closed immediately, and
the turn ends with that error.
"""

from teamlog.domain import limits, text
from teamlog.domain.approvals import requests
from teamlog.domain.delivery.admission import may_press_key
from teamlog.domain.events.agents import KeyChosen, NoticePosted
from teamlog.domain.events.routes import RouteMarked
from teamlog.domain.history import TeamHistory
from teamlog.domain.observations import PaneObservation, Question, TurnResult
from teamlog.domain.routes import ledger, settlement
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import Agent, Turn
from teamlog.domain.tasks import turn_ends
from teamlog.domain.tasks.phases import apply_signal


def track_question_dialog(
    history: TeamHistory, agent: Agent, observation: PaneObservation
) -> Events:
    """Synchronize the task's phase with the question dialog that the transcript shows."""
    team = history.team
    turn = agent.turn
    question = observation.question
    screen = observation.screen
    if not turn or not turn.is_open or agent is team.leader:
        return
    if not question:
        if turn.phase == "asking" and screen.kind == "box" and screen.busy:
            yield apply_signal(agent, turn, "question_answered")
        return
    is_shown = screen.kind == "dialog" and observation.screen_age_s >= requests.MIN_STABLE_SCREEN_S
    if not is_shown or screen.permission_dialog or requests.list_agent_approvals(team, agent.id):
        return
    # Each event changes `turn.phase`, so one call can enter several of these branches.
    if turn.phase != "dismissing" and turn.question_id != question.id:
        yield from _forward_question(history, agent, turn, question)
    if turn.phase == "asking" and (turn.interrupt or team.inboxes[agent.id].waiting):
        yield apply_signal(agent, turn, "question_dismissed")
        if not turn.served_route_id or turn.served_route_id in team.ledger.assigned.get(
            agent.id, ()
        ):
            excerpt = text.truncate_text(question.text, limits.MAX_NOTE_CHARACTERS)
            yield NoticePosted(
                readers=[agent.id], text=f"teamlog closed the dialog of your question: {excerpt}"
            )
    if turn.phase == "dismissing" and may_press_key(agent, observation):
        yield KeyChosen(agent_id=agent.id, key="Dismiss", message_id=turn.message_id)


def _forward_question(history: TeamHistory, agent: Agent, turn: Turn, question: Question) -> Events:
    """Enter the phase `asking`, and send `question` to the receiver of the task's route."""
    yield apply_signal(agent, turn, "question", question_id=question.id)
    route = history.find_route(turn.served_route_id)
    if route and not route.outcome and ledger.is_current_turn(route, agent.id, turn):
        body = text.truncate_text(f"NEED: {question.text}")
        marked = RouteMarked(route_id=route.id, owner=agent.id, status="need", body=body)
        yield from settlement.mark_route(history, route, marked)


def close_error_dialog(
    history: TeamHistory, agent: Agent, observation: PaneObservation, unfinished_turn: TurnResult
) -> Events:
    """End `unfinished_turn` with the API error that a dialog shows, and close the dialog."""
    error = observation.screen.api_error
    turn = agent.turn
    if not error or not turn or agent is history.team.leader:
        return
    if observation.screen_age_s < requests.MIN_STABLE_SCREEN_S:
        return
    turn_result = unfinished_turn.with_error(error.text, error.kind, error.reset_time)
    yield from turn_ends.conclude_turn(history, agent, turn_result, observation.now)
    if may_press_key(agent, observation):
        yield KeyChosen(agent_id=agent.id, key="Dismiss", message_id=turn.message_id)
