"""A scripted model on loopback: Anthropic Messages, OpenAI Responses and Chat, and Gemini.

The newest prompt can contain directives for the response, each written as `<<name JSON>>`:

    say       respond with this text
    slow      delay the response by this many seconds
    fail      respond with this HTTP status
    limit     respond with a usage limit that resets at this Unix time
    truncate  end the response at its output token limit
    run       call the CLI's shell tool with this command
    tool      call one of teamlog's tools: [name, arguments]
    own       call one of the CLI's built-in tools: [name, arguments]
    function  call a Codex tool that is not called from JavaScript: [namespace, name, arguments]

If the prompt is a pointer to a message, the model calls `read_message` for that message.
"""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

_POINTER = re.compile(r"call the read_message tool with message_id (\S+)")
_COPILOT_CONTEXT_TAGS = re.compile(r"\s*<(current_datetime|system_reminder)>.*?</\1>\s*", re.DOTALL)


@dataclass
class Request:
    """A request for the next response in an agent's conversation."""

    agent: str  # its name; "unmanaged" for a CLI that teamlog did not launch
    body: dict
    raw: str  # `body` before decoding
    user_texts: list  # of the whole conversation
    new_texts: list  # the user texts since the model's last response
    tool_results: list  # since the model's last response
    at: float  # the Unix time of arrival
    model: str


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []
        self.request_heads = []  # the path and headers of every request, auxiliary ones too
        self.delay_s = 0
        self.script = None  # a function from a `Request` to directives; overrides the prompt's
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def list_requests(self, agent):
        return [request for request in self.requests if request.agent == agent]


def _identify_agent(raw_body):
    """Return the name of the agent whose system prompt is in `raw_body`."""
    if "You lead a team" in raw_body:
        return "leader"
    roles = re.findall(r"ROLE-OF-(\w+)", raw_body)
    return roles[-1] if roles else "unmanaged"


def _parse_conversation(body):
    """Return the `user_texts`, `new_texts` and `tool_results` of a `Request`, in any protocol."""
    user_texts = []
    new_texts = []
    tool_results = []
    for item in body.get("messages") or body.get("input") or body.get("contents") or []:
        content = item.get("content") or item.get("parts") or []
        parts = [{"text": content}] if isinstance(content, str) else content
        if item.get("role") in ("assistant", "model") or item.get("type", "").endswith("_call"):
            new_texts = []
            tool_results = []
        elif item.get("type", "").endswith("_output"):
            tool_results.append(json.dumps(item["output"]))
        elif item.get("role") == "tool":
            tool_results.append(json.dumps(content))
        elif item.get("role") == "user":
            for part in parts:
                if part.get("type") == "tool_result":
                    tool_results.append(json.dumps(part["content"]))
                elif "functionResponse" in part:
                    tool_results.append(json.dumps(part["functionResponse"]))
            # The CLIs add context of their own as user text, in tags or under a heading.
            texts = [
                _COPILOT_CONTEXT_TAGS.sub("", part["text"]) for part in parts if "text" in part
            ]
            texts = [text for text in texts if text and not text.startswith(("<", "# AGENTS.md"))]
            user_texts += texts
            new_texts += texts
    return user_texts, new_texts, tool_results


