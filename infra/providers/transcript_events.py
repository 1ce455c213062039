"""The provider-neutral events that a CLI's transcript records and hooks are mapped to."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from teamlog.domain.events.agents import ErrorKind, TurnEnding

# Starts the id of a background task whose end is visible only in the process table.
PROCESS_TASK_PREFIX = "pid "


class PromptAccepted(NamedTuple):
    """The agent accepted a prompt."""

    turn_id: str | None  # None if it is unknown
    text: str
    joins_turn: bool = False  # the prompt was added to the running turn
    is_from_cli: bool = False  # the CLI generated the prompt


class PromptRejected(NamedTuple):
    """A hook blocked a prompt before it reached the model."""

    reason: str  # empty if only the screen shows it
    text: str | None = None


class AssistantMessage(NamedTuple):
    """The model wrote text or called a tool."""

    text: str
    calls_tool: bool = False


class ResponseCompleted(NamedTuple):
    """The model stopped. Its text is part of the answer, even if a hook continues the turn."""


class ToolReturned(NamedTuple):
    """The model received the result of a tool call."""

    call_id: str | None


class QuestionAsked(NamedTuple):
    """The model called its CLI's own tool for questions."""

    call_id: str
    text: str
    is_blocking: bool = True  # the turn waits at a dialog


class BackgroundTaskStarted(NamedTuple):
    """A subagent or a command started in the background."""

    task_id: str


class BackgroundTaskEnded(NamedTuple):
    """A background task stopped running."""

    task_id: str
    is_read: bool = True  # the model was notified in the same step


class ContextCompacted(NamedTuple):
    """The conversation was compacted."""


class TurnEnded(NamedTuple):
    """A turn completed, failed or was interrupted."""

    turn_id: str | None  # None: the turn of the last prompt in the transcript
    ending: TurnEnding = "final"
    error: str = ""
    error_kind: ErrorKind = "permanent"
    reset_time: int | None = None  # when a usage limit resets, as Unix time
    context_window: int | None = None  # in tokens, if a hook reports it


TranscriptEvent = (
    PromptAccepted
    | PromptRejected
    | AssistantMessage
    | ResponseCompleted
    | ToolReturned
    | QuestionAsked
    | BackgroundTaskStarted
    | BackgroundTaskEnded
    | ContextCompacted
    | TurnEnded
)


class RecordParser:
    """Parses the records of one transcript, in file order."""

    def parse_record(self, record: dict[str, Any]) -> Iterable[TranscriptEvent]:
        return ()


def parse_hook_event(arguments: dict[str, Any]) -> TranscriptEvent | None:
    """Return the event for the `arguments` of a `prompt` or `end` hook, or None for any other."""
    turn_id = str(arguments.get("turn") or "") or None
    if arguments.get("event") == "prompt":
        return PromptAccepted(turn_id=turn_id, text=arguments["prompt"])
    if arguments.get("event") == "end":
        window_match = re.fullmatch("[0-9]{1,9}", str(arguments.get("window")))
        return TurnEnded(
            turn_id=turn_id, context_window=int(window_match[0]) if window_match else None
        )
    return None


def extract_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of typed parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part.get("type", "").endswith("text"))


def classify_http_status(status: int | None) -> ErrorKind:
    """Return the error kind of an HTTP `status`, which is None if there was no response."""
    if status == 429:
        return "rate_limit"
    if status is None or status == 408 or status >= 500:
        return "transient"
    return "permanent"


def format_questions(questions: list[dict[str, Any]]) -> str:
    """Return `questions` as text, with one line for each question and each option.

    A question has `question` or `title`, and may have `options`: strings, or objects with `label`.
    """
    lines = []
    for question in questions:
        lines.append(question.get("question") or question["title"])
        for option in question.get("options") or ():
            if isinstance(option, str):
                lines.append(f"- {option}")
            elif option.get("description"):
                lines.append(f"- {option['label']}: {option['description']}")
            else:
                lines.append(f"- {option['label']}")
    return "\n".join(lines)
