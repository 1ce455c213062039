"""The driver of a worker's pane, which teamlog opens and closes on the team's own tmux server."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from teamlog.domain.agents import ephemeral, spawning
from teamlog.domain.delivery import evidence
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import (
    AgentDied,
    AgentLaunched,
    AgentStartRequested,
    AgentStopped,
    WorktreeReleased,
)
from teamlog.domain.events.base import Event
from teamlog.domain.observations import Screen, TurnResult
from teamlog.domain.routes import receipts, timeouts
from teamlog.domain.state.agents import COMMAND_PROVIDER, Pane
from teamlog.domain.teams import definitions
from teamlog.infra.coordinator.controllers.agents import launch_files
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.coordinator.controllers.agents.pane_driver import (
    SLOW_POLL_INTERVAL_S,
    PaneDriver,
)
from teamlog.infra.coordinator.controllers.agents.worktree_manager import WorktreeManager
from teamlog.infra.coordinator.environments import Environments
from teamlog.infra.git import repository
from teamlog.infra.processes import tree
from teamlog.infra.providers import command
from teamlog.infra.providers.base import Provider
from teamlog.infra.tmux import panes
from teamlog.infra.tmux.server import TmuxClient, TmuxError, TmuxUnreachableError
from teamlog.infra.tmux.session import TmuxSession

# Hooks, commits and pane output wake the controller at once. Polling covers the changes that send
# no notification: a transcript that grows, a pane option that changes, a timeout that expires.
_POLL_INTERVAL_S = 0.2
_FAST_POLL_INTERVAL_S = 0.1
_END_RECORD_POLL_INTERVAL_S = 0.02
_CRASH_MARKER = "crashed"  # a file in the launch directory
_RELAY_RECONNECT_TIMEOUT_S = 3  # a CLI that replaces its MCP servers does so sooner


class WorkerPaneDriver(PaneDriver):
    """Manages a worker's pane and launch files."""

    def __init__(
        self,
        context: AgentContext,
        get_tmux_session: Callable[[], TmuxSession],
        environments: Environments,
        worktree_manager: WorktreeManager,
    ) -> None:
        super().__init__(context)
        self._get_tmux_session = get_tmux_session
        self._environments = environments
        self._worktree_manager = worktree_manager
        self._scrollback: list[str] = []  # of the latest capture, if the agent is screen-only
        self._relay_loss_time: float | None = None
        self._failed_launch_count = 0
        self._release_time = time.monotonic()  # of the latest pane; a start's delay counts from it

    # The pane's lifecycle.

    async def acquire_pane(self, launch_id: str) -> None:
        agent_id = self.context.agent_id
        outcome: Event
        try:
            launch = self.context.agent.launch
            if launch and launch.worktree:
                await self._worktree_manager.ensure_worktree(launch)
            pane = await self._get_tmux_session().open_pane(agent_id=agent_id, launch_id=launch_id)
            outcome = AgentLaunched(
                agent_id=agent_id, birth=launch_id, pane_id=pane.id, pid=pane.pid
            )
        except TmuxError as error:
            reason = f"it got no pane: {error}"
            outcome = AgentDied(agent_id=agent_id, birth=launch_id, reason=reason)
        except (repository.GitError, OSError) as error:
            reason = f"it got no worktree: {error}"
            outcome = AgentDied(agent_id=agent_id, birth=launch_id, reason=reason)
        await self.context.writer.store_events([outcome])

    async def release_pane(self, pane: Pane) -> bool:
        await self._get_tmux_session().close_pane(pane)
        self._release_time = time.monotonic()
        if self.context.agent.status == "sleeping":  # no command follows that would delete them
            launch_files.delete_launch_files(self.context.workspace, pane.launch_id)
        return True

    async def reconcile_without_pane(self) -> float | None:
        context = self.context
        writer = context.writer
        if context.agent.spawn.is_pending:
            writer.stage_events(
                spawning.roll_back_spawn(writer.team, context.agent, context.agent.spawn.launch_id)
            )
        writer.stage_events(ephemeral.remove_if_finished(writer.team, context.agent, None))
        if context.agent.removed:
            await self._clean_up_removed_agent()
        else:
            await writer.store_events(evidence.defer_or_fail_messages(writer.team, context.agent))
        return None

    async def _clean_up_removed_agent(self) -> None:
        """Settle the agent's messages and routes, and release its worktree."""
        context = self.context
        writer = context.writer
        writer.stage_events(receipts.reroute_receipts(writer.stream, context.agent_id))
        writer.stage_events(evidence.defer_or_fail_messages(writer.team, context.agent))
        await writer.store_events(timeouts.fail_routes_of_dead_agent(writer.stream, context.agent))
        worktree = context.agent.worktree
        if worktree and context.agent.removed and not context.agent.pane:
            kept_reason = await self._worktree_manager.release_worktree(worktree)
            released = WorktreeReleased(
                agent_id=context.agent_id, worktree=worktree, kept=kept_reason
            )
            await writer.store_events([released])

    async def request_launch(self) -> float:
        context = self.context
        writer = context.writer
        start_request = context.agent.process.start_request
        if start_request and start_request.delay_s:
            remaining_s = self._release_time + start_request.delay_s - time.monotonic()
            if remaining_s > 0:
                return remaining_s
        events: list[Event]
        try:
            environment = await self._environments.get_for_agent(context.agent_id)
            starts, events = self._plan_start(start_request)
            preparer = launch_files.create_launch_preparer(
                context.workspace, writer.stream, environment
            )
            events += preparer.prepare_launches(starts)
        except TeamlogError as error:
            events = [self._create_start_failure(error, start_request)]
        # The state may have changed while the environment was read.
        is_request_unchanged = context.agent.process.start_request == start_request
        if is_request_unchanged and (start_request or context.agent.status == "sleeping"):
            await writer.store_events(events)
        else:
            await writer.store_events()
        return 0

    def _plan_start(
        self, start_request: AgentStartRequested | None
    ) -> tuple[list[definitions.AgentStart], list[Event]]:
        writer = self.context.writer
        definition = writer.stream.get_agent_definition(self.context.agent_id)
        if start_request and start_request.source:
            return [launch_files.plan_fork(writer.stream, definition, start_request.source)], []
        is_fresh = bool(start_request and start_request.fresh)
        return definitions.plan_starts(
            writer.team,
            writer.host_name,
            [definition],
            is_resumable=None if is_fresh else launch_files.is_resumable,
            allow_fresh=bool(start_request and start_request.allow_fresh),
        )

    def _create_start_failure(
        self, error: TeamlogError, start_request: AgentStartRequested | None
    ) -> AgentDied:
        host = self.context.writer.host_name
        is_server_lost = error.reason == "no_environment"
        verb = "started" if start_request else "woken"
        reason = f"it could not be {verb}: {error.message}"
        if is_server_lost and host:
            reason += f" On {host}, run: teamlog join"
        return AgentDied(
            agent_id=self.context.agent_id, birth="", reason=reason, server_lost=is_server_lost
        )

    async def abandon_launch(self, launch_id: str) -> None:
        # The files are deleted first, so that a pane that is still being opened runs nothing.
        launch_files.delete_launch_files(self.context.workspace, launch_id)
        await self._get_tmux_session().close_launch(launch_id)
        stopped = AgentStopped(agent_id=self.context.agent_id, birth=launch_id)
        await self.context.writer.store_events([stopped])

    async def retry_failed_launch(self, pane: Pane, end_event: AgentStopped | AgentDied) -> bool:
        agent = self.context.agent
        is_failed_launch = (
            isinstance(end_event, AgentDied)
            and not end_event.server_lost
            and agent.is_running
            and agent.status == "starting"
        )
        if is_failed_launch and self._failed_launch_count < self.provider.launch_retry_count:
            self._failed_launch_count += 1
            start_request = AgentStartRequested(
                agent_id=self.context.agent_id, host=agent.host, reason="launch_failed"
            )
            await self.context.writer.store_events([start_request])
            return True
        if isinstance(end_event, AgentDied) or pane.ready:
            self._failed_launch_count = 0
        return False

    async def has_crashed(self, pane: Pane) -> bool:
        session = self.context.agent.session
        definition = self.context.writer.stream.get_agent_definition(self.context.agent_id)
        is_used = session is not None and session.first_send_at is not None
        if session and is_used and not launch_files.is_resumable(definition, session):
            return False
        # The pane is closed before the crash is logged, so a file tells the next coordinator.
        marker = Path(self.context.workspace.get_launch_directory(pane.launch_id), _CRASH_MARKER)
        if marker.exists():
            return True
        try:
            has_failed = await panes.has_failed(self.get_tmux_client(pane), pane)
        except (TmuxError, TmuxUnreachableError):
            return False
        if has_failed:
            with suppress(OSError):
                marker.touch()
        return has_failed

    async def update_worktree(self, route_id: str) -> None:
        await self._worktree_manager.update_worktree(route_id)

    # The pane's process.

    @property
    def _is_screen_only(self) -> bool:
        """Whether the agent has neither hooks nor a transcript."""
        session = self.context.agent.session
        return bool(session and session.provider == COMMAND_PROVIDER)

    @property
    def provider(self) -> Provider:
        if not self._is_screen_only:
            return super().provider
        definition = self.context.writer.stream.get_agent_definition(self.context.agent_id)
        return command.CommandProvider(definition.terminal)

    def is_process_running(self, pane: Pane) -> bool:
        return tree.has_token(pane.pid, self.context.workspace.get_token(pane.launch_id))

    def has_process_exited(self, pane: Pane) -> bool:
        return not tree.is_alive(pane.pid)

    def find_cli_pid(self, pane: Pane) -> int | None:
        # A CLI that is still starting may report a temporary session id.
        if pane.ready and self.is_process_running(pane):
            return pane.pid
        return None

    def is_listening(self, pane: Pane) -> bool:
        return self._is_screen_only or self.context.is_relay_connected(pane.launch_id)

    def has_lost_relay(self, pane: Pane) -> bool:
        if self.is_listening(pane) or not self.context.workspace.has_lost_relay(pane.launch_id):
            self._relay_loss_time = None
            return False
        if self._relay_loss_time is None:
            self._relay_loss_time = time.monotonic()
        return time.monotonic() - self._relay_loss_time > _RELAY_RECONNECT_TIMEOUT_S

    # The pane's tmux server and screen.

    def get_tmux_client(self, pane: Pane) -> TmuxClient:
        return self._get_tmux_session().control_client

    async def is_server_lost(self) -> bool:
        return await self._get_tmux_session().is_server_lost()

    async def capture_pane(self, pane: Pane) -> panes.Capture:
        context = self.context
        try:
            capture = await panes.capture_pane(self.get_tmux_client(pane), pane)
        except panes.PaneNotFoundError as error:
            if error.last_screen:  # tmux's "Pane is dead" line scrolls the first line off screen
                with suppress(TmuxError):
                    tmux = self.get_tmux_client(pane)
                    error.last_screen = await panes.read_scrollback(tmux, pane)
            raise
        self._scrollback = []
        if self._is_screen_only and (context.inbox.in_flight or context.agent.turns):
            with suppress(TmuxError):
                self._scrollback = await panes.read_scrollback(
                    self.get_tmux_client(pane), pane, above_row=capture.cursor_y
                )
        return capture

    def find_messages_on_screen(
        self, pane: Pane, capture: panes.Capture, screen: Screen
    ) -> frozenset[str]:
        if not self._scrollback or screen.draft is not None:
            return frozenset()
        return frozenset(
            message_id
            for message_id in self.context.inbox.in_flight
            if command.get_output_after_message(self._scrollback, message_id) is not None
        )

    def get_unfinished_turn(self, pane: Pane) -> TurnResult:
        turn = self.context.agent.turn if self._scrollback else None
        if not turn:
            return super().get_unfinished_turn(pane)
        output = command.get_output_after_message(self._scrollback, turn.message_id)
        if output is None:
            output = "\n".join(self._scrollback)
        return TurnResult(opening_message_ids=(turn.message_id,), text=output)

    # Polling.

    async def finish_observation(
        self, pane: Pane, capture: panes.Capture, screen: Screen
    ) -> float | None:
        if capture.remains_on_exit and screen.kind != "unknown":  # the CLI has started
            await panes.keep_only_on_failure(self.get_tmux_client(pane), pane)
        return self._get_poll_delay_s(screen)

    def _get_poll_delay_s(self, screen: Screen) -> float | None:
        agent = self.context.agent
        inbox = self.context.inbox
        turn = agent.turn
        has_input_field = screen.kind == "box"
        if agent.list_open_turns() and agent.status == "idle":
            return _FAST_POLL_INTERVAL_S if self._is_screen_only else _END_RECORD_POLL_INTERVAL_S
        if inbox.has_unconfirmed_messages():
            return _FAST_POLL_INTERVAL_S
        if (turn and turn.holds_queue) or agent.status == "rate_limited":
            return SLOW_POLL_INTERVAL_S if has_input_field else _POLL_INTERVAL_S
        next_message = inbox.peek_next_message()
        if next_message and next_message.reason == "budget_exhausted":  # this can last for hours
            return SLOW_POLL_INTERVAL_S
        if inbox.waiting or agent.status == "starting" or self._is_approval_changing(screen):
            return _POLL_INTERVAL_S
        if inbox.in_flight or not has_input_field or agent.status != "idle":
            return SLOW_POLL_INTERVAL_S
        if self._relay_loss_time is not None:
            return SLOW_POLL_INTERVAL_S
        return None

    def get_output_delay_s(self, pane: Pane) -> float:
        """Output is observed at once only if that could let a message pass the admission check."""
        if self._is_screen_only:  # each of its observations reads the whole scrollback
            return _POLL_INTERVAL_S
        agent = self.context.agent
        inbox = self.context.inbox
        has_message_to_paste = inbox.waiting and not inbox.find_pasting_message()
        is_change_expected = has_message_to_paste or agent.is_working or agent.status != "idle"
        is_turn_open = self.context.get_monitors(pane.launch_id).transcript.is_turn_open
        if is_change_expected and not is_turn_open and (pane.ready or self.is_listening(pane)):
            return 0
        return _POLL_INTERVAL_S
