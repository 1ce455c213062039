"""Writes the fake agent's transcript, in Claude Code's format."""

import json
import os
import time
from typing import Any


class TranscriptWriter:
    """Appends records to one transcript file, and links each to its predecessor."""

    def __init__(self, path: str, fork_source_path: str | None, defers_prompts: bool) -> None:
        """With `defers_prompts`, a prompt's record is written after the rest of its turn."""
        self.path = path
        self._defers_prompts = defers_prompts
        self._deferred_line = ""
        self._last_record_id: str | None = None
        self._forked_content = ""  # written with the first prompt, as in the real CLIs
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if fork_source_path:
            with open(fork_source_path) as source:
                self._forked_content = source.read()

    def create_successor(self, session_id: str) -> "TranscriptWriter":
        """Return a writer for the empty transcript of `session_id`, in the same directory."""
        path = f"{os.path.dirname(self.path)}/{session_id}.jsonl"
        return TranscriptWriter(path, fork_source_path=None, defers_prompts=self._defers_prompts)

    def encode_record(self, record: dict[str, Any]) -> str:
        """Return the line to write now, which is empty if the record is deferred."""
        now = time.time()
        record_id = os.urandom(8).hex()
        date_time = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now))
        timestamp = f"{date_time}.{int(now % 1 * 1e6):06}Z"
        id_fields = {"uuid": record_id, "parentUuid": self._last_record_id}
        self._last_record_id = record_id
        line = json.dumps({**record, **id_fields, "timestamp": timestamp}) + "\n"
        if self._defers_prompts and "promptSource" in record:
            self._deferred_line = line
            return ""
        return line

    def write_line(self, line: str) -> None:
        with open(self.path, "a") as file:
            file.write(self._forked_content + line)
        self._forked_content = ""

    def flush_deferred_line(self) -> None:
        if self._deferred_line:
            self.write_line(self._deferred_line)
            self._deferred_line = ""

    def move_file(self) -> None:
        """Move the transcript to another directory, as Claude Code does on entering a worktree."""
        directory, name = os.path.split(self.path)
        moved_path = f"{directory}-worktree/{name}"
        os.renames(self.path, moved_path)
        self.path = moved_path
