"""Reads the responses of a conversation, and of its subagents, that follow a `UsageCursor`."""

import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from typing import Any, NamedTuple

from teamlog.domain.delivery.rendering import extract_message_ids
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.state.usage import UsageCursor
from teamlog.domain.times import format_timestamp
from teamlog.domain.usage.recording import Response
from teamlog.infra.providers.base import Provider
from teamlog.infra.providers.transcript import RECORD_PARSE_ERRORS, TranscriptReader
from teamlog.infra.providers.transcript_events import PromptAccepted

# A file that was written while its usage was being recorded must be read again.
_MODIFICATION_MARGIN_S = 5

MessageLookup = Callable[[str], MessageAccepted | None]


class _Turn(NamedTuple):
    """The start of a turn, and the route that its prompt served."""

    started_at: str
    route_id: str | None


def format_day_end(moment: datetime) -> str:
    """Return the timestamp of the first local midnight after `moment`."""
    next_date = moment.astimezone().date() + timedelta(days=1)
    return format_timestamp(datetime.combine(next_date, time()).astimezone(UTC))


class UsageScanner:
    """Collects responses until it is replaced, which it is once the log's cursor has advanced."""

    def __init__(self, provider: Provider, start_cursor: UsageCursor) -> None:
        self.start_cursor = start_cursor
        self.responses: dict[str, Response] = {}  # by id
        self._provider = provider
        self._transcript = TranscriptReader(provider, start_cursor.transcript, start_cursor.offset)
        self._subagent_transcripts: dict[str, TranscriptReader] = {}  # by path
        self._turns = [_Turn(started_at="", route_id=start_cursor.route_id)]

    @property
    def cursor(self) -> UsageCursor:
        """The position that `read_responses` has reached."""
        transcript = self._transcript
        return UsageCursor(
            transcript=transcript.path,
            offset=transcript.offset,
            context_tokens=transcript.context_tokens or self.start_cursor.context_tokens,
            context_window=transcript.context_window or self.start_cursor.context_window,
        )

    def has_new_records(self) -> bool:
        """Return whether the conversation has grown. Its subagents are not checked."""
        return self._transcript.has_unread_records()

    def read_responses(self, find_message: MessageLookup) -> None:
        """Add to `responses` those that were appended since the last call."""
        for record in self._transcript.read_records():
            with suppress(*RECORD_PARSE_ERRORS, OverflowError):
                self._add_turns(record, find_message)
                self._add_response(self._transcript, record)
        self._find_subagent_transcripts()
        for transcript in self._subagent_transcripts.values():
            for record in transcript.read_records():
                with suppress(*RECORD_PARSE_ERRORS, OverflowError):
                    self._add_response(transcript, record)
        del self._turns[:-1]

    def _find_subagent_transcripts(self) -> None:
        """A transcript that has not changed since the cursor was recorded is not read."""
        min_modified_time = 0.0
        if recorded_at := self.start_cursor.recorded_at:
            min_modified_time = datetime.fromisoformat(recorded_at).timestamp()
            min_modified_time -= _MODIFICATION_MARGIN_S

        def is_changed(path: str) -> bool:
            try:
                is_new = path not in self._subagent_transcripts
                return is_new and os.stat(path).st_mtime >= min_modified_time
            except OSError:
                return False

        for path in self._provider.list_subagent_transcripts(self._transcript.path, is_changed):
            self._subagent_transcripts[path] = TranscriptReader(self._provider, path, 0)

    def _add_turns(self, record: Any, find_message: MessageLookup) -> None:
        for event in self._transcript.parse_record(record):
            # A turn that the CLI starts is charged to the route of the turn before it.
            if isinstance(event, PromptAccepted) and not (event.joins_turn or event.is_from_cli):
                messages = filter(None, map(find_message, extract_message_ids(event.text)))
                route_id = next((message.serves for message in messages), None)
                started_at = format_timestamp(_parse_record_time(record))
                self._turns.append(_Turn(started_at=started_at, route_id=route_id))

    def _add_response(self, transcript: TranscriptReader, record: Any) -> None:
        """Several records can report the same response. The one with the most output counts."""
        usage = transcript.track_usage(record)
        if not usage or usage.total_tokens <= 0:
            return
        previous = self.responses.get(usage.response_id)
        if previous and previous.output >= usage.output:
            return
        record_time = _parse_record_time(record)
        timestamp = format_timestamp(record_time)
        turn_count = len(self._turns)
        if transcript is not self._transcript:
            turn_count = bisect_right(self._turns, timestamp, key=lambda turn: turn.started_at)
        self.responses[usage.response_id] = Response(
            id=usage.response_id,
            route_id=self._turns[max(0, turn_count - 1)].route_id,
            model=usage.model,
            at=timestamp,
            day_ends_at=format_day_end(record_time),
            input=usage.input,
            cached=usage.cached,
            cache_written=usage.cache_written,
            output=usage.output,
        )


def _parse_record_time(record: Any) -> datetime:
    timestamp = record.get("timestamp") or record["$set"]["lastUpdated"]
    return datetime.fromisoformat(timestamp).astimezone(UTC)
