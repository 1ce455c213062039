"""The user's own CLI settings apply, and none of them stops delivery or an interrupt."""

import json

import pytest

from teamlog.domain.delivery import rendering
from tests.agents.user_settings import HOOK_MARKER, INSTRUCTIONS, SERVER_MARKER, write_user_settings
from tests.environment import wait_until
from tests.tmux_client import attach_client
from tests.user_tmux import UserTmux

NARROW_COLUMNS = 30
SESSION_NAME = "a session name that is longer than the pane is wide"


def assert_user_settings_applied(env, agent, contents):
    assert INSTRUCTIONS in env.model.list_requests(agent)[-1].raw
    wait_until(lambda: (env.root / HOOK_MARKER).exists() and (env.root / SERVER_MARKER).exists())
    for path, text in contents.items():
        assert path.read_text() == text


def is_in_insert_mode(pane):
    footer = "\n".join(pane.cmd("capture-pane", "-p")).rstrip().split("\n")[-2:]
    return any("INSERT" in line for line in footer)


def open_narrow_leader(env, command, colorterm="truecolor"):
    """Start a team, and run `command` in a narrow pane whose terminal reports its colors."""
    env.start_team({"w": {}})
    user_tmux = UserTmux(env)
    user_tmux.cmd("set", "-g", "window-style", "fg=#eeeeee,bg=#101010")
    pane = user_tmux.open_shell(COLORTERM=colorterm)
    pane.cmd("resize-window", "-x", str(NARROW_COLUMNS))
    pane.type_line(command)
    wait_until(lambda: is_in_insert_mode(pane), timeout_s=60)
    return pane


def deliver_in_both_vim_modes(env, pane):
    """Return the ids of a message delivered in insert mode and of one delivered in normal mode."""
    first_id = env.deliver_message("leader", "in insert mode")
    wait_until(lambda: "Done." in pane.read_text())
    env.wait_for_status("leader", "idle")
    wait_until(lambda: is_in_insert_mode(pane))
    pane.cmd("send-keys", "Escape")
    wait_until(lambda: not is_in_insert_mode(pane))
    return [first_id, env.deliver_message("leader", "in normal mode")]


def test_a_worker_is_interrupted_and_gets_messages_after_a_tiny_client(env, provider):
    env.trust_directory()
    contents = write_user_settings(env, provider)
    env.start_team({"w": {"provider": provider}})
    env.wait_for_status("w", "idle")
    assert ("INSERT" in env.read_screen("w")) == (provider == "copilot")  # it has no override
    with attach_client(env.workspace.get_tmux_socket_path("current"), columns=2, rows=2):
        wait_until(lambda: env.run_pane_command("w", "display", "-p", "#{pane_width}") == ["2"])
        first_id = env.send_message("w", "<<slow 300>>")
        env.wait_for_reason(first_id, "unrecognised_screen")
    wait_until(lambda: env.model.list_requests("w"))
    env.expect_success("cancel", "w")
    second_id = env.deliver_message("w", "after the interrupt")
    wait_until(lambda: second_id in env.list_prompts("w")[-1])
    assert env.list_events("turn.ended")[0]["ending"] == "interrupted"
    assert_user_settings_applied(env, "w", contents)


def test_a_launched_leader_keeps_vim_mode_and_gets_messages(env, provider):
    env.trust_directory()
    contents = write_user_settings(env, provider)
    (env.directory / "prompt.md").write_text("ARGUMENT-INSTRUCTIONS")
    (env.home_directory / ".codex/mine.config.toml").write_text(
        'developer_instructions = "PROFILE"'
    )
    arguments = {
        "claude": f"--append-system-prompt-file prompt.md --name '{SESSION_NAME}'",
        "codex": f"-p mine -c developer_instructions={INSTRUCTIONS},ARGUMENT-INSTRUCTIONS",
    }
    command = f"teamlog {provider} {arguments.get(provider, '')}"
    pane = open_narrow_leader(env, command, colorterm="")  # Gemini then draws no border
    wait_until(lambda: env.get_agent("leader"))
    message_ids = deliver_in_both_vim_modes(env, pane)
    wait_until(lambda: env.list_received_ids("leader") == message_ids)
    assert ("ARGUMENT-INSTRUCTIONS" in env.model.list_requests("leader")[-1].raw) == (
        provider in arguments
    )
    assert_user_settings_applied(env, "leader", contents)


def test_a_claimed_leader_gets_messages_in_vim_mode(env, provider):
    env.trust_directory()
    write_user_settings(env, provider)
    pane = open_narrow_leader(env, "codex --no-daemon" if provider == "codex" else provider)
    env.expect_success("claim-leader", env=pane.get_variables())
    message_ids = deliver_in_both_vim_modes(env, pane)
    expected = [rendering.render_pointer(message_id, False) for message_id in message_ids]
    # Codex also sends the model a request for a title.
    wait_until(
        lambda: [text for text in env.list_prompts("unmanaged") if text in expected] == expected
    )


@pytest.mark.parametrize("provider", ["claude", "codex"])
def test_the_wait_tool_overrides_the_users_tool_timeouts(env, provider):
    timeouts_ms = {
        "CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS": "1000",
        "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": "1000",
        "MCP_TOOL_TIMEOUT": "1000",
    }
    env.variables |= timeouts_ms
    env.write_claude_settings(env=timeouts_ms, permissions={"defaultMode": "default"})
    (env.directory / ".claude").mkdir()
    (env.directory / ".claude/settings.local.json").write_text(json.dumps({"env": timeouts_ms}))
    with open(env.home_directory / ".codex/config.toml", "a") as config:
        config.write("[features.code_mode]\ndefault_exec_yield_time_ms = 1000\n")
    env.trust_directory()
    env.start_team({"w": {"provider": provider}, "part": {"turn_ms": 4000, "reply": "forty-two"}})
    task = {"assignee": "part", "title": "count"}
    steps = iter([{"tool": ["assign_task", {"task": task}]}, {"tool": ["wait", {}]}])
    env.model.script = lambda request: next(steps, {})
    env.deliver_message("w", "go")
    wait_until(lambda: len(env.model.list_requests("w")) >= 3)
    assert "forty-two" in "".join(env.model.list_requests("w")[2].tool_results)


def test_a_codex_worker_gets_the_instructions_of_a_trusted_project(env):
    (env.directory / ".codex").mkdir()
    (env.directory / ".codex/config.toml").write_text(f'developer_instructions = "{INSTRUCTIONS}"')
    env.start_team({"w": {"provider": "codex"}})
    env.deliver_message("w", "hello")
    assert INSTRUCTIONS in wait_until(lambda: env.model.list_requests("w"))[0].raw
