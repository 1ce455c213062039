"""Groups a transcript's events into turns: which task each belongs to, and how it ended.

A prompt that contains a message's token starts a task. Every later turn is numbered from it, and
the domain decides whether that turn continues the task.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from teamlog.domain.delivery.rendering import extract_message_ids
from teamlog.domain.events.agents import TurnEnding
from teamlog.domain.observations import PromptRejection, Question, TurnResult
from teamlog.infra.providers.background_tasks import BackgroundTasks
from teamlog.infra.providers.transcript_events import (
    AssistantMessage,
    BackgroundTaskEnded,
    BackgroundTaskStarted,
    PromptAccepted,
    PromptRejected,
    QuestionAsked,
    ResponseCompleted,
    ToolReturned,
    TranscriptEvent,
    TurnEnded,
)

_TurnTrigger = Literal["prompt", "cli", "other_task"]


@dataclass
class _OpenTurn:
    """The accumulated output of a turn that has not ended."""

    id: str | None
    trigger: _TurnTrigger
    completed_texts: list[str] = field(default_factory=list)
    current_texts: list[str] = field(default_factory=list)  # a tool call discards these as interim
    last_text: str = ""
    has_called_tools: bool = False
    nonblocking_questions: list[str] = field(default_factory=list)


class TurnTracker:
    """Reduces transcript events to turn results and to the state of the open turn."""

    def __init__(self) -> None:
        self.turn_results: list[TurnResult] = []
        self.joined_message_ids: set[str] = set()  # the messages that were added to a running turn
        self.background_tasks = BackgroundTasks()
        self.question: Question | None = None  # the question that blocks the open turn
        self.rejection: PromptRejection | None = None
        self.reset_time: int | None = None  # set if the latest turn ended at a usage limit
        self._open_turn: _OpenTurn | None = None
        self._task_message_ids: tuple[str, ...] = ()  # the messages that started the current task
        self._turn_index = 0
        self._notified_task_id: str | None = None  # set if the previous event ended this task

    def build_open_turn_result(self, ending: TurnEnding) -> TurnResult:
        """Return the result that the open turn would have if it ended now with `ending`.

        For any `ending` other than "final", the result has the turn's last text.
        """
        turn = self._open_turn
        if not turn:
            return TurnResult(ending=ending)
        if ending == "final":
            text = "\n".join([*turn.completed_texts, *turn.current_texts])
        else:
            text = turn.last_text
        return TurnResult(
            opening_message_ids=self._task_message_ids,
            text=text,
            ending=ending,
            turn_index=self._turn_index,
            trigger=turn.trigger,
            question="\n".join(turn.nonblocking_questions),
            running_tasks=self.background_tasks.list_pending_ids(),
            finished_tasks=self.background_tasks.get_finished_ids(),
            called_tools=turn.has_called_tools,
        )

    def apply_event(self, event: TranscriptEvent, transcript_offset: int = 0) -> None:
        """Apply one event. `transcript_offset` is the end of the record that it comes from."""
        notified_task_id = self._notified_task_id
        self._notified_task_id = None
        match event:
            case PromptAccepted():
                self._apply_prompt(event, notified_task_id)
            case PromptRejected():
                self.rejection = PromptRejection(
                    reason=event.reason,
                    transcript_offset=transcript_offset,
                    message_ids=None
                    if event.text is None
                    else tuple(extract_message_ids(event.text)),
                )
            case BackgroundTaskStarted():
                self.background_tasks.record_start(event.task_id)
            case BackgroundTaskEnded():
                is_read = event.is_read or not self._open_turn
                self.background_tasks.record_end(event.task_id, is_read=is_read)
                self._notified_task_id = event.task_id
            case TurnEnded():
                self._apply_turn_end(event)
            case _ if self._open_turn:
                self._apply_turn_step(self._open_turn, event)

    def start_conversation(self) -> None:
        """Switch to another transcript, whose turns continue no task of the previous one."""
        self._close_turn_without_record()
        self._task_message_ids = ()
        self.rejection = None

    def _apply_prompt(self, prompt: PromptAccepted, notified_task_id: str | None) -> None:
        self.rejection = None
        self.reset_time = None
        message_ids = () if prompt.is_from_cli else tuple(extract_message_ids(prompt.text))
        turn = self._open_turn
        if prompt.joins_turn or (turn and turn.id == prompt.turn_id):
            self.joined_message_ids.update(message_ids)
            if turn:
                turn.current_texts.clear()
                if not prompt.is_from_cli:
                    turn.nonblocking_questions.clear()
            return

        self._close_turn_without_record(notified_task_id if prompt.is_from_cli else None)
        # Equal ids mean that the prompt was restored to the input field and submitted again.
        if message_ids and message_ids != self._task_message_ids:
            self._task_message_ids = message_ids
            self._turn_index = 0
            self.background_tasks.reset_for_new_message()
        else:
            self._turn_index += 1

        trigger: _TurnTrigger
        if not prompt.is_from_cli:
            trigger = "prompt"
        elif notified_task_id and not self.background_tasks.is_from_latest_message(
            notified_task_id
        ):
            trigger = "other_task"
        else:
            trigger = "cli"
        self._open_turn = _OpenTurn(id=prompt.turn_id, trigger=trigger)

    def _apply_turn_step(self, turn: _OpenTurn, event: TranscriptEvent) -> None:
        match event:
            case AssistantMessage():
                if event.text:
                    turn.current_texts.append(event.text)
                    turn.last_text = "\n".join(turn.current_texts)
                if event.calls_tool:
                    turn.current_texts.clear()
                    turn.has_called_tools = True
            case ResponseCompleted():
                turn.completed_texts += turn.current_texts
                turn.current_texts.clear()
            case ToolReturned():
                self.background_tasks.mark_all_read()
                if self.question and self.question.id == event.call_id:
                    self.question = None
            case QuestionAsked(is_blocking=True):
                self.question = Question(id=event.call_id, text=event.text)
            case QuestionAsked():
                turn.nonblocking_questions.append(event.text)

    def _apply_turn_end(self, event: TurnEnded) -> None:
        turn_result = self.build_open_turn_result(event.ending)
        if event.ending == "error":
            text = event.error or "The CLI reported an error."
            turn_result = turn_result.with_error(text, event.error_kind, event.reset_time)
            self.reset_time = event.reset_time
        self._close_turn(turn_result)

    def _close_turn_without_record(self, notified_task_id: str | None = None) -> None:
        """Close a turn whose end has no record: after an early Esc, or any turn of Gemini.

        `notified_task_id` is the background task whose end starts the next turn.
        """
        turn_result = self.build_open_turn_result("final")
        if not turn_result.text:
            turn_result = self.build_open_turn_result("interrupted")
        if notified_task_id and self.background_tasks.is_from_latest_message(notified_task_id):
            turn_result = replace(
                turn_result,
                running_tasks=(*turn_result.running_tasks, notified_task_id),
                finished_tasks=turn_result.finished_tasks - {notified_task_id},
            )
        self._close_turn(turn_result)

    def _close_turn(self, turn_result: TurnResult) -> None:
        if turn_result.opening_message_ids:
            self.turn_results.append(turn_result)
        self._open_turn = None
        self.question = None
        self.background_tasks.mark_all_read()
