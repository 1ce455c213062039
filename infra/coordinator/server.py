"""The coordinator's socket server and process lifecycle. The protocol is JSON Lines, both ways."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import orjson

from teamlog.domain import limits, schema
from teamlog.domain.commands.log import WatchLog
from teamlog.domain.commands.teams import ShutDownTeam
from teamlog.domain.errors import TeamlogError
from teamlog.domain.json_types import JsonObject
from teamlog.domain.replies import Reply
from teamlog.infra.coordinator.callers import CallerResolver
from teamlog.infra.coordinator.chat.controller import ChatController
from teamlog.infra.coordinator.dispatcher import dispatch_command
from teamlog.infra.coordinator.handler_registry import HANDLERS
from teamlog.infra.coordinator.requests import ClientWait, Peer
from teamlog.infra.coordinator.team_runtime import TeamRuntime
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.processes import tree
from teamlog.infra.providers.transcript_events import parse_hook_event
from teamlog.infra.storage_errors import mark_maybe_stored
from teamlog.infra.tmux.socket_restorer import SocketRestorer
from teamlog.infra.version import BUILD_ID, is_installation_replaced
from teamlog.infra.workspace import Workspace

CommandRunner = Callable[
    [str, JsonObject, str], Awaitable[Reply]
]  # wire name, arguments, command id

_HEARTBEAT_INTERVAL_S = 2
_DRAIN_TIMEOUT_S = 0.2
_EXIT_TIMEOUT_S = 1.5
_RELAY_EXIT_DELAY_S = 0.05  # a relay usually disconnects because its agent is exiting
_RESTART_EXIT_STATUS = 1  # after any exit status but 0, the supervisor starts a new coordinator


class McpSession(Protocol):
    """The MCP server for one relay connection."""

    def handle_request(self, request: JsonObject) -> None: ...
    def close(self) -> None: ...


# Its arguments: a function that runs commands, one that sends replies, and the peer's rights.
McpSessionFactory = Callable[[CommandRunner, Callable[[JsonObject], None], set[str]], McpSession]


@dataclass(frozen=True)
class _AvailableState:
    """The log is open, and commands are handled."""

    runtime: WorkspaceRuntime
    chat_controller: ChatController


@dataclass(frozen=True)
class _UnavailableState:
    """The log cannot be used, and every command is answered with `error`.

    A process never leaves this state. Once the log can be opened, it exits and is restarted.
    """

    error: TeamlogError


class Server:
    """Serves CLI clients and MCP relays, and decides when the coordinator exits."""

    def __init__(self, workspace: Workspace, create_mcp_session: McpSessionFactory) -> None:
        self._workspace = workspace
        self._create_mcp_session = create_mcp_session
        self._stop_requested = asyncio.Event()
        self._exit_status = 0
        self._command_tasks: set[asyncio.Task[Any]] = set()
        self._initial_store_url = workspace.store_url
        self._socket_restorer = SocketRestorer()
        self._chat_close_task: asyncio.Task[None] | None = None
        self._state: _AvailableState | _UnavailableState
        try:
            runtime = WorkspaceRuntime(workspace)
            self._state = _AvailableState(runtime=runtime, chat_controller=ChatController(runtime))
            runtime.repository.on_load_error = self._enter_unavailable_state
        except TeamlogError as error:
            self._state = _UnavailableState(error)  # keep running, to report it to the client

    @property
    def runtime(self) -> WorkspaceRuntime | None:
        """The workspace runtime, or None while the server is unavailable."""
        return self._state.runtime if isinstance(self._state, _AvailableState) else None

    def _list_team_runtimes(self) -> list[TeamRuntime]:
        return list(self.runtime.team_runtimes.values()) if self.runtime else []

    # The process lifecycle

    async def serve(self, listener: socket.socket) -> int:
        """Serve until a stop is requested, and return the exit status for the supervisor."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, self._request_stop)
        await asyncio.start_unix_server(
            self._serve_connection, sock=listener, limit=limits.MAX_REQUEST_BYTES + 1, backlog=1024
        )
        self._restore_tmux_sockets()
        self._schedule_heartbeat()
        await self._stop_requested.wait()
        signal.setitimer(signal.ITIMER_REAL, _EXIT_TIMEOUT_S)
        signal.signal(signal.SIGALRM, lambda *_: os._exit(self._exit_status))
        await self._drain_commands()
        return self._exit_status

    def _request_stop(self) -> None:
        """Stop, and have the supervisor start a new coordinator if agents may be running.

        While they may, only `shutdown` leaves a workspace without a coordinator.
        """
        if isinstance(self._state, _AvailableState):
            needs_restart = any(
                team_runtime.is_active for team_runtime in self._list_team_runtimes()
            )
        else:
            needs_restart = self._has_storage_error() and self._has_launch_files()
        if needs_restart:
            self._exit_status = _RESTART_EXIT_STATUS
        self._stop_requested.set()

    def _stop_if_unneeded(self) -> None:
        if self._command_tasks:
            return
        if not any(team_runtime.needs_coordinator for team_runtime in self._list_team_runtimes()):
            self._stop_requested.set()

    async def _drain_commands(self) -> None:
        """Stop the controllers, let running commands finish, and close the log."""
        state = self._state
        if isinstance(state, _UnavailableState):
            return
        state.runtime.stop_controllers()
        await state.chat_controller.close()
        if self._command_tasks:  # a command that outlasts the timeout is resent by its client
            await asyncio.wait(self._command_tasks, timeout=_DRAIN_TIMEOUT_S)
        for team_runtime in state.runtime.team_runtimes.values():
            team_runtime.writer.flush()
        state.runtime.repository.close()

    def _schedule_heartbeat(self) -> None:
        asyncio.get_running_loop().call_later(_HEARTBEAT_INTERVAL_S, self._run_heartbeat)

    def _run_heartbeat(self) -> None:
        """Run the periodic checks, and stop if this process is outdated or no longer needed."""
        self._schedule_heartbeat()
        if is_installation_replaced():  # a lazy import would load a module of another build
            self._exit_status = _RESTART_EXIT_STATUS
            self._stop_requested.set()
            return
        self._exit_if_store_url_changed()
        self._restore_tmux_sockets()
        state = self._state
        if isinstance(state, _AvailableState):
            for controller in state.runtime.list_agent_controllers():
                controller.check_process_exit()
            state.chat_controller.sync_accounts()
            if any(team_runtime.is_shared for team_runtime in self._list_team_runtimes()):
                # No local command cleans up after agents that other hosts start and stop.
                state.runtime.remove_stale_launch_files()
        if not os.path.exists(self._workspace.socket_path):
            self._request_stop()  # the supervisor binds a new socket
        if not os.path.isdir(self._workspace.directory):
            self._stop_requested.set()
        has_dependents = self._initial_store_url or self._has_launch_files()  # hosts or agents
        self._exit_if_storage_recovered()
        if not (self._has_storage_error() and has_dependents):
            self._stop_if_unneeded()

    def _has_launch_files(self) -> bool:
        return any(Path(self._workspace.get_launch_directory("")).glob("*"))

    def _restore_tmux_sockets(self) -> None:
        for team_runtime in self._list_team_runtimes():
            if team_runtime.is_active:
                tmux_socket = self._workspace.get_tmux_socket_path(team_runtime.writer.team.id)
                self._socket_restorer.restore_socket(tmux_socket)

    # Storage failures

    def _has_storage_error(self) -> bool:
        state = self._state
        return isinstance(state, _UnavailableState) and state.error.reason == "storage_failed"

    def _enter_unavailable_state(self, error: TeamlogError) -> None:
        """Discard a state that can no longer be reloaded from the log.

        After a storage failure the process keeps running, so that clients get `error` at once.
        After any other error it exits.
        """
        if error.reason != "storage_failed":
            raise SystemExit(error.message)
        previous_state = self._state
        assert isinstance(previous_state, _AvailableState)
        self._state = _UnavailableState(error)
        logging.error("nothing is delivered until the log is back: %s", error.message)
        previous_state.runtime.stop_controllers()
        self._chat_close_task = asyncio.create_task(previous_state.chat_controller.close())

    def _exit_if_storage_recovered(self) -> None:
        """After a storage failure, exit for a restart once opening the log no longer fails so."""
        if not self._has_storage_error():
            return
        try:
            TeamRepository(self._workspace, writable=True).close()
        except TeamlogError as error:
            if error.reason == "storage_failed":
                self._state = _UnavailableState(error)
                return
        os._exit(_RESTART_EXIT_STATUS)

    def _exit_if_store_url_changed(self) -> None:
        """Exit for a restart if the store's URL has changed, for example by a new password."""
        has_changed = self._workspace.store_url != self._initial_store_url
        if has_changed and os.path.exists(self._workspace.socket_path):
            os._exit(_RESTART_EXIT_STATUS)

    # Connections

    async def _serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve a relay or one CLI command. A malformed message closes the connection."""
        with suppress(ConnectionError, ValueError, asyncio.CancelledError):
            request = _validate_message(orjson.loads(await reader.readline()))
            if "relay" in request or request.get("build") == BUILD_ID:
                peer = _create_peer(request, writer)
                if peer.relay_id:
                    await self._serve_relay(peer, reader, writer)
                else:
                    await self._serve_command(peer, request, reader, writer)
            elif request.get("replace"):  # a client of another build starts its own coordinator
                self._stop_requested.set()
        writer.close()

    async def _serve_command(
        self,
        peer: Peer,
        request: JsonObject,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        _validate_message(request, command=Literal[*HANDLERS], id=str, arguments=dict)
        wire_name = request["command"]
        command_id = request["id"]
        disconnected = asyncio.create_task(_wait_for_disconnect(reader))
        peer.waits[command_id] = ClientWait(
            first_sent_at=_parse_send_time(request),
            disconnected=disconnected,
            send_progress=lambda text: _write_message(writer, {"progress": text}),
        )
        reply = await self._run_command(peer, wire_name, request["arguments"], command_id)
        _write_message(writer, reply)
        if wire_name == ShutDownTeam.wire_name:
            self._stop_if_unneeded()

    async def _serve_relay(
        self, peer: Peer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve an agent's MCP requests and hook events until its relay disconnects."""

        def send_reply(message: JsonObject) -> None:
            peer.waits.pop(repr(message.get("id")), None)
            _write_message(writer, message)

        runtime = self.runtime
        rights = CallerResolver(runtime).get_rights(peer) if runtime else set()
        session = self._create_mcp_session(partial(self._run_command, peer), send_reply, rights)
        if runtime:
            runtime.relay_tokens.append(peer.token)
            runtime.notify_agent_controller(peer.token)
        try:
            while line := await reader.readline():
                message = _validate_message(orjson.loads(line))
                if "mcp" in message:
                    mcp_request = _validate_message(message["mcp"], id=str | int, method=object)
                    peer.waits[repr(mcp_request["id"])] = ClientWait(
                        first_sent_at=_parse_send_time(message),
                        disconnected=asyncio.get_running_loop().create_future(),
                    )
                    session.handle_request(mcp_request)
                elif "abandon" in message:
                    if client_wait := peer.waits.get(repr(message["abandon"])):
                        client_wait.disconnected.cancel()
                else:
                    hook_event = parse_hook_event(
                        _validate_message(message.get("hook"), prompt=str)
                    )
                    if runtime:
                        runtime.notify_agent_controller(peer.token, hook_event)
        finally:
            session.close()
            if runtime:
                runtime.relay_tokens.remove(peer.token)
                runtime.notify_agent_controller(peer.token, delay_s=_RELAY_EXIT_DELAY_S)

    async def _run_command(
        self, peer: Peer, wire_name: str, arguments: JsonObject, command_id: str
    ) -> Reply:
        """Run a command for `peer`. Any error is returned as an error reply."""
        if self._stop_requested.is_set():
            # Never reply. The client sends the command again, which starts a new coordinator.
            await asyncio.Event().wait()
        self._exit_if_storage_recovered()
        state = self._state
        if isinstance(state, _UnavailableState):
            return state.error.to_reply()
        runtime = state.runtime
        task = asyncio.current_task()
        assert task
        if wire_name != WatchLog.wire_name:  # a watcher does not keep the coordinator running
            self._command_tasks.add(task)
        initial_append_count = runtime.repository.log.append_count
        try:
            runtime.catch_up()
            self._restore_tmux_sockets()
            request = CallerResolver(runtime).create_request(peer, command_id)
            reply = await dispatch_command(runtime, wire_name, arguments, request)
            state.chat_controller.sync_accounts()
            return reply
        except TeamlogError as error:
            if error.reason == "storage_failed":
                self._exit_if_store_url_changed()
            if runtime.repository.log.append_count > initial_append_count:
                return mark_maybe_stored(error.to_reply())
            return error.to_reply()
        except Exception as error:
            logging.exception("%s failed", wire_name)
            return TeamlogError(
                reason="internal_error",
                message=f"{wire_name} failed: {error!r}",
                action=f"See {self._workspace.coordinator_log_path}, and run: teamlog doctor",
            ).to_reply()
        finally:
            self._command_tasks.discard(task)


