"""Parses the screen elements that the CLIs have in common: input fields and dialogs.

The input field is located from the cursor, so neither the scrollback nor a reply that quotes an
input field can be mistaken for it.
"""

import re
from itertools import takewhile
from textwrap import dedent
from typing import Literal, NamedTuple

from teamlog.domain.observations import PermissionDialog, Screen, TrustDialog
from teamlog.infra.tmux.panes import Capture

# Group 1 holds the parameters of an SGR (text style) sequence.
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[([0-9;:]*)m|\][^\x07\x1b\n]*(?:\x07|\x1b\\))|[\x0e\x0f]")
# A label, such as a session name, can replace all of a border except its last character.
_HORIZONTAL_BORDER = re.compile(r"────|─* \S.* ─+ *$")
_DIALOG_HINT = re.compile(r"\b(enter|esc)\b", re.IGNORECASE)
_OPTION_NUMBER = re.compile(r"^\d+\. ")
_FIRST_OPTION = re.compile(r"^ {0,2}(?:[›❯●] +)?1\. ")
_WRAP_GUTTER = re.compile("^│ ", re.MULTILINE)
_DIALOG_HINT_LINES = 3
_PROMPT_WIDTH = 2


class InputField(NamedTuple):
    """A CLI's input field and the lines around it."""

    line_above: str  # the nearest line that is not blank or indented, where a spinner would be
    draft: str | None  # None if the field is empty
    lines_below: list[str]  # without blank lines


def strip_escape_sequences(lines: list[str]) -> str:
    """Return `lines` joined by newlines, without escape sequences."""
    return _ESCAPE_SEQUENCE.sub("", "\n".join(lines))


def read_plain_lines(capture: Capture) -> list[str]:
    """Return the lines of `capture` without escape sequences."""
    return strip_escape_sequences(capture.lines).split("\n")


def read_last_frame(lines: list[str]) -> list[str]:
    """Return the non-blank text lines of the frame that ends the screen, without any borders."""
    texts = [line.strip(" │╭╮╰╯─") for line in lines[_find_last_frame_start(lines) :]]
    return [text for text in texts if text]


def _find_last_frame_start(lines: list[str]) -> int:
    """Return the first row of the trailing lines that are blank or start with a frame border."""
    frame_lines = list(takewhile(lambda line: line.lstrip()[:1] in "│╰", reversed(lines)))
    return len(lines) - len(frame_lines)


def read_framed_permission(
    lines: list[str], tool_pattern: re.Pattern[str], allow_once_pattern: str
) -> Screen | None:
    """Apply `read_permission` to the frame that ends the screen.

    Return None unless the frame's top border is visible: nothing else shows that it is complete.
    """
    lines_above = lines[: _find_last_frame_start(lines)]
    if not lines_above or not lines_above[-1].lstrip().startswith("╭"):
        return None
    return read_permission(read_last_frame(lines), tool_pattern, allow_once_pattern)


def find_input_field(
    capture: Capture,
    lines: list[str],
    prompt: str,
    border_pattern: re.Pattern[str] = _HORIZONTAL_BORDER,
) -> InputField | None:
    """Return the field at the cursor, if it starts with `prompt` and lies between two borders."""
    border_rows = [row for row, line in enumerate(lines) if border_pattern.match(line)]
    top_row = max((row for row in border_rows if row < capture.cursor_y), default=None)
    bottom_row = min((row for row in border_rows if row > capture.cursor_y), default=None)
    if top_row is None or bottom_row is None:
        return None
    if not lines[top_row + 1].ljust(_PROMPT_WIDTH).startswith(prompt):
        return None
    return _read_input_field(capture, lines, top_row=top_row, bottom_row=bottom_row)


def find_clipped_draft(capture: Capture, lines: list[str]) -> str | None:
    """Return the visible part of a draft taller than the screen, with the cursor on its end."""
    draft_lines = lines[: capture.cursor_y + 1]
    lines_below = lines[capture.cursor_y + 1 :]
    is_indented = not any(line[:_PROMPT_WIDTH].strip() for line in draft_lines)
    if is_indented and lines_below and _HORIZONTAL_BORDER.match(lines_below[0]):
        return "\n".join(line[_PROMPT_WIDTH:] for line in draft_lines).strip()
    return None


def find_borderless_input_field(
    capture: Capture, lines: list[str], prompt: str
) -> InputField | None:
    """Return the field at the cursor, if it starts with `prompt` and lies between blank lines.

    Only the visible cursor distinguishes such a field from a menu.
    """
    rows_upward = range(capture.cursor_y, 0, -1)
    first_row = next((row for row in rows_upward if lines[row][:_PROMPT_WIDTH].strip()), 0)
    if not capture.cursor_visible or first_row == 0:
        return None
    if not lines[first_row].ljust(_PROMPT_WIDTH).startswith(prompt):
        return None
    rows_downward = range(capture.cursor_y + 1, len(lines))
    bottom_row = next((row for row in rows_downward if not lines[row].strip()), len(lines))
    input_field = _read_input_field(capture, lines, top_row=first_row - 1, bottom_row=bottom_row)
    if input_field.draft or lines[first_row][_PROMPT_WIDTH:].strip():
        return input_field
    # No hint text is visible, so a draft may continue below the blank line.
    return input_field._replace(draft="\n")


