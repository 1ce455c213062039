"""Reads a hand-written YAML mapping, with errors that name the file, line and field."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from teamlog.domain import limits, names, schema
from teamlog.domain.errors import ValidationError, create_argument_error
from teamlog.infra.config import yaml_scalars

_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
# What copying from a chat or a web page leaves in a line, and YAML's own errors do not name.
_PASTE_ARTIFACTS = {
    r"```": "this is a Markdown code fence; remove it",
    r" *\t": "it is indented with a tab; use spaces",
    r"[ -]*(\w+:)?\xa0": "it has a no-break space where YAML needs a plain one",
}
_TEXT_TYPES = (str, str | None, list[str], str | list[str], dict[str, str])


def normalize_field(name: str) -> str:
    """Return `name` in snake case: `allowedTools` and `Allowed-Tools` are `allowed_tools`."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|[- ]", "_", name.strip()).lower()


class _Entry(NamedTuple):
    """One `key: value` pair of a mapping."""

    key: yaml.Node
    value: yaml.Node


class YamlMapping:
    """The fields of a YAML mapping. It tracks which are read, so that the rest can be reported.

    A subclass sets the three class attributes.
    """

    description: str  # how error messages refer to the source
    max_characters: int
    error_reason: str

    def __init__(self, path: Path | None, overrides: Mapping[str, object] = {}) -> None:
        """`overrides` has fields from a command's arguments, which take precedence over `path`."""
        self.path = path or Path()
        self._has_file = path is not None
        self._start_line_number = 1
        self._overrides = {field: value for field, value in overrides.items() if value is not None}
        self._entries: dict[str, _Entry] = {}
        self._requested_fields: set[str] = set()

    @property
    def _size_limit_text(self) -> str:
        return f"{self.max_characters // 1024:,} KiB"

    def parse_source(self, source: str) -> None:
        """Load the fields of `source`. Raise `ValidationError` if it is not a valid mapping."""
        if len(source) > self.max_characters:
            problem = f"{self.description} is over the limit of {self._size_limit_text}"
            raise self.create_error(None, problem)
        try:
            root = yaml.compose(source, Loader=yaml_scalars.DecimalLoader)
        except yaml.MarkedYAMLError as error:
            lines = source.split("\n")
            line_index = _find_error_line_index(source, error)
            # A line that parses as plain text fails only when the next line begins.
            for index in (line_index, max(line_index - 1, 0)):
                self._reject_paste_artifacts(lines[index], index + 1)
            field = lines[line_index].partition(":")[0].strip() or None
            problem = f"this is not valid YAML: {error.problem}"
            raise self.create_error(field, problem, line_index + 1) from None
        except yaml.reader.ReaderError as error:
            problem = f"it has the control character U+{error.character:04X}; remove it"
            line_number = source.count("\n", 0, error.position) + 1
            raise self.create_error(None, problem, line_number) from None
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
            problem = f"{self.description} is not valid YAML: {error}"
            raise self.create_error(None, problem) from None
        if root:
            self._check_expansion(root)
            self._load_entries(root)

    def _reject_paste_artifacts(self, text: str, line_number: int) -> None:
        for pattern, problem in _PASTE_ARTIFACTS.items():
            if re.match(pattern, text):
                raise self.create_error(None, problem, line_number) from None

    def _load_entries(self, root: yaml.Node) -> None:
        if isinstance(root, yaml.ScalarNode):
            self._reject_paste_artifacts(root.value, _get_line_number(root))
        if not isinstance(root, yaml.MappingNode):
            problem = "expected lines of `field: value`"
            raise self.create_error(None, problem, _get_line_number(root))
        for key, value in root.value:
            field = "?"
            if isinstance(key, yaml.ScalarNode):
                self._reject_paste_artifacts(key.value, _get_line_number(key))
                field = normalize_field(key.value)
            if field in self._entries:
                raise self.create_error(field, "it is given twice", _get_line_number(key))
            self._entries[field] = _Entry(key=key, value=value)

    def _check_expansion(self, root: yaml.Node) -> None:
        """Check the size, depth and characters of `root` after aliases and escapes are expanded."""
        stack = [(root, 0)]
        character_count = 0
        while stack:
            node, depth = stack.pop()
            character_count += len(node.value)
            if character_count > self.max_characters:
                problem = f"with its aliases, it is over the limit of {self._size_limit_text}"
                raise self.create_error(None, problem)
            if depth > limits.MAX_JSON_DEPTH:
                problem = f"it is nested deeper than the limit of {limits.MAX_JSON_DEPTH}"
                raise self.create_error(None, problem, _get_line_number(node))
            if isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    stack += [(key, depth + 1), (value, depth + 1)]
            elif isinstance(node, yaml.SequenceNode):
                stack += [(item, depth + 1) for item in node.value]
            elif _NUL_OR_SURROGATE.search(node.value):
                problem = "it has an escape for NUL or for a surrogate code point"
                raise self.create_error(None, problem, _get_line_number(node))

    def get(self, field: str, expected_type: Any, default: Any = None) -> Any:
        """Return the value of `field`, or `default` if it is missing, null or an empty string.

        Raise `ValidationError` if the file's value is not a JSON value of `expected_type`.
        """
        self._requested_fields.add(field)
        if field in self._overrides:
            return self._overrides[field]
        if field not in self._entries:
            return default
        node = self._entries[field].value
        if _is_null(node):
            return default
        if duplicate_key := yaml_scalars.find_duplicate_key(node):
            problem = f"{duplicate_key.value[:64]!r} is given twice"
            raise self.create_error(field, problem, _get_line_number(duplicate_key))
        try:
            value = _construct_value(node, expected_type)
        except Exception as error:  # PyYAML propagates whatever a tag's constructor raises
            raise self.create_error(field, f"it cannot be read: {error}") from None
        if not schema.matches_type(value, expected_type):
            raise self.create_error(field, f"it must be {schema.describe_type(expected_type)}")
        if not _is_json_value(value):
            problem = "it has a date, an out-of-range number or another non-JSON value"
            raise self.create_error(field, f"{problem}; put that in quotes")
        return default if value == "" else value

    def get_text(self, field: str, default: Any = None, expected_type: Any = str) -> Any:
        """Like `get`, for free text: raise `ValidationError` if YAML would drop a part of it."""
        if field in self._entries and field not in self._overrides:
            entry = self._entries[field]
            for node in yaml_scalars.walk_nodes(entry.value):
                if not isinstance(node, yaml.ScalarNode):
                    continue
                if problem := yaml_scalars.describe_dropped_text(node, entry.key.start_mark.column):
                    problem += f'; put the whole text in quotes, as in {field}: "Fix #12"'
                    raise self.create_error(field, problem, node.end_mark.line + 1)
        return self.get(field, expected_type, default)

    def get_names(self, field: str) -> list[str]:
        """Return the scalar, or the list of scalars, in `field`, without type conversion."""
        items = self._get_items(field)
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise self.create_error(field, "it must be a name, or a list of names")
        return [item.value.strip() for item in items]

    def get_mappings(self, field: str) -> list[Self]:
        """Return the list of mappings in `field`."""
        mappings = []
        for item in self._get_items(field):
            mapping = type(self)(self.path)
            mapping._start_line_number = _get_line_number(item)
            mapping._load_entries(item)
            mappings.append(mapping)
        return mappings

    def _get_items(self, field: str) -> list[yaml.Node]:
        """Return the non-null items of `field`. A value that is not a list is a single item."""
        self._requested_fields.add(field)
        if field not in self._entries:
            return []
        node = self._entries[field].value
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [item for item in items if not _is_null(item)]

    def has_field(self, field: str) -> bool:
        return field in self._entries

    def list_unread_fields(self) -> list[str]:
        return [field for field in self._entries if field not in self._requested_fields]

    def reject_unread_fields(self) -> None:
        """Raise `ValidationError` for the first field that has not been read."""
        if unread_fields := self.list_unread_fields():
            field = unread_fields[0]
            suggestion_text = names.format_suggestion(field, self._requested_fields)
            raise self.create_error(field, f"there is no such field.{suggestion_text}")

    def describe_unread_fields(self) -> list[str]:
        """Return a warning for each field that has not been read."""
        warnings = []
        for field in self.list_unread_fields():
            location = f"{self.path}:{_get_line_number(self._entries[field].key)}"
            suggestion_text = names.format_suggestion(field, self._requested_fields)
            warnings.append(f"{location}: `{field}` has no effect here.{suggestion_text}")
        return warnings

    def create_error(
        self, field: str | None, problem: str, line_number: int | None = None
    ) -> ValidationError:
        """Return an error that reports `problem` in `field`, or in the whole mapping if it is None.

        `line_number` defaults to the line of the field, or else to the first line of the mapping.
        """
        if field in self._overrides or not self._has_file:
            return create_argument_error(f"{field}: {problem.rstrip('.')}")
        key = self._entries[field].key if field in self._entries else None
        if not line_number:
            line_number = _get_line_number(key) if key else self._start_line_number

        location = f"{self.path}:{line_number}"
        if field:
            field_spelling = key.value.strip() if isinstance(key, yaml.ScalarNode) else field
            location += f": {field_spelling}"
        sentence = problem if problem.endswith("?") else f"{problem.rstrip('.')}."
        return ValidationError(
            reason=self.error_reason,
            message=f"{location}: {sentence}",
            action="Correct the file, and run the command again.",
            file=str(self.path),
            line=line_number,
            field=field,
        )


def _get_line_number(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _find_error_line_index(source: str, error: yaml.MarkedYAMLError) -> int:
    """Count newlines, because YAML's own line numbers count more line breaks than an editor."""
    mark = error.problem_mark
    if error.context_mark and "scanning" in (error.context or ""):
        mark = error.context_mark
    return source.count("\n", 0, mark.index) if mark else 0


def _construct_value(node: yaml.Node, expected_type: Any) -> Any:
    if expected_type is str and isinstance(node, yaml.ScalarNode):
        return node.value.strip()
    if expected_type in _TEXT_TYPES:
        return yaml_scalars.construct_text(node)
    return yaml_scalars.DecimalLoader("").construct_document(node)


def _is_json_value(value: object) -> bool:
    match value:
        case dict():
            return all(isinstance(key, str) and _is_json_value(item) for key, item in value.items())
        case list():
            return all(_is_json_value(item) for item in value)
        case int() | float():
            return abs(value) < 2**63
    return value is None or isinstance(value, str)
