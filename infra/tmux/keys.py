"""The byte sequences that operate a CLI's input field.

Keys are sent as bytes because tmux cannot send a key such as Ctrl-Enter by name unless the server
has `extended-keys` on. The CLIs decode the CSI u encoding whether or not they have requested it.
"""

import re
from dataclasses import dataclass

ENTER = "\r"
ESCAPE = "\x1b"
CTRL_C = "\x03"

_MODIFIER_BITS = {
    "shift": 1,
    **dict.fromkeys(("alt", "opt", "option", "meta"), 2),
    **dict.fromkeys(("ctrl", "control"), 4),
    **dict.fromkeys(("cmd", "command", "super", "win"), 8),
}
_NAMED_CHARACTERS = {
    **dict.fromkeys(("enter", "return"), ENTER),
    **dict.fromkeys(("escape", "esc"), ESCAPE),
    "tab": "\t",
    "space": " ",
    "backspace": "\x7f",
}
_FUNCTION_KEY_CODES = {
    f"f{number}": code
    for number, code in enumerate((11, 12, 13, 14, 15, 17, 18, 19, 20, 21, 23, 24), start=1)
}
_MODIFIER_SEPARATOR = re.compile(r"(?<=\w)[+-](?=.)")


@dataclass(frozen=True, slots=True)
class Keymap:
    """The key sequences that a CLI is configured to accept."""

    submit: str = ENTER
    interrupt: str = ESCAPE
    before_paste: str = ""  # leaves an editing mode in which the CLI discards a paste


DEFAULT_KEYMAP = Keymap()


def encode_binding(binding: str) -> str | None:
    """Encode a binding such as `ctrl+enter`, `alt-y` or `ctrl+x enter`.

    Returns None if `binding` is empty or has a key or modifier that is not supported.
    """
    sequence = ""
    for keystroke in binding.lower().split():
        encoded = _encode_keystroke(keystroke)
        if encoded is None:
            return None
        sequence += encoded
    return sequence or None


def _encode_keystroke(keystroke: str) -> str | None:
    *modifiers, key = _MODIFIER_SEPARATOR.split(keystroke)
    if any(modifier not in _MODIFIER_BITS for modifier in modifiers):
        return None
    modifier_bits = sum({_MODIFIER_BITS[modifier] for modifier in modifiers})
    parameter = f";{modifier_bits + 1}" if modifiers else ""
    if key in _FUNCTION_KEY_CODES:
        return f"\x1b[{_FUNCTION_KEY_CODES[key]}{parameter}~"
    character = _NAMED_CHARACTERS.get(key, key)
    if len(character) != 1:
        return None
    if not modifiers and character.isascii():
        return character
    return f"\x1b[{ord(character)}{parameter}u"
