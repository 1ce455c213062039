"""The driver of a leader's pane, which belongs to the operator.

teamlog sets options on this pane and captures it, but never opens or closes it.
"""

import asyncio
import re
import socket
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import orjson

from teamlog.domain.delivery import evidence, rendering
from teamlog.domain.events.agents import AgentLaunched
from teamlog.domain.events.leadership import AmbiguousCandidatesFound, LeaderBinding
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.leadership import divergence, lease
from teamlog.domain.leadership.identity import derive_identity
from teamlog.domain.observations import Screen
from teamlog.domain.state.agents import LEADER, Pane
from teamlog.domain.state.leadership import LeaderPane
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.coordinator.controllers.agents.evidence_recorder import EvidenceRecorder
from teamlog.infra.coordinator.controllers.agents.pane_discovery import PaneFinder
from teamlog.infra.coordinator.controllers.agents.pane_driver import PaneDriver
from teamlog.infra.processes import identity
from teamlog.infra.providers import PROVIDERS, screens
from teamlog.infra.tmux import panes
from teamlog.infra.tmux.control_client import quote_argument
from teamlog.infra.tmux.server import TmuxClient, TmuxError, TmuxUnreachableError
from teamlog.infra.tmux.subprocess_client import SubprocessTmuxClient
from teamlog.infra.workspace import parse_launcher_pid

# tmux sends no notification of this pane's output, so after each wake-up it is polled with
# exponential backoff.
_MIN_POLL_INTERVAL_S = 0.01
_MAX_ACTIVE_POLL_INTERVAL_S = 0.5
_MAX_POLL_INTERVAL_S = 2
_BACKOFF_FACTOR = 1.5
_REDISCOVERY_INTERVAL_S = 2.0
_TURN_DISPLAY_TIMEOUT_S = 0.3
_FINAL_EVIDENCE_TIMEOUT_S = 1  # for a former leader to show which messages it accepted
_LAYOUT_CHARACTER = re.compile(r"[\s\u2500-\u259f]")  # white space, borders and scrollbars
_CLAIM_PROMPT = "teamlog lost its leader. To lead from this pane: !teamlog claim-leader --confirm"
_TEAM_OPTION_NAMES = ("birth", "lease", "try", "done")


def _get_leader_pane(pane: Pane) -> LeaderPane:
    assert pane.leader_pane
    return pane.leader_pane


def _is_started_by_launcher(pane: Pane) -> bool:
    """Return whether teamlog's launcher started the CLI, and so gave it hooks and tools."""
    return bool(parse_launcher_pid(pane.launch_id))


