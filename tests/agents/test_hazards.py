"""Message bodies and pane states that could make a paste into a real CLI fail or misfire."""

import base64
import json
import re
import time

import pytest

from teamlog.infra.providers import PROVIDERS
from teamlog.infra.tmux import panes
from tests.agents.conftest import RealCliEnvironment
from tests.environment import wait_until
from tests.hostile import HOSTILE_BODIES

PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501


def test_hostile_bodies_are_one_ordinary_turn_each(single_agent_env, provider):
    (single_agent_env.directory / "secret.txt").write_text("SECRET-CONTENTS")
    image = single_agent_env.directory / "image.png"
    image.write_bytes(base64.b64decode(PNG_BASE64))
    bodies = [
        *HOSTILE_BODIES,
        str(image),
        f"see {image}\n'{image}'\nimage.png",
        "many lines\n" * 90_000,
        "glued@secret.txt (@secret.txt)",
        "日本語" * 3000,
    ]
    sent_ids = [single_agent_env.deliver_message("w", body) for body in bodies]
    single_agent_env.wait_until_idle()
    assert single_agent_env.list_received_ids("w") == sent_ids
    request = single_agent_env.model.list_requests("w")[-1]
    assert len(request.user_texts) == len(bodies)
    assert "SECRET-CONTENTS" not in request.raw
    assert "image/png" not in request.raw
    assert not (single_agent_env.directory / "pwned").exists()
    if PROVIDERS[provider].submit_pause_s:
        # Enter is sent separately, once a capture shows the message in the input field.
        resubmitted = single_agent_env.list_events("message.resubmitted", attempt=1)
        assert [event["message_id"] for event in resubmitted] == sent_ids


@pytest.fixture
def paste_env(env, provider):
    """Like `single_agent_env`, with no structured transport."""
    env.start_team({"w": {"provider": provider, "transport": "paste"}})
    env.wait_for_status("w", "idle")
    return env


def test_a_paste_waits_while_the_pane_is_in_copy_mode(paste_env):
    paste_env.run_pane_command("w", "copy-mode")
    message_id = paste_env.send_message("w", "line one\nline two")
    paste_env.wait_for_reason(message_id, "copy_mode")
    assert paste_env.run_pane_command("w", "display", "-p", "#{pane_in_mode}") == ["1"]
    assert paste_env.list_received_ids("w") == []
    paste_env.run_pane_command("w", "send-keys", "-X", "cancel")
    paste_env.wait_until_idle()
    assert paste_env.list_received_ids("w") == [message_id]


def test_a_draft_is_preserved_and_a_paste_waits_until_it_is_cleared(paste_env):
    empty_cursor_x = paste_env.run_pane_command("w", "display", "-p", "#{cursor_x}")
    paste_env.run_pane_command("w", "send-keys", "-l", "half a thought")
    wait_until(lambda: "half a thought" in paste_env.read_screen("w"))
    # Move the cursor to the column that it has in an empty input field.
    paste_env.run_pane_command("w", "send-keys", "Home")
    wait_until(
        lambda: paste_env.run_pane_command("w", "display", "-p", "#{cursor_x}") == empty_cursor_x
    )
    message_id = paste_env.send_message("w", "hello")
    paste_env.wait_for_reason(message_id, "draft")
    assert "half a thought" in paste_env.read_screen("w")
    assert paste_env.list_received_ids("w") == []
    paste_env.run_pane_command("w", "send-keys", "End", "C-u")
    paste_env.wait_until_idle()
    assert paste_env.list_received_ids("w") == [message_id]


def test_no_key_reaches_a_permission_dialog(single_agent_env):
    first_id = single_agent_env.deliver_message("w", '<<run "touch approved">>')
    blocked = single_agent_env.wait_for_status("w", "blocked")
    assert "needs a person" in blocked["detail"]
    second_id = single_agent_env.send_message("w", "1\ny\nyes")
    single_agent_env.wait_for_reason(second_id, "dialog")
    single_agent_env.kill_coordinator()
    error = single_agent_env.expect_failure(
        "send", "w", "more", "--until", "delivered", "--timeout", "4"
    )
    assert error["reason"] == "dialog"
    assert not (single_agent_env.directory / "approved").exists()
    assert single_agent_env.list_received_ids("w") == [first_id]
    single_agent_env.run_pane_command("w", "send-keys", "Enter")
    single_agent_env.wait_until_idle()
    assert (single_agent_env.directory / "approved").exists()
    assert single_agent_env.list_received_ids("w")[:2] == [first_id, second_id]
    assert len(single_agent_env.list_received_ids("w")) == 3


