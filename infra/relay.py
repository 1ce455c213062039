"""An agent's stdio MCP server: a relay to the coordinator that survives reconnects.

Hooks arrive as calls to an unlisted tool. They only report events, so the relay answers them
immediately, and drops them while the coordinator is down: the transcript covers that interval.
Claude Code's mod polls a tool of the relay's own, which returns the next prompt in the mailbox.
Every other request is kept until it is answered, and resent with the same id after a reconnect.

A worker's relay also starts a supervisor if none is running, since its agent needs a coordinator.
"""

from __future__ import annotations

import fcntl
import json
import os
import select
import socket
import time
from contextlib import suppress

from teamlog.domain.limits import MAX_JSON_DEPTH, MAX_REQUEST_BYTES
from teamlog.infra import supervisor
from teamlog.infra.caller_environment import read_caller_environment
from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.prompt_mailbox import PromptMailbox, PromptPoll
from teamlog.infra.workspace import Workspace, parse_launcher_pid

SERVER_NAME = "team_orchestrator"
HOOK_TOOL = "_hook"
SESSION_FILE = "session.json"

_NEXT_PROMPT_TOOL = "_next_prompt"
# A mod can call only a listed tool. With this visibility, the model neither sees nor calls it.
_NEXT_PROMPT_TOOL_DEFINITION = {
    "name": _NEXT_PROMPT_TOOL,
    "inputSchema": {"type": "object"},
    "_meta": {"ui": {"visibility": ["app"]}},
}

_STDIN = 0
_STDOUT = 1
_READ_SIZE_BYTES = 1 << 16
_JSON_RPC_INVALID_REQUEST = -32600
_JSON_RPC_INTERNAL_ERROR = -32603
_MAX_HOOK_PROMPT_CHARACTERS = 1 << 19
_HOOK_TEXT_FIELDS = ("prompt", "session_id", "transcript")
_BUSY_RECONNECT_INTERVAL_S = 0.05
_IDLE_RECONNECT_INTERVAL_S = 0.5
_RECONNECT_TIMEOUT_S = 30
_FIRST_START_DELAY_S = 2  # a command that stopped the coordinator needs time to take its lock
_MAX_START_DELAY_S = 60

TYPE_CHECKING = False  # importing `typing` would cost each agent time and memory
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]


def _encode_line(value: Json, errors: str = "strict") -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors=errors) + b"\n"


class LineBuffer:
    """Splits a byte stream into lines."""

    def __init__(self) -> None:
        self._partial_line = bytearray()

    def add_chunk(self, chunk: bytes) -> list[bytearray]:
        """Append `chunk`, and return the non-blank lines that it completes."""
        self._partial_line += chunk
        if b"\n" not in chunk:
            return []
        lines = self._partial_line.split(b"\n")
        self._partial_line = lines.pop()
        return [line for line in lines if line.strip()]


