"""Parses the screen of Codex."""

import re
from dataclasses import replace
from itertools import dropwhile

from teamlog.domain.observations import Screen
from teamlog.infra.providers import screens
from teamlog.infra.tmux.panes import Capture

_TRUST_DIALOG = re.compile(r"^Folder access\n(.+?)\nTrust this folder\?", re.MULTILINE | re.DOTALL)
_TITLE_SPINNER = re.compile("[\u2801-\u28ff] ")
_TITLE_ACTION_REQUIRED = re.compile(r"\[ . \] Action Required")
_HOOK_BLOCK = re.compile(r"^. Blocked by hook\n +└ (.+(?:\n {4}.+)*)", re.MULTILINE)
# The second alternative is the short form in a narrow pane.
_STATUS_LINE = re.compile(r"\S .*\((\d[\dhms ]*s • |.+ to stop\))")
_INPUT_HINT = "Ask Codex"
_ANIMATION_DOT = re.compile("[⠁⠂⠄⠈⠐⠠⡀⢀]")

_PERMISSION_HEADING = re.compile(r"  (Would you like to |Do you want to |Field 1/1)")
_PERMISSION_TOOL = re.compile(
    r'\A(?:Field 1/1\nAllow .*? to run tool "(.+?)"|\w+ you \w+ to (.+?)\?)', re.DOTALL
)
_TOOL_NAMES = {"run the following command": "Bash", "make the following edits": "apply_patch"}
_ALLOW_ONCE_PATTERN = r"Yes, (proceed|just this once) \(y\)|Allow +Run the tool.*"


def parse_screen(capture: Capture) -> Screen:
    capture = _remove_animation(capture)
    lines = screens.read_plain_lines(capture)
    input_field = screens.find_input_field(capture, lines, prompt="› ")
    if not input_field:  # the field has no borders when color is disabled
        input_field = screens.find_borderless_input_field(capture, lines, prompt="› ")
    if _TITLE_ACTION_REQUIRED.match(capture.title):
        return _read_permission(lines) or Screen(kind="dialog")
    if not input_field:
        return screens.read_dialog(
            lines,
            selection_marker="›",
            trust_pattern=_TRUST_DIALOG,
            accept_option="Trust and continue",
        )
    if [line.strip() for line in input_field.lines_below] == ["? for shortcuts"]:
        return Screen(kind="unknown")  # a provisional field, drawn before any startup dialog
    is_busy = _STATUS_LINE.match(input_field.line_above) or _TITLE_SPINNER.match(capture.title)
    return Screen(kind="box", busy=bool(is_busy), draft=input_field.draft)


def parse_rejection_reason(capture: Capture) -> str | None:
    """Return the text of the "Blocked by hook" notice after the latest message token, if any."""
    latest_turn = screens.strip_escape_sequences(capture.lines).rpartition("[team-agent-token:")[2]
    match = _HOOK_BLOCK.search(latest_turn)
    return " ".join(match[1].split()) if match else None


def _remove_animation(capture: Capture) -> Capture:
    """Erase the dots that Codex animates around its hint if it knows the terminal's colors."""
    cursor_lines = capture.lines[capture.cursor_y : capture.cursor_y + 1]
    if not any(_INPUT_HINT in line for line in cursor_lines):
        return capture
    return replace(capture, lines=[_ANIMATION_DOT.sub(" ", line) for line in capture.lines])


def _read_permission(lines: list[str]) -> Screen | None:
    # Start at the first possible heading, because the displayed command can contain another.
    dialog_lines = list(dropwhile(lambda line: not _PERMISSION_HEADING.match(line), lines))
    screen = screens.read_permission(dialog_lines, _PERMISSION_TOOL, _ALLOW_ONCE_PATTERN)
    if not screen or not screen.permission_dialog:
        return None
    tool = " ".join(screen.permission_dialog.tool.split())
    permission = replace(screen.permission_dialog, tool=_TOOL_NAMES.get(tool, tool))
    return replace(screen, permission_dialog=permission)
