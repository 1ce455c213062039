"""Keeps a connection open for each bot of each running team, on the host that has its secret."""

import asyncio
from typing import NamedTuple

from teamlog.infra.chat import accounts
from teamlog.infra.coordinator.chat.connection import ChatConnection
from teamlog.infra.coordinator.controllers.base import Controller
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime


class _ConnectionKey(NamedTuple):
    """Identifies a connection. Connecting a bot again changes its key."""

    team_id: str
    service_name: str
    connected_position: int


class ChatController(Controller):
    """Opens and closes the chat connections of all teams in the workspace.

    It declares no event types: the server calls `sync_accounts` after each command and on a timer.
    """

    def __init__(self, runtime: WorkspaceRuntime) -> None:
        super().__init__("the chat connections")
        self._runtime = runtime
        self._connections: dict[_ConnectionKey, ChatConnection] = {}
        self._close_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._local_bot_ids: dict[str, dict[str, str]] = {}  # by team id and service name
        self.sync_accounts()

    def sync_accounts(self) -> None:
        """Delete unused secrets, and wake the controller.

        The deletion is synchronous, so that it precedes the reply to the command that caused it.
        """
        if self._is_closed:
            return
        for team_runtime in self._runtime.team_runtimes.values():
            self._delete_unused_secrets(team_runtime.writer)
        self.wake()

    async def reconcile(self) -> float | None:
        """Open the connections that are missing, and close those that are no longer expected."""
        expected_keys = self._list_expected_connections()
        for key in self._connections.keys() - expected_keys:
            self._start_closing(key)
        for key in expected_keys - self._connections.keys():
            self._connections[key] = ChatConnection(
                self._runtime, team_id=key.team_id, service_name=key.service_name
            )
        return None

    async def close(self) -> None:
        """Stop the controller, and wait until every connection has closed."""
        self._is_closed = True
        self.stop()
        for key in list(self._connections):
            self._start_closing(key)
        await asyncio.gather(*self._close_tasks)

    def _list_expected_connections(self) -> set[_ConnectionKey]:
        keys = set()
        for team_runtime in self._runtime.team_runtimes.values():
            writer = team_runtime.writer
            for service_name, account in writer.team.chat.accounts.items():
                if writer.team.running and account.host == writer.host_name:
                    key = _ConnectionKey(
                        team_id=writer.team.id,
                        service_name=service_name,
                        connected_position=account.connected_position,
                    )
                    keys.add(key)
        return keys

    def _start_closing(self, key: _ConnectionKey) -> None:
        task = asyncio.create_task(self._connections.pop(key).close())
        self._close_tasks.add(task)
        task.add_done_callback(self._close_tasks.discard)

    def _delete_unused_secrets(self, writer: EventWriter) -> None:
        """Delete the secrets of bots that any host has disconnected, replaced or moved."""
        team = writer.team
        bot_ids = {
            service_name: account.bot_id
            for service_name, account in team.chat.accounts.items()
            if account.host == writer.host_name
        }
        if team.chat.changed_position and bot_ids != self._local_bot_ids.get(team.id):
            accounts.delete_unused_accounts(self._runtime.workspace, team.id, bot_ids)
            self._local_bot_ids[team.id] = bot_ids
