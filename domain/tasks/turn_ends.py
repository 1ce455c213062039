"""The effect of a turn's start and end on its task. `phases` defines the transitions."""

from datetime import UTC, datetime

from teamlog.domain import limits, text
from teamlog.domain.events.agents import TurnClosed, TurnEnding
from teamlog.domain.events.handoffs import FinalTextWithheld, HandoffBriefed
from teamlog.domain.events.messages import MessageAccepted, MessageCanceled
from teamlog.domain.events.routes import IdleClassified, RouteProgressed
from teamlog.domain.events.tasks import BackgroundFinished, BackgroundStarted, TaskSignal
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_handoff_message_id, derive_message_id
from teamlog.domain.observations import PaneObservation, TurnResult
from teamlog.domain.routes import ledger, turn_results
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR, Agent, Turn
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.domain.tasks.phases import apply_signal, apply_timed_signal

_END_RECORD_TIMEOUT_S = 3  # a transcript lags its CLI by a few tenths of a second
_CORRECTION_TIMEOUT_S = 10
_MAX_BACKOFF_DOUBLINGS = 6


def conclude_turn(
    history: TeamHistory, agent: Agent, turn_result: TurnResult, now: datetime
) -> Events:
    """End the turn that `turn_result` describes. A second call for that turn has no effect."""
    if turn_result.called_tools and not agent.is_running:
        # Since the stop was requested, the coordinator has rejected the process's tool calls.
        turn_result = turn_result.with_ending("cut")
    turns = [
        turn for turn in agent.turns.values() if turn.message_id in turn_result.opening_message_ids
    ]
    for turn in turns:
        yield from continue_task(history.team, agent, turn, turn_result)
        if turn.is_open and turn.turn_index == turn_result.turn_index:
            yield from _end_turn(history, agent, turn, turn_result, now)


def continue_task(team: Team, agent: Agent, turn: Turn, started_turn: TurnResult) -> Events:
    """Attribute `started_turn` to the task, if it is later than the task's last turn."""
    if turn.is_open or started_turn.turn_index <= turn.turn_index:
        return
    if started_turn.trigger == "other_task" and turn.phase != "background":
        return
    if turn.phase == "resuming":  # the task must continue only once
        message_id = get_continuation_id(turn)
        if message_id in team.inboxes[agent.id].waiting:
            yield MessageCanceled(message_id=message_id, recipient=agent.id)
    signal: TaskSignal = "operator_turn" if started_turn.trigger == "prompt" else "cli_turn"
    yield apply_signal(agent, turn, signal, turn_index=started_turn.turn_index)


def get_continuation_id(turn: Turn) -> str:
    """Return the id of the message that resumes the task after its latest turn."""
    return derive_message_id(f"continuation {turn.message_id} {turn.turn_index}")


def close_idle_turns(
    history: TeamHistory, agent: Agent, observation: PaneObservation, unfinished_turn: TurnResult
) -> Events:
    """End each open turn of an agent that is idle, although its transcript records no end."""
    has_transcript = agent.session and agent.session.transcript
    was_interrupted_by_teamlog = agent.turn and agent.turn.interrupt == "done"
    timeout_s: float = _END_RECORD_TIMEOUT_S
    if not has_transcript or was_interrupted_by_teamlog:
        timeout_s /= 10
    if observation.is_busy or observation.screen.kind != "box" or observation.waited_s < timeout_s:
        return
    for turn in agent.list_open_turns():
        if history.team.inboxes[agent.id].find_message(turn.message_id):
            continue  # the transcript has not caught up
        turn_result = (
            unfinished_turn
            if turn.message_id in unfinished_turn.opening_message_ids
            else TurnResult()
        )
        if observation.screen.draft or turn.interrupt:
            # Claude Code records no early Esc, and restores the prompt to its input field.
            turn_result = turn_result.with_ending("interrupted")
        yield from _end_turn(history, agent, turn, turn_result, observation.now)


