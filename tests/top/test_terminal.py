"""`teamlog top` as a process, in a real tmux pane of 80 x 24."""

import re
import subprocess
import sys

import pytest

from tests.environment import wait_until
from tests.reboot import suspend_coordinator
from tests.scripts import build_rules
from tests.user_tmux import UserTmux

COLOR_PATTERN = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|4[0-8]|9[0-7]|10[0-7])[;m]")


@pytest.fixture
def user_tmux(env):
    env.start_team({"w": build_rules(risky={"then": "permission"})})
    return UserTmux(env)


def open_top(user_tmux, **variables):
    pane = user_tmux.open_shell(**variables)
    pane.cmd("resize-window", "-x", "80", "-y", "24")
    pane.type_line("teamlog top; echo ended $?")
    pane.wait_for_text("live ·")
    return pane


def test_it_survives_a_killed_coordinator_and_restores_the_terminal(env, user_tmux):
    pane = open_top(user_tmux)
    env.kill_coordinator()
    env.send_message("w", "risky business")
    pane.wait_for_text("Bash: $ risky business")
    pane.cmd("send-keys", "1", "a")
    pane.wait_for_text("Allow w to use Bash?")
    pane.cmd("send-keys", "y")
    assert env.expect_success("wait", "r1")["results"][0]["body"] == "Done: risky business"
    wait_until(lambda: "Allow w" not in pane.read_text())
    pane.cmd("send-keys", "q")
    pane.wait_for_text("ended 0")
    assert pane.expand_format("alternate_on") == pane.expand_format("mouse_any_flag") == "0"


def test_it_reports_a_missing_coordinator_and_connects_to_the_next(env, user_tmux):
    pane = open_top(user_tmux)
    with suspend_coordinator(env):
        pane.wait_for_text("no coordinator")
        assert not env.list_coordinator_pids()
    pane.wait_for_text("live ·")


def test_keys_sent_in_one_write_all_reach_the_message(env, user_tmux):
    open_top(user_tmux).type_line("squick, add a [test]")
    messages = wait_until(lambda: env.list_inbox("w"))
    assert [message["content"] for message in messages] == ["quick, add a [test]"]


def test_no_color_disables_colors_and_keeps_the_status_readable(env, user_tmux):
    env.send_message("w", "risky business")
    colored_pane = open_top(user_tmux)
    plain_pane = open_top(user_tmux, NO_COLOR="1")
    for pane, has_color in ((colored_pane, True), (plain_pane, False)):
        pane.wait_for_text("▲ blocked")
        assert (
            bool(COLOR_PATTERN.search("".join(pane.cmd("capture-pane", "-p", "-e")))) == has_color
        )


def test_enter_attaches_to_the_agents_pane_and_detaching_returns(env, user_tmux):
    pane = open_top(user_tmux)
    pane.cmd("send-keys", "Enter")
    pane.wait_for_text("? for shortcuts")
    pane.cmd("send-keys", "C-b", "d")
    wait_until(lambda: "? for shortcuts" not in pane.read_text())
    env.send_message("w", "risky business")
    pane.wait_for_text("Bash: $ risky business")


def test_enter_switches_to_a_leader_on_the_same_tmux_server(env, user_tmux):
    leader = user_tmux.launch_leader()
    pane = open_top(user_tmux)
    pane.cmd("select-window")
    client_pane = UserTmux(env, "outer").open_pane(
        "env", "-u", "TMUX", "tmux", "-S", user_tmux.socket, "attach"
    )

    def try_select_leader():
        if re.search("▸leader +○ idle", client_pane.read_text()):
            return True
        pane.cmd("send-keys", "Home")
        return False

    wait_until(try_select_leader)
    pane.cmd("send-keys", "Enter")
    wait_until(lambda: leader.expand_format("window_active") == "1")


def test_without_a_terminal_it_fails_and_suggests_status(env, user_tmux):
    assert env.expect_failure("top")["reason"] == "no_terminal"
    result = env.run_cli("top")
    assert result.returncode == 1 and "teamlog status" in result.stderr


def test_listing_the_commands_does_not_import_textual():
    code = (
        "import sys; from teamlog.tools.cli.main import teamlog;"
        "teamlog(['--help'], standalone_mode=False); sys.exit('textual' in sys.modules)"
    )
    assert b" top " in subprocess.check_output([sys.executable, "-c", code])
