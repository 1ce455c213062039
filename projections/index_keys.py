"""The subjects under which the history index lists each event."""

from dataclasses import fields
from functools import cache, lru_cache

from teamlog.domain.events.base import (
    SUBJECT_KIND_BY_FIELD,
    CustomEvent,
    Event,
    SubjectKind,
    get_event_name,
)

# In the index, a subject is one of these prefixes followed by a name or an id.
TYPE_PREFIX = "e:"
AGENT_PREFIX = "a:"
MESSAGE_PREFIX = "m:"
ROUTE_PREFIX = "r:"
EPOCH_PREFIX = "o:"
INBOX_PREFIX = "i:"
COMMIT_PREFIX = "c:"
_FAMILY_PREFIX = "f:"  # followed by the part of a custom event's name before one of its dots
OPERATOR_RECEIPTS_SUBJECT = "receipts"

_PREFIX_BY_KIND: dict[SubjectKind, str] = {
    "agent": AGENT_PREFIX,
    "message": MESSAGE_PREFIX,
    "route": ROUTE_PREFIX,
    "epoch": EPOCH_PREFIX,
    "commit": COMMIT_PREFIX,
    "inbox": INBOX_PREFIX,
    "operator_receipts": OPERATOR_RECEIPTS_SUBJECT,
}
_PREFIX_BY_FIELD = {name: _PREFIX_BY_KIND[kind] for name, kind in SUBJECT_KIND_BY_FIELD.items()}
_MAX_FAMILY_DEPTH = 2
_MAX_CUSTOM_SUBJECT_CHARACTERS = 160


@cache
def _get_indexing_rule(event_type: type[Event]) -> tuple[str, list[tuple[str, str]]]:
    """Return the subject of `event_type` itself, and the name and prefix of each indexed field."""
    indexed_fields = [
        (field.name, _PREFIX_BY_FIELD[field.name])
        for field in fields(event_type)
        if field.name in _PREFIX_BY_FIELD
    ]
    return TYPE_PREFIX + event_type.wire_name, indexed_fields


@lru_cache(256)
def list_family_subjects(event_name: str) -> list[str]:
    """Return the subjects of the dotted prefixes of `event_name`, from the empty one upward."""
    parts = event_name.split(".")[: _MAX_FAMILY_DEPTH + 1]
    return [_FAMILY_PREFIX + ".".join(parts[:length]) for length in range(len(parts))]


def get_event_subjects(event: Event) -> set[str]:
    """Return all the subjects under which the index lists `event`."""
    if type(event) is CustomEvent:
        return _get_custom_event_subjects(event)
    event_type: type = type(event)
    type_subject, indexed_fields = _get_indexing_rule(event_type)
    event_subjects = {type_subject}
    field_values = event.__dict__
    for field_name, prefix in indexed_fields:
        if value := field_values.get(field_name):
            event_subjects.add(f"{prefix}{value}")
    for kind, name in event.list_extra_subjects():
        event_subjects.add(_PREFIX_BY_KIND[kind] + name)
    return event_subjects


def _get_custom_event_subjects(event: CustomEvent) -> set[str]:
    event_name = get_event_name(event)
    event_subjects = {TYPE_PREFIX + event_name, *list_family_subjects(event_name)}
    for field_name, value in event.fields.items():
        prefix = _PREFIX_BY_FIELD.get(field_name)
        if prefix and type(value) in (str, int):
            event_subjects.add(f"{prefix}{value}"[:_MAX_CUSTOM_SUBJECT_CHARACTERS])
    return event_subjects
