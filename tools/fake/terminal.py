"""The fake agent's terminal: reads keys and pastes, and draws a screen like Claude Code's."""

import codecs
import os
import re
import termios
import tty
from collections.abc import Iterator

PASTE_KEY = "paste"

_STDIN = 0
_STDOUT = 1
_READ_SIZE_BYTES = 1 << 16
_KEY_NAMES = {
    "\r": "Enter",
    "\x1b": "Esc",
    "\x1b[A": "Up",
    "\x1b[B": "Down",
    "\x1b[I": "FocusIn",
    "\x1b[O": "FocusOut",
    "\x7f": "Backspace",
    "\x15": "Clear",
    "\x03": "Clear",
    "\x04": "Exit",
    "\x1a": "Suspend",
}
# Matches a bracketed paste (group 1 is its text), a control sequence, Esc, or one character.
_INPUT_TOKEN = re.compile(
    r"\x1b\[200~(.*?)\x1b\[201~|\x1b\[(?!200~)[0-9;]*[@-~]|\x1b(?!\[)|[^\x1b]", re.DOTALL
)


class Terminal:
    """Controls the terminal on stdin and stdout. The constructor switches it to raw mode."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unparsed_input = ""
        self._original_attributes = termios.tcgetattr(_STDIN)
        self.enter_raw_mode()

    def enter_raw_mode(self) -> None:
        tty.setraw(_STDIN)
        self._write_text("\x1b[?2004h\x1b[?1004h")  # enable bracketed paste and focus reporting

    def leave_raw_mode(self) -> None:
        self._write_text("\x1b[?2004l\x1b[?1004l\r\n\n\n")
        termios.tcsetattr(_STDIN, termios.TCSANOW, self._original_attributes)

    def discard_input(self) -> None:
        termios.tcflush(_STDIN, termios.TCIFLUSH)

    def read_keys(self) -> Iterator[tuple[str, str]]:
        """Read stdin once, and yield each key's name and text. Raise `SystemExit` at end of file.

        The name is `PASTE_KEY` for a paste, and empty for a printable character.
        """
        chunk = os.read(_STDIN, _READ_SIZE_BYTES)
        if not chunk:
            raise SystemExit
        self._unparsed_input += self._decoder.decode(chunk)
        while match := _INPUT_TOKEN.match(self._unparsed_input):
            self._unparsed_input = self._unparsed_input[match.end() :]
            if match[1] is not None:
                yield PASTE_KEY, match[1].replace("\r", "\n")
            elif match[0] in _KEY_NAMES or match[0].isprintable():
                yield _KEY_NAMES.get(match[0], ""), match[0]

    def draw_input_field(self, scrollback: list[str], draft: str, hint: str, footer: str) -> None:
        """Draw `draft` between two borders, or a dim `hint` if `draft` is empty."""
        width = os.get_terminal_size(_STDOUT).columns
        draft_rows = _wrap_text(draft, width - 3)
        first_row = draft_rows[0] if draft else f"\x1b[2m{hint}\x1b[0m"
        border = "─" * width
        lines = [border, "❯\N{NO-BREAK SPACE}" + first_row]
        lines += ["  " + row for row in draft_rows[1:]]
        lines += [border, "  " + footer]
        self._draw_screen(scrollback, lines, rows_below_cursor=2, cursor_x=2 + len(draft_rows[-1]))

    def draw_menu(
        self, scrollback: list[str], text_lines: list[str], options: list[str], selected_index: int
    ) -> None:
        width = os.get_terminal_size(_STDOUT).columns
        lines = ["─" * width]
        for text_line in text_lines:
            lines += [" " + row for row in _wrap_text(text_line, width - 2)]
        lines.append("")
        for index, option in enumerate(options):
            marker = "❯" if index == selected_index else " "
            lines.append(f" {marker} {option}")
        lines += ["", " enter to confirm · esc to cancel"]
        rows_below_cursor = len(options) - selected_index + 1
        self._draw_screen(scrollback, lines, rows_below_cursor=rows_below_cursor, cursor_x=1)

    def _draw_screen(
        self, scrollback: list[str], active_lines: list[str], rows_below_cursor: int, cursor_x: int
    ) -> None:
        width, height = os.get_terminal_size(_STDOUT)
        scrollback_lines = [line[:width] for line in scrollback[-height:]]
        lines = [*scrollback_lines, "", *active_lines][-height:]
        move_cursor = f"\x1b[{len(lines) - rows_below_cursor};{cursor_x + 1}H"
        lines += [""] * (height - len(lines))
        self._write_text("\x1b[H" + "\r\n".join("\x1b[2K" + line for line in lines) + move_cursor)

    def _write_text(self, text: str) -> None:
        data = text.encode()
        while data:
            written_bytes = os.write(_STDOUT, data)
            data = data[written_bytes:]


def _wrap_text(text: str, width: int) -> list[str]:
    """Split `text` into rows of at most `width` characters. An empty line yields an empty row."""
    width = max(width, 1)  # a pane can be narrower than the margins
    rows = []
    for line in text.split("\n"):
        for start in range(0, len(line) or 1, width):
            rows.append(line[start : start + width])
    return rows
