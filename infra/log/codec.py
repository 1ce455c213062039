"""The stored form of an event: one JSON object, ending in a hash that chains it to the previous.

    {"schema":1,"ts":…,"actor":…,"cause":…,"command_id":…,"data":{…},"hash":"…"}

The hash is the SHA-256 of the previous hash, the position, the wire name and the bytes before
`,"hash"`, joined by spaces. For the first event, the previous hash is the SHA-256 of the team id.
"""

from functools import partial
from hashlib import sha256
from typing import Any

import orjson

from teamlog.domain import limits
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.base import (
    CUSTOM_PREFIX,
    EVENT_TYPES,
    IMPORTED_PREFIX,
    CustomEvent,
    Event,
    EventRecord,
)

_HASH_FIELD_BYTES = len(b',"hash":""}') + 64

EncodedRow = tuple[int, str, bytes]  # position, wire name, encoded event
# The fields of `EventRecord` in order, as a plain tuple. The hash is ignored.
RecordFields = tuple[int, str, str, int | None, str | None, str, Event, str | None]

# Takes a `RecordFields`, and runs in half the time of `EventRecord(...)`.
_create_record = partial(tuple.__new__, EventRecord)


class DamagedEventError(Exception):
    """A stored event is missing, is malformed, or does not match its hash."""


class UnsupportedEventError(Exception):
    """A stored event has a type or a schema version from a newer release."""


def compute_genesis_hash(team_id: str) -> str:
    """Return the hash that precedes the first event of `team_id`."""
    return sha256(team_id.encode()).hexdigest()


def _compute_hash(previous_hash: str, position: int, wire_name: str, body: bytes) -> str:
    return sha256(f"{previous_hash} {position} {wire_name} ".encode() + body).hexdigest()


def encode_record(fields: RecordFields, previous_hash: str) -> tuple[EventRecord, str, bytes]:
    """Return the record with its hash, the wire name to store it under, and its encoding.

    Raises `ValidationError` if the encoding exceeds the size limit of an event.
    """
    position, timestamp, actor, cause, command_id, _, event, appended_by = fields
    if type(event) is CustomEvent:
        wire_name = event.stored_name
        data = event.fields
    else:
        wire_name = event.wire_name
        data = event.__dict__
    envelope = {
        "schema": event.schema,
        "ts": timestamp,
        "actor": actor,
        "cause": cause,
        "command_id": command_id,
        "data": data,
    }
    if appended_by:
        envelope["appended_by"] = appended_by
    body = orjson.dumps(envelope)[:-1]  # without the closing brace
    if len(body) > limits.MAX_EVENT_BYTES:
        raise ValidationError(
            reason="event_too_large",
            message="An event is over the limit of 8 MiB.",
            action="Shorten it.",
        )
    event_hash = _compute_hash(previous_hash, position, wire_name, body)
    record = _create_record(
        (position, timestamp, actor, cause, command_id, event_hash, event, appended_by)
    )
    return record, wire_name, b'%b,"hash":"%b"}' % (body, event_hash.encode())


def extract_hash(encoded: bytes) -> str:
    """Return the hash at the end of an encoded event, without parsing or verifying the event."""
    return encoded[-66:-2].decode(errors="replace")


def decode_record(row: EncodedRow, previous_hash: str) -> EventRecord:
    """Verify `row` against the hash chain and decode it.

    Raises `DamagedEventError` or `UnsupportedEventError`.
    """
    position, wire_name, encoded = row
    try:
        envelope = orjson.loads(encoded)
        event_hash = _compute_hash(previous_hash, position, wire_name, encoded[:-_HASH_FIELD_BYTES])
        if event_hash != envelope["hash"]:
            raise DamagedEventError("its hash does not match")
    except (ValueError, TypeError, KeyError):
        raise DamagedEventError("it is not a stored event") from None
    return _create_record(
        (
            position,
            envelope["ts"],
            envelope["actor"],
            envelope["cause"],
            envelope["command_id"],
            event_hash,
            _decode_event(wire_name, envelope["schema"], envelope["data"]),
            envelope.get("appended_by"),
        )
    )


def _decode_event(wire_name: str, schema_version: int, data: dict[str, Any]) -> Event:
    event_type = EVENT_TYPES.get(wire_name)
    if event_type is None and wire_name.startswith((CUSTOM_PREFIX, IMPORTED_PREFIX)):
        event_type = CustomEvent
        data = {"stored_name": wire_name, "fields": data}
    if event_type is None or schema_version > event_type.schema:
        raise UnsupportedEventError(f"{wire_name[:140]} (schema {schema_version})")
    if schema_version < event_type.schema:
        data = event_type.upcast(data, schema_version)
    # The hash has verified the fields, and a frozen dataclass's __init__ would halve replay speed.
    event = object.__new__(event_type)
    object.__setattr__(event, "__dict__", data)
    return event
