"""Parsers for the subset of tmux's command language and formats that teamlog uses."""

import re
from functools import lru_cache
from typing import NamedTuple

_WORD_PATTERN = re.compile(
    r"""\s*(?:
        "(?P<double_quoted>[^"\\]*(?:\\.[^"\\]*)*)"
        | '(?P<single_quoted>[^']*)'
        | \{[ ](?P<braced>.*)[ ]\}$
        | (?P<bare>\S+)
    )""",
    re.DOTALL | re.VERBOSE,
)
_OCTAL_ESCAPE_PATTERN = re.compile(r"\\(\d{3})")
_FORMAT_TOKEN_PATTERN = re.compile(r"#\{|#[#,}]|[,}]|[^#,}]+|#")

# The flags that take a value, by command name.
_VALUE_FLAGS = {
    "display": "td",
    "if": "t",
    "new-window": "tbnfFSe",
    "send-keys": "tN",
    "set": "t",
    "set-hook": "t",
    "show": "",
}
_DEFAULT_VALUE_FLAGS = "tbnfFS"


class Command(NamedTuple):
    name: str
    flags: dict  # by letter: the flag's value, or True if it takes none
    arguments: list


@lru_cache(4096)
def parse_command_list(line):
    """Return a `Command` for each part of `line` between semicolons."""
    word_lists = [[]]
    for match in _WORD_PATTERN.finditer(line):
        if match["bare"] == ";":
            word_lists.append([])
            continue
        word = match[match.lastgroup]
        if match.lastgroup == "double_quoted":
            word = _OCTAL_ESCAPE_PATTERN.sub(lambda escape: chr(int(escape[1], 8)), word)
        word_lists[-1].append(word)
    return [_parse_command(words) for words in word_lists if words]


def _parse_command(words):
    name, *arguments = words
    flags = {}
    while arguments and arguments[0].startswith("-"):
        word = arguments.pop(0)
        if word == "--":
            break
        flags |= dict.fromkeys(word[1:], True)
        if word[-1] in _VALUE_FLAGS.get(name, _DEFAULT_VALUE_FLAGS):
            flags[word[-1]] = arguments.pop(0)
    return Command(name=name, flags=flags, arguments=arguments)


@lru_cache(4096)
def compile_format(text):
    """Return a function that expands the format `text`, given a function to look up variables."""
    return _compile_sequence(iter(_FORMAT_TOKEN_PATTERN.findall(text)), terminator=None)


def _compile_sequence(tokens, terminator):
    """Compile the literals and expressions of `tokens`, up to and including `terminator`."""
    parts = []
    for token in tokens:
        if token == terminator:
            break
        if token == "#{":
            parts.append(_compile_expression(tokens))
        elif token in ("##", "#,", "#}"):
            parts.append(token[1:])
        else:
            parts.append(token)
    return lambda lookup: "".join([part if type(part) is str else part(lookup) for part in parts])


def _compile_expression(tokens):
    """Compile what follows `#{`: a conditional, a binary operation or a variable."""
    name = next(tokens)
    if name == "?":
        condition = _compile_sequence(tokens, ",")
        if_true = _compile_sequence(tokens, ",")
        if_false = _compile_sequence(tokens, "}")
        return lambda lookup: if_true(lookup) if is_true(condition(lookup)) else if_false(lookup)
    if not name.startswith(("==:", "&&:")):
        next(tokens)  # the closing brace
        return lambda lookup: lookup(name)
    assert name in ("==:", "&&:"), f"the left operand must be an expression: {name}"
    left = _compile_sequence(tokens, ",")
    right = _compile_sequence(tokens, "}")
    if name == "==:":
        return lambda lookup: format_boolean(left(lookup) == right(lookup))
    return lambda lookup: format_boolean(is_true(left(lookup)) and is_true(right(lookup)))


def is_true(value):
    return value not in ("", "0")


def format_boolean(value):
    return "1" if value else "0"
