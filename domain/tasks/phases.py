"""The phases of a task in its agent's CLI, and the transitions between them.

A task is in progress until the CLI has nothing left to do for it. That can take several turns: the
CLI starts one when background work ends, the operator starts one after an interrupt, and teamlog
starts one after a usage limit. All of them belong to the task's route.

    running       a turn is open
    asking        the turn waits at a question dialog, and the route is `need`
    dismissing    teamlog closes that dialog, so that a message can be delivered
    background    the turn has ended, and a subagent or command that it started has not
    rate_limited  the turn ended at a usage limit
    retrying      the turn ended in a transient API error
    interrupted   the operator interrupted the turn, and has time to type a correction
    resuming      teamlog has queued a message that continues the task
    paused        the operator has typed no correction so far
    detached      the requester has an answer, and background work can still revise it

Providers map their records to `TurnResult` and `PaneObservation`; `turn_ends`, `continuations` and
`dialogs` derive the signals from those. A signal that a phase does not list has no effect in it.
"""

from datetime import datetime, timedelta

from teamlog.domain.events.tasks import TaskPhase, TaskPhaseChanged, TaskSignal
from teamlog.domain.state.agents import Agent, Turn

_TURN_END_TRANSITIONS: dict[TaskSignal, TaskPhase] = {
    "concluded": "finished",
    "concluded_early": "detached",
    "background_pending": "background",
    "rate_limit": "rate_limited",
    "transient_error": "retrying",
    "interrupt": "interrupted",
}
_BETWEEN_TURN_TRANSITIONS: dict[TaskSignal, TaskPhase] = {
    "cli_turn": "running",
    "operator_turn": "running",
    "abandoned": "finished",
}

# Phase: the next phase for each signal.
TRANSITIONS: dict[TaskPhase, dict[TaskSignal, TaskPhase]] = {
    "running": {**_TURN_END_TRANSITIONS, "question": "asking"},
    "asking": {
        **_TURN_END_TRANSITIONS,
        "question": "asking",
        "question_answered": "running",
        "question_dismissed": "dismissing",
    },
    "dismissing": {"concluded": "finished"},
    "background": {
        **_BETWEEN_TURN_TRANSITIONS,
        "timer": "resuming",
        "background_timeout": "detached",
    },
    "rate_limited": {**_BETWEEN_TURN_TRANSITIONS, "timer": "resuming"},
    "retrying": {**_BETWEEN_TURN_TRANSITIONS, "timer": "resuming"},
    "interrupted": {**_BETWEEN_TURN_TRANSITIONS, "timer": "paused"},
    "resuming": _BETWEEN_TURN_TRANSITIONS,
    "paused": _BETWEEN_TURN_TRANSITIONS,
    "detached": {**_BETWEEN_TURN_TRANSITIONS, "operator_turn": "finished"},
}


def apply_signal(
    agent: Agent,
    turn: Turn,
    signal: TaskSignal,
    *,
    turn_index: int | None = None,
    question_id: str | None = None,
) -> TaskPhaseChanged:
    """Return the transition for `signal`, which the task's phase must list."""
    return TaskPhaseChanged(
        agent_id=agent.id,
        message_id=turn.message_id,
        signal=signal,
        phase=TRANSITIONS[turn.phase][signal],
        turn_index=turn.turn_index if turn_index is None else turn_index,
        question_id=question_id,
    )


def apply_timed_signal(
    agent: Agent, turn: Turn, signal: TaskSignal, now: datetime, delay_s: float
) -> TaskPhaseChanged:
    """Return the transition for `signal`, into a phase whose timer expires after `delay_s`."""
    return TaskPhaseChanged(
        agent_id=agent.id,
        message_id=turn.message_id,
        signal=signal,
        phase=TRANSITIONS[turn.phase][signal],
        turn_index=turn.turn_index,
        due_at=(now + timedelta(seconds=delay_s)).isoformat(),
        delay_s=delay_s,
    )