def _parse_directives(prompt):
    if pointer := _POINTER.search(prompt):
        return {"tool": ["read_message", {"message_id": pointer[1]}]}
    return {name: json.loads(value) for name, value in re.findall(r"<<(\w+) (.*?)>>", prompt)}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"])).decode()
        received_at = time.time()
        body = json.loads(raw)
        self.server.request_heads.append(f"{self.path}\n{self.headers}")
        if "count" in self.path:
            return self._send_json(200, {"input_tokens": 1, "totalTokens": 1})
        model = body.get("model") or re.search("models/(.+):", self.path)[1]
        directives = {}
        # Auxiliary requests, such as for a title, carry no tools.
        if body.get("tools") or "additional_tools" in raw:
            user_texts, new_texts, tool_results = _parse_conversation(body)
            request = Request(
                agent=_identify_agent(raw),
                body=body,
                raw=raw,
                user_texts=user_texts,
                new_texts=new_texts,
                tool_results=tool_results,
                at=received_at,
                model=model,
            )
            self.server.requests.append(request)
            if self.server.script:
                directives = self.server.script(request)
            elif request.new_texts and not request.tool_results:
                directives = _parse_directives(request.new_texts[-1])
        if "fail" in directives:
            error = {"type": "invalid_request_error", "message": "scripted failure"}
            return self._send_json(directives["fail"], {"type": "error", "error": error})
        if "limit" in directives:
            return self._send_usage_limit(directives["limit"] and int(directives["limit"]))
        build_events = next(
            builder for path, builder in _EVENT_BUILDERS.items() if path in self.path
        )
        events = build_events(model, directives)
        if ":generateContent" in self.path:
            return self._send_json(200, events[-1])
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        with suppress(OSError):  # the CLI disconnects when its turn is interrupted
            for index, event in enumerate(events):
                if index == 1:
                    time.sleep(directives.get("slow", self.server.delay_s))
                name = f"event: {event['type']}\n" if "type" in event else ""
                data = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"{name}data: {data}\n\n".encode())
        return None

    def _send_usage_limit(self, reset_time):
        headers = {}
        if "/messages" in self.path:
            error = {"type": "rate_limit_error", "message": "scripted usage limit"}
            headers = {
                "anthropic-ratelimit-unified-status": "rejected",
                "anthropic-ratelimit-unified-reset": reset_time,
                "anthropic-ratelimit-unified-representative-claim": "five_hour",
                "x-should-retry": "false",
            }
        elif "/responses" in self.path:
            error = {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": reset_time}
            headers = {
                "x-codex-primary-used-percent": 100,
                "x-codex-primary-window-minutes": 300,
                "x-codex-primary-reset-at": reset_time,
            }
        elif "/chat/" in self.path:
            error = {"code": "user_weekly_rate_limited", "message": "scripted usage limit"}
            headers = {"retry-after": int(reset_time - time.time())}
        else:
            detail = {
                "@type": "type.googleapis.com/google.rpc.ErrorInfo",
                "reason": "QUOTA_EXHAUSTED",
                "domain": "cloudcode-pa.googleapis.com",
            }
            error = {"code": 429, "message": "scripted usage limit", "details": [detail]}
            if reset_time:
                retry_info = {"@type": "type.googleapis.com/google.rpc.RetryInfo"}
                retry_info["retryDelay"] = f"{int(reset_time - time.time())}s"
                error["details"].append(retry_info)
        return self._send_json(429, {"type": "error", "error": error}, headers)

    def _send_json(self, status, value, headers=None):
        self.send_response(status)
        for name, header_value in (headers or {}).items():
            self.send_header(name, str(header_value))
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


def _select_tool_call(
    directives, team_prefix, shell_tool, command_key="command", **shell_arguments
):
    """Return the tool name and the arguments that `directives` request, or None."""
    if "tool" in directives:
        return team_prefix + directives["tool"][0], directives["tool"][1]
    if "run" in directives:
        return shell_tool, {command_key: directives["run"], **shell_arguments}
    return directives.get("own")


def _build_anthropic_events(model, directives):
    if call := _select_tool_call(directives, "mcp__team_orchestrator__", "Bash"):
        block = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": directives.get("say", "Done.")}
    usage = {"input_tokens": 10, "output_tokens": 1}
    message = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    if directives.get("truncate"):
        stop = {"stop_reason": "max_tokens"}
    return [
        {"type": "message_start", "message": {**message, "model": model, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def _build_responses_events(model, directives):
    unique_id = uuid4().hex
    escalation = {"sandbox_permissions": "require_escalated", "justification": "Ok?"}
    call = _select_tool_call(
        directives, "mcp__team_orchestrator__", "exec_command", "cmd", **escalation
    )
    if "function" in directives:
        namespace, name, arguments = directives["function"]
        item = {"type": "function_call", "call_id": unique_id, "namespace": namespace, "name": name}
        item["arguments"] = json.dumps(arguments)
    elif call:  # Codex calls its tools from JavaScript
        script = f"text(await tools.{call[0]}({json.dumps(call[1])}))"
        item = {"type": "custom_tool_call", "call_id": unique_id, "name": "exec", "input": script}
    else:
        text = {"type": "output_text", "text": directives.get("say", "Done.")}
        item = {"type": "message", "id": f"msg_{unique_id}", "role": "assistant", "content": [text]}
    usage = {"input_tokens": 10, "output_tokens": 1, "total_tokens": 11}
    return [
        {"type": "response.created", "response": {"id": f"resp_{unique_id}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{unique_id}", "usage": usage}},
    ]


def _build_chat_events(model, directives):
    unique_id = uuid4().hex
    delta = {"content": directives.get("say", "Done.")}
    if call := _select_tool_call(directives, "team_orchestrator-", "bash", description="Run it"):
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        delta = {
            "tool_calls": [{"index": 0, "id": unique_id, "type": "function", "function": function}]
        }
    chunk = {"id": unique_id, "object": "chat.completion.chunk", "created": 1, "model": model}
    last_choice = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
    if directives.get("truncate"):
        last_choice["finish_reason"] = "length"
    usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}
    return [
        {**chunk, "choices": [{"index": 0, "delta": {"role": "assistant"}}]},
        {**chunk, "choices": [{"index": 0, "delta": delta}]},
        {**chunk, "choices": [last_choice], "usage": usage},
        "[DONE]",
    ]


def _build_gemini_events(model, directives):
    part = {"text": directives.get("say", "Done.")}
    if call := _select_tool_call(directives, "mcp_team_orchestrator_", "run_shell_command"):
        part = {"functionCall": {"name": call[0], "args": call[1]}}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    # Gemini compresses only a conversation with a high token count.
    usage = {"promptTokenCount": 50_000, "candidatesTokenCount": 1}
    return [{"candidates": []}, {"candidates": [candidate], "usageMetadata": usage}]


# By a substring of the request path. The first match is used.
_EVENT_BUILDERS = {
    "/messages": _build_anthropic_events,
    "/responses": _build_responses_events,
    "/chat/": _build_chat_events,
    "": _build_gemini_events,
}
