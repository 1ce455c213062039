"""Turns an agent's hooks, transcript and paste markers into events."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import psutil

from teamlog.domain.delivery import task_abandonment
from teamlog.domain.delivery.evidence import PasteMarker, evaluate_evidence, record_paste_result
from teamlog.domain.events.agents import AgentCompacted, ContextWindowObserved, SessionObserved
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageDeferred
from teamlog.domain.observations import Evidence
from teamlog.domain.state.agents import Pane
from teamlog.domain.state.messages import Message
from teamlog.domain.tasks import turn_ends
from teamlog.infra.coordinator.controllers.agents.pane_driver import PaneDriver
from teamlog.infra.coordinator.controllers.agents.transports import create_transport
from teamlog.infra.coordinator.controllers.agents.usage_recorder import UsageRecorder


class EvidenceRecorder:
    """Records the evidence of one agent's deliveries and turns."""

    def __init__(self, driver: PaneDriver) -> None:
        self._driver = driver
        self._context = driver.context
        self._usage_recorder = UsageRecorder(driver.context)

    def stage_events(self, pane: Pane, events: Iterable[Event]) -> None:
        """Stage `events`. Unless they are none or begin with a deferral, count them as activity."""
        writer = self._context.writer
        previous_version = writer.team.version
        writer.stage_events(events)
        if writer.team.version <= previous_version:
            return
        first_event = writer.stream.get_record(previous_version + 1).event
        if not isinstance(first_event, MessageDeferred):
            self._context.get_monitors(pane.launch_id).screen.record_activity()

    def stage_evidence(self, pane: Pane, ids_on_screen: frozenset[str] = frozenset()) -> Evidence:
        """Stage the events that follow from the evidence so far, and return that evidence.

        If the CLI has changed its session, the old transcript is read to its end before the new.
        """
        context = self._context
        monitor = context.get_monitors(pane.launch_id).transcript
        evidence = Evidence()
        while session := context.agent.session:
            evidence = monitor.read_evidence(
                context.agent, session, context.agent.pane or pane, context.inbox
            )
            if evidence.turn_results or not monitor.is_turn_open:
                # This comes first, because the end of a turn can close its job.
                self._usage_recorder.stage_usage(is_final=False)
            self._stage_conclusions(pane, replace(evidence, screen_ids=ids_on_screen))
            current_session = self._find_session(pane)
            if not current_session or current_session == (session.id, session.transcript):
                break
            self.stage_final_usage()
            session_id, transcript_path = current_session
            if session_id != session.id:
                self.stage_events(pane, task_abandonment.abandon_waiting_tasks(context.agent))
            session_seen = SessionObserved(
                agent_id=context.agent_id, session_id=session_id, transcript=transcript_path
            )
            self.stage_events(pane, [session_seen])
        return evidence

    def stage_final_usage(self) -> None:
        """Stage the remaining usage of a conversation that ends, even in the middle of a turn."""
        self._usage_recorder.stage_usage(is_final=True)

    def _stage_conclusions(self, pane: Pane, evidence: Evidence) -> None:
        context = self._context
        writer = context.writer
        self.stage_events(pane, evaluate_evidence(writer.team, context.agent, evidence))
        for turn_result in evidence.turn_results:
            now = datetime.now(UTC)
            events = turn_ends.conclude_turn(writer.stream, context.agent, turn_result, now)
            self.stage_events(pane, events)
        if evidence.compacted and not context.agent.context.is_lost:
            self.stage_events(pane, [AgentCompacted(agent_id=context.agent_id)])
        token_count = context.get_monitors(pane.launch_id).transcript.context_window
        if token_count and token_count != context.agent.context.window_tokens:
            window_seen = ContextWindowObserved(agent_id=context.agent_id, tokens=token_count)
            self.stage_events(pane, [window_seen])

    def _find_session(self, pane: Pane) -> tuple[str, str] | None:
        """Return the CLI's session id and transcript path, from its hooks or else its process."""
        monitor = self._context.get_monitors(pane.launch_id).transcript
        if hook_session := monitor.read_hook_session():
            session_id, transcript_path = hook_session
            return session_id, self._driver.provider.locate_transcript(transcript_path)
        if cli_pid := self._driver.find_cli_pid(pane):
            with suppress(psutil.Error, OSError, ValueError, LookupError, TypeError):
                return self._driver.provider.find_session(psutil.Process(cli_pid))
        return None

    async def resolve_paste(self, pane: Pane, message: Message, has_failed: bool) -> None:
        """Ask its transport how far the submission of `message` got, and store that."""
        paste_marker = await create_transport(self._driver, message).recover_submission(
            pane, message
        )
        await self.store_paste_marker(pane, message, paste_marker, has_failed)

    async def store_paste_marker(
        self,
        pane: Pane,
        message: Message,
        paste_marker: PasteMarker,
        has_failed: bool,
    ) -> None:
        """Store the outcome of a paste. `has_failed` is whether the paste raised an error."""
        writer = self._context.writer
        events = record_paste_result(writer.team, message, paste_marker, has_failed)
        self.stage_events(pane, events)
        await writer.store_events()
