"""The view of a stored event."""

from typing import Any, NotRequired, TypedDict

from teamlog.domain.events.base import IMPORTED_PREFIX, CustomEvent, EventRecord, get_event_name


class EventView(TypedDict):
    """An event's metadata. The object also has the event's fields, which depend on its type."""

    position: int
    event: str
    ts: str
    actor: str
    cause: int | str | None  # a position, unless the event has a field of this name
    command_id: str | None
    hash: str
    appended_by: NotRequired[str]
    imported_from: NotRequired[str]


def build_event_view(record: EventRecord) -> EventView:
    """Return the JSON view of `record`: its event's fields and its metadata, in one object."""
    event = record.event
    event_fields: Any = event.to_dict()
    view: EventView = {
        "position": record.position,
        "event": get_event_name(event),
        "ts": record.ts,
        "actor": record.actor,
        "cause": record.cause,
        **event_fields,
        "command_id": record.command_id,
        "hash": record.hash,
    }
    if record.appended_by:
        view["appended_by"] = record.appended_by
    if isinstance(event, CustomEvent) and event.stored_name.startswith(IMPORTED_PREFIX):
        view["imported_from"] = "team-agent"
    return view
