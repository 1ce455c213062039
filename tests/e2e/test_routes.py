"""Every task gets an outcome: routes, with real tmux and real processes."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules, build_task_call, send_and_wait
from tests.user_tmux import UserTmux


def test_answer_is_returned_once_to_the_first_command_that_requests_it(env):
    env.start_team({"a": {}, "b": {"turn_ms": 300}})
    reply = send_and_wait(env, "a", "one", "--message-id", "m")
    assert (reply["status"], reply["route_id"]) == ("answered", "r1")
    assert (reply["outcome"]["status"], reply["outcome"]["body"]) == ("done", "Done: one")
    assert send_and_wait(env, "a", "one", "--message-id", "m")["outcome"] == reply["outcome"]
    assert env.run_cli("send", "a", "two", "--until", "answered").stdout == "Done: two\n"
    assert env.expect_success("send", "b", "three", "--watch-result")["route_id"] == "r3"
    env.send_message("a", "four")
    results = env.expect_success("wait")["results"]
    assert sorted(result["body"] for result in results) == ["Done: four", "Done: three"]
    assert env.expect_success("wait", "r3")["results"][0]["status"] == "delivered"
    env.expect_success("send", "a", "five", "--task", "t5")
    (envelope,) = wait_until(lambda: env.expect_success("collect")["collected"])
    assert envelope["task_id"] == "t5"
    assert envelope["agent_id"] == "a"
    assert envelope["summary"] == "Done: five"
    env.expect_success("rebuild")
    assert env.expect_success("collect")["collected"] == env.expect_success("wait")["results"] == []
    assert env.expect_success("routes")["routes"] == []
    broadcast = send_and_wait(env, "*", "six")
    bodies = [delivery["outcome"]["body"] for delivery in broadcast["deliveries"]]
    assert bodies == ["Done: six"] * 2
    env.expect_success("shutdown")
    wait_until(lambda: not os.path.exists(env.workspace.socket_path))
    routes = env.expect_success("routes", "--all")["routes"]
    assert [route["outcome"]["status"] for route in routes] == ["done"] * 7


def test_consecutive_tasks_receive_their_own_answers_despite_transcript_lag(env):
    env.start_team({"w": {"transcript_lag_ms": 300, "enter": "newline_if_hasty", "hooks": False}})
    env.send_message("w", "question 1")
    wait_until(lambda: env.list_events("route.answered"))
    env.send_message("w", "question 2")
    reply = env.expect_success("wait", "w")
    assert [result["body"] for result in reply["results"]] == ["Done: question 2"]
    assert send_and_wait(env, "w", "question 3")["outcome"]["body"] == "Done: question 3"


def test_printed_report_and_tool_call_report_each_reach_the_requester_once(env):
    report = {"tool": "report_result", "summary": "the other report"}
    requester_script = build_rules(
        Route={"reply": "{answers}"}, go={"calls": [build_task_call(["prints", "both"], "work")]}
    )
    reporter_script = build_rules(
        work={"calls": [report], "reply": "RESULT: in other words, the other report"}
    )
    env.start_team(
        {"asker": requester_script, "prints": {"reply": "the report"}, "both": reporter_script}
    )
    body = send_and_wait(env, "asker", "go")["outcome"]["body"]
    assert body in ("the report the other report", "the other report the report")
    env.wait_until_idle()
    receipts = [message for message in env.list_inbox("asker") if message["kind"] == "receipt"]
    assert len(receipts) == 2


@pytest.mark.parametrize("other_agents", [{}, {"other": {}}])
def test_worker_killed_during_a_task_produces_a_dead_receipt(env, other_agents):
    env.start_team({"w": {"turn_ms": FOREVER_MS}, **other_agents})
    env.deliver_message("w", "long")
    env.send_message("w", "not yet taken")
    wait_until(lambda: env.list_events("message.confirmed"))
    os.kill(env.get_agent("w")["pid"], signal.SIGKILL)
    (result,) = env.expect_failure("wait", "r1")["results"]
    assert result["status"] == "dead"
    assert "w died" in result["body"]
    assert [route["id"] for route in env.expect_success("routes")["routes"]] == ["r2"]


@pytest.mark.parametrize("stop_cause", ["shutdown", "tmux"])
def test_routes_stay_open_when_the_team_stops_and_restart_resumes_them(env, stop_cause):
    env.start_team({"w": build_rules(owe={"reply": "finished"}, long={"turn_ms": FOREVER_MS})})
    env.deliver_message("w", "long")
    wait_until(lambda: env.list_events("message.confirmed"))
    with ThreadPoolExecutor() as pool:
        wait_future = pool.submit(env.expect_success, "wait", "r1", "--timeout", "60")
        if stop_cause == "tmux":
            env.tmux.cmd("kill-server")
            env.wait_for_status("w", "dead")
            time.sleep(6)
        else:
            env.expect_success("shutdown")
        assert env.expect_success("routes")["routes"][0]["action"] == "teamlog restart"
        env.expect_success("restart")
        assert wait_future.result()["results"][0]["body"] == "finished"


def test_pending_wait_receives_a_turn_that_ended_while_the_coordinator_was_down(env):
    env.start_team({"w": {"turn_ms": 3000}})
    with ThreadPoolExecutor() as pool:
        send_future = pool.submit(send_and_wait, env, "w", "slow")
        env.wait_for_status("w", "busy")
        transcript = env.get_agent("w")["transcript"]
        pid = env.get_coordinator_pid()
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: "turn_duration" in subprocess.getoutput(f"cat {transcript}"))
        os.kill(pid, signal.SIGKILL)
        assert send_future.result()["outcome"]["body"] == "Done: slow"
    assert len(env.list_events("route.answered")) == 1


def test_timed_out_or_killed_wait_consumes_no_result(env):
    env.start_team({"w": {"turn_ms": 5000}})
    env.send_message("w", "slow")
    assert env.expect_failure("wait", "w", "--timeout", "0.1")["results"][0]["status"] == "pending"
    with subprocess.Popen(
        [env.executable, "wait"], cwd=env.directory, env=env.variables
    ) as process:
        time.sleep(1)
        process.kill()
    collected = wait_until(lambda: env.expect_success("collect")["collected"])
    assert collected[0]["summary"] == "Done: slow"


def test_answer_returned_by_wait_is_not_also_pasted(env):
    calls = [build_task_call("w", "part"), {"tool": "wait", "on": "w"}]
    env.start_team(
        {"parent": build_rules(go={"calls": calls, "reply": "{results}"}), "w": {"turn_ms": 3000}}
    )
    env.send_message("parent", "go")
    env.wait_for_status("w", "busy")
    env.kill_coordinator()
    wait_reply = json.loads(env.expect_success("wait", "r1")["results"][0]["body"].split("\n")[1])
    assert wait_reply["results"][0]["body"] == "Done: part"
    env.wait_until_idle()
    assert len(env.list_prompts("parent")) == 1


def test_a_question_goes_to_the_operator_and_the_reply_finishes_the_task(env):
    question_rule = {
        "calls": [{"tool": "request_human", "question": "May I?"}],
        "reply": "I asked.",
    }
    script = build_rules(
        Route={"reply": "They said {answers}"}, which={"reply": "NEED: which?"}, that=question_rule
    )
    env.start_team({"w": script})
    outcome = send_and_wait(env, "w", "pick which")["outcome"]
    assert (outcome["status"], outcome["action"]) == ("need", 'teamlog send w --re r1 "…"')
    assert "--re r1" in env.run_cli("routes").stdout
    assert "r1" in env.run_cli("stuck-list").stdout
    assert env.expect_success("send", "w", "that one", "--re", "r1")["leg"] == 2
    wait_until(lambda: "teamlog answer r1.1" in env.run_cli("inbox", "operator").stdout)
    assert "└ r1.1" in env.run_cli("routes").stdout
    env.expect_success("answer", "r1.1", "yes,", "do")
    assert env.expect_success("wait", "w")["results"][0]["body"] == "They said yes, do"
    assert "new task" in env.expect_success("send", "w", "more", "--re", "r1")["note"]


def test_cli_supports_after_and_deadline_and_reports_api_errors(env):
    script = build_rules(
        fail={"then": "api_error"}, never={"turn_ms": FOREVER_MS}, slow={"turn_ms": 2000}
    )
    env.start_team({"a": script, "b": {}})
    env.send_message("a", "slow")
    assert env.expect_success("send", "b", "held", "--after", "a")["status"] == "held"
    assert "Done: slow" in send_and_wait(env, "b", "last", "--after", "r1,r2")["outcome"]["body"]
    assert send_and_wait(env, "a", "fail")["reason"] == "error"
    env.expect_success("send", "a", "never", "--deadline", "3")
    env.expect_success("send", "b", "unsent", "--after", "r5")
    env.kill_coordinator()
    results = env.expect_failure("wait", "r5", "r6")["results"]
    assert [result["status"] for result in results] == ["timeout", "canceled"]
    assert len(env.list_prompts("b")) == 2


def test_cancel_and_urgent_priority_interrupt_a_turn_and_now_priority_joins_it(env):
    script = build_rules(
        owe={"reply": "resumed"}, long={"turn_ms": FOREVER_MS}, slow={"turn_ms": 3000}
    )
    env.start_team({"w": script})
    env.deliver_message("w", "long")
    assert env.expect_success("cancel", "w")["routes"] == ["r1"]
    env.deliver_message("w", "long again")
    urgent_reply = send_and_wait(env, "w", "at once", "--priority", "urgent")
    assert urgent_reply["outcome"]["body"] == "Done: at once"
    assert env.expect_failure("wait", "r2")["results"][0]["status"] == "stale"
    env.deliver_message("w", "slow")
    joined_reply = send_and_wait(env, "w", "by the way", "--priority", "now")
    assert joined_reply["outcome"]["body"] == "resumed"
    assert env.list_events("message.delivered", message_id=joined_reply["message_id"], joined=True)
    assert env.expect_success("wait", "r4")["results"][0]["body"] == "Done: slow"


def test_agent_that_never_answers_is_nudged_and_then_reported_as_silent(env):
    env.start_team({"w": build_rules(task={"then": "mute"})}, nudge_after_sec=0.3)
    assert send_and_wait(env, "w", "a task")["reason"] == "silent"
    assert len(env.list_prompts("w")) == 3
    assert len(env.list_events("route.nudged")) == 2


def test_an_idle_team_reminds_its_leader_once(env):
    env.start_team({"w": {"reply": "NEED: a decision"}}, idle_reminder_sec=1)
    leader = UserTmux(env).launch_leader()
    wait_until(lambda: env.get_agent("leader"))
    leader.run_cli("send", "w", "a task")
    (reminder_event,) = wait_until(lambda: env.list_events("idle_takeover.reminder"))
    time.sleep(2.5)
    question, reminder = leader.list_bodies()
    assert "a decision" in question
    assert "r1 (w → leader, need" in reminder
    assert leader.run_cli("acknowledge-idle")["expires_at"] > reminder_event["ts"]


def test_answer_goes_to_the_successor_if_the_waiting_leader_is_replaced(env):
    env.start_team({"w": {"turn_ms": 5000}})
    old_pane = UserTmux(env).start_unmanaged_cli()
    new_pane = UserTmux(env, "another").start_unmanaged_cli()
    old_pane.run_cli("claim-leader")
    line, wait_for_reply = old_pane.prepare_cli_command("send", "w", "slow", "--until", "answered")
    old_pane.type_line(line)
    env.wait_for_status("w", "busy")
    new_pane.run_cli("takeover", "--confirm")
    assert wait_for_reply()["reason"] == "team_owner_mismatch"
    assert "Done: slow" in wait_until(new_pane.list_prompts)[0]


def test_ledger_is_complete_after_coordinator_crashes_and_rebuilds_identically(env):
    parent_script = build_rules(
        Route={"reply": "merged"},
        job={"calls": [build_task_call("a", "x"), build_task_call("b", "y")]},
    )
    env.start_team({"parent": parent_script, "a": {"turn_ms": 20}, "b": {}})
    for number in range(12):
        env.send_command("send", to="parent", content=f"job {number}")
        if number % 3 == 0:
            time.sleep(0.05 * number)
            env.kill_coordinator()
    results = env.expect_success("wait", "--timeout", "90")["results"]
    assert [result["body"] for result in results] == ["merged"] * 12
    env.wait_until_idle()
    received_ids = env.list_received_ids("a")
    assert len(received_ids) == len(set(received_ids)) == 12
    assert len(env.list_received_ids("b")) == 12
    assert len(env.list_events("route.answered")) == 36
    digest = env.get_status()["digest"]
    assert env.expect_success("rebuild")["digest"] == digest