class Relay:
    """Forwards JSON-RPC messages between stdio and the coordinator's socket."""

    def __init__(self, workspace: Workspace, token: str, team_id: str) -> None:
        self._workspace = workspace
        self._token = token
        self._handshake = _encode_line(
            {
                "relay": os.urandom(8).hex(),
                "token": token,
                "team": team_id,
                "origin": read_caller_environment(),
            }
        )
        self._connection: socket.socket | None = None
        self._reply_buffer = LineBuffer()
        self._pending_requests: dict[object, bytes] = {}  # encoded, by JSON-RPC id
        self._wait_request_ids: list[object] = []  # the calls to the `wait` tool
        self._saved_session: Json = {}
        self._outage_start_time = time.monotonic()
        self._launch_id = token.partition(":")[2]
        self._is_worker = bool(self._launch_id) and not parse_launcher_pid(self._launch_id)
        mailbox = PromptMailbox(workspace.get_launch_directory(self._launch_id))
        self._has_mod = mailbox.has_mod()
        self._prompt_poll = PromptPoll(mailbox)
        self._start_delay_s = _FIRST_START_DELAY_S
        self._next_start_time = time.monotonic() + _FIRST_START_DELAY_S

    def run(self) -> None:
        """Relay messages until stdin is closed."""
        if self._is_worker:
            with suppress(OSError):  # on a full disk, this relay's exit goes undetected
                lock_path = self._workspace.get_relay_lock_path(self._launch_id)
                fcntl.flock(os.open(lock_path, os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH)
        request_buffer = LineBuffer()
        while True:
            connection = self._connection or self._connect_to_coordinator()
            sources: list[Any] = [_STDIN]
            prompt_signal = self._prompt_poll.signal_descriptor
            if prompt_signal is not None:
                sources.append(prompt_signal)
            timeout_s = None
            if connection:
                sources.append(connection)
            elif self._pending_requests:
                timeout_s = _BUSY_RECONNECT_INTERVAL_S
            else:
                timeout_s = _IDLE_RECONNECT_INTERVAL_S
            readable, _, _ = select.select(sources, [], [], timeout_s)
            if connection in readable:
                self._receive_replies()
            if prompt_signal in readable:
                self._answer_prompt_poll()
            if _STDIN in readable:
                chunk = os.read(_STDIN, _READ_SIZE_BYTES)
                if not chunk:
                    return
                for line in request_buffer.add_chunk(chunk):
                    self._handle_request(line)

    def forward_hook(self, hook: Json) -> None:
        """Connect and send one hook event, for a process that does not call `run`."""
        self._connect_to_coordinator()
        self._handle_hook(hook)

    def _connect_to_coordinator(self) -> socket.socket | None:
        """Try to connect, and resend the pending requests. Fail them if the outage times out."""
        self._connection = supervisor.connect_to_coordinator(self._workspace)
        if self._connection:
            self._reply_buffer = LineBuffer()
            self._send_data(b"".join([self._handshake, *self._pending_requests.values()]))
        elif not self._pending_requests:
            self._outage_start_time = time.monotonic()  # only time with a pending request counts
            self._start_supervisor_if_due()
        elif time.monotonic() - self._outage_start_time < _RECONNECT_TIMEOUT_S:
            supervisor.start_supervisor(self._workspace)
        else:
            for request_id in self._pending_requests:
                _write_error(
                    request_id,
                    code=_JSON_RPC_INTERNAL_ERROR,
                    message="The coordinator does not start. Run: teamlog doctor",
                )
            self._pending_requests.clear()
        return self._connection

    def _start_supervisor_if_due(self) -> None:
        """Start a supervisor for a worker whose launch is active, with exponential backoff."""
        if not self._is_worker or time.monotonic() < self._next_start_time:
            return
        self._start_delay_s = min(self._start_delay_s * 2, _MAX_START_DELAY_S)
        self._next_start_time = time.monotonic() + self._start_delay_s
        if os.path.isdir(self._workspace.get_launch_directory(self._launch_id)):
            with suppress(OSError):  # an upgrade can remove the interpreter for a moment
                supervisor.start_supervisor(self._workspace)

    def _send_data(self, data: bytes) -> None:
        try:
            if self._connection:
                self._connection.sendall(data)
        except OSError:
            self._close_connection()

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        now = time.monotonic()
        self._outage_start_time = now
        if now > self._next_start_time:  # the last coordinator did not exit immediately
            self._start_delay_s = _FIRST_START_DELAY_S
            self._next_start_time = now + _FIRST_START_DELAY_S

    def _receive_replies(self) -> None:
        try:
            chunk = self._connection.recv(_READ_SIZE_BYTES) if self._connection else b""
        except OSError:
            chunk = b""
        if not chunk:
            self._close_connection()
        for line in self._reply_buffer.add_chunk(chunk):
            reply = json.loads(line)
            if not self._pending_requests.pop(reply.get("id"), None):
                continue
            if self._has_mod and "tools" in reply.get("result", {}):
                reply["result"]["tools"].append(_NEXT_PROMPT_TOOL_DEFINITION)
                _write_stdout(_encode_line(reply))
            else:
                _write_stdout(line + b"\n")

    def _answer_prompt_poll(self) -> None:
        if content := self._prompt_poll.claim_offer():
            result = {"content": [{"type": "text", "text": content.decode()}]}
            reply = {"jsonrpc": "2.0", "id": self._prompt_poll.request_id, "result": result}
            _write_stdout(_encode_line(reply))

    def _handle_request(self, line: bytearray) -> None:
        """Forward or answer one message from the agent. An invalid one gets an error reply."""
        request_id = None
        try:
            message = json.loads(line)
            request_id = _get_request_id(message)
            parameters = message.get("params") or {}
            if is_nested_deeper_than(MAX_JSON_DEPTH, message):
                raise ValueError(f"it is nested deeper than {MAX_JSON_DEPTH}")
            # The coordinator disconnects if it cannot parse a request, which would be resent
            # forever.
            if _contains_oversized_integer(message):
                raise ValueError("it holds an integer of more than 64 bits")
            if message.get("method") == "notifications/cancelled":
                self._cancel_request(parameters.get("requestId"))
                self._prompt_poll.end_call(parameters.get("requestId"))
            if request_id is None or "method" not in message:
                return
            if parameters.get("name") == _NEXT_PROMPT_TOOL and self._has_mod:
                self._prompt_poll.start_call(request_id, parameters["arguments"].get("refused"))
                return
            if parameters.get("name") == HOOK_TOOL:
                self._handle_hook(parameters["arguments"])
                reply: Json = {"jsonrpc": "2.0", "id": request_id, "result": {"content": []}}
                _write_stdout(_encode_line(reply))
                return

            request = _encode_line({"mcp": message, "at": time.time()})
            if len(request) > MAX_REQUEST_BYTES:
                raise ValueError("it is over the limit of 8 MiB")
            self._pending_requests[request_id] = request
            self._wait_request_ids = [
                wait_id for wait_id in self._wait_request_ids if wait_id in self._pending_requests
            ]
            if parameters.get("name") == "wait":
                self._wait_request_ids.append(request_id)
            self._send_data(request)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            _write_error(
                request_id,
                code=_JSON_RPC_INVALID_REQUEST,
                message=f"The request cannot be read: {error}",
            )

    def _cancel_request(self, request_id: object) -> bool:
        """Drop `request_id` and notify the coordinator. Return whether it was pending."""
        if not self._pending_requests.pop(request_id, None):
            return False
        self._send_data(_encode_line({"abandon": request_id}))
        return True

    def _handle_hook(self, hook: Json) -> None:
        if not all(isinstance(hook.get(name) or "", str) for name in _HOOK_TEXT_FIELDS):
            raise ValueError(f"each of {', '.join(_HOOK_TEXT_FIELDS)} must be text")
        if hook.get("event") == "end":
            self._cancel_requests_of_ended_turn()
        self._save_session(hook)
        hook["prompt"] = (hook.get("prompt") or "")[-_MAX_HOOK_PROMPT_CHARACTERS:]
        self._send_data(_encode_line({"hook": hook}, errors="replace"))

    def _cancel_requests_of_ended_turn(self) -> None:
        """Fail the `wait` calls (all requests if disconnected), which would affect a later turn."""
        request_ids = self._wait_request_ids if self._connection else list(self._pending_requests)
        for request_id in request_ids:
            if self._cancel_request(request_id):
                _write_error(
                    request_id,
                    code=_JSON_RPC_INTERNAL_ERROR,
                    message="Your turn ended while this waited. Check `routes`.",
                )

    def _save_session(self, hook: Json) -> None:
        """Write the session of `hook` to `SESSION_FILE`, if it has changed.

        The coordinator needs that file to find the transcript that replaces a dropped hook.
        """
        session = {"session_id": hook.get("session_id"), "transcript": hook.get("transcript")}
        if not self._token or not session["transcript"] or session == self._saved_session:
            return
        session_path = f"{self._workspace.get_launch_directory(self._launch_id)}/{SESSION_FILE}"
        # Symlinks in the launch directory are removed with it.
        transcript_path = os.path.realpath(hook["transcript"])
        with suppress(OSError):  # the next hook tries again
            with open(f"{session_path}.{os.getpid()}", "wb") as file:
                content = {"session_id": hook["session_id"], "transcript": transcript_path}
                file.write(_encode_line(content))
            os.replace(file.name, session_path)
            self._saved_session = session


def _get_request_id(message: Json) -> str | int | None:
    """Return the JSON-RPC id of `message`. Raise `ValueError` if it is invalid."""
    request_id = message.get("id")
    if request_id is None or isinstance(request_id, str):
        return request_id
    if type(request_id) is int and abs(request_id) < 1 << 63:
        return request_id
    raise ValueError("its id is neither text nor a 64-bit integer")


def _contains_oversized_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(map(_contains_oversized_integer, items))
    return isinstance(value, int) and value.bit_length() > 64


def is_nested_deeper_than(max_depth: int, value: object) -> bool:
    """Return whether `value` has more than `max_depth` levels of dictionaries and lists."""
    if not isinstance(value, dict | list):
        return False
    if max_depth == 0:
        return True
    items = value.values() if isinstance(value, dict) else value
    return any(is_nested_deeper_than(max_depth - 1, item) for item in items)


def _write_stdout(data: bytes | bytearray) -> None:
    while data:
        written_bytes = os.write(_STDOUT, data)
        data = data[written_bytes:]


def _write_error(request_id: object, code: int, message: str) -> None:
    reply = {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
    _write_stdout(_encode_line(reply, errors="replace"))


def build_relay_command(workspace: Workspace, launch_id: str) -> list[str]:
    """Return the command line of a launch's relay. It ends with the workspace and the token."""
    return build_isolated_python_command(
        __name__, workspace.directory, workspace.get_token(launch_id)
    )


def main(directory: str, token: str = "", team: str = "") -> None:
    Relay(Workspace(directory), token=token, team_id=team).run()
