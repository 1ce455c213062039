"""Renders the text that is pasted for a message.

Its fixed first and last lines keep the CLI from interpreting a leading `!` or `/`, or a trailing
`\\`, `$` or `@file`. In the body, anything that could end the paste, press a key, attach a file or
imitate teamlog's own lines is escaped, and the text then states that it is not exact.
"""

import re
import unicodedata
from itertools import groupby

from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.limits import ID_PATTERN

MAX_INLINE_CHARACTERS = 100_000

# The pattern of an `@` that a CLI reads as a file mention, and the replacement that escapes it.
MentionEscape = tuple[str, str]
WORD_START_MENTION_ESCAPE = r"(?<![!-~])@(?=\S)", r"\\@"

_TOKEN_PATTERN = re.compile(rf"\[team-agent-token:({ID_PATTERN})\]")
_NOT_PRINTABLE_ASCII_PATTERN = re.compile(r"[^\n -~]+")
_MAX_COMBINING_MARKS = 30  # in a row, as in Unicode's stream-safe text; composition is quadratic
_RESERVED_TEXT_ESCAPES = [
    (re.compile(r"(\[team-agent-token|\[teamlog):", re.IGNORECASE), r"\1\\:"),
    (re.compile(r"^([^\w\n]*Team Agent message) from", re.IGNORECASE | re.MULTILINE), r"\1 (from)"),
]


def format_token(message_id: str) -> str:
    """Return the token that identifies a pasted message in hooks, transcripts and screens."""
    return f"[team-agent-token:{message_id}]"


def extract_message_ids(prompt: str) -> list[str]:
    """Return the message id of each token in `prompt`."""
    return _TOKEN_PATTERN.findall(prompt)


def render_message(
    message: MessageAccepted,
    note: str | None = None,
    max_characters: int = MAX_INLINE_CHARACTERS,
    mention_escape: MentionEscape = WORD_START_MENTION_ESCAPE,
) -> str:
    """Return a header, the escaped body, any remarks and `note`, and the token of `message`.

    The body is truncated to `max_characters` before it is escaped.
    """
    exact_body = message.content.replace("\r\n", "\n")
    body = _escape_text(exact_body[:max_characters], mention_escape)
    change = None
    if body != exact_body:
        change = "cut short" if len(exact_body) > max_characters else "altered to be safe to paste"
    remarks = [_escape_text(remark, mention_escape) for remark in list_remarks(message, note)]
    return _join_paragraphs(message, body, change, remarks)


def render_exact_message(message: MessageAccepted, note: str | None) -> str:
    """Like `render_message`, for a transport that no terminal or input field interprets.

    Only text that imitates teamlog's own lines is escaped.
    """
    body = _escape_reserved_text(message.content)
    change = None if body == message.content else "altered where it resembled teamlog's own lines"
    remarks = [_escape_reserved_text(remark) for remark in list_remarks(message, note)]
    return _join_paragraphs(message, body, change, remarks)


def _join_paragraphs(
    message: MessageAccepted, body: str, change: str | None, remarks: list[str]
) -> str:
    """`change` describes how `body` differs from the content of `message`, if it does."""
    task_clause = f" for {message.task_id}" if message.task_id else ""
    paragraphs = [f"Team Agent message from {message.sender}{task_clause}:", body]
    if change:
        paragraphs.append(
            f"[teamlog: the text above was {change}. "
            f'read_message(message_id="{message.message_id}") returns the exact text.]'
        )
    paragraphs += [f"[teamlog: {remark}]" for remark in remarks]
    paragraphs.append(format_token(message.message_id))
    return "\n\n".join(paragraphs)


def list_remarks(message: MessageAccepted, note: str | None) -> list[str]:
    """Return what teamlog tells the recipient along with the body of `message`."""
    remarks = []
    if message.leg > 1 and message.kind != "nudge":
        remarks.append(f"this goes on with {message.route_id}, which you now owe.")
    elif message.kind == "fyi":
        remarks.append("no answer is expected.")
    if note:
        remarks.append(note)
    return remarks


def render_pointer(message_id: str, has_tools: bool) -> str:
    """Return one line that names a message, and that is a no-op as a shell command.

    It is for a CLI that was started from a shell, which would run any input that the CLI left
    unread. `has_tools` is whether the CLI has teamlog's MCP tools.
    """
    if has_tools:
        instruction = f"call the read_message tool with message_id {message_id}"
    else:
        instruction = f"run teamlog inbox leader --message={message_id}"
    return f": Team Agent mail for you. To read it, {instruction} {format_token(message_id)}"


def _escape_text(text: str, mention_escape: MentionEscape) -> str:
    text = _NOT_PRINTABLE_ASCII_PATTERN.sub(_sanitize_match, text)
    text = _escape_reserved_text(unicodedata.normalize("NFC", text))
    mention_pattern, mention_replacement = mention_escape
    return re.sub(mention_pattern, mention_replacement, text)


def _escape_reserved_text(text: str) -> str:
    for pattern, replacement in _RESERVED_TEXT_ESCAPES:
        text = pattern.sub(replacement, text)
    return text


def _sanitize_match(match: re.Match[str]) -> str:
    """Replace the control characters in `match`, and truncate each run of combining marks."""
    printable_text = "".join(map(_replace_control_character, match[0]))
    parts = []
    for is_mark, run in groupby(printable_text, _is_combining_mark):
        part = "".join(run)
        parts.append(part[:_MAX_COMBINING_MARKS] if is_mark else part)
    return "".join(parts)


def _is_combining_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M"


def _replace_control_character(character: str) -> str:
    if character == "\t":
        return "    "
    if character < " ":
        return chr(0x2400 + ord(character))  # its symbol in the Control Pictures block, such as ␛
    category = unicodedata.category(character)
    if category in ("Zl", "Zp"):  # line and paragraph separators
        return "\n"
    if category in ("Cc", "Cf"):  # other control characters, and format characters
        return ""
    return character
