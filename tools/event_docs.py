"""Describes each event type as JSON Schema and as Markdown.

`python -m teamlog.tools.event_docs` prints docs/events.md.
"""

from typing import Any

from teamlog.domain import schema
from teamlog.domain.events.base import EVENT_TYPES, Event

_ENVELOPE_FIELD_TYPES: dict[str, Any] = {
    "position": int,
    "ts": str,
    "actor": str,
    "cause": int | None,
    "command_id": str | None,
    "hash": str,
    "appended_by": str,
}
_INTRODUCTION = """\
# Events

Generated from the source by `make docs`. `teamlog events --schema` gives the same as JSON Schema.

Each event also has `position`, `event`, `ts`, `actor`, `cause`, `command_id` and `hash`. A field
marked ? has a default. An event marked † cannot be [appended by hand](audit.md#appending).

| Event | Meaning | Fields |
|---|---|---|
"""


def build_event_schema(event_type: type[Event]) -> dict[str, Any]:
    """Return the JSON Schema of a line of `events --json`. Envelope fields are optional."""
    field_types, required_fields = schema.inspect_fields(event_type)
    properties = {
        name: schema.build_json_schema(field_type, include_null=True)
        for name, field_type in (_ENVELOPE_FIELD_TYPES | field_types).items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": event_type.wire_name,
        "description": event_type.__doc__,
        "type": "object",
        "properties": {"event": {"const": event_type.wire_name}, **properties},
        "required": ["event", *required_fields],
        "additionalProperties": False,
    }


def render_events_page() -> str:
    """Return the contents of docs/events.md."""
    rows = []
    for name, event_type in sorted(EVENT_TYPES.items()):
        field_types, required_fields = schema.inspect_fields(event_type)
        fields = ", ".join(
            f"`{field}`" if field in required_fields else f"`{field}`?" for field in field_types
        )
        footnote = "" if event_type.appendable else " †"
        rows.append(f"| `{name}`{footnote} | {event_type.__doc__} | {fields} |\n")
    return _INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(render_events_page(), end="")