def test_a_trust_dialog_is_answered_only_after_consent_and_a_quoted_one_blocks_nothing(
    env, provider
):
    started = env.start_team({"w": {"provider": provider}}, yes=False)
    assert started["agents"]["w"]["reason"] == "folder_not_trusted"
    dialog = env.read_screen("w")
    first_id = env.send_message("w", "kept")
    wait_until(lambda: env.list_events("delivery.deferred_startup_prompt", message_id=first_id))
    time.sleep(1)
    # Compare only the end of the screen, because Copilot animates its logo above the dialog.
    assert env.read_screen("w")[-500:] == dialog[-500:]
    assert not env.list_events("agent.trust_key_chosen")
    assert env.expect_success("quick-start", "--yes")["status"] == "ready"
    keys = [event["key"] for event in env.list_events("agent.trust_key_chosen")]
    assert keys == (["Down", "Enter"] if provider == "claude" else ["Enter"])
    # Shorten the horizontal rules, which would trigger Gemini's loop detection.
    quoted = re.sub(r"(.)\1{4,}", r"\1" * 4, dialog)
    quoting_id = env.deliver_message("w", f"<<say {json.dumps(quoted)}>>")
    env.wait_until_idle()
    assert re.search("(?i)trust (the files in )?this folder", env.read_screen("w"))
    last_id = env.deliver_message("w", "after")
    env.wait_until_idle()
    assert env.list_received_ids("w") == [first_id, quoting_id, last_id]
    assert len(env.list_events("agent.trust_key_chosen")) == len(keys)


def test_an_agent_is_idle_after_esc_and_after_an_api_error(single_agent_env):
    single_agent_env.deliver_message("w", '<<run "touch denied">>')
    single_agent_env.wait_for_status("w", "blocked")
    single_agent_env.run_pane_command("w", "send-keys", "Escape")
    single_agent_env.wait_for_status("w", "idle")
    single_agent_env.deliver_message("w", "<<fail 400>>")
    single_agent_env.wait_for_status("w", "idle")
    last_id = single_agent_env.deliver_message("w", "still there?")
    single_agent_env.wait_until_idle()
    assert single_agent_env.list_received_ids("w")[-1] == last_id


def test_delivery_works_with_special_characters_in_the_path_and_without_color(
    make_env, model, provider
):
    name = 'it\'s a "dir" #{x} $y; 日本語 ' + "long " * 30 + "name"
    env = make_env(RealCliEnvironment, model=model, directory_name=name)
    env.variables |= {"NO_COLOR": "1", "LANG": "C", "TERM": "dumb"}
    assert env.start_team({"w": {"provider": provider}})["status"] == "ready"
    sent_ids = [env.deliver_message("w", "héllo 日本語") for _ in range(2)]
    env.wait_until_idle()
    assert env.list_received_ids("w") == sent_ids
    assert "héllo 日本語" in env.list_prompts("w")[0]


def test_the_resubmit_keys_submit_in_an_unfocused_pane(single_agent_env, provider):
    single_agent_env.tmux.cmd("set-buffer", "left in the box")
    single_agent_env.run_pane_command("w", "paste-buffer", "-p", "-d")
    # Send the focus-out sequence, ESC [ O.
    single_agent_env.run_pane_command("w", "send-keys", "-H", "1b", "5b", "4f")
    wait_until(lambda: "left in the box" in single_agent_env.read_screen("w"))
    time.sleep(PROVIDERS[provider].submit_pause_s)
    single_agent_env.run_pane_command("w", "send-keys", *panes.format_key("Submit").split())
    assert wait_until(lambda: single_agent_env.list_received_ids("w")) == ["left in the box"]


def test_an_agent_that_skips_permissions_starts_without_a_dialog(env, provider):
    env.start_team_as_non_root({"w": {"provider": provider, "dangerously_skip_permissions": True}})
    env.deliver_message("w", '<<run "touch unasked">>')
    env.wait_until_idle()
    assert not env.list_events("agent.blocked")
    assert provider == "codex" or (env.directory / "unasked").exists()
