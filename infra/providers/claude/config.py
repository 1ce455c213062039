"""Reads the user's Claude Code configuration."""

import json
import sys
from pathlib import Path

from teamlog.infra.tmux.keys import CTRL_C, ENTER, ESCAPE, Keymap, encode_binding

MANAGED_MCP_PATH = (
    "/Library/Application Support/ClaudeCode/managed-mcp.json"
    if sys.platform == "darwin"
    else "/etc/claude-code/managed-mcp.json"
)

_SUBMIT_ACTIONS = ("chat:submit", "chat:queueSubmit")
_DEFAULT_BINDINGS = {
    "enter": "chat:submit",
    "ctrl+x enter": "chat:queueSubmit",
    "escape": "chat:cancel",
}


def get_config_directory(environment: dict[str, str]) -> str:
    return environment.get("CLAUDE_CONFIG_DIR") or f"{environment.get('HOME')}/.claude"


def load_variables(environment: dict[str, str]) -> dict[str, str]:
    """Return the `env` of the user's settings.json. A missing or invalid file has none."""
    path = Path(get_config_directory(environment), "settings.json")
    try:
        return dict(json.loads(path.read_bytes())["env"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def load_keymap(environment: dict[str, str]) -> Keymap:
    """Apply keybindings.json to the default bindings. No launch option overrides that file."""
    path = Path(get_config_directory(environment), "keybindings.json")
    actions = {encode_binding(binding): action for binding, action in _DEFAULT_BINDINGS.items()}
    for block in json.loads(path.read_bytes())["bindings"]:
        if block["context"] == "Chat":
            for binding, action in block["bindings"].items():
                actions[encode_binding(binding)] = action
    submit_keys = (key for key, action in actions.items() if key and action in _SUBMIT_ACTIONS)
    return Keymap(
        submit=next(submit_keys, ENTER),  # Enter also submits while it is bound to null
        # Ctrl-C cannot be rebound.
        interrupt=ESCAPE if actions[ESCAPE] == "chat:cancel" else CTRL_C,
    )
