"""Maps the transcript records of Claude Code to transcript events."""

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

MOD_NAME = "teamlog"

_MAX_TRACKED_RECORDS = 512
_WAKEUP_TASK_ID = "scheduled wakeup"
_UNNAMED_SUBAGENTS_TASK_ID = "subagents"
_SELF_CONTAINED_SUBTYPES = ("informational", "compact_boundary")
_NOTIFICATION = re.compile(r"<task-notification>(.*?)(?:<summary>|</task-notification>)", re.DOTALL)
_TASK_ID = re.compile(r"<task-id>([^<]+)</task-id>")
_REJECTION = re.compile(
    r"UserPromptSubmit operation blocked by hook:\n(.*?)(?:\n\nOriginal prompt: (.*))?", re.DOTALL
)


class ClaudeRecordParser(RecordParser):
    """Parses records in parent-first order.

    A record names its parent by `parentUuid`, and can be written before that parent.
    """

    def __init__(self) -> None:
        self._parsed_ids: deque[str] = deque(maxlen=_MAX_TRACKED_RECORDS)
        self._deferred_records: deque[Record] = deque(maxlen=_MAX_TRACKED_RECORDS)
        self._is_in_turn = False
        self._is_response_complete = False
        self._subagent_ids: set[str] = set()  # only those that run in the background

    def parse_record(self, record: Record) -> Iterator[TranscriptEvent]:
        if record.get("isSidechain"):
            return
        if self._must_wait_for_parent(record):
            self._deferred_records.append(record)
            return
        ready_records = [record]
        while ready_records:
            record = ready_records.pop(0)
            if record_id := record.get("uuid"):
                self._parsed_ids.append(record_id)
                ready_records += self._pop_deferred_children(record_id)
            for event in self._parse_ordered_record(record):
                if isinstance(event, PromptAccepted | TurnEnded):
                    self._is_in_turn = isinstance(event, PromptAccepted)
                if isinstance(event, PromptAccepted | ResponseCompleted):
                    self._is_response_complete = isinstance(event, ResponseCompleted)
                yield event

    def _must_wait_for_parent(self, record: Record) -> bool:
        """Return whether to defer `record`. A self-contained record is never deferred."""
        parent_id = record.get("parentUuid")
        if not parent_id or parent_id in reversed(self._parsed_ids):
            return False
        if "promptSource" in record or record.get("subtype") in _SELF_CONTAINED_SUBTYPES:
            return False
        if record.get("type") == "attachment":
            return bool(record["attachment"].get("type") != "queued_command")
        # Within a turn, a response must not be lost to a parent that is never written.
        return not self._is_in_turn or record.get("type") == "system"

    def _pop_deferred_children(self, parent_id: str) -> list[Record]:
        children = [
            record for record in self._deferred_records if record["parentUuid"] == parent_id
        ]
        for child in children:
            self._deferred_records.remove(child)
        return children

    def _parse_ordered_record(self, record: Record) -> Iterator[TranscriptEvent]:
        match record:
            case {"isCompactSummary": True}:
                pass
            case {"type": "user", "promptSource": source, "message": {"content": content}}:
                origin = record.get("origin", {})
                is_from_mod = origin.get("kind") == "plugin" and origin.get("name") == MOD_NAME
                is_typed = source != "system" and origin.get("kind", "human") == "human"
                is_from_cli = not (is_from_mod or is_typed)
                if record.get("turnOrigin") == "scheduled":
                    yield BackgroundTaskEnded(task_id=_WAKEUP_TASK_ID)
                elif is_from_cli:
                    yield from self._parse_notifications(extract_text(content))
                # A queued prompt can replace the request in progress, with no record of an end.
                is_response_pending = self._is_in_turn and not self._is_response_complete
                yield PromptAccepted(
                    turn_id=record.get("promptId"),
                    text=extract_text(content),
                    joins_turn=source == "queued" and is_response_pending,
                    is_from_cli=is_from_cli,
                )
            case {"type": "user", "isMeta": True}:
                pass
            case {"type": "user", "message": {"content": content}}:
                yield from self._parse_user_content(content, record.get("toolUseResult"))
            case {"type": "attachment", "attachment": {"type": "queued_command"} as command}:
                text = extract_text(command["prompt"])
                is_from_cli = command.get("commandMode") == "task-notification"
                if is_from_cli:
                    yield from self._parse_notifications(text)
                yield PromptAccepted(
                    turn_id=None, text=text, joins_turn=True, is_from_cli=is_from_cli
                )
            case {"isApiErrorMessage": True}:
                yield _parse_api_error(record)
            case {"type": "assistant", "message": {"content": list()} as message}:
                yield from _parse_response(message)
            case {"type": "system", "subtype": "stop_hook_summary"}:
                yield ResponseCompleted()
            case {"type": "system", "subtype": "turn_duration"}:
                yield from self._reconcile_subagent_count(
                    record.get("pendingBackgroundAgentCount", 0)
                )
                yield TurnEnded(turn_id=None)
            case {"type": "system", "subtype": "compact_boundary"}:
                yield ContextCompacted()
            case {"type": "system", "subtype": "informational", "content": str(content)}:
                if rejection := _REJECTION.fullmatch(content):
                    yield PromptRejected(reason=rejection[1], text=rejection[2])

    def _parse_user_content(self, content: Any, result: Any) -> Iterator[TranscriptEvent]:
        if extract_text(content).startswith("[Request interrupted by user"):
            yield TurnEnded(turn_id=None, ending="interrupted")
        elif isinstance(content, list):
            for part in content:
                if part.get("type") == "tool_result":
                    yield ToolReturned(call_id=part.get("tool_use_id"))
            yield from self._parse_tool_result(result)

    def _parse_tool_result(self, result: Any) -> Iterator[TranscriptEvent]:
        match result:
            case {"status": "async_launched", "agentId": agent_id} | {"resumedAgentId": agent_id}:
                self._subagent_ids.add(agent_id)
                yield BackgroundTaskStarted(task_id=agent_id)
            case (
                {"backgroundTaskId": task_id}  # a shell command
                | {"taskId": task_id, "timeoutMs": _}  # a monitor
                | {"taskId": task_id, "status": "async_launched" | "remote_launched"}  # a workflow
            ):
                yield BackgroundTaskStarted(task_id=task_id)
            case {"task_id": task_id, "task_type": _}:  # the model stopped the task
                self._subagent_ids.discard(task_id)
                yield BackgroundTaskEnded(task_id=task_id)
            case {"scheduledFor": _, "stopped": True}:
                yield BackgroundTaskEnded(task_id=_WAKEUP_TASK_ID)
            case {"scheduledFor": _} | {"humanSchedule": _, "recurring": False}:
                yield BackgroundTaskStarted(task_id=_WAKEUP_TASK_ID)

    def _parse_notifications(self, text: str) -> Iterator[TranscriptEvent]:
        for header in _NOTIFICATION.findall(text):
            if "<status>" in header:  # a monitor's event has no status
                for task_id in _TASK_ID.findall(header):
                    self._subagent_ids.discard(task_id)
                    yield BackgroundTaskEnded(task_id=task_id)

    def _reconcile_subagent_count(self, pending_count: int) -> Iterator[TranscriptEvent]:
        """Track as one task the subagents in `pending_count` that no tool result named."""
        if pending_count > len(self._subagent_ids):
            yield BackgroundTaskStarted(task_id=_UNNAMED_SUBAGENTS_TASK_ID)
        else:
            yield BackgroundTaskEnded(task_id=_UNNAMED_SUBAGENTS_TASK_ID)


def _parse_response(message: Record) -> Iterator[TranscriptEvent]:
    tool_calls = [part for part in message["content"] if part.get("type") == "tool_use"]
    yield AssistantMessage(text=extract_text(message["content"]), calls_tool=bool(tool_calls))
    for call in tool_calls:
        if call.get("name") == "AskUserQuestion":
            yield QuestionAsked(
                call_id=call["id"], text=format_questions(call["input"]["questions"])
            )
    if message.get("stop_reason") == "end_turn":
        yield ResponseCompleted()


def _parse_api_error(record: Record) -> TurnEnded:
    error_kind: ErrorKind = "permanent"
    if record.get("error") == "rate_limit":
        error_kind = "rate_limit"
    elif record.get("error") == "server_error" or record.get("apiErrorIsTransient"):
        error_kind = "transient"
    elif "apiErrorStatus" in record:
        error_kind = classify_http_status(record["apiErrorStatus"])
    return TurnEnded(
        turn_id=None,
        ending="error",
        error=extract_text(record.get("message", {}).get("content", "")),
        error_kind=error_kind,
        reset_time=(record.get("quotaLimits") or {}).get("resetsAt"),
    )
