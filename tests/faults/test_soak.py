"""A short soak test. `python -m tests.soak` runs the full one."""

from tests.scripts import build_rules, send_and_wait
from tests.soak import checker
from tests.soak.report import build_rows, format_table
from tests.soak.soak import SoakRunner


def test_messages_survive_kills_of_senders_agents_the_coordinator_and_tmux(env):
    result = SoakRunner(env, seed=1).run(message_count=150, kill_count=9)
    assert result.sent_count >= 150
    assert result.kill_counts == {"coordinator": 3, "sender": 3, "agent": 3, "tmux server": 1}
    report = format_table(build_rows(result))
    assert not any(result.violations.values()), report
    assert not result.uncertain_count, report


def test_the_checker_reads_the_tool_results_in_a_fake_agents_transcript(env):
    env.start_team({"w": build_rules(valid={"send_to": "operator"}, refused={"send_to": "nobody"})})
    send_and_wait(env, "w", "valid")
    send_and_wait(env, "w", "refused")
    messages = checker.list_forwarded_messages("w", "operator", env.read_transcript("w"))
    assert [message.is_acknowledged for message in messages] == [True, False]
