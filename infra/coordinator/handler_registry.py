"""The registry in which each command handler is recorded under its command's wire name."""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from teamlog.domain.commands.base import Command
from teamlog.domain.replies import Reply
from teamlog.infra.coordinator.context import CommandContext

CommandT = TypeVar("CommandT", bound=Command)
ReplyT = TypeVar("ReplyT", bound=Reply)
Handler = Callable[[CommandContext, CommandT], Coroutine[Any, Any, ReplyT]]


class Registration(NamedTuple):
    """A command type and its handler."""

    command_type: type[Command]
    handler: Handler[Any, Reply]


# By wire name. It is complete once `dispatcher` has been imported.
HANDLERS: dict[str, Registration] = {}


def register_handler(
    command_type: type[CommandT],
) -> Callable[[Handler[CommandT, ReplyT]], Handler[CommandT, ReplyT]]:
    """Return a decorator that registers a function as the handler of `command_type`."""

    def register(handler: Handler[CommandT, ReplyT]) -> Handler[CommandT, ReplyT]:
        wire_name = command_type.wire_name
        assert wire_name not in HANDLERS, f"command {wire_name!r} already has a handler"
        HANDLERS[wire_name] = Registration(command_type=command_type, handler=handler)
        return handler

    return register
