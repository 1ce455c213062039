"""Maps the transcript records of Codex to transcript events.

Codex records the end of background work, but starts no turn for it.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from teamlog.domain.events.agents import ErrorKind
from teamlog.infra.providers.transcript_events import (
    AssistantMessage,
    BackgroundTaskEnded,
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
    extract_text,
    format_questions,
)

Record = dict[str, Any]

_MAX_EXITED_PROCESS_IDS = 256
# The result of a command that has not exited: as JavaScript gets it, and as a plain tool gives it.
_RUNNING_COMMAND = re.compile(
    r'"wall_time_seconds":[\d.e-]+,"session_id":(\d+)'
    r"|^Wall time: .*\nProcess running with session ID (\d+)$",
    re.MULTILINE,
)
_QUESTION_TOOLS = ("request_user_input", "request_user_input_async")
_ERROR_KINDS: dict[str, ErrorKind] = {
    "usage_limit_exceeded": "rate_limit",
    "rate_limit_exceeded": "rate_limit",
    "server_overloaded": "transient",
    "internal_server_error": "transient",
}


class CodexRecordParser(RecordParser):
    """Parses the records of one Codex transcript."""

    def __init__(self) -> None:
        self._exited_process_ids: deque[str] = deque(maxlen=_MAX_EXITED_PROCESS_IDS)
        self._subagent_paths: dict[str, str] = {}  # by thread id
        self._reset_time: int | None = None
        self._is_turn_empty = False  # a turn that ends empty had its prompt rejected

    def parse_record(self, record: Record) -> Iterator[TranscriptEvent]:
        if record.get("type") == "compacted":
            self._is_turn_empty = False
            yield ContextCompacted()
        elif record.get("type") == "event_msg":
            yield from self._parse_event(record["payload"])
        elif record.get("type") == "response_item":
            yield from self._parse_response_item(record["payload"])

    def _parse_event(self, event: Record) -> Iterator[TranscriptEvent]:
        match event:
            case {"type": "task_started"}:
                self._is_turn_empty = True
            case {"type": "item_completed", "item": item, "turn_id": turn_id}:
                yield from self._parse_completed_item(item, turn_id)
            case {"type": "token_count", "rate_limits": dict(rate_limits)}:
                self._reset_time = _find_reset_time(rate_limits)
            case {"type": "task_complete", "turn_id": turn_id, "error": {"message": text} as error}:
                error_kind = _classify_error(error)
                yield TurnEnded(
                    turn_id=turn_id,
                    ending="error",
                    error=text,
                    error_kind=error_kind,
                    reset_time=self._reset_time if error_kind == "rate_limit" else None,
                )
            case {"type": "task_complete", "turn_id": turn_id}:
                if self._is_turn_empty:
                    yield PromptRejected(reason="")
                yield TurnEnded(turn_id=turn_id)
            case {"type": "turn_aborted", "turn_id": turn_id}:
                yield TurnEnded(turn_id=turn_id, ending="interrupted")

    def _parse_completed_item(self, item: Record, turn_id: str) -> Iterator[TranscriptEvent]:
        match item:
            case {"type": "UserMessage", "content": content}:
                self._is_turn_empty = False
                yield PromptAccepted(turn_id=turn_id, text=extract_text(content))
            case {"type": "HookPrompt"}:
                yield ResponseCompleted()
            case {"type": "SubAgentActivity", "kind": "started", "agent_path": path}:
                self._subagent_paths[item["agent_thread_id"]] = path
                yield BackgroundTaskStarted(task_id=path)
            case {"type": "SubAgentActivity", "kind": kind, "agent_path": path}:
                if kind != "interacted":
                    yield BackgroundTaskEnded(task_id=path, is_read=False)
            case {"type": "CommandExecution", "process_id": str(process_id)}:
                self._exited_process_ids.append(process_id)
                yield BackgroundTaskEnded(task_id=f"session {process_id}", is_read=False)

    def _parse_response_item(self, item: Record) -> Iterator[TranscriptEvent]:
        match item:
            case {"type": "message", "role": "assistant", "content": content}:
                self._is_turn_empty = False
                is_commentary = item.get("phase") == "commentary"
                yield AssistantMessage(text=extract_text(content), calls_tool=is_commentary)
            case {"type": "function_call" | "custom_tool_call" | "local_shell_call"}:
                yield AssistantMessage(text="", calls_tool=True)
                if item.get("name") in _QUESTION_TOOLS:
                    text = format_questions(json.loads(item["arguments"])["questions"])
                    is_blocking = item["name"] == "request_user_input"
                    yield QuestionAsked(call_id=item["call_id"], text=text, is_blocking=is_blocking)
                elif item.get("name") == "followup_task":
                    target = json.loads(item["arguments"])["target"]
                    path = self._subagent_paths.get(target, target)
                    yield BackgroundTaskStarted(task_id=path if "/" in path else f"/root/{path}")
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                yield ToolReturned(call_id=item.get("call_id"))
                for match in _RUNNING_COMMAND.finditer(extract_text(output)):
                    process_id = match[1] or match[2]
                    if process_id not in self._exited_process_ids:
                        yield BackgroundTaskStarted(task_id=f"session {process_id}")


def _find_reset_time(rate_limits: Record) -> int | None:
    """Return the latest reset time among the exhausted rate-limit windows."""
    windows = [rate_limits[name] for name in ("primary", "secondary") if rate_limits.get(name)]
    reset_times = [
        window["resets_at"]
        for window in windows
        if window["used_percent"] >= 100 and window.get("resets_at")
    ]
    return max(reset_times, default=None)


def _classify_error(error: Record) -> ErrorKind:
    error_info = error.get("codex_error_info")
    # It can be a dictionary such as {"http_connection_failed": {"http_status_code": 503}}.
    if isinstance(error_info, dict):
        for details in error_info.values():
            if isinstance(details, dict) and "http_status_code" in details:
                return classify_http_status(details["http_status_code"])
    if error["message"].startswith("stream disconnected"):
        return "transient"
    return _ERROR_KINDS.get(str(error_info), "permanent")
