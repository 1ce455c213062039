"""Sends commands to the coordinator. Each request has an id, so resending it is idempotent.

A reply is returned as `Any`, because its type depends on the command. The caller annotates it.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import orjson

from teamlog.domain.errors import AuthorizationError, StateError, TeamlogError, ValidationError
from teamlog.domain.limits import MAX_REQUEST_BYTES
from teamlog.infra import supervisor
from teamlog.infra.caller_environment import read_caller_environment
from teamlog.infra.storage_errors import mark_maybe_stored
from teamlog.infra.version import BUILD_ID, is_installation_replaced
from teamlog.infra.workspace import Workspace

if TYPE_CHECKING:
    from teamlog.domain.json_types import JsonObject
    from teamlog.domain.replies import Reply

_COMMAND_TIMEOUT_S = 30
_QUERY_TIMEOUT_S = 2
_RETRY_INTERVAL_S = 0.02


def send_command(
    workspace: Workspace,
    team_id: str | None,
    command_name: str,
    arguments: JsonObject,
    wait_s: float = 0,
    on_progress: Callable[[str], None] | None = None,
) -> Any:
    """Send a command that writes, and return its reply. Start the coordinator if necessary.

    `wait_s` is how long the command itself may wait, and extends the timeout. `on_progress`
    receives each cause of delay of a command that waits for answers. Raise `TeamlogError` if no
    reply arrives; a rejected command returns a reply whose `ok` is false.
    """
    if environment := arguments.get("environment"):  # agents inherit it, and tmux stores it
        secret_names = workspace.get_secret_variable_names()
        filtered = {name: value for name, value in environment.items() if name not in secret_names}
        arguments = arguments | {"environment": filtered}
    request = _encode_request(
        team_id=team_id, command_name=command_name, arguments=arguments, replaces_other_build=True
    )
    was_sent = False
    deadline = time.monotonic() + wait_s + _COMMAND_TIMEOUT_S
    while (remaining_s := deadline - time.monotonic()) > 0:
        if is_installation_replaced():  # each retry would replace the new build's coordinator
            raise StateError(
                reason="upgraded",
                message=f"teamlog was upgraded while this process ran, and `{command_name}` has no "
                "reply.",
                action="Check `teamlog status`, and run the command again if need be.",
            )
        if connection := _connect_or_start_supervisor(workspace):
            if reply := _exchange_request(connection, request, remaining_s, on_progress):
                return mark_maybe_stored(reply) if was_sent else reply
            was_sent = True
        time.sleep(_RETRY_INTERVAL_S)
    raise StateError(
        reason="coordinator_unavailable",
        message=f"The coordinator does not answer, so `{command_name}` may or may not have been "
        f"stored. Its own log is {workspace.coordinator_log_path}.",
        action="teamlog doctor",
    )


def send_query(
    workspace: Workspace,
    team_id: str | None,
    command_name: str,
    arguments: JsonObject,
    wait_s: float = 0,
) -> Any:
    """Send a read-only command. Return None unless a coordinator of this build replies."""
    try:
        connection = supervisor.connect_to_coordinator(workspace)
    except PermissionError:
        return None  # a sandbox may still allow the caller to read the log
    request = _encode_request(
        team_id=team_id, command_name=command_name, arguments=arguments, replaces_other_build=False
    )
    if not connection:
        return None
    return _exchange_request(connection, request, timeout_s=wait_s + _QUERY_TIMEOUT_S)


def query_remote_host(workspace: Workspace, team_id: str, host: str, request: JsonObject) -> Any:
    """Send `request` to `host` through both coordinators. Raise `TeamlogError` if it fails."""
    reply: Reply = send_command(
        workspace,
        team_id=team_id,
        command_name="errand",
        arguments={"host": host, "request": request},
    )
    if not reply["ok"]:
        raise TeamlogError.from_reply(reply)
    return reply


def stop_coordinator(workspace: Workspace) -> None:
    """Make a running coordinator exit, as it does for a request from another build."""
    if connection := supervisor.connect_to_coordinator(workspace):
        _exchange_request(connection, b'{"replace":true}\n', timeout_s=_QUERY_TIMEOUT_S)


def _connect_or_start_supervisor(workspace: Workspace) -> socket.socket | None:
    try:
        connection = supervisor.connect_to_coordinator(workspace)
    except PermissionError:
        raise AuthorizationError(
            reason="sandboxed",
            message=f"This process may not connect to {workspace.socket_path}.",
            action="Run the command outside the sandbox, or use the team_orchestrator tools.",
        ) from None
    if connection:
        return connection
    supervisor.start_supervisor(workspace)
    return supervisor.connect_to_coordinator(workspace)


def _encode_request(
    team_id: str | None, command_name: str, arguments: JsonObject, replaces_other_build: bool
) -> bytes:
    """Return a request as one line of JSON, with a new id.

    If `replaces_other_build` is set, a coordinator of another build exits on receiving it.
    """
    request = {
        "build": BUILD_ID,
        "replace": replaces_other_build,
        "id": os.urandom(12).hex(),
        "at": time.time(),
        "token": os.environ.get("TEAMLOG_TOKEN"),
        "origin": read_caller_environment(),
        "team": team_id,
        "command": command_name,
        "arguments": arguments,
    }
    try:
        line = orjson.dumps(request, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        raise ValidationError(
            reason="not_utf8", message="An argument is not UTF-8 text.", action="Pass it as UTF-8."
        ) from None
    if len(line) > MAX_REQUEST_BYTES:  # the coordinator would disconnect, which looks like a crash
        raise ValidationError(
            reason="request_too_large",
            message="The request is over the limit of 8 MiB.",
            action="Put long text in a file and pass its path.",
        )
    return line


def _exchange_request(
    connection: socket.socket,
    request: bytes,
    timeout_s: float,
    on_progress: Callable[[str], None] | None = None,
) -> Reply | None:
    """Send `request` and close `connection`. Return the reply, or None on timeout or disconnect."""
    with connection, connection.makefile("rb") as reader:
        connection.settimeout(timeout_s)
        try:
            connection.sendall(request)
            while (line := reader.readline()).endswith(b"\n"):
                message = orjson.loads(line)
                if "progress" not in message:
                    reply: Reply = message
                    return reply
                if on_progress:
                    on_progress(message["progress"])
        except (ConnectionError, TimeoutError):
            return None
    return None
