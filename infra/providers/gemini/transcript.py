"""Maps the transcript records of Gemini CLI to transcript events.

Gemini records no end of a turn, and none of a background command.
"""

import re
from collections.abc import Iterator
from typing import Any

from teamlog.domain.events.agents import ErrorKind
from teamlog.infra.providers.transcript_events import (
    PROCESS_TASK_PREFIX,
    AssistantMessage,
    BackgroundTaskStarted,
    ContextCompacted,
    PromptAccepted,
    PromptRejected,
    QuestionAsked,
    RecordParser,
    ResponseCompleted,
    ToolReturned,
    TranscriptEvent,
    TurnEnded,
    classify_http_status,
    format_questions,
)

Record = dict[str, Any]

_COMPACTION_REPLY = "Got it. Thanks for the additional context!"
_BLOCKED_PREFIX = "Agent execution blocked: "
_BACKGROUND_COMMAND = re.compile(r"Command (?:moved to|is running in) background\W+PID: (\d+)")
_HTTP_STATUS = re.compile(r'(?:\\?"code\\?": ?|[Ss]tatus:? )([45]\d\d)\b')
_QUOTA_ADVICE = "Please wait and try again later"
_NO_RESPONSE = re.compile("fetch failed|ECONNRESET|ETIMEDOUT")


def parse_prompt(record: Record) -> PromptAccepted | None:
    """Return the prompt in `record`, or None if it has none or only context that Gemini added."""
    match record:
        case {"type": "user", "content": [{"text": str(text)}, *_]}:
            if not text.startswith(("<session_context>", "<hook_context>", "System: ")):
                return PromptAccepted(turn_id=record["id"], text=text)
    return None


class GeminiRecordParser(RecordParser):
    """Parses the records of one Gemini transcript."""

    def __init__(self) -> None:
        self._unconfirmed_prompt: PromptAccepted | None = None
        self._block_reason: str | None = None
        self._last_response: tuple[str, str] | None = None  # its id and text

    def parse_record(self, record: Record) -> Iterator[TranscriptEvent]:
        # A compaction writes old prompts again. Only a new prompt is followed by `lastUpdated`.
        prompt = self._unconfirmed_prompt
        self._unconfirmed_prompt = parse_prompt(record)
        if prompt and "lastUpdated" in record.get("$set", ()):
            yield from self._confirm_prompt(prompt)
        match record:
            case {"type": "gemini", "content": str(text)}:
                # A response is written again whenever something is added to it.
                response = (record["id"], text)
                is_new = response != self._last_response
                self._last_response = response
                yield AssistantMessage(
                    text=text if is_new else "", calls_tool="toolCalls" in record
                )
                for call in record.get("toolCalls", ()):
                    yield from _parse_tool_call(call)
            case {"type": "gemini", "content": [{"text": text}]} if text == _COMPACTION_REPLY:
                yield ContextCompacted()
            case {"type": "warning", "content": str(text)} if text.startswith(_BLOCKED_PREFIX):
                self._block_reason = text.removeprefix(_BLOCKED_PREFIX)
                yield PromptRejected(reason=self._block_reason)
            case {"type": "error", "content": str(text)} if text.startswith("[API Error"):
                yield TurnEnded(
                    turn_id=None, ending="error", error=text, error_kind=_classify_error(text)
                )
            case {"type": "info", "content": "Request cancelled."}:
                yield TurnEnded(turn_id=None, ending="interrupted")

    def _confirm_prompt(self, prompt: PromptAccepted) -> Iterator[TranscriptEvent]:
        """Yield `prompt`, as a continuation of the turn if a Stop hook generated it.

        A block by a Stop hook is recorded like a block by a prompt hook, but its reason then
        becomes the next prompt.
        """
        block_reason = self._block_reason
        self._block_reason = None
        self._last_response = None
        if block_reason is not None and prompt.text.strip() == block_reason.strip():
            yield ResponseCompleted()
            yield prompt._replace(joins_turn=True, is_from_cli=True)
        else:
            yield prompt


def _parse_tool_call(call: Record) -> Iterator[TranscriptEvent]:
    if "result" in call:
        yield ToolReturned(call_id=call["id"])
        if call["name"] == "run_shell_command":
            match = _BACKGROUND_COMMAND.match(str(call.get("resultDisplay")))
            if match:
                yield BackgroundTaskStarted(task_id=PROCESS_TASK_PREFIX + match[1])
    elif call["name"] == "ask_user":
        yield QuestionAsked(call_id=call["id"], text=format_questions(call["args"]["questions"]))


def _classify_error(text: str) -> ErrorKind:
    if _QUOTA_ADVICE in text:
        return "rate_limit"
    if status_match := _HTTP_STATUS.search(text):
        return classify_http_status(int(status_match[1]))
    return "transient" if _NO_RESPONSE.search(text) else "permanent"