def _create_peer(request: JsonObject, writer: asyncio.StreamWriter) -> Peer:
    """Describe the client of a connection, whose first message is `request`."""
    _validate_message(request, token=str | None, team=str | None, origin=dict[str, str])
    peer_pid = tree.get_peer_pid(writer.get_extra_info("socket"))
    return Peer(
        ancestor_pids=list(tree.iterate_lineage(peer_pid)),
        token=request["token"] or "",
        team=request["team"],
        caller_environment=request["origin"],
        relay_id=str(request.get("relay", "")),
    )


def _validate_message(message: Any, **type_hints: Any) -> JsonObject:
    """Return `message` if it is a dict with a value of each given type, or raise `ValueError`."""
    if not isinstance(message, dict):
        raise ValueError("the message is not a JSON object")
    for key, type_hint in type_hints.items():
        if key not in message or not schema.matches_type(message[key], type_hint):
            raise ValueError(f"key {key!r} is missing or has the wrong type")
    return message


def _parse_send_time(message: JsonObject) -> float:
    """Return the Unix time at which the client first sent `message`, or raise `ValueError`."""
    return float(str(message.get("at")))


def _write_message(writer: asyncio.StreamWriter, message: JsonObject | Reply) -> None:
    writer.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))


async def _wait_for_disconnect(reader: asyncio.StreamReader) -> None:
    with suppress(ConnectionError):
        await reader.read(1)
