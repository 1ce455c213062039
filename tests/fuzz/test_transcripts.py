"""Fuzz the transcript parsers with arbitrary records, written in chunks of any size."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamlog.domain.delivery.rendering import format_token
from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.providers.gemini.provider import _contains_prompt
from teamlog.infra.providers.transcript import TranscriptReader
from teamlog.infra.providers.transcript_events import AssistantMessage, TurnEnded
from teamlog.infra.providers.turns import TurnTracker
from tests.fuzz.strategies import generate_json, mutate_json

PROMPT_CONTENT = [{"type": "text", "text": format_token("m")}]
RESPONSE_CONTENT = [{"type": "text", "text": "words"}]


def create_codex_event(**payload):
    return {"type": "event_msg", "payload": payload}


# For each CLI: a prompt, its response, and then other records that the parser recognizes.
RECORDS = {
    "claude": [
        {
            "type": "user",
            "promptSource": "typed",
            "promptId": "t",
            "message": {"content": PROMPT_CONTENT},
        },
        {"type": "assistant", "message": {"id": "r", "content": RESPONSE_CONTENT}},
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "more"}},
        {"isApiErrorMessage": True, "message": {"content": "failed"}},
        {"type": "system", "subtype": "turn_duration", "pendingBackgroundAgentCount": 1},
        {"type": "user", "message": {"content": []}, "toolUseResult": {"backgroundTaskId": "b"}},
        {"isApiErrorMessage": True, "error": "rate_limit", "quotaLimits": {"resetsAt": 1}},
        {"type": "attachment", "attachment": {}, "uuid": "child", "parentUuid": "parent"},
    ],
    "codex": [
        create_codex_event(
            type="item_completed",
            turn_id="t",
            item={"type": "UserMessage", "content": PROMPT_CONTENT},
        ),
        {
            "type": "response_item",
            "payload": {"type": "message", "role": "assistant", "content": RESPONSE_CONTENT},
        },
        create_codex_event(type="task_complete", turn_id="t", error={"message": "failed"}),
        create_codex_event(type="turn_aborted", turn_id="t"),
    ],
    "copilot": [
        {"type": "user.message", "data": {"content": format_token("m"), "interactionId": "t"}},
        {"type": "assistant.message", "data": {"content": "words"}},
        {"type": "session.error", "data": {"message": "failed"}},
    ],
    "gemini": [
        {"type": "user", "id": "t", "content": PROMPT_CONTENT},
        {"$set": {"lastUpdated": "now"}},
        {"type": "gemini", "id": "r", "content": "words"},
        {"type": "error", "id": "e", "content": "[API Error]"},
        {"$rewindTo": "t"},
    ],
}
# The number of leading RECORDS that make up the prompt and its response, if it is not 2.
TURN_RECORD_COUNTS = {"gemini": 3}

parametrize_cli = pytest.mark.parametrize("cli", CLI_PROVIDERS)


def encode_records(records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def encode_turn(cli):
    return encode_records(RECORDS[cli][: TURN_RECORD_COUNTS.get(cli, 2)])


def generate_transcript(cli):
    """Return a strategy for a mix of valid, mutated, truncated and malformed lines."""
    valid_record = st.sampled_from(RECORDS[cli])
    mutated_record = valid_record.flatmap(
        lambda record: mutate_json(record, generate_json(["type", "text", "\ud83d"]))
    )
    line = (valid_record | mutated_record).map(lambda record: encode_records([record]))
    truncated_line = st.builds(lambda full_line, end: full_line[:end], line, st.integers(0, 80))
    malformed_line = st.binary(max_size=8) | st.just(b"[" * 5000 + b"]" * 5000 + b"\n")
    return st.lists(line | line | truncated_line | malformed_line, max_size=8).map(b"".join)


def read_events(cli, *chunks):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        reader = TranscriptReader(CLI_PROVIDERS[cli], file.name, 0)
        events = []
        for chunk in chunks:
            file.write(chunk)
            events += reader.read_events()
        return events


def collect_turn_results(events):
    tracker = TurnTracker()
    for event in [*events, TurnEnded(None)]:
        tracker.apply_event(event)
    return tracker.turn_results


@parametrize_cli
@given(data=st.data())
def test_the_events_do_not_depend_on_chunk_boundaries(cli, data):
    text = data.draw(generate_transcript(cli))
    offsets = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    chunks = [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]
    assert read_events(cli, *chunks) == read_events(cli, text)


@parametrize_cli
@given(data=st.data())
def test_no_record_makes_a_result_unserializable_or_hides_the_next_turn(cli, data):
    noise = data.draw(generate_transcript(cli)) + b"\n"
    next_turn = encode_turn(cli).replace(b'"t"', b'"a turn of its own"')
    results = collect_turn_results(read_events(cli, encode_turn(cli), noise, next_turn))
    assert all(isinstance(result.text, str) for result in results)
    assert orjson.dumps(results, default=list)
    assert results[-1].opening_message_ids == ("m",)
    assert results[-1].text.endswith("words")


@parametrize_cli
def test_a_response_with_a_lone_surrogate_is_parsed(cli):
    events = read_events(cli, encode_turn(cli).replace(b"words", rb"cut at \ud83d"))
    assert [event.text for event in events if isinstance(event, AssistantMessage)] == ["cut at ?"]


@given(generate_transcript("gemini"))
def test_a_gemini_prompt_is_found_after_any_preceding_records(text):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(text + b"\n" + encode_records(RECORDS["gemini"][:1]))
        assert _contains_prompt(Path(file.name))
