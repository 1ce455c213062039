"""The base class of commands."""

from typing import ClassVar

from teamlog.domain.records import Frozen


class Command(Frozen):
    """The arguments of a request to the coordinator.

    A concrete command declares the name that clients send: `class Foo(Command, wire_name="foo")`.
    A field that is named after a Python keyword has a trailing underscore, which clients omit.
    """

    wire_name: ClassVar[str]

    def __init_subclass__(cls, wire_name: str = "") -> None:
        super().__init_subclass__()
        if wire_name:
            cls.wire_name = wire_name
