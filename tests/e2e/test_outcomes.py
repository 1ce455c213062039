"""Task outcomes, with real tmux, real processes and fake agents."""

import subprocess

from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules, build_task_call, send_and_wait
from tests.user_tmux import UserTmux


def get_route(env, route_id):
    return next(
        route for route in env.expect_success("routes")["routes"] if route["id"] == route_id
    )


def test_background_task_is_answered_by_a_later_turn_despite_a_coordinator_crash(env):
    rule = {"then": "background", "delay_ms": 2500, "reply": "Started", "later_reply": "3 fail"}
    env.start_team({"w": build_rules(test=rule), "next": {}})
    env.send_message("w", "test")
    env.expect_success("send", "next", "merge", "--after", "r1")
    wait_until(lambda: env.list_events("route.progressed"))
    env.kill_coordinator()
    assert [result["body"] for result in env.expect_success("wait", "r1")["results"]] == ["3 fail"]
    wait_until(lambda: env.list_prompts("next"))
    assert "3 fail" in env.list_prompts("next")[0]


def test_status_and_routes_name_background_work_and_a_usage_limit(env):
    limit_rule = {"then": "usage_limit", "delay_ms": FOREVER_MS}
    env.start_team(
        {"server": build_rules(go={"then": "background"}), "limited": build_rules(go=limit_rule)}
    )
    for name in ("server", "limited", "limited"):
        env.send_message(name, "go")
    agent = env.wait_for_status("limited", "rate_limited")
    assert agent["rate_limited_until"][11:19] in agent["detail"]
    wait_until(lambda: get_route(env, "r1")["waiting_for"] == "background")
    assert [get_route(env, name)["waiting_for"] for name in ("r2", "r3")] == ["rate_limited"] * 2
    output = env.run_cli("status").stdout
    assert "server awaits background work" in output
    assert "None" not in output
    assert "usage limit" in env.expect_failure("wait", "r3", "--timeout", "0.1")["error"]


def test_a_task_continues_after_a_limit_a_transient_error_and_a_stop_hook(env):
    script = build_rules(
        limit={"then": "usage_limit", "delay_ms": 500, "reply": "After the reset"},
        flaky={"then": "transient_error", "reply": "After the retry"},
        hooked={"then": "continue", "reply": "RESULT: 42", "later_reply": "Linted"},
    )
    env.start_team({"w": script | {"late_prompt_record": True}}, api_retry_sec=0.1)
    bodies = [
        send_and_wait(env, "w", text)["outcome"]["body"] for text in ("flaky", "hooked", "limit")
    ]
    assert bodies == ["After the retry", "42\nLinted", "After the reset"]


def test_a_reported_failure_exits_1_from_send_and_from_wait(env):
    def build_report_rule(status):
        return {"calls": [{"tool": "report_result", "status": status, "summary": "3 fail"}]}

    env.start_team(
        {"w": build_rules(failing=build_report_rule("failed"), half=build_report_rule("partial"))}
    )
    reply = send_and_wait(env, "w", "failing")
    assert (reply["ok"], reply["reason"], reply["outcome"]["status"]) == (False, "failed", "failed")
    env.send_message("w", "half")
    env.send_message("w", "fine")
    assert env.expect_failure("wait", "r2", "r3")["reason"] == "partial"
    assert env.expect_failure("wait", "r2")["reason"] == "partial"
    assert env.expect_success("wait", "r2", "r3", "--need", "1")["status"] == "settled"


def test_a_moved_transcript_is_followed_and_resumed(env):
    env.start_team({"w": build_rules(move={"then": "move_transcript"})})
    assert send_and_wait(env, "w", "first")["ok"]
    assert send_and_wait(env, "w", "move")["ok"]
    env.expect_success("restart")
    assert send_and_wait(env, "w", "last")["ok"]
    assert len(env.list_prompts("w")) == 3


