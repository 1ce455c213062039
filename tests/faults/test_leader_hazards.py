"""A leader's CLI runs in a shell, and no message body may reach that shell."""

import time
from contextlib import suppress

import psutil
import pytest

from tests.environment import wait_until
from tests.user_tmux import UserTmux

SHELL_COMMAND_BODY = "touch pwned\n" * 2000
HANG_SCRIPT = {"rules": [{"match": "hang", "then": "hang"}]}


@pytest.fixture
def user_tmux(env):
    env.start_team({"w": {}})
    yield UserTmux(env)
    assert not (env.directory / "pwned").exists()


@pytest.fixture(params=["launched", "unmanaged"])
def start_leader(request, env, user_tmux):
    """Return a function that starts a leader, with or without teamlog's launcher."""

    def start_leader_pane(**script):
        if request.param == "launched":
            pane = user_tmux.launch_leader(**script)
        else:
            pane = user_tmux.start_unmanaged_cli(behind_shell=True, script=script)
            pane.run_cli("claim-leader")
        wait_until(lambda: env.get_agent("leader"))
        env.wait_for_status("leader", "idle")
        return pane

    return start_leader_pane


def assert_shell_received_no_body(pane):
    pane.type_line("echo $((6 * 7))done")
    pane.wait_for_text("42done")
    assert "pwned" not in pane.read_text()


def test_a_message_for_an_exited_leader_is_delivered_to_the_next_leader_in_its_pane(
    env, start_leader
):
    leader = start_leader()
    leader.cmd("send-keys", "C-d")
    wait_until(lambda: leader.expand_format("pane_current_command") == "bash")
    message_id = env.send_message("leader", SHELL_COMMAND_BODY)
    env.wait_for_reason(message_id, "leader_not_attached")
    assert_shell_received_no_body(leader)
    leader.launch_leader()
    assert wait_until(leader.list_received_ids) == [message_id]
    assert env.get_status()["owner_epoch"] == 1


def test_delivery_is_deferred_while_the_leader_is_suspended(env, start_leader):
    leader = start_leader()
    leader.cmd("send-keys", "C-z")
    leader.wait_for_text("Stopped")
    message_id = env.send_message("leader", SHELL_COMMAND_BODY)
    env.wait_for_reason(message_id, "not_in_foreground")
    assert_shell_received_no_body(leader)
    leader.type_line("fg")
    (prompt,) = wait_until(leader.list_prompts)
    assert message_id in prompt


def test_a_paste_that_the_leader_never_read_reaches_no_shell_and_is_redelivered(
    env, user_tmux, start_leader
):
    leader = start_leader(**HANG_SCRIPT)
    leader.type_line("hang")
    leader.wait_for_text("Done: hang")
    message_id = env.send_message("leader", SHELL_COMMAND_BODY)
    wait_until(lambda: env.list_events("message.pasted", message_id=message_id))
    leader.kill_cli()
    wait_until(lambda: leader.expand_format("pane_current_command") == "bash")
    env.wait_for_reason(message_id, "leader_not_attached")
    leader.cmd("send-keys", "C-u")
    assert_shell_received_no_body(leader)
    new_leader = user_tmux.start_unmanaged_cli()
    new_leader.run_cli("claim-leader")
    assert wait_until(new_leader.list_received_ids) == [message_id]


def test_no_message_body_reaches_the_shell_if_the_launcher_and_its_cli_are_killed(env, user_tmux):
    leader = user_tmux.launch_leader(**HANG_SCRIPT)
    env.wait_for_status("leader", "idle")
    leader.type_line("hang")
    leader.wait_for_text("Done: hang")
    message_id = env.send_message("leader", SHELL_COMMAND_BODY)
    wait_until(lambda: env.list_events("message.pasted", message_id=message_id))
    cli_process = leader.find_cli_process()
    cli_process.suspend()
    cli_process.parent().kill()
    with suppress(psutil.NoSuchProcess):
        cli_process.kill()
    wait_until(lambda: leader.expand_format("pane_current_command") == "bash")
    leader.cmd("send-keys", "C-u")
    assert_shell_received_no_body(leader)


def test_a_launched_leader_without_a_parent_shell_receives_the_whole_message(env, user_tmux):
    user_tmux.open_pane("teamlog", "fake")
    wait_until(lambda: env.get_agent("leader"))
    env.deliver_message("leader", "the body")
    assert "the body" in wait_until(lambda: env.list_prompts("leader"))[0]


def test_a_fetched_message_includes_its_notices(env, user_tmux):
    user_tmux.launch_leader()
    env.wait_for_status("leader", "idle")
    env.expect_success("add-agent", "tester")
    message_id = env.deliver_message("leader", "the body")
    assert "tester" in env.send_command("read_message", message_id=message_id)["remarks"][0]
    assert "has joined" in env.run_cli("inbox", "leader", f"--message={message_id}").stdout


def test_no_key_reaches_a_synchronized_pane(env, start_leader):
    leader = start_leader()
    leader.cmd("split-window", "-d", f"cat > {env.root}/sibling_input")
    leader.cmd("setw", "synchronize-panes", "on")
    message_id = env.send_message("leader", "hello")
    env.wait_for_reason(message_id, "synchronized")
    leader.cmd("setw", "synchronize-panes", "off")
    assert len(wait_until(leader.list_prompts)) == 1
    assert (env.root / "sibling_input").read_text() == ""


def test_a_leaders_draft_and_dialog_are_preserved(env, user_tmux):
    leader = user_tmux.open_shell()
    leader.type_line("""teamlog fake '{"startup_dialog": "trust_yes"}'""")
    leader.wait_for_text("Trust this folder?")
    message_id = env.send_message("leader", "hello")
    env.wait_for_reason(message_id, "dialog")
    time.sleep(0.5)
    assert "Trust this folder?" in leader.read_text()
    assert not env.list_events("agent.trust_key_chosen")
    leader.cmd("send-keys", "Enter")
    env.wait_until_idle()
    leader.cmd("send-keys", "-l", "half a thought")
    leader.wait_for_text("half a thought")
    second_id = env.send_message("leader", "more")
    env.wait_for_reason(second_id, "draft")
    leader.cmd("send-keys", "Enter")
    wait_until(lambda: env.list_received_ids("leader") == [message_id, "half a thought", second_id])


def test_a_leader_with_a_parent_shell_receives_a_one_line_pointer_to_the_body(env, user_tmux):
    leader = user_tmux.start_unmanaged_cli(behind_shell=True)
    leader.run_cli("claim-leader")
    message_id = env.deliver_message("leader", SHELL_COMMAND_BODY)
    (pointer_line,) = leader.list_prompts()
    assert pointer_line.startswith(": ")
    assert "\n" not in pointer_line
    assert "pwned" not in pointer_line
    command = pointer_line.partition("teamlog ")[2].partition(" [")[0].split()
    (fetched,) = leader.run_cli(*command)["messages"]
    assert (fetched["message_id"], fetched["content"], fetched["evidence"]) == (
        message_id,
        SHELL_COMMAND_BODY,
        "transcript",
    )