def abort_tasks(history: TeamHistory, agent: Agent, last_text: str) -> Events:
    """End every task of an agent whose process has ended. `last_text` is from its open turn."""
    for turn in list(agent.turns.values()):
        if turn.is_open:
            yield TurnClosed(
                agent_id=agent.id,
                message_id=turn.message_id,
                ending="cut",
                last_words=text.get_text_tail(last_text),
            )
        else:
            yield apply_signal(agent, turn, "abandoned")
    yield from retire_background_tasks(agent, frozenset(agent.background_tasks))


def retire_background_tasks(agent: Agent, finished_ids: frozenset[str]) -> Events:
    """Record the end of the agent's background tasks that are in `finished_ids`."""
    task_ids = [task_id for task_id in agent.background_tasks if task_id in finished_ids]
    if task_ids:
        yield BackgroundFinished(agent_id=agent.id, task_ids=task_ids)


def request_background_stop(team: Team, agent: Agent, route: Route | None) -> Events:
    """If `route` was canceled, ask the model to stop its background tasks; nothing else can."""
    if not route or not route.outcome or route.outcome.status != "canceled":
        return
    if task_ids := agent.list_background_tasks(route.id):
        yield MessageAccepted(
            message_id=derive_message_id(f"stop background {team.version}"),
            recipient=agent.id,
            sender=COORDINATOR,
            content=f"{route.id} was canceled. Stop its background work: {', '.join(task_ids)}.",
            kind="fyi",
            priority="now",
        )


def _end_turn(
    history: TeamHistory, agent: Agent, turn: Turn, turn_result: TurnResult, now: datetime
) -> Events:
    """Close the task's open turn, then conclude the task or start the timer of its next phase."""
    route = history.find_route(turn.served_route_id)
    if route and not ledger.is_current_turn(route, agent.id, turn):
        route = None
    yield from _record_background_tasks(agent, route, turn_result)
    if turn.phase == "asking" and turn_result.ending != "interrupted":
        yield apply_signal(agent, turn, "question_answered")
    if turn.phase == "dismissing":  # the model's reaction to the closed dialog is not an answer
        turn_result = turn_result.with_ending("interrupted")
    final_text = _get_final_text(turn_result)
    ending = turn_result.ending
    if ending == "final" and not final_text:
        ending = "empty"
    signal = _select_signal(agent, turn, route, turn_result, final_text)
    yield TurnClosed(
        agent_id=agent.id,
        message_id=turn.message_id,
        ending=ending,
        last_words=text.get_text_tail(final_text),
        task_continues=signal != "concluded",
    )
    if ending == "error":
        yield IdleClassified(
            agent_id=agent.id,
            provider=agent.provider,
            state="abnormal",
            reason=text.summarize_text(final_text),
        )
    if signal in ("concluded", "concluded_early"):
        if signal == "concluded_early":
            yield apply_signal(agent, turn, signal)
        yield from _report_turn(history, agent, turn, route, ending, final_text)
        yield from request_background_stop(history.team, agent, route)
        return
    if route and signal == "background_pending" and final_text:
        yield RouteProgressed(route_id=route.id, body=text.truncate_text(final_text))
    delay_s = _compute_delay_s(history.team, route, signal, turn_result, now)
    yield apply_timed_signal(agent, turn, signal, now, delay_s)


def _get_final_text(turn_result: TurnResult) -> str:
    """Return the turn's text. If it has no `RESULT:`, prepend any open question as `NEED:`."""
    final_text = turn_result.text.strip()
    if (
        turn_result.question
        and turn_result.ending == "final"
        and "RESULT" not in text.find_markers(final_text)
    ):
        return f"NEED: {turn_result.question}\n\n{final_text}".strip()
    return final_text


def _record_background_tasks(agent: Agent, route: Route | None, turn_result: TurnResult) -> Events:
    yield from retire_background_tasks(agent, turn_result.finished_tasks)
    if not route:
        return
    known_ids = agent.list_background_tasks(route.id)
    started_ids = [task_id for task_id in turn_result.running_tasks if task_id not in known_ids]
    if started_ids:
        yield BackgroundStarted(agent_id=agent.id, route_id=route.id, task_ids=started_ids)


