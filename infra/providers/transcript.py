"""Reads a CLI's transcript file incrementally."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from teamlog.domain import schema
from teamlog.infra.providers.base import Provider, TokenUsage
from teamlog.infra.providers.transcript_events import TranscriptEvent

# Another program defines the format, so a record that raises one of these is skipped.
RECORD_PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class TranscriptReader:
    """Parses the records that are appended to one JSON Lines file, and tracks the context size."""

    def __init__(self, provider: Provider, path: str, offset: int | None) -> None:
        """Start at byte `offset`, or at the current end of the file if `offset` is None."""
        self._provider = provider
        self._parser = provider.record_parser_class()
        self.context_tokens: int | None = None
        self.context_window: int | None = None
        self.path = path
        self.offset = self._get_file_size() if offset is None else offset

    def _get_file_size(self) -> int:
        try:
            return os.stat(self.path).st_size
        except OSError:
            return 0

    def has_unread_records(self) -> bool:
        return self._get_file_size() != self.offset

    def read_events(self) -> Iterator[TranscriptEvent]:
        """Yield the events of the records that were appended since the last read."""
        for record in self.read_records():
            self.track_usage(record)
            yield from self.parse_record(record)

    def track_usage(self, record: Any) -> TokenUsage | None:
        """Update `context_tokens` and `context_window` from `record`, and return its usage."""
        with suppress(*RECORD_PARSE_ERRORS):
            if context_window := self._provider.read_context_window(record):
                self.context_window = context_window
            usage = self._provider.read_usage(record)
            if usage and _has_valid_field_types(usage):
                if not usage.is_outside_context:
                    self.context_tokens = usage.total_tokens
                return usage
        return None

    def parse_record(self, record: Any) -> list[TranscriptEvent]:
        """Return the valid events of `record`, up to the first parse error."""
        events = []
        with suppress(*RECORD_PARSE_ERRORS):
            for event in self._parser.parse_record(record):
                if _has_valid_field_types(event):
                    events.append(event)
        return events

    def read_records(self) -> Iterator[Any]:
        """Yield each complete record after `offset`, and advance `offset` past it."""
        file_size = self._get_file_size()
        if file_size == self.offset or not file_size:  # a missing file may have been moved
            return
        if file_size < self.offset:
            self.offset = 0  # the file was rewritten
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                with suppress(*RECORD_PARSE_ERRORS):
                    yield _decode_record(line)

    def is_text_absent(self, text: str, was_written: bool) -> bool:
        """Return whether `text` is certainly absent from the file, unparsable records included.

        `was_written` is whether the file is known to have existed. If so, a missing file proves
        nothing. A record of the CLI's prompt queue does not count: that queue is lost on exit.
        """
        queue_marker = self._provider.queue_record_marker
        try:
            with open(self.path, "rb") as file:
                lines = (line for line in file if text.encode() in line)
                return all(queue_marker and queue_marker in line for line in lines)
        except FileNotFoundError:
            return not was_written
        except OSError:
            return False


def _decode_record(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except ValueError:
        # JavaScript writes a lone surrogate where it truncates a string. Replace each one.
        text = json.dumps(json.loads(line), ensure_ascii=False)
        return json.loads(text.encode(errors="replace"))


def _has_valid_field_types(values: TranscriptEvent | TokenUsage) -> bool:
    field_types = type(values).__annotations__.values()
    return all(map(schema.matches_type, values, field_types))
