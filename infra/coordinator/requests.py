"""Records that describe a client connection and the commands in progress on it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from teamlog.domain.errors import TeamlogError
from teamlog.infra.coordinator.event_writer import EventWriter


@dataclass(frozen=True)
class ClientWait:
    """The state of a client that waits for the reply to one command."""

    # Unix time of the first attempt, which an earlier coordinator may have received.
    first_sent_at: float
    disconnected: asyncio.Future[Any]  # done once the client no longer waits
    send_progress: Callable[[str], None] | None = None  # None: the client reads only the reply

    async def wait_until(
        self, writer: EventWriter, condition: Callable[[], bool], timeout_s: float
    ) -> None:
        """Wait for `condition`, at most `timeout_s` from the request's first attempt.

        Raises `TeamlogError` if the client disconnects.
        """
        elapsed_s = max(0, time.time() - self.first_sent_at)
        await writer.wait_until(condition, max(0, timeout_s - elapsed_s), self.disconnected)
        if self.disconnected.done():
            raise TeamlogError(
                reason="abandoned", message="The client disconnected.", action="Run it again."
            )


@dataclass(frozen=True)
class Peer:
    """The process at the other end of a connection."""

    ancestor_pids: list[int]  # its own process id, then those of its ancestors
    token: str
    team: str | None
    caller_environment: dict[str, str]
    relay_id: str  # empty unless the peer is an MCP relay
    waits: dict[str, ClientWait] = field(default_factory=dict)  # by the peer's id for the command


@dataclass(frozen=True)
class CommandRequest:
    """One request to run a command: its command id, and what is known about the sender."""

    command_id: str
    client_wait: ClientWait
    team: str | None  # None: the workspace's default team
    worker_id: str | None  # the sender's agent id, if it is a worker
    is_from_launched_leader: bool  # the sender runs under a CLI that was launched as a leader
    ancestor_pids: list[int]  # the sender's process id, then those of its ancestors
    # The environment variables that identify the sender's user and pane.
    caller_environment: dict[str, str]
    is_from_agent: bool = False  # the sender has an agent's token, or is connected over MCP
