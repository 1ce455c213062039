"""The registry of reducers by event type.

A reducer takes the team, an event, and the event's position and timestamp. It updates the team in
place, and raises one of `fold.FOLD_ERRORS` if the event cannot follow those before it. An event
type may have several reducers, which must not depend on the order in which they are called.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from teamlog.domain.events.base import Event
from teamlog.domain.state.teams import Team

Reducer = Callable[[Team, Any, int, str], None]
_ReducerT = TypeVar("_ReducerT", bound=Reducer)

# The modules of this package that register reducers.
_REDUCER_MODULES = (
    "agents",
    "approvals",
    "changes",
    "chat",
    "hosts",
    "idle_reminder",
    "jobs",
    "leadership",
    "lifecycle",
    "merges",
    "messages",
    "notes",
    "routes",
    "schedules",
    "teams",
    "usage",
)

_registrations: list[tuple[tuple[type[Event], ...], Reducer]] = []


def register_reducer(*event_types: type[Event]) -> Callable[[_ReducerT], _ReducerT]:
    """Return a decorator that registers a reducer for `event_types` and their subclasses."""

    def register(reducer: _ReducerT) -> _ReducerT:
        _registrations.append((event_types, reducer))
        return reducer

    return register


def load_reducers() -> None:
    """Import every module that registers reducers. Call this before `list_reducers`."""
    for module_name in _REDUCER_MODULES:
        import_module(f"{__package__}.{module_name}")


@cache
def list_reducers(event_type: type[Event]) -> tuple[Reducer, ...]:
    """Return the reducers of `event_type`. An event that changes no state has none."""
    return tuple(
        reducer for event_types, reducer in _registrations if issubclass(event_type, event_types)
    )
