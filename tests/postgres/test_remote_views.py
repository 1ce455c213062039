"""The dashboard and chat, for agents on another host."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import urlsplit

import pytest

from tests.chat.chat_user import ChatUser
from tests.chat.servers import SERVERS
from tests.environment import wait_until
from tests.postgres.multi_host import start_team_on_hosts
from tests.scripts import build_rules
from tests.user_tmux import UserTmux


def test_top_shows_hosts_and_controls_a_remote_agent(make_host):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts(
        [a, b], {"remote": (b, build_rules(risky={"then": "permission"}) | {"tokens": 4000})}
    )
    pane = UserTmux(a).open_shell()
    pane.type_line("teamlog top")
    pane.wait_for_text("2 of 2 hosts")
    a.send_message("remote", "risky business")
    pane.wait_for_text("Bash: $ risky business")
    pane.cmd("send-keys", "1", "a")
    pane.wait_for_text("Allow remote to use Bash?")
    pane.cmd("send-keys", "y", "2")
    for text in ("fake on b", "? for shortcuts", "k tokens"):
        pane.wait_for_text(text)
    a.deliver_message("remote", "risky again")
    (approval,) = wait_until(lambda: a.expect_success("approvals")["approvals"])
    b.partition()
    for text in ("1 of 2 hosts", "? unknown", "cannot be reached"):
        pane.wait_for_text(text)
    assert a.expect_failure("approve", approval["id"])["reason"] == "host_unreachable"


@pytest.mark.parametrize("service", SERVERS)
def test_chat_runs_on_one_host_and_loses_nothing_under_concurrent_commits(make_host, service):
    a = make_host("a")
    b = make_host("b")
    start_team_on_hosts([a, b], {"remote": (b, {})})
    stop = Event()

    def commit_until_stopped():
        while not stop.is_set():
            assert b.send_command("acknowledge-idle")["ok"]

    with SERVERS[service]() as server, ThreadPoolExecutor() as pool:
        a.forward_port(urlsplit(server.url).port)
        chat_user = ChatUser(a, service, server)
        assert chat_user.connect_bot()["ok"] and b.expect_success("chat allow", "7")
        chat_user.wait_until_connected()
        committer = pool.submit(commit_until_stopped)
        try:
            for number in range(4):
                chat_user.send_message(f".remote word{number}")
            wait_until(lambda: len(chat_user.find_messages("Done: word")) >= 4)
        finally:
            stop.set()
        committer.result()
        chat_user.wait_until_idle()
        assert len(chat_user.bot_messages) == len(a.list_received_ids("remote")) == 4
        assert len(a.list_events("chat.line_changed")) == 1
        (secret_path,) = a.root.glob("state/chat/*")
        b.expect_success("chat disconnect", service)
        wait_until(lambda: not secret_path.exists() and not server.is_connected)
