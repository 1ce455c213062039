"""Dataclasses whose `__init__` is generated on first use.

Generating the methods of every event, command and state class at import would take a third of
each process's start-up time.
"""

from dataclasses import FrozenInstanceError, dataclass, field, fields, make_dataclass
from typing import Any, TypeVar, cast, dataclass_transform

T = TypeVar("T")


def _get_field_values(record: Any) -> dict[str, Any]:
    return {declared.name: getattr(record, declared.name) for declared in fields(record)}


def _are_records_equal(record: Any, other: object) -> bool:
    return type(other) is type(record) and _get_field_values(record) == _get_field_values(other)


def _format_record(record: Any) -> str:
    return f"{type(record).__name__}({_get_field_values(record)})"


def _generate_and_call_init(record: Any, /, *args: Any, **kwargs: Any) -> None:
    """Replace this placeholder with the `__init__` of an equivalent dataclass, and call that."""
    cls = type(record)
    create_field = cast(Any, field)
    field_specs = []
    for declared in fields(record):
        copied = create_field(default=declared.default, default_factory=declared.default_factory)
        field_specs.append((declared.name, declared.type, copied))
    template_class = make_dataclass(
        cls.__name__,
        field_specs,
        namespace={"__doc__": cls.__doc__},
        frozen=isinstance(record, Frozen),
        eq=False,
        repr=False,
    )
    cls.__init__ = vars(template_class)["__init__"]
    cls.__init__(record, *args, **kwargs)


def _make_lazy_dataclass(cls: Any, slots: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # otherwise `dataclass` would generate a docstring
    cls = dataclass(init=False, eq=False, repr=False, slots=slots)(cls)
    cls.__init__ = _generate_and_call_init
    cls.__eq__ = _are_records_equal
    cls.__hash__ = None
    cls.__repr__ = _format_record
    return cls


@dataclass_transform(field_specifiers=(field,))
def mutable(cls: type[T]) -> type[T]:
    """Class decorator that is equivalent to `dataclass(slots=True)`."""
    return cast(type[T], _make_lazy_dataclass(cls, slots=True))


@dataclass_transform(frozen_default=True)
class Frozen:
    """Base class whose subclasses are immutable, unhashable dataclasses."""

    def __init_subclass__(cls) -> None:
        _make_lazy_dataclass(cls, slots=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the field values by name. They are not copied."""
        return _get_field_values(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)
