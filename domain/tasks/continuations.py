"""Decisions about a task between its turns: continue it, keep waiting, or abandon it."""

from datetime import datetime

from teamlog.domain import limits, text
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.history import TeamHistory
from teamlog.domain.observations import PaneObservation, TurnResult
from teamlog.domain.routes import ledger, settlement
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR, Agent, Turn
from teamlog.domain.state.routes import Route
from teamlog.domain.tasks import turn_ends
from teamlog.domain.tasks.phases import apply_signal

_MAX_QUOTED_CHARACTERS = 4000
# A CLI that starts a turn by itself when a background task ends does so within this time.
_CLI_TURN_TIMEOUT_S = 1


def advance_tasks(
    history: TeamHistory, agent: Agent, observation: PaneObservation, unfinished_turn: TurnResult
) -> Events:
    """Apply `observation`, and the open turn `unfinished_turn`, to each task between turns."""
    for turn in list(agent.turns.values()):
        if turn.message_id in unfinished_turn.opening_message_ids:
            yield from turn_ends.continue_task(history.team, agent, turn, unfinished_turn)
    yield from turn_ends.retire_background_tasks(agent, observation.finished_tasks)
    closed_turns = [turn for turn in agent.turns.values() if not turn.is_open]
    for turn in closed_turns:
        route = history.find_route(turn.served_route_id)
        if _is_obsolete(agent, turn, route):
            yield from turn_ends.request_background_stop(history.team, agent, route)
            yield apply_signal(agent, turn, "abandoned")
        elif turn.holds_queue and observation.screen.kind == "box" and not observation.is_busy:
            yield from _check_timer(history, agent, turn, route, observation)


def _is_obsolete(agent: Agent, turn: Turn, route: Route | None) -> bool:
    if turn.interrupt:  # the task was canceled, or an urgent message is waiting
        return True
    if not route:
        return False
    if not ledger.is_current_turn(route, agent.id, turn):
        return True
    return bool(route.outcome) and turn.phase != "detached"


def _check_timer(
    history: TeamHistory,
    agent: Agent,
    turn: Turn,
    route: Route | None,
    observation: PaneObservation,
) -> Events:
    """Act on the timer of the task's phase."""
    assert turn.due_at and turn.delay_s is not None
    # The wall clock survives a coordinator restart; the monotonic one, a clock that is set back.
    is_expired = (
        observation.now >= datetime.fromisoformat(turn.due_at)
        or observation.waited_s >= turn.delay_s
    )
    if route and turn.phase == "background":
        yield from _check_background_tasks(history, agent, turn, route, observation, is_expired)
    elif is_expired and turn.phase == "interrupted":
        if observation.screen.draft is None:
            yield apply_signal(agent, turn, "timer")
    elif is_expired:
        yield from _resume_task(agent, turn, route, _format_retry_prompt(history, turn, route))


def _check_background_tasks(
    history: TeamHistory,
    agent: Agent,
    turn: Turn,
    route: Route,
    observation: PaneObservation,
    is_expired: bool,
) -> Events:
    """Resume a task whose background work has ended; otherwise remind its owner, or time out."""
    running_task_ids = ", ".join(agent.list_background_tasks(route.id))
    if not running_task_ids:
        if observation.waited_s >= _CLI_TURN_TIMEOUT_S:
            prompt = (
                f"The background work that you started for {route.id} has ended. "
                "Check its result, finish the task, and give your whole answer."
            )
            yield from _resume_task(agent, turn, route, prompt)
    elif is_expired and route.progress.reminder_count < limits.MAX_BACKGROUND_REMINDERS:
        prompt = (
            f"Background work that you started for {route.id} is still running "
            f"({running_task_ids}), so "
            "your answer has not been passed on. If the task needs its result, end your turn to "
            "go on waiting. If not, give your whole answer, with a line that starts RESULT:."
        )
        yield from _resume_task(agent, turn, route, prompt)
    elif is_expired:
        yield apply_signal(agent, turn, "background_timeout")
        reason = (
            f"The background work of {agent.id} ({running_task_ids}) is still running, "
            f"and {route.progress.reminder_count} reminders brought no RESULT:."
        )
        yield from settlement.fail_route(history, route, status="timeout", reason=reason)


def _format_retry_prompt(history: TeamHistory, turn: Turn, route: Route | None) -> str:
    """Quote the failed prompt, because Gemini removes it from its conversation."""
    cause = "a usage limit" if turn.phase == "rate_limited" else "a temporary API error"
    prompt_id = turn.message_id
    if route and route.progress.last_prompt_id:
        prompt_id = route.progress.last_prompt_id
    prompt = history.find_accepted_message(prompt_id)
    assert prompt
    return (
        f"Your last turn was ended by {cause}. Continue from where it stopped, and do not repeat "
        f"finished work. You were working on this message ({prompt.message_id}; read_message "
        f"returns all of it):\n{text.truncate_text(prompt.content, _MAX_QUOTED_CHARACTERS)}"
    )


def _resume_task(agent: Agent, turn: Turn, route: Route | None, prompt: str) -> Events:
    """Queue `prompt` as the message that continues the task."""
    message_id = turn_ends.get_continuation_id(turn)
    yield apply_signal(agent, turn, "timer")
    message = MessageAccepted(
        message_id=message_id,
        recipient=agent.id,
        sender=route.receiver if route else COORDINATOR,
        content=prompt,
        kind="nudge",
    )
    yield create_next_leg(route, message) if route else message