def _read_input_field(
    capture: Capture, lines: list[str], top_row: int, bottom_row: int
) -> InputField:
    """Read the field between `top_row` and `bottom_row`, both exclusive."""
    text = "\n".join(line[_PROMPT_WIDTH:] for line in lines[top_row + 1 : bottom_row])
    is_cursor_at_start = capture.cursor_x == _PROMPT_WIDTH and capture.cursor_y == top_row + 1
    is_empty = is_cursor_at_start and _is_hint_only(
        styled_text="\n".join(capture.lines[top_row:bottom_row]), text=text
    )
    return InputField(
        line_above=next((line for line in reversed(lines[:top_row]) if line[:1].strip()), ""),
        draft=None if is_empty else text,
        lines_below=[line for line in lines[bottom_row + 1 :] if line.strip()],
    )


def _is_hint_only(styled_text: str, text: str) -> bool:
    """Return whether the field's `text` is blank or is the CLI's hint, and not typed input.

    A hint is dim, except that its first character may be drawn as the cursor. `styled_text` is the
    field with its top border and its escape sequences.
    """
    if not text.strip():
        return "\n" not in text
    parts = _ESCAPE_SEQUENCE.split(styled_text)
    segments = parts[::2]
    following_sgr_codes = [*parts[1::2], None]
    bright_segments = []
    is_dim = False
    for segment, sgr_codes in zip(segments, following_sgr_codes, strict=True):
        bright_segments.append(re.sub(r"[^\n]", " ", segment) if is_dim else segment)
        if sgr_codes is not None:
            is_dim = _is_dim_after(sgr_codes, is_dim)
    bright_text = "".join(bright_segments).partition("\n")[2]
    typed_text = bright_text[_PROMPT_WIDTH:].rstrip()
    return not typed_text or (len(typed_text) == 1 and len(text.strip()) > 1)


def _is_dim_after(sgr_codes: str, is_dim: bool) -> bool:
    """Return the state of the dim attribute after `sgr_codes`, given its state before."""
    # The parameters of a 256-color or RGB code must not be read as attribute codes.
    for code in re.sub(r"[345]8;(5;\d+|2;\d+;\d+;\d+)", "color", sgr_codes).split(";"):
        if code == "2":
            is_dim = True
        elif code in ("", "0", "22"):
            is_dim = False
    return is_dim


def read_permission(
    lines: list[str], tool_pattern: re.Pattern[str], allow_once_pattern: str
) -> Screen | None:
    """Parse the `lines` of a dialog as a permission request, or return None.

    The first menu option must match `allow_once_pattern`. `tool_pattern` finds the tool's name.
    """
    first_option_rows = [row for row, line in enumerate(lines) if _FIRST_OPTION.match(line)]
    if not first_option_rows:
        return None
    menu_row = first_option_rows[-1]
    first_option = _FIRST_OPTION.sub("", lines[menu_row]).rstrip()
    if not re.fullmatch(allow_once_pattern, first_option):
        return None
    text = dedent("\n".join(line.rstrip() for line in lines[:menu_row] if line.strip()))
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    tool_names = [match[match.lastindex or 0] for match in tool_pattern.finditer(text)]
    if not tool_names:
        return None
    return Screen(kind="dialog", permission_dialog=PermissionDialog(tool=tool_names[-1], text=text))


def read_dialog(
    lines: list[str], selection_marker: str, trust_pattern: re.Pattern[str], accept_option: str
) -> Screen:
    """Classify a screen that has no active input field.

    `selection_marker` precedes the selected option. `trust_pattern` matches the trust dialog and
    captures its directory, and `accept_option` is the option that trusts that directory.
    """
    text_lines = [line.strip() for line in lines if line.strip()]
    if not _DIALOG_HINT.search(" ".join(text_lines[-_DIALOG_HINT_LINES:])):
        return Screen(kind="unknown")
    trust_match = trust_pattern.search("\n".join(text_lines))
    options = [
        _OPTION_NUMBER.sub("", line.removeprefix(selection_marker).strip()) for line in text_lines
    ]
    selected_rows = [
        row for row, line in enumerate(text_lines) if line.startswith(selection_marker)
    ]
    if not trust_match or len(selected_rows) != 1 or options.count(accept_option) != 1:
        return Screen(kind="dialog")

    selected_row = selected_rows[0]
    accept_row = options.index(accept_option)
    key: Literal["Up", "Down", "Enter"]
    if accept_row == selected_row:
        key = "Enter"
    elif accept_row > selected_row:
        key = "Down"
    else:
        key = "Up"
    directory = "".join(_WRAP_GUTTER.sub("", trust_match[1]).split())
    question = TrustDialog(directory=directory, selected=options[selected_row], key=key)
    return Screen(kind="dialog", trust_dialog=question)
