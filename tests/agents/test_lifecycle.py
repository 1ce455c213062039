"""Restarts, handoffs, forks and suspension of the real CLIs, checked in the model's requests."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from teamlog.infra.providers import PROVIDERS
from tests.environment import is_running, wait_until
from tests.scripts import send_and_wait

BRIEF = "The parser is half done; the lexer works; next comes the error recovery."


def create_model_script(directives_by_text):
    """Return a model script that responds by the first key that the newest prompt contains."""

    def script(request):
        if request.tool_results:
            return {"say": "Pausing here."}
        prompt = request.new_texts[-1] if request.new_texts else ""
        for text, directives in directives_by_text.items():
            if text in prompt:
                return directives
        return {}

    return script


def test_one_restart_recovers_from_losing_tmux_and_the_coordinator_during_a_task(env):
    names = ["claude", "codex"]
    env.model.script = create_model_script(
        {"still owe": {"say": "finished"}, "mail": {"say": "read"}, "long": {"slow": 300}}
    )
    env.start_team({name: {"provider": name} for name in names})
    sent_ids = {}
    for name in names:
        sent_ids[name] = [send_and_wait(env, name, "remember the number 7")["message_id"]]
        sent_ids[name] += [env.deliver_message(name, "the long task")]
        sent_ids[name] += [env.send_message(name, f"mail {number}") for number in range(2)]
    wait_until(lambda: len(env.list_events("message.confirmed")) == 4)
    wait_until(lambda: all(len(env.model.list_requests(name)) == 2 for name in names))
    before = env.get_status()["agents"]
    coordinator_pid = env.get_coordinator_pid()
    supervisor_pid = psutil.Process(coordinator_pid).ppid()
    (tmux_pid,) = env.tmux.cmd("display", "-p", "#{pid}").stdout
    for pid in (supervisor_pid, coordinator_pid, int(tmux_pid)):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(coordinator_pid))

    assert env.expect_success("restart")["status"] == "restarted"
    assert env.expect_success("wait", "--timeout", "90")["status"] == "settled"
    answers = env.list_events("route.answered")
    for name in names:
        assert env.get_agent(name)["session_id"] == before[name]["session_id"]
        assert not is_running(before[name]["pid"])
        conversation = "\n".join(env.model.list_requests(name)[-1].user_texts)
        counts = [conversation.count(f"token:{message_id}]") for message_id in sent_ids[name]]
        assert counts == [1, 1, 1, 1]
        bodies = [
            event["body"]
            for event in answers
            if event["owner"] == name and event["status"] == "done"
        ]
        assert bodies == ["Done.", "finished", "read", "read"]
    assert len(answers) == 8


@pytest.mark.parametrize("asked_by", ["itself", "the operator"])
def test_a_handoff_keeps_the_process_and_answers_each_assigned_route_once(
    single_agent_env, asked_by
):
    single_agent_env.model.script = create_model_script(
        {
            "about to be replaced": {"say": BRIEF},
            "was replaced with": {"say": "ready"},
            "Go on with": {"say": "finished"},
            "hand off": {"tool": ["handoff", {"brief": BRIEF}]},
            "open task": {"tool": ["request_human", {"question": "Which?"}]},
        }
    )
    send_and_wait(single_agent_env, "w", "remember the number 7")
    before = single_agent_env.get_agent("w")
    single_agent_env.send_message("w", "open task")
    wait_until(lambda: single_agent_env.list_events("route.progressed"))
    if asked_by == "itself":
        single_agent_env.send_message("w", "hand off")
    else:
        assert single_agent_env.expect_success("handoff", "w")["brief"] == BRIEF
    (ended,) = wait_until(lambda: single_agent_env.list_events("handoff.ended"), 60)
    assert ended["failure"] is None
    single_agent_env.wait_until_idle()
    single_agent_env.model.script = create_model_script({"the blue one": {"say": "finished"}})
    single_agent_env.expect_success("answer", "r2.1", "the blue one")
    single_agent_env.expect_success("wait", "--timeout", "30")
    after = single_agent_env.get_agent("w")
    last_request = single_agent_env.model.list_requests("w")[-1]
    assert (after["pane_id"], after["pid"]) == (before["pane_id"], before["pid"])
    assert after["session_id"] != before["session_id"]
    assert BRIEF in last_request.user_texts[0]
    assert "number 7" not in last_request.raw
    assert sum("Go on with r2," in text for text in last_request.user_texts) == 1
    assigned_route_ids = ["r2", "r3"] if asked_by == "itself" else ["r2"]
    answered = [
        event
        for event in single_agent_env.list_events("route.answered", owner="w")
        if event["route_id"] != "r1"
    ]
    expected = [(route_id, "finished") for route_id in assigned_route_ids]
    assert sorted((event["route_id"], event["body"]) for event in answered) == expected


def test_a_fork_begins_with_its_sources_conversation_even_after_a_restart(
    single_agent_env, provider
):
    send_and_wait(single_agent_env, "w", "remember the number 7")
    if not PROVIDERS[provider].supports_fork:
        assert single_agent_env.expect_failure("fork-agent", "w")["reason"] == "fork_unsupported"
        return
    single_agent_env.expect_success("fork-agent", "w", "--as", "twin")
    single_agent_env.expect_success("restart")
    assert send_and_wait(single_agent_env, "twin", "only for the twin")["ok"]
    fork_request_body = single_agent_env.model.requests[-1].raw
    assert "number 7" in fork_request_body
    assert "You are now twin" in fork_request_body
    single_agent_env.expect_success("restart")
    send_and_wait(single_agent_env, "twin", "again")
    assert "only for the twin" in single_agent_env.model.requests[-1].raw
    send_and_wait(single_agent_env, "w", "and you")
    assert "only for the twin" not in single_agent_env.model.requests[-1].raw


def test_an_agent_spawned_in_a_worktree_is_trusted_suspended_and_resumed(env, provider):
    commit = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit"]
    subprocess.run([*commit, "-qm", "first", "--allow-empty"], cwd=env.directory, check=True)
    env.start_team({"other": {}}, max_panes=1)
    role_options = "--provider", provider, "--prompt", "ROLE-OF-w", "--worktree"
    added = env.expect_success("add-agent", "w", *role_options, "--task", "remember the number 7")
    reply = env.expect_success("wait", added["route_id"], "--timeout", "60")
    assert reply["results"][0]["status"] == "done"
    send_and_wait(env, "other", "your turn")
    env.wait_for_status("w", "sleeping")
    assert send_and_wait(env, "w", "which number?")["ok"]
    last_request = env.model.list_requests("w")[-1]
    assert "number 7" in last_request.raw
    assert ".team/worktrees/current/w" in last_request.raw
    assert env.expect_success("remove-agent", "w", "--force")["worktree"]["kept"] is None


@pytest.mark.parametrize(("failure_count", "is_started"), [(2, True), (3, False)])
def test_codex_is_launched_again_if_it_exits_before_it_is_ready(env, failure_count, is_started):
    directory = env.root / "bin"
    directory.mkdir()
    (directory / "codex").write_text(
        f"""#!/bin/sh
case "$*" in *team_orchestrator*)
    echo >> {directory}/launches
    count=$(wc -l < {directory}/launches)
    [ "$count" -gt {failure_count} ] || {{ echo database is locked; exit 1; }}
esac
exec {shutil.which("codex", path=env.variables["PATH"])} "$@"
"""
    )
    (directory / "codex").chmod(0o755)
    env.variables["PATH"] = f"{directory}:{env.variables['PATH']}"
    env.start_team({"w": {}})
    reply = env.run_json("add-agent", "c", "--provider", "codex", "--task", "hello")
    assert reply["ok"] == is_started
    assert (directory / "launches").read_text() == "\n" * 3
    if is_started:
        assert env.expect_success("wait")["results"][0]["status"] == "done"
    else:
        assert "database is locked" in reply["error"]
