"""Collects what one launch of an agent reports through its hooks and its transcript."""

import os
from collections import deque
from pathlib import Path

import orjson

from teamlog.domain.delivery import rendering
from teamlog.domain.observations import Evidence
from teamlog.domain.state.agents import Agent, Pane, Session
from teamlog.domain.state.messages import Inbox
from teamlog.infra.processes import tree
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.base import STARTUP_MARKER_FILE
from teamlog.infra.providers.transcript import TranscriptReader
from teamlog.infra.providers.transcript_events import (
    PROCESS_TASK_PREFIX,
    BackgroundTaskEnded,
    ContextCompacted,
    PromptAccepted,
    TranscriptEvent,
    TurnEnded,
)
from teamlog.infra.providers.turns import TurnTracker
from teamlog.infra.relay import SESSION_FILE

_MAX_ENDED_TURN_IDS = 256


class TranscriptMonitor:
    """Tracks whether a turn is open, and accumulates evidence until it has been stored."""

    def __init__(self, launch_directory: str) -> None:
        self._session_file = Path(launch_directory, SESSION_FILE)
        self._starting_file = Path(launch_directory, STARTUP_MARKER_FILE)
        self.transcript: TranscriptReader | None = None
        self.turns = TurnTracker()
        self.context_window: int | None = None  # in tokens, as a hook last reported it
        self._session_id: str | None = None
        self._is_compacted = False
        self._hook_message_ids: set[str] = set()
        self._transcript_message_ids: set[str] = set()
        # The transcript lags behind the hooks, so turns are distinguished by their ids.
        self._open_turn_id: str | None = None
        self._transcript_turn_id: str | None = None
        self._ended_turn_ids: deque[str] = deque(maxlen=_MAX_ENDED_TURN_IDS)
        self._records_turn_end = True
        self._is_turn_end_pending = False

    @property
    def is_turn_open(self) -> bool:
        return self._open_turn_id is not None

    @property
    def is_starting(self) -> bool:
        return self._starting_file.exists()

    def record_hook_event(self, event: TranscriptEvent) -> None:
        """Record an event that a hook reported."""
        self._is_turn_end_pending = isinstance(event, TurnEnded)
        if isinstance(event, TurnEnded):
            self.context_window = event.context_window or self.context_window
            self._close_turn(event.turn_id)
        elif isinstance(event, PromptAccepted):
            self._hook_message_ids.update(rendering.extract_message_ids(event.text))
            self._open_turn(event.turn_id)

    def end_turn(self) -> None:
        """Close the open turn, if there is one."""
        self._close_turn(self._open_turn_id)

    def record_idle_screen(self) -> None:
        """End the turn, if a hook reported its end and the transcript has no record for that.

        The hook alone is too early, because another hook can continue the turn.
        """
        if self._is_turn_end_pending and not self._records_turn_end:
            self._is_turn_end_pending = False
            self.turns.apply_event(TurnEnded(None))
            self.end_turn()

    def _open_turn(self, turn_id: str | None) -> None:
        if not turn_id or turn_id in self._ended_turn_ids:
            return
        if self._open_turn_id and self._open_turn_id != turn_id:
            self._ended_turn_ids.append(self._open_turn_id)
        self._open_turn_id = turn_id

    def _close_turn(self, turn_id: str | None) -> None:
        """Without a `turn_id`, the open turn is closed."""
        turn_id = turn_id or self._open_turn_id
        if not turn_id:
            return
        self._ended_turn_ids.append(turn_id)
        if turn_id == self._open_turn_id:
            self._open_turn_id = None

    def read_evidence(self, agent: Agent, session: Session, pane: Pane, inbox: Inbox) -> Evidence:
        """Read the transcript of `session` to its end, and return all undiscarded evidence."""
        self._select_transcript(agent, session, pane, inbox)
        if self.transcript:
            for event in self.transcript.read_events():
                self._record_transcript_event(event, self.transcript.offset)
        self._poll_background_processes(agent)
        return Evidence(
            hook_ids=frozenset(self._hook_message_ids),
            transcript_ids=frozenset(self._transcript_message_ids),
            joined_ids=frozenset(self.turns.joined_message_ids),
            turn_results=tuple(self.turns.turn_results),
            compacted=self._is_compacted,
        )

    def _select_transcript(self, agent: Agent, session: Session, pane: Pane, inbox: Inbox) -> None:
        """Make `self.transcript` read the transcript of `session`, if that has one."""
        if not session.transcript:
            return
        if self.transcript:
            if self.transcript.path == session.transcript:
                return
            if session.id == self._session_id and not os.path.exists(self.transcript.path):
                self.transcript.path = session.transcript  # the file was moved
                return
        # Start early enough to read every unproved message, and any turn that may still be open.
        offsets = [
            pane.transcript_offset,
            *(message.transcript_offset for message in inbox.in_flight.values()),
            *(turn.transcript_offset for turn in agent.turns.values()),
        ]
        start_offset = min((offset for offset in offsets if offset is not None), default=None)
        provider = PROVIDERS[session.provider]
        self.transcript = TranscriptReader(provider, session.transcript, start_offset)
        self._records_turn_end = provider.records_turn_end
        self._session_id = session.id
        self.turns.start_conversation()

    def _record_transcript_event(self, event: TranscriptEvent, offset: int) -> None:
        self.turns.apply_event(event, offset)
        if isinstance(event, ContextCompacted):
            self._is_compacted = True
        elif isinstance(event, PromptAccepted):
            self._transcript_turn_id = event.turn_id or self._transcript_turn_id
            self._transcript_message_ids.update(rendering.extract_message_ids(event.text))
            self._open_turn(event.turn_id)
        elif isinstance(event, TurnEnded):
            turn_id = event.turn_id or self._transcript_turn_id
            if turn_id:
                self._close_turn(turn_id)

    def _poll_background_processes(self, agent: Agent) -> None:
        """End each background task that is identified by a pid, once that process has exited."""
        for task_id in (*agent.background_tasks, *self.turns.background_tasks.list_pending_ids()):
            pid = task_id.removeprefix(PROCESS_TASK_PREFIX)
            if pid != task_id and pid.isdecimal() and not tree.is_alive(int(pid)):
                self.turns.apply_event(BackgroundTaskEnded(task_id, is_read=False))

    def discard_evidence(self, evidence: Evidence) -> None:
        """Forget `evidence`, whose events have been stored. Evidence that came later is kept."""
        self._hook_message_ids -= evidence.hook_ids
        self._transcript_message_ids -= evidence.transcript_ids
        self.turns.joined_message_ids -= evidence.joined_ids
        del self.turns.turn_results[: len(evidence.turn_results)]
        if evidence.compacted:
            self._is_compacted = False

    def read_hook_session(self) -> tuple[str, str] | None:
        """Return the session id and the transcript path that a hook last reported, if any did."""
        try:
            session = orjson.loads(self._session_file.read_bytes())
        except (OSError, ValueError):
            return None
        return session["session_id"], session["transcript"]
