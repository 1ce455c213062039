"""Reads YAML scalars as they are written, without the implicit conversions of YAML 1.1."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

_INT_TAG = "tag:yaml.org,2002:int"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_ATTACHED_COMMENT = re.compile(r"[ \t]*#[^\s#]")
_CONTINUATION_COMMENT = re.compile(r"[ \t]*\n( *)#[^\s#]")


def _copy_non_numeric_resolvers() -> dict[Any, list[Any]]:
    """Return the implicit resolvers of `SafeLoader`, by first character, except for numbers."""
    copied_resolvers = {}
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items():
        copied_resolvers[first_character] = [
            (tag, pattern) for tag, pattern in resolvers if tag not in (_INT_TAG, _FLOAT_TAG)
        ]
    return copied_resolvers


class DecimalLoader(yaml.SafeLoader):
    """Numbers are decimal: `0600` is 600, `1e3` is 1000, and `1:30` is text."""

    yaml_implicit_resolvers = _copy_non_numeric_resolvers()


DecimalLoader.add_implicit_resolver(
    _INT_TAG, re.compile(r"[-+]?[0-9]+(_[0-9]+)*\Z"), list("-+0123456789")
)
DecimalLoader.add_implicit_resolver(
    _FLOAT_TAG,
    re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?\Z"),
    list("-+.0123456789"),
)
DecimalLoader.add_constructor(_INT_TAG, lambda _, node: int(node.value))


def construct_text(node: yaml.Node) -> Any:
    """Return the value of `node` with each scalar as text: `007`, `no` and `5.10` are unchanged."""
    return yaml.BaseLoader("").construct_document(node)


def walk_nodes(node: yaml.Node) -> Iterator[yaml.Node]:
    """Yield `node` and its descendants, depth first, without the keys of mappings."""
    yield node
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from walk_nodes(item)
    elif isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            yield from walk_nodes(value)


def find_duplicate_key(node: yaml.Node) -> yaml.Node | None:
    """Return the first key in `node` that would replace the value of an earlier one."""
    for descendant in walk_nodes(node):
        if not isinstance(descendant, yaml.MappingNode):
            continue
        seen_keys: set[str] = set()
        for key, _ in descendant.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen_keys:
                return key
            seen_keys.add(key.value)
    return None


def describe_dropped_text(node: yaml.ScalarNode, key_column: int) -> str | None:
    """Return how YAML drops a part of an unquoted text, or None if it drops nothing."""
    source = node.start_mark.buffer
    if node.style or not isinstance(source, str):
        return None
    start_index = node.start_mark.index
    end_index = node.end_mark.index
    next_line_comment = _CONTINUATION_COMMENT.match(source, end_index)
    has_indented_comment = next_line_comment and len(next_line_comment[1]) > key_column
    if _ATTACHED_COMMENT.match(source, end_index) or has_indented_comment:
        return "YAML drops the text from the # on, as a comment"
    tokens = source[start_index:end_index].split()
    first_word = tokens[0] if tokens else ""
    if first_word.startswith("!") and not first_word.startswith("!!"):
        return "YAML drops a first word that begins with !, as a tag"
    if first_word.startswith("&") and f"*{first_word[1:]}" not in source:
        return "YAML drops a first word that begins with &, as an anchor"
    return None
