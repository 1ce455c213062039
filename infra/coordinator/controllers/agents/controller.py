"""Carries out one agent's effects, one at a time, and stores what it observes."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from teamlog.domain.agents import reconciliation, recovery, stopping
from teamlog.domain.approvals.masking import mask_secrets
from teamlog.domain.delivery import admission, rendering
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDied, AgentStopped
from teamlog.domain.observations import Screen
from teamlog.domain.state.agents import Agent, Pane
from teamlog.domain.state.messages import Message
from teamlog.infra.coordinator.controllers.agents.evidence_recorder import EvidenceRecorder
from teamlog.infra.coordinator.controllers.agents.observations import build_observation
from teamlog.infra.coordinator.controllers.agents.pane_driver import PaneDriver
from teamlog.infra.coordinator.controllers.agents.transcript_monitor import TranscriptMonitor
from teamlog.infra.coordinator.controllers.agents.transports import create_transport
from teamlog.infra.coordinator.controllers.base import RETRY_DELAY_S, Controller
from teamlog.infra.coordinator.controllers.event_groups import TEAM_WIDE_EVENTS
from teamlog.infra.processes import tree
from teamlog.infra.providers import screens
from teamlog.infra.providers.base import Provider
from teamlog.infra.tmux import panes
from teamlog.infra.tmux.server import TmuxError, TmuxUnreachableError
from teamlog.projections import effects


class _VersionedCapture(NamedTuple):
    """A capture, and the team's version before the decisions that were based on it."""

    version: int
    capture: panes.Capture


