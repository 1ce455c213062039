"""Maps the transcript records of Copilot CLI to transcript events."""

import re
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
    format_questions,
)

Record = dict[str, Any]

# The result of a shell tool ends in one of these tags.
_SHELL_RUNNING = re.compile(
    r"<command started in (?:detached )?background with shellId: ([^\s>]+)>"
    r"|<(?:detached )?command with shellId: ([^\s>]+) is still running"
)
_SHELL_ENDED = re.compile(
    r"<(?:(?:detached )?command with )?(?:shellId|id): ([^\s>]+) "
    r"(?:completed|stopped|had already stopped|was cancelled)"
)
_NO_RESPONSE = re.compile(r"Could not connect|Failed to get response")


class CopilotRecordParser(RecordParser):
    """Parses the records of one Copilot transcript, which include those of its subagents."""

    def __init__(self) -> None:
        self._is_in_turn = False
        self._is_next_prompt_from_hook = False  # a Stop hook has continued the turn

    def parse_record(self, record: Record) -> Iterator[TranscriptEvent]:
        if record.get("agentId"):
            events = self._parse_subagent_record(record)
        else:
            events = self._parse_main_record(record)
        for event in events:
            if isinstance(event, PromptAccepted | TurnEnded):
                self._is_in_turn = isinstance(event, PromptAccepted)
            yield event

    def _parse_subagent_record(self, record: Record) -> Iterator[TranscriptEvent]:
        match record["type"], record["data"]:
            case "subagent.started", {"executionMode": "background"}:
                yield BackgroundTaskStarted(task_id=record["agentId"])
            case "subagent.completed" | "subagent.failed", _:
                yield BackgroundTaskEnded(task_id=record["agentId"], is_read=False)

    def _parse_main_record(self, record: Record) -> Iterator[TranscriptEvent]:
        match record["type"], record["data"]:
            case "user.message", {"content": text} as data:
                joins_turn = self._is_next_prompt_from_hook or data.get("delivery") == "steering"
                self._is_next_prompt_from_hook = False
                yield PromptAccepted(
                    turn_id=data.get("interactionId"), text=text, joins_turn=joins_turn
                )
            case "system.notification", {"content": text, "kind": kind}:
                yield from self._parse_notification(record_id=record["id"], text=text, kind=kind)
            case "assistant.message", {"content": text} as data:
                tool_calls = data.get("toolRequests") or []
                yield AssistantMessage(text=text, calls_tool=bool(tool_calls))
                for call in tool_calls:
                    if call["name"] == "ask_user":
                        yield QuestionAsked(
                            call_id=call["toolCallId"], text=_format_form(call["arguments"])
                        )
            case "tool.execution_complete", data:
                yield ToolReturned(call_id=data["toolCallId"])
                yield from _parse_shell_result(data.get("result", {}).get("content", ""))
            case "hook.end", {"hookType": "agentStop", "output": {"decision": "block"}}:
                self._is_next_prompt_from_hook = True
                yield ResponseCompleted()
            case "hook.end", {"hookType": "agentStop"}:
                yield TurnEnded(turn_id=None)
            case "hook.end", {"hookType": "userPromptSubmitted", "output": dict(output)}:
                if output.get("decision") == "block":
                    yield PromptRejected(reason=output.get("reason") or "no reason was given")
            case "session.error", {"message": text} as data:
                yield TurnEnded(
                    turn_id=None, ending="error", error=text, error_kind=_classify_error(data)
                )
            case "abort", _:
                self._is_next_prompt_from_hook = False
                yield TurnEnded(turn_id=None, ending="interrupted")
            case "session.compaction_complete", {"success": True}:
                yield ContextCompacted()

    def _parse_notification(
        self, record_id: str, text: str, kind: Record
    ) -> Iterator[TranscriptEvent]:
        if "shellId" in kind:
            yield BackgroundTaskEnded(task_id=f"shell {kind['shellId']}")
        elif "agentId" in kind:
            yield BackgroundTaskEnded(task_id=kind["agentId"])
        else:
            return
        yield PromptAccepted(
            turn_id=record_id, text=text, joins_turn=self._is_in_turn, is_from_cli=True
        )


def _parse_shell_result(content: str) -> Iterator[TranscriptEvent]:
    last_tag = content[content.rfind("<") :]
    if running := _SHELL_RUNNING.match(last_tag):
        yield BackgroundTaskStarted(task_id=f"shell {running[1] or running[2]}")
    elif ended := _SHELL_ENDED.match(last_tag):
        yield BackgroundTaskEnded(task_id=f"shell {ended[1]}")


def _format_form(arguments: Record) -> str:
    """Format the `arguments` of `ask_user`: a message, and a JSON schema of the form's fields."""
    questions = [{"question": arguments["message"]}]
    for name, schema in arguments.get("requestedSchema", {}).get("properties", {}).items():
        choices = schema.get("items", schema)
        titled_options = choices.get("oneOf") or choices.get("anyOf") or []
        options = choices.get("enum") or [option["title"] for option in titled_options]
        questions.append({"question": f"{schema.get('title') or name}:", "options": options})
    return format_questions(questions)


def _classify_error(error: Record) -> ErrorKind:
    if error.get("errorType") in ("rate_limit", "quota"):
        return "rate_limit"
    if "statusCode" in error:
        return classify_http_status(error["statusCode"])
    return "transient" if _NO_RESPONSE.match(error["message"]) else "permanent"
