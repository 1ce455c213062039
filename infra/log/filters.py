"""Validates a user's event filters, so that a typo is an error instead of matching nothing."""

import re
from fnmatch import fnmatchcase

from teamlog.domain import names
from teamlog.domain.errors import ValidationError
from teamlog.domain.events.base import EVENT_TYPES
from teamlog.domain.times import LogPoint
from teamlog.infra.log.search import EventQuery, find_records
from teamlog.infra.log.stream import Stream
from teamlog.projections import index_keys

_CUSTOM_PREFIX = "x."
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def check_position(stream: Stream, point: LogPoint | None) -> None:
    """Raise `ValidationError` if `point` is a position after the end of the log."""
    version = stream.team.version
    if not isinstance(point, int) or point <= version:
        return
    action = "teamlog events --limit 5"
    if date := _COMPACT_DATE.fullmatch(str(point)):
        action = f"A number is a position. For a date, write {'-'.join(date.groups())}."
    raise ValidationError(
        reason="no_such_position",
        message=f"The log ends at position {version:,}.",
        action=action,
        version=version,
    )


def check_range(stream: Stream, since: LogPoint | None, until: LogPoint | None) -> None:
    """Raise `ValidationError` if a bound is after the end of the log, or `since` is after `until`.

    `since` may be the next position, as it is for a caller that polls for new events.
    """
    if since != stream.team.version + 1:
        check_position(stream, since)
    check_position(stream, until)
    match since, until:
        case int(first), int(last):
            is_reversed = first > last
        case str(earliest), str(latest):
            is_reversed = earliest > latest
        case _:
            is_reversed = False
    if is_reversed:
        raise ValidationError(
            reason="bad_time",
            message=f"--since ({since}) is after --until ({until}).",
            action="Swap them, or give each a day: today 14:05.",
        )


def resolve_agent(stream: Stream, name: str) -> str:
    """Return the log's spelling of `name`. An agent that has left the team is still known."""
    known_names = list(dict.fromkeys([*stream.team.agents, *names.RESERVED_NAMES]))
    if name in known_names:
        return name
    for candidate in known_names:
        if names.normalize_name(candidate) == names.normalize_name(name.strip()):
            return candidate
    # Named by a custom or imported event.
    if stream.index.list_positions(index_keys.AGENT_PREFIX + name):
        return name
    raise ValidationError(
        reason="target_not_in_team",
        message=(
            f"There is no agent named {name[:64]!r}.{names.format_suggestion(name, known_names)}"
        ),
        action=f"Use one of: {', '.join(known_names)}.",
        agents=known_names,
    )


def resolve_route(stream: Stream, route_id: str) -> str:
    """Return the log's spelling of `route_id`, or raise `ValidationError`."""
    if stored_id := _find_id(stream, index_keys.ROUTE_PREFIX, route_id):
        return stored_id
    raise ValidationError(
        reason="unknown_route",
        message=f"There is no route {route_id[:140]!r}.",
        action="teamlog routes --all",
    )


def resolve_message(stream: Stream, message_id: str) -> str:
    """Return the log's spelling of `message_id`, or raise `ValidationError`."""
    if stored_id := _find_id(stream, index_keys.MESSAGE_PREFIX, message_id):
        return stored_id
    raise ValidationError(
        reason="unknown_message",
        message=f"There is no message {message_id[:140]!r}.",
        action="teamlog events --type message.accepted",
    )


def _find_id(stream: Stream, prefix: str, requested_id: str) -> str | None:
    """Try the exact spelling first: generated ids are lower case, but a user's may not be."""
    for candidate in (requested_id, requested_id.strip().lower()):
        if stream.index.list_positions(prefix + candidate):
            return candidate
    return None


def resolve_event_type(stream: Stream, glob: str) -> str:
    """Return `glob` if it can match a built-in, custom or imported event."""
    if glob.startswith(_CUSTOM_PREFIX) or any(fnmatchcase(name, glob) for name in EVENT_TYPES):
        return glob
    if next(find_records(stream, EventQuery(types=[glob]), limit=1), None):
        return glob
    raise create_unknown_event_error(glob)


def create_unknown_event_error(glob: str) -> ValidationError:
    """Return the error for a `glob` that matches no event type."""
    families = {f"{name.partition('.')[0]}.*" for name in EVENT_TYPES if "." in name}
    hint = names.format_suggestion(glob, [*EVENT_TYPES, *families])
    return ValidationError(
        reason="unknown_event",
        message=f"No event type matches {glob[:140]!r}.{hint}",
        action="teamlog events --schema",
    )
