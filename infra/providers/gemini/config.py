"""Reads the user's Gemini CLI configuration."""

import json
import re
from pathlib import Path
from typing import Any

from teamlog.infra.tmux.keys import ENTER, Keymap, encode_binding

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DEFAULT_BINDINGS = {
    "input.submit": ["enter"],
    "input.newline": ["ctrl+enter", "cmd+enter", "alt+enter", "shift+enter", "ctrl+j"],
}


def read_json_with_comments(path: Path) -> Any:
    """Parse the JSON file at `path`, ignoring `//` and `/* */` comments."""
    text = path.read_text(encoding="utf-8")
    return json.loads(_STRING_OR_COMMENT.sub(lambda match: match[1] or "", text))


def load_keymap(environment: dict[str, str]) -> Keymap:
    """Apply keybindings.json to the default bindings. Esc interrupts under any bindings."""
    home = environment.get("GEMINI_CLI_HOME") or environment["HOME"]
    keys_by_command = {
        command: _encode_bindings(bindings) for command, bindings in _DEFAULT_BINDINGS.items()
    }
    for entry in read_json_with_comments(Path(home, ".gemini/keybindings.json")):
        command = entry["command"].removeprefix("-")
        bindings = entry.get("keys", [])
        if "key" in entry:
            bindings = [entry["key"], *bindings]
        entry_keys = _encode_bindings(bindings)
        current_keys = keys_by_command.get(command, [])
        if entry["command"].startswith("-"):  # the entry unbinds its keys
            keys_by_command[command] = [key for key in current_keys if key not in entry_keys]
        else:
            keys_by_command[command] = current_keys + entry_keys
    for key in keys_by_command["input.submit"]:
        # A key that is bound to both commands inserts a newline.
        if key and key not in keys_by_command["input.newline"]:
            return Keymap(submit=key)
    return Keymap(submit=ENTER)


def _encode_bindings(bindings: list[str]) -> list[str | None]:
    return [encode_binding(binding) for binding in bindings]
