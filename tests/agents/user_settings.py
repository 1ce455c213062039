"""Configures each CLI as a user might.

Each gets vim mode, other submit and interrupt keys where it has keybindings, instructions, a prompt
hook and an MCP server. The hook and the server each create a marker file when they run.
"""

import json
from hashlib import sha256

INSTRUCTIONS = "USER-INSTRUCTIONS"
HOOK_MARKER = "user-hook-ran"
SERVER_MARKER = "user-server-ran"


def write_user_settings(env, provider):
    """Write the settings of `provider` into the home directory. Return their contents by path."""
    hook_command = f"touch {env.root / HOOK_MARKER}"
    server = {"command": "touch", "args": [str(env.root / SERVER_MARKER)]}
    contents = {}
    for name, value in _BUILDERS[provider](env, hook_command, server).items():
        path = env.home_directory / name
        contents[path] = value if isinstance(value, str) else json.dumps(value)
        path.parent.mkdir(exist_ok=True)
        path.write_text(contents[path])
    return contents


def _build_claude_files(env, hook_command, server):
    state_path = env.home_directory / ".claude.json"  # Claude Code itself rewrites this file
    state = json.loads(state_path.read_text())
    state_path.write_text(json.dumps({**state, "mcpServers": {"mine": server}}))
    bindings = {
        "enter": "chat:newline",
        "ctrl+enter": "chat:submit",
        "ctrl+x enter": None,
        "escape": None,
    }
    return {
        ".claude/CLAUDE.md": INSTRUCTIONS,
        ".claude/keybindings.json": {"bindings": [{"context": "Chat", "bindings": bindings}]},
        ".claude/settings.json": {
            "editorMode": "vim",
            "permissions": {"defaultMode": "default"},
            "hooks": {
                "UserPromptSubmit": [{"hooks": [{"type": "command", "command": hook_command}]}]
            },
        },
    }


def _build_codex_files(env, hook_command, server):
    path = env.home_directory / ".codex/config.toml"
    handler = {"async": False, "command": hook_command, "timeout": 600, "type": "command"}
    identity = {"event_name": "user_prompt_submit", "hooks": [handler]}
    digest = sha256(json.dumps(identity, separators=(",", ":")).encode()).hexdigest()
    config = f"""\
developer_instructions = "{INSTRUCTIONS}"
{path.read_text()}
[tui]
screen_reader_detection_done = true  # or Codex itself writes this key
vim_mode_default = true
keymap.composer.submit = ["ctrl-enter"]
keymap.editor.insert_newline = "enter"
keymap.chat.interrupt_turn = "f12"
[mcp_servers.mine]
command = "{server["command"]}"
args = {json.dumps(server["args"])}
[hooks]
UserPromptSubmit = [{{hooks = [{{type = "command", command = "{hook_command}"}}]}}]
state."{path}:user_prompt_submit:0:0".trusted_hash = "sha256:{digest}"
"""
    return {".codex/config.toml": config}


def _build_copilot_files(env, hook_command, server):
    hooks = {"userPromptSubmitted": [{"type": "command", "bash": hook_command}]}
    return {
        ".copilot/copilot-instructions.md": INSTRUCTIONS,
        ".copilot/settings.json": {"editorMode": "vim"},
        ".copilot/hooks/mine.json": {"version": 1, "hooks": hooks},
        ".copilot/mcp-config.json": {"mcpServers": {"mine": {**server, "tools": ["*"]}}},
    }


def _build_gemini_files(env, hook_command, server):
    return {
        ".gemini/GEMINI.md": INSTRUCTIONS,
        ".gemini/keybindings.json": [
            {"command": "input.newline", "key": "enter"},
            {"command": "input.submit", "key": "ctrl+q"},
        ],
        ".gemini/settings.json": {
            "general": {"vimMode": True},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "mcpServers": {"mine": server},
            "hooks": {"BeforeAgent": [{"hooks": [{"type": "command", "command": hook_command}]}]},
        },
    }


_BUILDERS = {
    "claude": _build_claude_files,
    "codex": _build_codex_files,
    "copilot": _build_copilot_files,
    "gemini": _build_gemini_files,
}
