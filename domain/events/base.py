"""The base class of events, and the record in which an event is stored.

To add an event, define its class in this package and handle it in `projections/reducers/`. The
docstring of an event class is also its entry in docs/events.md, so it must be one line.

Wire names and fields are a stored format. A new field needs a default. Any other change must
increment the event's `schema` and override `upcast`.
"""

from typing import Any, ClassVar, Literal, NamedTuple

from teamlog.domain.records import Frozen

CUSTOM_PREFIX = "x."
IMPORTED_PREFIX = "team-agent:"
# In JSON output, these keys are in the same object as the event's own fields.
ENVELOPE_FIELDS = (
    "position",
    "event",
    "ts",
    "actor",
    "cause",
    "command_id",
    "hash",
    "appended_by",
    "imported_from",
)

# A subject is what the history index lists events by: a kind, and a name or an id.
SubjectKind = Literal["agent", "message", "route", "epoch", "commit", "inbox", "operator_receipts"]
Subject = tuple[SubjectKind, str]

# An event that has one of these fields is indexed under the field's value.
SUBJECT_KIND_BY_FIELD: dict[str, SubjectKind] = {
    "message_id": "message",
    "request_id": "message",
    "successor": "message",
    "approval_id": "message",
    "post_id": "message",
    "job_id": "message",
    "schedule_id": "message",
    "route_id": "route",
    "serves": "route",
    "agent_id": "agent",
    "worker_id": "agent",
    "sender": "agent",
    "recipient": "agent",
    "owner": "agent",
    "receiver": "agent",
    "previous_owner": "agent",
    "owner_epoch": "epoch",
}

EVENT_TYPES: dict[str, type["Event"]] = {}


class Event(Frozen):
    """The base class of all events. A subclass is configured by class keyword arguments.

    `wire_name`: the name that the event is stored under. Abstract classes have none.
    `schema`: the version of its fields.
    `appendable`: whether `teamlog append` accepts it. It is not inherited. Leave it false for an
    event that identifies a pane or a process, presses a key or grants trust, because a wrong one
    would make teamlog act on an unrelated pane.
    """

    wire_name: ClassVar[str]
    schema: ClassVar[int] = 1
    appendable: ClassVar[bool] = False

    def __init_subclass__(
        cls, wire_name: str = "", schema: int = 1, appendable: bool = False
    ) -> None:
        super().__init_subclass__()
        cls.appendable = appendable
        if wire_name:
            cls.wire_name = wire_name
            cls.schema = schema
            EVENT_TYPES[wire_name] = cls

    @classmethod
    def upcast(cls, data: dict[str, Any], schema: int) -> dict[str, Any]:
        """Convert `data`, which was stored under the earlier version `schema`, to the current."""
        return data

    def list_lookup_keys(self) -> tuple[str, ...]:
        """Return the unique keys by which `TeamHistory` finds this event. See `key_prefixes`."""
        return ()

    def list_extra_subjects(self) -> tuple[Subject, ...]:
        """Return this event's index subjects, other than those of `SUBJECT_KIND_BY_FIELD`."""
        return ()


class CustomEvent(Event, appendable=True):
    """An event that changes no state. It is defined by a script, or imported from team-agent."""

    stored_name: str
    fields: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.fields


def get_event_name(event: Event) -> str:
    """Return the name under which `event` is displayed and searched."""
    if isinstance(event, CustomEvent):
        return event.stored_name.removeprefix(IMPORTED_PREFIX)
    return event.wire_name


class EventRecord(NamedTuple):
    """An event with its position and metadata in a team's log."""

    position: int
    ts: str
    actor: str
    cause: int | None  # the position of the event that led to this one
    command_id: str | None
    hash: str
    event: Event
    appended_by: str | None = None  # the OS user, if the event was stored by `teamlog append`
