"""`teamlog PROVIDER` continues the leader's conversation, and offers to restart a dead team."""

from tests.environment import wait_until
from tests.reboot import kill_all_processes
from tests.user_tmux import UserTmux


def wait_for_leader(env, pane):
    wait_until(lambda: (leader := env.get_agent("leader")) and leader["pane_id"] == pane.id)
    env.wait_for_status("leader", "idle")
    env.deliver_message("leader", "hello")
    return env.wait_for_status("leader", "idle")["session_id"]


def test_a_leader_resumes_its_last_conversation_unless_it_is_fresh(env):
    env.start_team({"w": {}})
    user_tmux = UserTmux(env)
    session_ids = []
    for command in ("teamlog fake", "teamlog fake", "teamlog fake --fresh", "teamlog fake"):
        pane = user_tmux.open_shell()
        pane.type_line(command)
        session_ids.append(wait_for_leader(env, pane))
        pane.kill_cli()
        env.wait_for_status("leader", "dead")
    first_id, _, fresh_id, _ = session_ids
    assert first_id != fresh_id
    assert session_ids == [first_id, first_id, fresh_id, fresh_id]


def test_after_a_reboot_the_leaders_command_restarts_the_team_if_the_operator_agrees(env):
    env.start_team({"w": {}})
    kill_all_processes(env)
    user_tmux = UserTmux(env)
    for answer, expected_status in (("n", "dead"), ("", "idle")):
        pane = user_tmux.open_shell()
        pane.type_line("teamlog fake")
        pane.wait_for_text("Restart the team? [Y/n]")
        pane.type_line(answer)
        pane.wait_for_text("? for shortcuts")
        env.wait_for_status("w", expected_status)
        pane.kill_cli()
