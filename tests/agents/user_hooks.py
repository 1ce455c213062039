"""A user's own prompt hook and Stop hook, installed in each CLI's settings."""

import json
import sys

from teamlog.infra.providers.codex.config import format_toml
from teamlog.infra.providers.codex.provider import _build_hook_trust_entry

REJECTED_WORD = "FORBIDDEN"
REJECTION_REASON = "That word is not allowed here"

_SCRIPT = f"""
import json, os, sys, time
event, flag = sys.argv[1], sys.argv[0] + ".continue"
prompt = json.load(sys.stdin).get("prompt", "")
if event == "prompt" and {REJECTED_WORD!r} in prompt:
    print(json.dumps({{"decision": "block", "reason": {REJECTION_REASON!r}}}))
elif event == "stop" and os.path.exists(flag):
    os.unlink(flag)
    time.sleep(1.5)
    print(json.dumps({{"decision": "block", "reason": "Also run the linter"}}))
"""


def install_user_hooks(env):
    """Install the hooks and return a flag path. If it exists, the Stop hook continues one turn."""
    script = env.root / "hook.py"
    script.write_text(_SCRIPT)
    prompt_command = f"{sys.executable} -S {script} prompt"
    stop_command = f"{sys.executable} -S {script} stop"

    def create_group(command):
        return [{"hooks": [{"type": "command", "command": command}]}]

    env.write_claude_settings(
        permissions={"defaultMode": "default"},
        hooks={
            "UserPromptSubmit": create_group(prompt_command),
            "Stop": create_group(stop_command),
        },
    )
    env.write_gemini_settings(
        hooks={
            "BeforeAgent": create_group(prompt_command),
            "AfterAgent": create_group(stop_command),
        }
    )
    commands = {"UserPromptSubmit": prompt_command, "Stop": stop_command}
    hooks = {event: [{"type": "command", "bash": command}] for event, command in commands.items()}
    (env.home_directory / ".copilot/hooks").mkdir()
    (env.home_directory / ".copilot/hooks/own.json").write_text(
        json.dumps({"version": 1, "hooks": hooks})
    )
    lines = ["[hooks]"]
    for event, command in commands.items():
        handler = {"type": "command", "command": command, "async": False, "timeout": 600}
        key, trust = _build_hook_trust_entry(event, handler)
        key = key.replace("/<session-flags>", str(env.home_directory / ".codex"))
        lines.append(f"{event}={format_toml([{'hooks': [handler]}])}")
        lines.append(f"state.{format_toml(key)}={format_toml(trust)}")
    env.extend_codex_settings(tables="\n".join(lines))
    return env.root / "hook.py.continue"