class LeaderPaneDriver(PaneDriver):
    """Keeps the options of the leader's pane equal to the log, and searches for a lost leader."""

    def __init__(self, context: AgentContext) -> None:
        super().__init__(context)
        self._poll_interval_s = _MIN_POLL_INTERVAL_S

    # The pane's lifecycle.

    async def acquire_pane(self, launch_id: str) -> None:
        writer = self.context.writer
        leader_pane = writer.team.lease.leader_pane
        assert leader_pane
        pane = Pane(
            id=leader_pane.pane_id,
            pid=identity.parse_pid(leader_pane.pane_process),
            launch_id=launch_id,
            leader_pane=leader_pane,
        )
        with suppress(TmuxUnreachableError):  # a later capture repairs the options
            await self._set_options(pane)
        if writer.team.lease.leader_pane == leader_pane:
            launched = AgentLaunched(
                agent_id=LEADER, birth=launch_id, pane_id=pane.id, pid=pane.pid
            )
            await writer.store_events([launched])
        else:
            await self._unset_options(pane)

    async def release_pane(self, pane: Pane) -> bool:
        leader_pane = _get_leader_pane(pane)
        recorder = EvidenceRecorder(self)
        message = self.context.inbox.find_pasting_message()
        if identity.is_running(leader_pane.pane_process):
            if message and not message.pasted:
                with suppress(panes.PaneNotFoundError, TmuxUnreachableError):
                    await recorder.resolve_paste(pane, message, has_failed=False)
            await self._unset_options(pane)
        deadline = time.monotonic() + _FINAL_EVIDENCE_TIMEOUT_S
        while (
            self.context.inbox.has_unconfirmed_messages()
            and identity.is_running(leader_pane.cli_process)
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(_MIN_POLL_INTERVAL_S)
            recorder.stage_evidence(pane, await self._find_messages_in_released_pane(pane))
        return not identity.is_running(leader_pane.cli_process)

    async def _find_messages_in_released_pane(self, pane: Pane) -> frozenset[str]:
        session = self.context.agent.session
        if session and not session.transcript:
            with suppress(panes.PaneNotFoundError, TmuxUnreachableError):
                inspection = await panes.inspect_pane(self.get_tmux_client(pane), pane)
                screen = PROVIDERS[session.provider].read_screen(inspection.capture)
                return self.find_messages_on_screen(pane, inspection.capture, screen)
        return frozenset()

    async def reconcile_without_pane(self) -> float | None:
        context = self.context
        await context.writer.store_events(
            evidence.defer_or_fail_messages(context.writer.team, context.agent)
        )
        lease_state = context.writer.team.lease
        if lease_state.leader_pane and (context.inbox.waiting or not lease_state.loss_logged):
            with suppress(TmuxUnreachableError, TmuxError):
                await self._rediscover_leader(lease_state.leader_pane.socket)
            return _REDISCOVERY_INTERVAL_S
        return None

    async def _rediscover_leader(self, socket_path: str) -> None:
        """Search the tmux server for the lost leader. Prompt each pane if several could be it."""
        writer = self.context.writer
        workspace = self.context.workspace
        pane_infos = await PaneFinder(workspace, writer.team.id).list_panes(socket_path)
        team = writer.team
        if team.leader.launch:
            return
        root, _ = workspace.read_identity()
        leader_identity = derive_identity(team, {}, socket.gethostname(), root)
        events = lease.rediscover_leader(
            team, pane_infos, leader_identity, datetime.now(UTC).isoformat()
        )
        await writer.store_events(events)
        tmux = SubprocessTmuxClient(socket_path)
        for event in events:
            if isinstance(event, AmbiguousCandidatesFound):
                for pane_id in event.candidates:
                    await tmux.run(f"display -d 0 -t {pane_id} {quote_argument(_CLAIM_PROMPT)}")

    # The pane's options.

    def _read_logged_binding(self) -> LeaderBinding:
        """Return the latest `LeaderBinding` in the log, adjusted to the lease's current epoch."""
        writer = self.context.writer
        lease_state = writer.team.lease
        binding = writer.stream.get_event(lease_state.written_position, LeaderBinding)
        return LeaderBinding(
            team_owner=divergence.apply_latest_epoch(binding.team_owner, lease_state) or {},
            leader_receiver=divergence.apply_latest_epoch(binding.leader_receiver, lease_state)
            or {},
            seat=binding.seat,
        )

    async def _set_options(self, pane: Pane) -> None:
        binding = self._read_logged_binding()
        summary = divergence.summarize_lease(binding.team_owner, binding.leader_receiver)
        options = {"birth": pane.launch_id, "lease": orjson.dumps(summary).decode()}
        await panes.set_options(self.get_tmux_client(pane), pane, options)

    async def _unset_options(self, pane: Pane) -> None:
        """Without the launch id option, the guard rejects any paste that is still in transit."""
        with suppress(TmuxUnreachableError):
            options = dict.fromkeys(_TEAM_OPTION_NAMES)
            await panes.set_options(self.get_tmux_client(pane), pane, options)

    async def _repair_divergence(self, pane: Pane, lease_option: str) -> None:
        """Repair the state and the pane's `lease_option` wherever they differ from the log."""
        binding = self._read_logged_binding()
        lease_state = self.context.writer.team.lease
        pane_summary = {}
        with suppress(ValueError, TypeError):
            pane_summary = dict(orjson.loads(lease_option))
        state_summary = divergence.summarize_lease(lease_state.owner, lease_state.receiver)
        state_repairs = divergence.repair_divergence(binding, state_summary, "state")
        pane_repairs = divergence.repair_divergence(binding, pane_summary, "tmux")
        if pane_repairs:
            await self._set_options(pane)
        if self._read_logged_binding() == binding:
            await self.context.writer.store_events([*state_repairs, *pane_repairs])

    # The pane's process.

    def is_process_running(self, pane: Pane) -> bool:
        leader_pane = _get_leader_pane(pane)
        is_cli_running = identity.is_running(leader_pane.cli_process)
        return is_cli_running and identity.is_running(leader_pane.pane_process)

    def has_process_exited(self, pane: Pane) -> bool:
        return not self.is_process_running(pane)

    def find_cli_pid(self, pane: Pane) -> int | None:
        cli_process = _get_leader_pane(pane).cli_process
        if identity.is_running(cli_process):
            return identity.parse_pid(cli_process)
        return None

    def is_listening(self, pane: Pane) -> bool:
        return not _is_started_by_launcher(pane) or self.context.is_relay_connected(pane.launch_id)

    # The pane's tmux server and screen.

    def get_tmux_client(self, pane: Pane) -> TmuxClient:
        return SubprocessTmuxClient(_get_leader_pane(pane).socket)

    async def capture_pane(self, pane: Pane) -> panes.Capture:
        lease_format = f"#{{{panes.get_option_name(pane, 'lease')}}}"
        inspection = await panes.inspect_pane(
            self.get_tmux_client(pane), pane, "#{pane_current_command}", lease_format
        )
        foreground_command, lease_option = inspection.format_values
        if not self.is_process_running(pane):
            raise panes.PaneNotFoundError
        if self.context.agent.is_running:
            is_own_option = inspection.launch_id == pane.launch_id
            await self._repair_divergence(pane, lease_option if is_own_option else "")
        if identity.is_in_foreground(_get_leader_pane(pane).cli_process):
            return replace(inspection.capture, foreground_command=foreground_command)
        return replace(inspection.capture, hold_reason="not_in_foreground")

    def find_messages_on_screen(
        self, pane: Pane, capture: panes.Capture, screen: Screen
    ) -> frozenset[str]:
        messages = self.context.inbox.list_pasting_messages()
        session = self.context.agent.session
        if not messages or _is_started_by_launcher(pane) or (session and session.transcript):
            return frozenset()
        inactive_s = self.context.get_monitors(pane.launch_id).screen.inactive_s
        if not screen.busy and inactive_s < _TURN_DISPLAY_TIMEOUT_S:
            # A CLI draws the prompt before it draws the turn. Proof in between would let the next
            # message pass the admission check.
            return frozenset()
        if screen.kind != "box" or capture.hold_reason:
            return frozenset()
        screen_text = _LAYOUT_CHARACTER.sub("", screens.strip_escape_sequences(capture.lines))
        draft_text = "".join((screen.draft or "").split())
        token = rendering.format_token(messages[-1].id)
        if token in screen_text and token not in draft_text:
            return frozenset(message.id for message in messages)
        return frozenset()

    # Polling.

    async def finish_observation(
        self, pane: Pane, capture: panes.Capture, screen: Screen
    ) -> float | None:
        agent = self.context.agent
        inbox = self.context.inbox
        has_pending_messages = inbox.has_unconfirmed_messages() or inbox.waiting
        if has_pending_messages or agent.is_working or self._is_approval_changing(screen):
            return self._increase_poll_interval(_MAX_ACTIVE_POLL_INTERVAL_S)
        if inbox.in_flight or agent.status != "idle":
            return self._increase_poll_interval(_MAX_POLL_INTERVAL_S)
        return None

    def reset_backoff(self) -> None:
        self._poll_interval_s = _MIN_POLL_INTERVAL_S

    def _increase_poll_interval(self, max_interval_s: float) -> float:
        self._poll_interval_s = min(self._poll_interval_s * _BACKOFF_FACTOR, max_interval_s)
        return self._poll_interval_s

    # The text to paste.

    def _render_message(self, pane: Pane, message: MessageAccepted, note: str | None) -> str:
        """A pane in which a shell could read the paste gets only a pointer to the message."""
        if _get_leader_pane(pane).shielded or message.kind == "clear":
            return super()._render_message(pane, message, note)
        return rendering.render_pointer(message.message_id, has_tools=_is_started_by_launcher(pane))
