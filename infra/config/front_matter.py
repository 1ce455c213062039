"""Reads a Markdown file with YAML front matter."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from teamlog.infra.config.text_files import read_text
from teamlog.infra.config.yaml_fields import YamlMapping, normalize_field

_FIELD_LINE = re.compile(r" ?([A-Za-z][\w-]*) *:(\s|$)")
_DELIMITER = re.compile(r"\s*([-+\N{EN DASH}\N{EM DASH}]{2,}|\N{EM DASH})\s*")  # also mistyped
_CODE_FENCE = re.compile(r"\s*(```|~~~)")
_MISPLACED_PROBLEM = "the front matter must come first in the file, between two `---` lines"


class FrontMatterDocument(YamlMapping):
    """The front matter fields and the `body` of a file. With no `path`, it has only `overrides`."""

    description = "the front matter"
    max_characters = 64 * 1024
    error_reason = "bad_team_file"

    def __init__(self, path: Path | None, overrides: Mapping[str, object] = {}) -> None:
        super().__init__(path, overrides)
        self.body = ""
        self._misplaced_field_lines: dict[str, int] = {}
        if path:
            self._load_file()

    def get(self, field: str, expected_type: Any, default: Any = None) -> Any:
        """Also raise `ValidationError` if `field` is set outside the front matter."""
        if field in self._misplaced_field_lines and not self.has_field(field):
            problem = f"{_MISPLACED_PROBLEM}; here `{field}` would be read as text"
            raise self.create_error(None, problem, self._misplaced_field_lines[field])
        return super().get(field, expected_type, default)

    def join_with_body(self, field: str) -> str:
        """Return the text of `field`, followed by the body unless the two are equal."""
        field_text: str | None = self.get_text(field)
        if not field_text:
            return self.body
        if not self.body or self.body == field_text:
            return field_text
        return f"{field_text}\n\n{self.body}"

    def _load_file(self) -> None:
        lines = self._read_file().split("\n")
        opening_index = next((index for index, line in enumerate(lines) if line.strip()), 0)
        body_index = 0
        if lines[opening_index].strip() == "---":
            closing_index = self._find_closing_index(lines, opening_index)
            padding = "\n" * (opening_index + 1)  # so that YAML's line numbers are the file's
            self.parse_source(padding + "\n".join(lines[opening_index + 1 : closing_index]))
            body_index = closing_index + 1
        self._misplaced_field_lines = _find_misplaced_fields(lines, body_index)
        self.body = "\n".join(lines[body_index:]).strip()

    def _find_closing_index(self, lines: list[str], opening_index: int) -> int:
        for index in range(opening_index + 1, len(lines)):
            if lines[index].rstrip() == "---":
                return index
        problem = "the front matter has no closing `---` line"
        raise self.create_error(None, problem, opening_index + 1)

    def _read_file(self) -> str:
        text = read_text(self.path, partial(self.create_error, None))
        if "\0" in text:
            line_number = text.count("\n", 0, text.index("\0")) + 1
            raise self.create_error(None, "it holds a NUL byte; save it as UTF-8 text", line_number)
        return text


def _find_misplaced_fields(lines: list[str], body_index: int) -> dict[str, int]:
    """Map the name in each `name: value` line of the body that looks like a setting to its line.

    In a file with no front matter, that is a name in lower case, or one in a block of such lines
    that a delimiter ends. After front matter, it is a name in lower case at the start of the body.
    """
    has_front_matter = body_index > 0
    misplaced_fields: dict[str, int] = {}
    block_fields: dict[str, int] = {}
    is_at_start = True
    is_in_code = False
    for line_number, line in enumerate(lines[body_index:], start=body_index + 1):
        field_match = _FIELD_LINE.match(line)
        if _CODE_FENCE.match(line):
            # Front matter that was copied from a web page can still have its code fence.
            may_enclose_front_matter = is_at_start and not has_front_matter
            is_in_code = not is_in_code and not may_enclose_front_matter
            is_at_start = False
        elif is_in_code or not line.strip():
            continue
        elif field_match:
            name = field_match[1]
            block_fields.setdefault(normalize_field(name), line_number)
            if name[0].islower() and (is_at_start or not has_front_matter):
                misplaced_fields.setdefault(normalize_field(name), line_number)
        elif _DELIMITER.fullmatch(line):
            if not has_front_matter:
                misplaced_fields = block_fields | misplaced_fields
            block_fields = {}
        elif not line.startswith((" ", "\t", "- ")):
            is_at_start = False
            block_fields = {}
    return misplaced_fields
