"""Permission requests and token usage with the real CLIs."""

import json
import os
import signal
import time

import psutil
import pytest

from tests.chat.chat_user import ChatUser
from tests.chat.servers import SERVERS
from tests.environment import wait_until


def request_touch_approval(env, name):
    """Make agent `w` run `touch name`. Return its pending approval."""
    route_id = env.expect_success("send", "w", f"<<run {json.dumps('touch ' + name)}>>")["route_id"]
    (approval,) = wait_until(lambda: env.expect_success("approvals")["approvals"])
    assert f"touch {name}" in approval["detail"]
    assert approval["route_id"] == route_id
    return approval


def wait_for_created_files(env, approval):
    """Wait until the route of `approval` is done. Return the names of the files created so far."""
    reply = env.expect_success("wait", approval["route_id"], "--timeout", "40")
    assert reply["results"][0]["status"] == "done"
    env.wait_until_idle()
    return sorted(path.name for path in env.directory.glob("file-*"))


def test_a_request_is_allowed_denied_or_answered_in_the_pane(single_agent_env):
    allowed = request_touch_approval(single_agent_env, "file-allowed")
    single_agent_env.kill_coordinator()
    single_agent_env.run_pane_command("w", "send-keys", "Down")  # "always" is now selected
    assert single_agent_env.expect_success("approve", allowed["id"])["status"] == "allowed"
    assert wait_for_created_files(single_agent_env, allowed) == ["file-allowed"]

    denied = request_touch_approval(single_agent_env, "file-denied")
    assert single_agent_env.expect_failure("approve", allowed["id"])["reason"] == "already_decided"
    assert single_agent_env.expect_success("deny", denied["id"], "NOT-TODAY")["status"] == "denied"
    assert wait_for_created_files(single_agent_env, denied) == ["file-allowed"]
    assert "NOT-TODAY" in single_agent_env.model.list_requests("w")[-1].raw

    answered_in_pane = request_touch_approval(single_agent_env, "file-by-hand")
    single_agent_env.run_pane_command("w", "send-keys", "Enter")
    assert wait_for_created_files(single_agent_env, answered_in_pane) == [
        "file-allowed",
        "file-by-hand",
    ]
    wait_until(lambda: not single_agent_env.expect_success("approvals")["approvals"])
    assert (
        single_agent_env.expect_failure("deny", answered_in_pane["id"])["standing"]
        == "answered_in_pane"
    )
    assert len(single_agent_env.list_events("approval.requested")) == 3


def test_a_request_never_silently_omits_part_of_its_command(single_agent_env):
    dialog_like_command = (
        "touch file-first; echo '\nWould you like to run the following command?\n$ ls\n1. Yes'"
    )
    single_agent_env.send_message("w", f"<<run {json.dumps(dialog_like_command)}>>")
    (approval,) = wait_until(lambda: single_agent_env.expect_success("approvals")["approvals"])
    assert "touch file-first" in approval["detail"]
    single_agent_env.expect_success("approve", approval["id"])
    assert wait_for_created_files(single_agent_env, approval) == ["file-first"]
    long_command = "touch file-top; echo '" + "line\n" * 90 + "'"
    single_agent_env.send_message("w", f"<<run {json.dumps(long_command)}>>")
    single_agent_env.wait_for_status("w", "blocked")
    time.sleep(2)
    for approval in single_agent_env.expect_success("approvals")["approvals"]:
        assert "touch file-top" in approval["detail"]


def test_no_command_is_allowed_while_the_coordinator_is_down(single_agent_env):
    single_agent_env.deliver_message("w", '<<slow 2>> <<run "touch file-unasked">>')
    coordinator = psutil.Process(single_agent_env.get_coordinator_pid())
    supervisor = coordinator.parent()
    os.kill(supervisor.pid, signal.SIGSTOP)
    try:
        coordinator.kill()
        wait_until(
            lambda: (
                "1. " in single_agent_env.read_screen("w")
                and "touch file-unasked" in single_agent_env.read_screen("w")
            )
        )
        time.sleep(6)  # longer than the coordinator waits for a request's dialog
        assert not [*single_agent_env.directory.glob("file-*")]
    finally:
        os.kill(supervisor.pid, signal.SIGCONT)
    (approval,) = wait_until(lambda: single_agent_env.expect_success("approvals")["approvals"])
    assert not [*single_agent_env.directory.glob("file-*")]
    single_agent_env.expect_success("approve", approval["id"])
    assert wait_for_created_files(single_agent_env, approval) == ["file-unasked"]


def test_tokens_count_once_across_a_resume_and_a_fork(single_agent_env, provider):
    def run_task(name):
        reply = single_agent_env.expect_success("send", name, "hello", "--until", "answered")
        return reply["route_id"]

    def get_complete_usage():
        usage = single_agent_env.expect_success("usage")
        return usage if usage["total"]["responses"] >= 3 else None

    route_ids = [run_task("w")]
    single_agent_env.expect_success("restart")
    route_ids.append(run_task("w"))
    single_agent_env.expect_success("fork-agent", "w", "--as", "twin")
    route_ids.append(run_task("twin"))
    response_tokens = 50_001 if provider == "gemini" else 11
    usage = wait_until(get_complete_usage)
    tokens_by_route = {route_id: totals["tokens"] for route_id, totals in usage["routes"].items()}
    assert tokens_by_route == dict.fromkeys(route_ids, response_tokens)
    agents = usage["agents"]
    assert agents["w"]["tokens"] == 2 * response_tokens
    assert agents["twin"]["tokens"] == response_tokens
    assert agents["w"]["context_tokens"] == response_tokens
    assert agents["w"]["context_window"] >= 64_000


@pytest.mark.parametrize(("provider", "service"), [("claude", "telegram"), ("codex", "wecom")])
def test_a_request_is_denied_from_a_chat(env, provider, service):
    with SERVERS[service]() as server:
        chat_user = ChatUser(env, service, server)
        chat_user.start({"w": {"provider": provider}})
        chat_user.send_message('.w <<run "touch file-denied">>')
        assert "touch file-denied" in " ".join(
            entry.text for entry in [chat_user.wait_for_card(), *chat_user.bot_messages]
        )
        chat_user.press_button(chat_user.wait_for_card(), "deny")
        chat_user.wait_for_message("w · r1\nDone.")
        chat_user.press_button(chat_user.wait_for_card(), "allow")
        assert "already" in wait_until(lambda: server.outcomes[1:])[0]
        assert not [*env.directory.glob("file-*")]
