"""Parses, completes and validates the events that are submitted to `teamlog append`."""

import re
from typing import Any

from teamlog.domain import authorization, limits, names, schema
from teamlog.domain.events.base import (
    CUSTOM_PREFIX,
    ENVELOPE_FIELDS,
    EVENT_TYPES,
    CustomEvent,
    Event,
)
from teamlog.domain.events.leadership import EpochAdvanced
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageDelivered,
    MessageEvent,
    MessageFailed,
    MessageRequeued,
)
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.log.invariants import InvariantError, Invariants
from teamlog.domain.routes import sending
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.messages import HANDOFF_KINDS
from teamlog.domain.state.routes import COORDINATOR_ROUTE_KINDS

_CUSTOM_NAME_REGEX = re.compile(r"x\.[\w.:-]{1,126}")
_RESERVED_FIELDS = frozenset(ENVELOPE_FIELDS)


def parse_entry(entry: object) -> tuple[str, dict[str, Any]]:
    """Return the event name and the fields of `entry`, a parsed line of JSON.

    The fields are either beside the key `event`, or nested under `data`. Raise `InvariantError`
    if `entry` is not an object with an event name.
    """
    if not isinstance(entry, dict):
        raise InvariantError('it must be an object, such as {"event": "x.note"}')
    fields = dict(entry)
    name_key = "event"
    if name_key not in fields:
        name_key = next((key for key in fields if key.lower() == "event"), "")
    name = fields.pop(name_key, None)
    if not isinstance(name, str):
        raise InvariantError("`event` must give the event's name")
    if len(fields) == 1:
        only_key, only_value = next(iter(fields.items()))
        if only_key.lower() == "data" and isinstance(only_value, dict):
            fields = only_value
    return name.strip().lower(), fields


def build_appended_event(
    history: TeamHistory, invariants: Invariants, entry: object, caller: str, id_seed: str
) -> Event:
    """Return the event that `entry` describes, with defaults for the fields that it omits.

    `id_seed` determines the id of a message that has none. Raise `InvariantError` if the event is
    invalid or not appendable, and `TeamlogError` if `caller` may not append it or a message is
    one that `send` would reject.
    """
    name, given_fields = parse_entry(entry)
    if name.startswith(CUSTOM_PREFIX):
        return _build_custom_event(name, given_fields)
    event_type = EVENT_TYPES.get(name)
    if not event_type:
        hint = names.format_suggestion(name, EVENT_TYPES) or " A name of your own begins with x."
        raise InvariantError(f"there is no event {name[:64]!r}.{hint}")
    authorization.require_leader_or_operator(history.team, caller, "append events other than x.*")
    if not history.team.settings:
        raise InvariantError("no team has been started, so only x.* events can be appended")
    given_fields = {key.lower(): value for key, value in given_fields.items()}
    defaults = _get_default_fields(
        history, event_type, given_fields, caller=caller, id_seed=id_seed
    )
    fields = defaults | given_fields
    if field_errors := schema.list_field_errors(event_type, fields, f"a field of {name}"):
        raise InvariantError("; ".join(field_errors))
    if event_type is MessageAccepted:
        _resolve_participants(history, fields)
        _check_sendable(history, fields)
    event = event_type(**fields)
    invariants.check_event(event)
    if fields.get("check") or fields.get("worktree_setup"):
        raise InvariantError(f"an appended {name} cannot have a shell command")
    if not event_type.appendable or fields.get("kind") in COORDINATOR_ROUTE_KINDS:
        raise InvariantError(
            f"{name} records what teamlog itself did or saw, and only it can store one"
        )
    if isinstance(event, MessageRequeued | MessageFailed):
        message = history.team.inboxes[event.recipient].find_message(event.message_id)
        if message and message.status == "exposed":
            raise InvariantError(f"{message.id} is being pasted")
    return event


def _build_custom_event(name: str, fields: dict[str, Any]) -> CustomEvent:
    if not _CUSTOM_NAME_REGEX.fullmatch(name):
        raise InvariantError(f"{name[:64]!r} is not x. and 1 to 126 letters, digits or _ . : -")
    if not _RESERVED_FIELDS.isdisjoint(fields):
        reserved_field = min(_RESERVED_FIELDS & fields.keys())
        raise InvariantError(f"`{reserved_field}` is the log's own field; use another name")
    return CustomEvent(stored_name=name, fields=fields)


def _get_default_fields(
    history: TeamHistory,
    event_type: type[Event],
    given_fields: dict[str, Any],
    caller: str,
    id_seed: str,
) -> dict[str, Any]:
    if event_type is MessageAccepted:
        return {"message_id": derive_message_id(id_seed), "sender": caller}
    message_id = given_fields.get("message_id")
    if issubclass(event_type, MessageEvent) and isinstance(message_id, str):
        message = history.find_accepted_message(message_id)
        if not message:
            raise InvariantError(f"there is no message {message_id[:140]!r}")
        defaults = {"recipient": message.recipient}
        if event_type is MessageDelivered:
            defaults["evidence"] = "person"
        return defaults
    if event_type is EpochAdvanced:
        lease = history.team.lease
        return {
            "reason": "appended",
            "old_pane_id": lease.bound_pane_id,
            "new_pane_id": lease.bound_pane_id or "",
            "uuid_prefix": (lease.get_stored_value("leader_session_uuid") or "")[:12],
            "team_id": history.team.id,
        }
    return {}


def _resolve_participants(history: TeamHistory, fields: dict[str, Any]) -> None:
    """Replace a message's recipient and sender in `fields` with their canonical spellings."""
    for key in ("recipient", "sender"):
        if fields[key] not in (LEADER, OPERATOR):
            fields[key] = names.resolve_name(
                history.team, fields[key], extra_names=(LEADER, OPERATOR)
            )


def _check_sendable(history: TeamHistory, fields: dict[str, Any]) -> None:
    """Apply the checks that `send` makes on a message, in addition to the log's invariants."""
    if fields.get("kind") in HANDOFF_KINDS:
        raise InvariantError(f"only a handoff sends a message of kind {fields['kind']}")
    limits.check_body_size(len(fields["content"].encode()))
    if inbox := history.team.inboxes.get(fields["recipient"]):
        sending.check_inbox_capacity(fields["recipient"], len(inbox.waiting))
