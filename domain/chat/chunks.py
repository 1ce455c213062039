"""Splits a text into chunks that each fit in a chat message and are readable on their own."""

import re
from collections.abc import Iterator

_CODE_FENCE = re.compile(r" {0,3}(`{3,}+|~{3,}+)")
_TABLE_DELIMITER_ROW = re.compile(r"[ :|-]*+")
_REPEATED_SIZE_DIVISOR = 4  # repeated lines take at most a quarter of a chunk


def split_text(text: str, max_bytes: int) -> Iterator[str]:
    """Yield chunks of `text` of at most `max_bytes` each.

    A code block that spans chunks is closed and reopened, and a table repeats its header.
    """
    max_repeated_bytes = max_bytes // _REPEATED_SIZE_DIVISOR
    chunk_lines: list[str] = []
    chunk_bytes = 0
    # The lines that open and close the current block. A table has no closing lines.
    opening_lines: list[str] = []
    closing_lines: list[str] = []
    previous_line = ""

    for line in text.split("\n"):
        is_in_code_block = bool(closing_lines)
        if not is_in_code_block and "|" not in line:
            opening_lines = []  # any table has ended

        # If a chunk ends before or within `line`, it gets the suffix, and the next gets the prefix.
        prefix_lines = opening_lines
        suffix_lines = closing_lines

        fence = _CODE_FENCE.match(line)
        if is_in_code_block:
            if fence and not line[fence.end() :].strip() and closing_lines[0] in line:
                opening_lines = []
                closing_lines = []
        elif fence and _count_bytes([line, fence[1]]) <= max_repeated_bytes:
            opening_lines = [line]
            closing_lines = [fence[1]]
            prefix_lines = []
        elif "|" in previous_line and "-" in line and _TABLE_DELIMITER_ROW.fullmatch(line):
            table_header = [previous_line, line]
            opening_lines = table_header if _count_bytes(table_header) <= max_repeated_bytes else []

        max_segment_bytes = max_bytes - _count_bytes(prefix_lines + suffix_lines) - 1
        for segment_index, segment in enumerate(_split_line(line, max_segment_bytes)):
            is_full = chunk_bytes + _count_bytes([segment, *closing_lines]) > max_bytes
            if chunk_lines and (segment_index > 0 or is_full):
                yield "\n".join(chunk_lines + suffix_lines)
                chunk_lines = list(prefix_lines)
                chunk_bytes = _count_bytes(prefix_lines)
            chunk_lines.append(segment)
            chunk_bytes += _count_bytes([segment])
        previous_line = line

    yield "\n".join(chunk_lines)


def _count_bytes(lines: list[str]) -> int:
    """Return the UTF-8 size of `lines`, with one newline each."""
    return sum(len(line.encode()) + 1 for line in lines)


def _split_line(line: str, max_bytes: int) -> Iterator[str]:
    """Yield segments of at most `max_bytes`. Each ends at the last space in its second half."""
    remaining = line.encode()
    while len(remaining) > max_bytes:
        segment = remaining[:max_bytes].decode(errors="ignore")
        space_index = segment.rfind(" ", len(segment) // 2)
        if space_index >= 0:
            segment = segment[: space_index + 1]
        yield segment
        remaining = remaining[len(segment.encode()) :]
    yield remaining.decode()
