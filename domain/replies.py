"""The keys that all replies share. `projections.replies` has the reply of each command."""

from __future__ import annotations

from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:
    from typing_extensions import ReadOnly


class Reply(TypedDict):
    """The base of every reply. If `ok` is false, it has `reason`, `error` and `action`.

    A subclass may make a `ReadOnly` key required, or narrow its type. To set such a key, build a
    new reply, as in `{**reply, **error_fields}`.
    """

    ok: bool
    status: ReadOnly[NotRequired[str]]
    reason: ReadOnly[NotRequired[str | None]]
    error: ReadOnly[NotRequired[str]]
    action: ReadOnly[NotRequired[str | None]]
    warning: NotRequired[str]
    maybe_stored: NotRequired[bool]  # only with the reason `storage_failed`


class ErrorFields(TypedDict):
    """The keys that mark a reply as failed. The reply keeps its command's other keys."""

    ok: bool
    reason: str
    error: str
    action: str


class ErrorReply(ErrorFields, Reply):
    """Reports a `TeamlogError`, in place of the command's own reply. `status` is `refused`."""

    status: str


class SummaryReply(Reply):
    """A reply that the CLI prints as its `summary`."""

    summary: str
