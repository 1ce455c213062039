"""The errors that the SQLite and PostgreSQL backends have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teamlog.domain.errors import StorageError

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply

_NOT_STORED = "Nothing was stored."
_MAYBE_STORED = "This command may or may not have been stored."
_CHECK_BEFORE_RETRY = "Before you repeat it, look in: teamlog events"


class VersionConflictError(Exception):
    """Another writer stored an event at this position. Catch up, then decide again."""


class CorruptDatabaseError(Exception):
    """The database reports that its own files are damaged."""


def create_storage_error(
    log_name: str, cause: object, action: str, maybe_stored: bool = False
) -> StorageError:
    """Return a `storage_failed` error. `maybe_stored` means that a write's outcome is unknown."""
    outcome = _NOT_STORED
    if maybe_stored:
        outcome = _MAYBE_STORED
        action = f"{action} {_CHECK_BEFORE_RETRY}"
    return StorageError(
        reason="storage_failed",
        message=f"The log {log_name} cannot be used: {cause}. {outcome}",
        action=action,
        maybe_stored=maybe_stored,
    )


def mark_maybe_stored(reply: Reply) -> Reply:
    """Change an error reply that says nothing was stored into one that says it may have been.

    A backend reports on one call only. Use this if an earlier call of the same command may have
    stored events. Any other reply is returned unchanged.
    """
    if reply.get("maybe_stored") is not False:
        return reply
    return {
        **reply,
        "error": reply["error"].replace(_NOT_STORED, _MAYBE_STORED),
        "action": f"{reply['action']} {_CHECK_BEFORE_RETRY}",
        "maybe_stored": True,
    }
