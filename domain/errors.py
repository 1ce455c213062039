"""Errors that are reported to the caller of a command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from teamlog.domain.replies import ErrorReply, Reply


class TeamlogError(Exception):
    """A command failed. `reason` is a stable code, `message` the cause, `action` the next step."""

    def __init__(self, reason: str, message: str, action: str, **details: object) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.action = action
        self.details: Any = details  # further keys of the reply, which depend on `reason`

    @classmethod
    def from_reply(cls, reply: Reply) -> TeamlogError:
        """Return the error that another process reported as `reply`."""
        return cls(
            reason=reply["reason"] or "", message=reply["error"], action=reply["action"] or ""
        )

    def to_reply(self) -> ErrorReply:
        """Return the JSON reply that reports this error, including its `details`."""
        return {
            "ok": False,
            "status": "refused",
            "reason": self.reason,
            "error": self.message,
            "action": self.action,
            **self.details,
        }


class ValidationError(TeamlogError):
    """An argument or an input file is invalid, names nothing that exists, or exceeds a limit."""


class StateError(TeamlogError):
    """The command is valid, but the present state of the team does not permit it."""


class AuthorizationError(TeamlogError):
    """The caller may not run the command, or the operator has not consented to it."""


class StorageError(TeamlogError):
    """The log cannot be read or written."""


def create_argument_error(problem: str) -> ValidationError:
    """Return a `bad_arguments` error. `problem` is a sentence without its final period."""
    message = problem if problem.endswith("?") else f"{problem}."
    return ValidationError(
        reason="bad_arguments", message=message, action="Correct the argument and try again."
    )