def test_a_rejected_message_fails_and_the_next_is_delivered(env):
    env.start_team({"w": build_rules(secret={"then": "reject", "reply": "No secrets"})})
    outcome = send_and_wait(env, "w", "a secret")["outcome"]
    assert outcome["status"] == "failed"
    assert "No secrets" in outcome["body"]
    assert send_and_wait(env, "w", "hello")["outcome"]["body"] == "Done: hello"


def test_a_question_is_answered_by_a_follow_up_or_in_the_pane(env):
    env.start_team({"w": build_rules(paint={"then": "question", "reply": "Blue?"})})
    assert send_and_wait(env, "w", "paint")["outcome"]["body"] == "Blue?\n- Yes\n- No"
    assert send_and_wait(env, "w", "Green", "--re", "r1")["outcome"]["status"] == "done"
    assert send_and_wait(env, "w", "paint")["outcome"]["status"] == "need"
    env.run_pane_command("w", "send-keys", "Enter")
    answers = wait_until(lambda: env.list_events("route.answered", route_id="r2"))
    assert answers[0]["body"] == "Chosen: Yes"


def test_waiting_command_prints_a_permission_request_immediately_and_keeps_waiting(env):
    env.start_team({"w": build_rules(risky={"then": "permission"})})
    command = [env.executable, "send", "w", "risky", "--until", "answered", "--timeout", "40"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=env.directory, env=env.variables, **pipes) as process:
        line = process.stderr.readline()
        (request,) = env.expect_success("approvals")["approvals"]
        assert "w asks to use Bash" in line
        assert f"teamlog approve {request['id']}" in line
        env.expect_success("approve", request["id"])
        assert process.stdout.read() == "Done: risky\n"


def test_leader_is_notified_once_that_its_task_is_blocked(env):
    env.start_team({"w": build_rules(risky={"then": "permission"})})
    leader = UserTmux(env).launch_leader(
        **build_rules(start={"calls": [build_task_call("w", "risky")]})
    )
    leader.type_line("start")
    wait_until(lambda: len(leader.list_prompts()) == 2)
    env.kill_coordinator()
    (request,) = env.expect_success("approvals")["approvals"]
    env.expect_success("approve", request["id"])
    wait_until(lambda: len(leader.list_prompts()) == 3)
    assert f"teamlog approve {request['id']}" in leader.list_bodies()[1]
    assert "Route r1 by w: done" in leader.list_bodies()[2]


def test_leader_wait_returns_the_obstacle_instead_of_a_notice(env):
    env.start_team({"w": build_rules(risky={"then": "permission"})})
    calls = [build_task_call("w", "risky"), {"tool": "wait"}]
    leader = UserTmux(env).launch_leader(
        **build_rules(start={"calls": calls, "reply": "{results}"})
    )
    leader.type_line("start")
    wait_until(lambda: leader.list_prompts() and "held_up" in leader.transcript_path.read_text())
    (notice,) = env.list_events("agent.obstacle_reported")
    assert env.list_events("message.taken", message_id=notice["notice_id"])


def test_cancel_fails_if_the_turn_is_not_interrupted(env):
    env.start_team({"w": {"turn_ms": FOREVER_MS}})
    env.deliver_message("w", "long")
    wait_until(lambda: env.list_events("message.confirmed"))
    env.run_pane_command("w", "copy-mode")
    assert env.expect_failure("cancel", "r1")["reason"] == "not_interrupted"
    env.run_pane_command("w", "send-keys", "-X", "cancel")
    wait_until(lambda: env.list_events("turn.ended", ending="interrupted"))


def test_approve_fails_if_the_cli_ignores_the_decision(env):
    env.start_team({"w": build_rules(risky={"then": "permission"}) | {"ignores_decisions": True}})
    env.send_message("w", "risky")
    (request,) = wait_until(lambda: env.expect_success("approvals")["approvals"])
    assert env.expect_failure("approve", request["id"])["reason"] == "not_applied"
