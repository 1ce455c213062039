"""`interrupt` stops a turn, whoever assigned it, and its task continues."""

from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules, build_task_call

WORKER_SCRIPT = build_rules(
    **{"Stop working": {"reply": "NEED: Half is done."}},
    instead={"reply": "Used a trie."},
    build={"turn_ms": FOREVER_MS},
)


def test_another_agents_task_continues_with_the_correction_and_its_requester_is_told(env):
    boss_script = build_rules(plan={"calls": [build_task_call("w", "build it")]})
    env.start_team({"boss": boss_script, "w": WORKER_SCRIPT})
    assert env.expect_failure("interrupt", "w")["reason"] == "nothing_to_interrupt"
    env.send_message("boss", "plan")
    wait_until(lambda: env.list_events("message.delivered", recipient="w"))
    env.wait_for_status("w", "busy")
    assert env.expect_success("interrupt", "W", "Use a trie instead")["route_id"] == "r1.1"
    env.expect_success("wait", "r1")
    (answer,) = env.list_events("route.answered", route_id="r1.1")
    assert (answer["status"], answer["body"]) == ("done", "Used a trie.")
    assert "The operator interrupted w on r1.1" in env.list_prompts("boss")[-1]


def test_with_no_correction_the_agent_reports_and_waits(env):
    env.start_team({"w": WORKER_SCRIPT})
    env.deliver_message("w", "build it")
    env.wait_for_status("w", "busy")
    env.expect_success("interrupt", "w")
    (result,) = env.expect_success("wait", "r1")["results"]
    assert result["status"] == "need"