class AgentController(Controller):
    """Observes one agent and delivers its messages, in the same way for workers and the leader.

    Besides `event_types`, an event that names this agent wakes it. `TeamRuntime` routes those with
    `find_affected_agent_id`, so that the cost of a commit does not grow with the team's size.
    """

    event_types = TEAM_WIDE_EVENTS

    def __init__(self, driver: PaneDriver) -> None:
        super().__init__(driver.context.agent_id)
        self._driver = driver
        self._context = driver.context
        self._writer = driver.context.writer
        self._recorder = EvidenceRecorder(driver)
        self._last_capture: _VersionedCapture | None = None  # valid for the next run only
        self._exited_launch_id: str | None = None

    @property
    def agent(self) -> Agent:
        return self._context.agent

    def get_transcript_monitor(self, launch_id: str) -> TranscriptMonitor:
        """Return the monitor that receives the hooks of a launch."""
        return self._context.get_monitors(launch_id).transcript

    def wake(self, delay_s: float = 0) -> None:
        if not delay_s:
            self._driver.reset_backoff()
        super().wake(delay_s)

    def on_output(self, pane: Pane) -> None:
        """Handle tmux's notification that `pane` has changed."""
        self.wake(self._driver.get_output_delay_s(pane))

    def check_process_exit(self) -> None:
        """Wake the controller if the agent's process has exited. Called periodically."""
        agent = self.agent
        if agent.pane and agent.is_running and self._driver.has_process_exited(agent.pane):
            self._exited_launch_id = agent.pane.launch_id
            self.wake()

    def has_unrecorded_exit(self) -> bool:
        """Return whether the state says that the agent is running, but its process is not."""
        agent = self.agent
        if not agent.is_running or not agent.pane:
            return False
        return not self._driver.is_process_running(agent.pane)

    async def reconcile(self) -> float | None:
        """Carry out the one effect that is due."""
        last_capture = self._last_capture
        self._last_capture = None
        effect = self._get_due_effect(last_capture.version if last_capture else None)
        if not self._writer.is_local_agent(self.agent):
            return None
        try:
            match effect:
                case effects.LaunchAgent(launch_id):
                    await self._driver.acquire_pane(launch_id)
                case effects.PrepareLaunch():
                    return await self._driver.request_launch()
                case effects.AbandonLaunch(launch_id):
                    await self._driver.abandon_launch(launch_id)
                case effects.ClosePane(pane):
                    stopped = AgentStopped(agent_id=self._context.agent_id, birth=pane.launch_id)
                    await self._end_launch(pane, stopped)
                case effects.StayStopped():
                    return await self._driver.reconcile_without_pane()
                case effects.ObservePane(pane):
                    return await self._observe_pane(pane)
                case effects.PasteMessage(pane, message) if last_capture:
                    await self._paste_message(pane, message, last_capture.capture)
                case effects.ReadPasteMarker(pane, message):
                    await self._recorder.resolve_paste(pane, message, has_failed=False)
                case effects.UpdateWorktree(route_id):
                    await self._driver.update_worktree(route_id)
                case effects.PressKey(pane, key) if last_capture:
                    await self._press_key(pane, key, last_capture.capture)
        except (panes.PaneNotFoundError, TmuxUnreachableError) as error:
            return await self._handle_pane_error(error)
        return 0

    def _get_due_effect(self, capture_version: int | None) -> effects.Effect:
        self._writer.commit_staged_events()  # an effect may follow only from stored events
        return effects.get_next_effect(self._writer.team, self.agent, capture_version)

    async def _observe_pane(self, pane: Pane) -> float | None:
        """Capture `pane` and store what follows from it. Return the delay until the next run."""
        capture = await self._driver.capture_pane(pane)
        if self._exited_launch_id == pane.launch_id:
            raise panes.PaneNotFoundError(last_screen=capture.lines)
        if not self.agent.is_running or not self.agent.session:
            return 0
        version = self._writer.team.version
        provider = self._driver.provider
        screen = self._parse_screen(pane, provider, capture)
        ids_on_screen = self._driver.find_messages_on_screen(pane, capture, screen)
        evidence = self._recorder.stage_evidence(pane, ids_on_screen)
        observation = build_observation(self._driver, pane, provider, capture, screen)
        unfinished_turn = self._driver.get_unfinished_turn(pane)
        stream = self._writer.stream
        for events in reconciliation.reconcile_agent(
            stream, self.agent, observation, unfinished_turn
        ):
            self._recorder.stage_events(pane, events)
        await self._writer.store_events()
        self.get_transcript_monitor(pane.launch_id).discard_evidence(evidence)
        poll_delay_s = await self._driver.finish_observation(pane, capture, screen)
        if isinstance(self._get_due_effect(version), effects.ObservePane):
            return poll_delay_s
        # Another effect, such as a paste, is due at once. The poll remains due as well.
        if poll_delay_s is not None:
            self.wake(poll_delay_s)
        self._last_capture = _VersionedCapture(version=version, capture=capture)
        return 0

    def _parse_screen(self, pane: Pane, provider: Provider, capture: panes.Capture) -> Screen:
        """Parse `capture`, and mask the CLI's secrets in any permission request."""
        screen = provider.read_screen(capture)
        if not screen.permission_dialog:
            return screen
        environment = tree.read_environment(self._driver.get_cli_or_pane_pid(pane))
        detail = mask_secrets(screen.permission_dialog.text, environment)
        dialog = replace(screen.permission_dialog, detail=detail)
        dialog = replace(dialog, rule=provider.suggest_rule(dialog))
        return replace(screen, permission_dialog=dialog)

    async def _paste_message(self, pane: Pane, message: Message, capture: panes.Capture) -> None:
        try:
            is_pasted = await create_transport(self._driver, message).submit_prompt(
                pane, message, capture
            )
        except (TmuxError, TeamlogError) as error:
            logging.error("%s could not be pasted: %r", message.id, error)
            await self._recorder.resolve_paste(pane, message, has_failed=True)
            return
        # Otherwise the next run asks the transport how far it got, as after a crash.
        if is_pasted:
            await self._recorder.store_paste_marker(pane, message, "done", has_failed=False)

    async def _press_key(self, pane: Pane, key: str, capture: panes.Capture) -> None:
        provider = self._driver.provider
        if key == "Dismiss" and (error_dialog := provider.read_screen(capture).api_error):
            key = error_dialog.key
        keymap = provider.get_keymap(capture, self._driver.get_cli_or_pane_pid(pane))
        self._context.get_monitors(pane.launch_id).screen.record_key_press()
        tmux = self._driver.get_tmux_client(pane)
        await panes.press_key(
            tmux, pane, capture, position=pane.key_position, key=key, keymap=keymap
        )

    async def _handle_pane_error(
        self, error: panes.PaneNotFoundError | TmuxUnreachableError
    ) -> float:
        """Defer delivery if only tmux is unreachable, else record the agent's death.

        Returns the delay until the next run.
        """
        pane = self.agent.pane
        if not pane:
            return 0
        if isinstance(error, TmuxUnreachableError):
            if self._driver.is_process_running(pane):
                events = admission.defer_messages(self._writer.team, self.agent, "tmux_unreachable")
                await self._writer.store_events(events)
                return RETRY_DELAY_S
            error = panes.PaneNotFoundError()
        lines = error.last_screen or self._context.get_monitors(pane.launch_id).screen.last_screen
        with suppress(OSError):
            Path(self._context.workspace.get_last_screen_path(pane.launch_id)).write_text(
                screens.strip_escape_sequences(lines)
            )
        died = AgentDied(
            agent_id=self._context.agent_id,
            birth=pane.launch_id,
            reason=str(error),
            server_lost=await self._driver.is_server_lost(),
        )
        has_crashed = not died.server_lost and await self._driver.has_crashed(pane)
        await self._end_launch(pane, died, has_crashed)
        return 0

    async def _end_launch(
        self, pane: Pane, end_event: AgentStopped | AgentDied, has_crashed: bool = False
    ) -> None:
        """Release `pane`, settle the agent's messages and turns, and store `end_event`.

        If `has_crashed`, the same commit may request a resume, so that no task is seen as dead.
        """
        if await self._driver.retry_failed_launch(pane, end_event):
            return
        has_exited = await self._driver.release_pane(pane)
        self._recorder.stage_evidence(pane)
        self._recorder.stage_final_usage()
        monitor = self.get_transcript_monitor(pane.launch_id)
        transcript = monitor.transcript
        session = self.agent.session

        def is_proved_undelivered(message: Message) -> bool:
            # A process that is still running could yet accept a message that its transcript lacks.
            if not has_exited or not transcript:
                return False
            was_written = bool(session and session.first_send_at)
            return transcript.is_text_absent(rendering.format_token(message.id), was_written)

        final_text = monitor.turns.build_open_turn_result("cut").text
        events = stopping.settle_agent_exit(
            self._writer.stream, self.agent, is_proved_undelivered, final_text, end_event
        )
        resume = recovery.plan_resume(self._writer.team, self.agent) if has_crashed else None
        await self._writer.store_events(chain(events, [resume] if resume else []))
        self._context.remove_monitors(pane.launch_id)
        self._exited_launch_id = None
