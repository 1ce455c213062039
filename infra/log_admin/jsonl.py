"""Reads JSON Lines files. A BOM, CRLF line endings and blank lines are accepted."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson

from teamlog.domain import limits
from teamlog.domain.errors import TeamlogError, ValidationError
from teamlog.domain.log.invariants import InvariantError
from teamlog.infra.relay import is_nested_deeper_than

_MAX_LINE_CHARACTERS = limits.MAX_EVENT_BYTES + 1024  # allows for the fields that an export adds
_LONG_NUMBER = re.compile(r"[:,\[]\s*-?\d{19}")


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each non-blank line. Raises `ValidationError` on an I/O error.

    An overlong line is truncated to a length that `parse_line` still rejects.
    """
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            read_line = partial(file.readline, _MAX_LINE_CHARACTERS + 1)
            for line_number, line in enumerate(iter(read_line, ""), 1):
                if not line.isspace():
                    yield line_number, line
                while len(line) > _MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    line = read_line()  # skip the rest of an overlong line
    except OSError as error:
        raise ValidationError(
            reason="unreadable", message=f"{path}: {error.strerror}.", action="Check the path."
        ) from None


def parse_line(line: str, max_depth: int = limits.MAX_JSON_DEPTH) -> Any:
    """Return the JSON value of `line`. Raises `InvariantError` if it is invalid or over a limit."""
    if len(line) > _MAX_LINE_CHARACTERS:
        raise InvariantError("it is over the limit of 8 MiB for an event")
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        if "UTF-8" in error.msg or "\0" in line:
            raise InvariantError("it is not UTF-8 text") from None
        if "depth" in error.msg:
            raise _create_depth_error() from None
        raise InvariantError(f"it is not JSON: {error.msg}, at column {error.colno}") from None
    # Counting brackets is a fast upper bound on the depth.
    if line.count("{") + line.count("[") > max_depth and is_nested_deeper_than(max_depth, value):
        raise _create_depth_error()
    if _LONG_NUMBER.search(line):
        json.loads(line, parse_int=_check_integer_range)
    return value


def _create_depth_error() -> InvariantError:
    return InvariantError(f"it is nested deeper than the limit of {limits.MAX_JSON_DEPTH}")


def _check_integer_range(digits: str) -> None:
    """Reject an integer that does not fit in 64 bits, which orjson would silently round."""
    if len(digits) > 20 or not -(1 << 63) <= int(digits) < 1 << 64:
        raise InvariantError(f"{digits[:40]} is too large a number; write it as text")


def create_line_error(line_number: int, error: Exception, verb: str) -> ValidationError:
    """Return `error` as an error of the line `line_number`. `verb` is the command to run again."""
    reason = "bad_event"
    if isinstance(error, TeamlogError):
        reason = error.reason
        cause = error.message
    elif isinstance(error, KeyError):
        cause = f"it needs {error}, which is not there"
    else:
        cause = str(error)
    if not cause.endswith((".", "?")):
        cause += "."
    return ValidationError(
        reason=reason,
        message=f"Line {line_number}: {cause} Nothing was stored.",
        action=f"Correct that line, and {verb} again.",
        line=line_number,
    )