def _select_signal(
    agent: Agent, turn: Turn, route: Route | None, turn_result: TurnResult, final_text: str
) -> TaskSignal:
    """Return the signal for the end of a turn. The cases are in order of precedence."""
    if turn.interrupt or turn_result.ending == "cut" or _is_interrupted_by_handoff(agent, turn):
        return "concluded"
    has_background_tasks = bool(route and agent.list_background_tasks(route.id))
    conclusion_signal: TaskSignal = "concluded_early" if has_background_tasks else "concluded"
    if turn.reported or (route and route.outcome):
        return conclusion_signal
    if turn_result.ending == "error" and (route or turn.receipt_route_ids):
        if turn_result.error_kind == "rate_limit":
            return "rate_limit"
        retry_count = route.progress.retry_count if route else 0
        if turn_result.error_kind == "transient" and retry_count < limits.MAX_API_RETRIES:
            return "transient_error"
    if not route or turn_result.ending == "error":
        return conclusion_signal
    if turn_result.ending == "interrupted":
        return "interrupt"
    if has_background_tasks and not _has_result_or_question(final_text):
        return "background_pending"
    return conclusion_signal


def _has_result_or_question(final_text: str) -> bool:
    return bool(text.find_markers(final_text) & {"RESULT", "NEED"})


def _is_interrupted_by_handoff(agent: Agent, turn: Turn) -> bool:
    return bool(
        agent.context.handoff and turn.message_id in agent.context.handoff.interrupted_message_ids
    )


def _compute_delay_s(
    team: Team, route: Route | None, signal: TaskSignal, turn_result: TurnResult, now: datetime
) -> float:
    """Return the duration of the timer of the phase that `signal` leads to."""
    if signal == "interrupt":
        return _CORRECTION_TIMEOUT_S
    if route and signal == "background_pending":
        # Turns that a monitor keeps starting must not postpone the reminder indefinitely.
        if route.progress.reminder_due_at:
            return max(
                0, (datetime.fromisoformat(route.progress.reminder_due_at) - now).total_seconds()
            )
        return float(team.config.background_wait_s * 2**route.progress.reminder_count)
    retry_count = route.progress.retry_count if route else 0
    backoff_s = float(team.config.api_retry_s * 2 ** min(retry_count, _MAX_BACKOFF_DOUBLINGS))
    reset_time = turn_result.reset_time
    if not reset_time or reset_time - now.timestamp() > limits.MAX_RATE_LIMIT_WAIT_S:
        return backoff_s
    if reset_time > now.timestamp():
        return (datetime.fromtimestamp(reset_time, UTC) - now).total_seconds()
    return backoff_s if retry_count else 0  # an API can still reject requests after its reset time


def _report_turn(
    history: TeamHistory,
    agent: Agent,
    turn: Turn,
    route: Route | None,
    ending: TurnEnding,
    final_text: str,
) -> Events:
    """Pass the text of a task's last turn to the handoff or the route that the task serves."""
    handoff = agent.context.handoff
    if handoff and turn.message_id == derive_handoff_message_id(handoff.id, "briefing"):
        brief = text.truncate_text(final_text) if ending == "final" else ""
        yield HandoffBriefed(agent_id=agent.id, handoff_id=handoff.id, brief=brief)
    if not route or turn.reported:
        return
    is_unmarked = ending == "final" and not _has_result_or_question(final_text)
    if handoff and _is_interrupted_by_handoff(agent, turn) and is_unmarked:
        yield FinalTextWithheld(
            agent_id=agent.id,
            handoff_id=handoff.id,
            route_id=route.id,
            text=text.truncate_text(final_text),
        )
    else:
        yield from turn_results.apply_final_text(history, route, ending, final_text)
