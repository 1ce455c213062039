"""Record the screens that `tests/providers` and `tests/fuzz` parse. After `make test-agents`:

unshare --net .venv/bin/python -m tests.agents.record_screens [PROVIDER ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.tmux import panes
from teamlog.infra.tmux.keys import Keymap, encode_binding
from tests.agents.conftest import RealCliEnvironment
from tests.agents.model_server import ModelServer
from tests.agents.test_user_settings import NARROW_COLUMNS, SESSION_NAME, open_narrow_leader
from tests.agents.user_settings import write_user_settings
from tests.environment import wait_until
from tests.providers.test_providers import LONG_TEXT, RECORDINGS, SHORT_TEXT

SUBMIT_BINDINGS = {"claude": "ctrl+enter", "codex": "ctrl+enter", "gemini": "ctrl+q"}


def capture_screen(env, run_in_pane):
    """Return the arguments of a `Capture` of the pane that `run_in_pane` sends commands to."""
    time.sleep(1)
    fields = "#{cursor_x} #{cursor_y} #{cursor_flag} #{pane_height} #{pane_title}"
    cursor_x, cursor_y, visible, height, title = run_in_pane("display", "-p", fields)[0].split(
        " ", 4
    )
    lines = run_in_pane("capture-pane", "-p", "-e")
    lines = [line.replace(str(env.directory), "/srv/project") for line in lines]
    return [
        lines + [""] * (int(height) - len(lines)),
        int(cursor_x),
        int(cursor_y),
        visible == "1",
        title,
    ]


def record_leader(env, provider):
    """Record a CLI that the user started in a narrow pane, in vim mode and with other keys."""
    env.trust_directory()
    write_user_settings(env, provider)
    commands = {"claude": f"claude --name '{SESSION_NAME}'", "codex": "codex --no-daemon"}
    pane = open_narrow_leader(env, commands.get(provider, provider))
    time.sleep(2)
    screens = {"insert_idle": capture_screen(env, pane.cmd)}
    pane.server.cmd("set-buffer", "a draft that wraps in this pane <<slow 5>>")
    pane.cmd("paste-buffer", "-p", "-d")
    screens["draft"] = capture_screen(env, pane.cmd)
    keymap = Keymap(submit=encode_binding(SUBMIT_BINDINGS.get(provider, "enter")))
    pane.cmd("send-keys", *panes.format_key("Submit", keymap).split())
    wait_until(lambda: env.model.requests)
    screens["busy"] = capture_screen(env, pane.cmd)
    pane.cmd("resize-window", "-x", "80")
    screens["wide_busy"] = capture_screen(env, pane.cmd)
    pane.cmd("resize-window", "-x", str(NARROW_COLUMNS))
    pane.wait_for_text("Done.")
    time.sleep(1)
    pane.cmd("send-keys", "Escape")
    screens["normal_idle"] = capture_screen(env, pane.cmd)
    return screens


def record_worker(env, provider):
    """Record a worker's screen in each state. Return the screens by name."""
    screens = {}

    def record_screen(name):
        screens[name] = capture_screen(env, partial(env.run_pane_command, "w"))

    def record_paste(name, text):
        env.tmux.cmd("set-buffer", text)
        env.run_pane_command("w", "paste-buffer", "-p", "-d")
        record_screen(name)
        env.run_pane_command("w", "send-keys", "C-c")
        time.sleep(2.5)  # a second Ctrl-C any sooner would quit

    env.start_team({"w": {"provider": provider}}, yes=False)
    env.run_pane_command("w", "resize-window", "-x", "80", "-y", "24")
    record_screen("trust")
    env.expect_success("quick-start", "--yes")
    env.deliver_message("w", "hello")
    record_screen("idle")
    record_paste("short_paste", SHORT_TEXT)
    record_paste("long_paste", LONG_TEXT)
    env.run_pane_command("w", "send-keys", "x", "Home")
    record_screen("draft_at_home")
    env.run_pane_command("w", "send-keys", "End", "C-u")
    env.deliver_message("w", "<<slow 5>>")
    record_screen("busy")
    env.run_pane_command("w", "resize-window", "-x", "30")
    record_screen("narrow_busy")
    env.wait_until_idle()
    record_screen("narrow_idle")
    env.run_pane_command("w", "resize-window", "-x", "80")
    env.deliver_message("w", '<<run "touch x">>')
    env.wait_for_status("w", "blocked")
    record_screen("permission")
    return screens


def write_recording(name, provider, record_screens, variables):
    """Call `record_screens` in a new environment with `variables`, and write `name`.json."""
    with tempfile.TemporaryDirectory(prefix="tl-", ignore_cleanup_errors=True) as root:
        env = RealCliEnvironment(Path(root), ModelServer())
        env.variables |= variables
        try:
            screens = record_screens(env, provider)
        finally:
            env.close()
    rows = [
        f"{json.dumps(screen_name)}: {json.dumps(screen, ensure_ascii=False)}"
        for screen_name, screen in screens.items()
    ]
    (RECORDINGS / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (RECORDINGS / "leaders").mkdir(parents=True, exist_ok=True)
    for provider in sys.argv[1:] or CLI_PROVIDERS:
        write_recording(provider, provider, record_worker, {})
        write_recording(f"{provider}-no-color", provider, record_worker, {"NO_COLOR": "1"})
        write_recording(f"leaders/{provider}", provider, record_leader, {})


if __name__ == "__main__":
    main()
