"""Reads a team's hand-written configuration files."""

from collections.abc import Callable
from pathlib import Path
from stat import S_ISREG

from teamlog.domain import limits
from teamlog.domain.errors import TeamlogError


def read_text(path: Path, create_error: Callable[[str, int | None], TeamlogError]) -> str:
    """Return the UTF-8 text of the regular file at `path`.

    On failure, raise `create_error(problem, line_number)`. `line_number` is None if it is unknown.
    """
    try:
        file_status = path.stat()
        if not S_ISREG(file_status.st_mode):  # reading a pipe or a device may never finish
            raise create_error("it is not a regular file", None)
        if file_status.st_size > limits.MAX_PROMPT_BYTES:
            raise create_error("the file is over the limit of 1 MiB", None)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise create_error(f"it cannot be read ({error.strerror})", None) from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise create_error("it is not UTF-8 text; save it as UTF-8", line_number) from None
