"""Leader launch and leadership changes, on the user's own tmux server."""

import json
import os
import re
import signal
import socket

import libtmux
import pytest

from tests.environment import wait_until
from tests.user_tmux import UserTmux

REPORTER_TEAM = {"w": {"rules": [{"match": "report", "reply": "{task}", "send_to": "leader"}]}}


@pytest.fixture
def user_tmux(env):
    env.start_team(REPORTER_TEAM)
    return UserTmux(env)


def wait_for_leader(env, pane):
    def is_leader():
        leader = env.get_agent("leader")
        return leader and leader["pane_id"] == pane.id

    wait_until(is_leader)


def test_leader_launched_before_its_team_starts_it_and_receives_answers(env):
    leader = UserTmux(env).launch_leader()
    env.write_team(REPORTER_TEAM)
    assert leader.run_cli("quick-start", "--yes")["leader_receiver"]["pane_id"] == leader.id
    assert env.get_agent("w")["first_send_at"] is None
    env.deliver_message("w", "from the operator")
    assert env.get_agent("w")["first_send_at"] is None
    sent = [leader.run_cli("send", "w", f"task {index}") for index in range(2)]
    assert sent[0]["sender"] == "leader"
    wait_until(lambda: "".join(leader.list_bodies()).count("by w:") == 2)
    assert re.findall("Done: (task .)", "".join(leader.list_bodies())) == ["task 0", "task 1"]
    armed_events = env.list_events("turn_open.armed_after_delivery", agent_id="w")
    armed_ids = [event["message_id"] for event in armed_events]
    assert armed_ids == [reply["message_id"] for reply in sent]
    assert env.get_agent("w")["first_send_at"] == armed_events[0]["ts"]
    assert env.list_events("leader.start", mode="exec_provider", workspace=str(env.directory))
    assert env.list_events("owner.bound_from_caller_pane", caller_pane_id=leader.id)
    assert wait_until(
        lambda: env.list_events("message.delivered", recipient="leader", evidence="hook")
    )
    assert "by w" in env.read_screen("leader")
    assert "leader" in env.run_cli("status").stdout
    assert leader.run_cli("shutdown")["ok"]
    last_id = env.deliver_message("leader", "the leader outlives its team")
    assert wait_until(lambda: last_id in leader.list_received_ids())


def test_launcher_exports_the_identity_and_records_the_actual_pane(env, user_tmux):
    assert env.list_events("leader_receiver.autobind_skipped", source="quick_start")
    leader = user_tmux.launch_leader()
    wait_for_leader(env, leader)
    status = env.get_status()
    identity = leader.run_cli("identity")
    receiver = status["leader_receiver"]
    environment = leader.find_cli_process().environ()
    for key in ("session_name", "window_index", "pane_index", "pane_tty"):
        assert receiver[key] == leader.expand_format(key)
    assert receiver["tmux_socket"] == user_tmux.socket
    assert {key: value for key, value in environment.items() if "TEAM_AGENT" in key} == {
        "TEAM_AGENT_LEADER_PROVIDER": "fake",
        "TEAM_AGENT_LEADER_SESSION_UUID": status["team_owner"]["leader_session_uuid"],
        "TEAM_AGENT_MACHINE_FINGERPRINT": socket.gethostname(),
        "TEAM_AGENT_WORKSPACE": str(env.directory),
        "TEAM_AGENT_TEAM_ID": "current",
    }
    assert identity == {
        "ok": True,
        "uuid_prefix": status["team_owner"]["leader_session_uuid"][:12],
        "machine_fingerprint": socket.gethostname(),
        "workspace_abspath": str(env.directory),
        "os_user": "",
        "team_id": "current",
        "source": "derived",
        "current_pane_id": leader.id,
        "last_seen_at": receiver["attached_at"],
    }


def test_launch_outside_tmux_creates_a_session_and_a_second_launch_attaches(env):
    env.start_team(REPORTER_TEAM)
    default_server = libtmux.Server(socket_path=f"{env.root}/tmux-{os.getuid()}/default")
    try:
        assert env.expect_failure("fake", "--attach")["reason"] == "no_leader_session"
        first_launch = env.expect_success("fake", '{"suggestion": "it\'s #{passed} $through;"}')
        assert first_launch["mode"] == "new_tmux_session"
        env.deliver_message("leader", "hello")
        assert "it's #{passed} $through;" in env.read_screen("leader")
        assert env.get_status()["leader_receiver"]["session_name"] == first_launch["session_name"]
        assert env.expect_success("fake") == {**first_launch, "mode": "attach_existing"}
        assert env.expect_failure("fake", "{}")["reason"] == "leader_session_exists"
        attach_arguments = ("fake", "--attach-session", first_launch["session_name"])
        assert env.expect_failure(*attach_arguments)["reason"] == "confirm_required"
        assert env.expect_success(*attach_arguments, "--confirm")["mode"] == "attach_existing"
        modes = [event["mode"] for event in env.list_events("leader.start")]
        assert modes == ["new_tmux_session", "attach_existing", "attach_existing"]
        assert env.expect_failure("claude")["reason"] == "provider_missing"
    finally:
        default_server.cmd("kill-server")


def test_leader_in_a_parent_directory_does_not_capture_nested_workspaces(env):
    UserTmux(env).open_shell(cwd=env.root).launch_leader()
    assert env.expect_success("identity")["workspace_abspath"] == str(env.directory)


def test_claim_from_an_invalid_pane_is_rejected_and_logged_with_an_action(env, user_tmux):
    reply_file = env.root / "reply"
    outside_pane = user_tmux.start_unmanaged_cli(cwd=env.home_directory)
    worker_variables = {
        "TMUX": f"{env.get_status()['tmux_socket']},1,0",
        "TMUX_PANE": env.get_agent("w")["pane_id"],
    }
    command = f"{env.executable} claim-leader --json >{reply_file}.new"
    env.run_pane_command("w", "send-keys", "-l", f"!{command}; mv {reply_file}.new {reply_file}\r")
    replies = [
        json.loads(wait_until(lambda: reply_file.exists() and reply_file.read_text())),
        env.expect_failure("claim-leader", env=worker_variables),
        user_tmux.open_shell().run_cli("claim-leader", prefix=""),
        env.expect_failure("claim-leader"),
        outside_pane.run_cli("claim-leader", "--workspace", str(env.directory)),
        env.expect_failure(
            "claim-leader", env={**outside_pane.get_variables(), "TMUX_PANE": "%99"}
        ),
    ]
    reasons = [*["caller_not_leader_shaped"] * 3, "not_in_tmux_pane", "caller_cwd_mismatch"]
    assert [reply["reason"] for reply in replies] == [*reasons, "caller_pane_missing"]
    assert all("teamlog claude" in reply["action"] for reply in replies)
    rebind_events = env.list_events("leader_receiver.rebind_required")
    assert [event["reason"] for event in rebind_events] == reasons
    assert env.list_events("owner.bind_refused", caller_pane_id="%99")
    assert env.get_status()["team_owner"] is None


def test_messages_go_to_the_new_leader_and_the_former_leader_is_rejected_with_a_reason(
    env, user_tmux
):
    old_pane = user_tmux.launch_leader()
    wait_for_leader(env, old_pane)
    delivered_id = env.deliver_message("leader", "before")
    wait_until(lambda: env.list_events("message.confirmed", message_id=delivered_id))
    old_pane.kill_cli()
    env.deliver_message("w", "report while nobody leads")
    (blocked,) = wait_until(lambda: env.list_events("leader_receiver.delivery_blocked"))
    env.kill_coordinator()
    new_pane = UserTmux(env, "another").start_unmanaged_cli()
    assert new_pane.run_cli("send", "w", "hello")["action"].count("teamlog claim-leader") == 1
    claimed = new_pane.run_cli("claim-leader")
    assert (claimed["reason"], claimed["owner_epoch"]) == ("previous_owner_pane_dead", 2)
    assert wait_until(new_pane.list_received_ids) == [blocked["message_id"]]
    original_transcript = old_pane.transcript_path
    old_pane.launch_leader()
    for command in (["send", "w", "x"], ["shutdown"], ["restart"], ["release", "m", "--drop"]):
        failure = old_pane.run_cli(*command)
        assert failure["reason"] == "team_owner_mismatch"
        assert failure["team_owner"] == claimed["team_owner"]
        assert "no longer leads" in failure["error"]
        assert "takeover" in failure["action"]
    assert old_pane.run_cli("claim-leader")["reason"] == "force_confirm_required"
    assert old_pane.run_cli("status")["ok"]
    assert env.expect_success("send", "w", "x")["sender"] == "operator"
    assert old_pane.list_received_ids() == []
    assert new_pane.list_received_ids() == [blocked["message_id"]]
    assert original_transcript.read_text().count("team-agent-token") == 1
    assert len(env.list_events("leader_receiver.delivery_blocked")) == 1


def test_new_leader_restarts_a_stopped_team_and_acquires_the_lease(env, user_tmux):
    wait_for_leader(env, user_tmux.launch_leader())
    env.expect_success("shutdown")
    user_tmux.close()
    queued_id = env.send_message("leader", "overnight")
    new_pane = UserTmux(env).start_unmanaged_cli()  # It reuses the socket and the pane id.
    assert new_pane.run_cli("restart")["leader_receiver"]["discovery"] == "attach_readopt"
    assert wait_until(new_pane.list_received_ids) == [queued_id]
    assert env.get_status()["owner_epoch"] == 2


def wait_for_next_message(pane, last_id):
    """Wait until `pane` receives another message, unless it already has `last_id`."""
    count = len(pane.list_received_ids())
    wait_until(lambda: len(pane.list_received_ids()) > count or last_id in pane.list_received_ids())


def test_after_a_takeover_returns_no_paste_reaches_the_old_pane(env, user_tmux):
    panes = [user_tmux.start_unmanaged_cli(script={"turn_ms": 10}) for _ in range(2)]
    env.expect_success("claim-leader", env=panes[0].get_variables())
    sent_ids = [
        env.send_command("send", to="leader", content=f"m{index}")["message_id"]
        for index in range(150)
    ]
    for round_number in range(1, 9):
        old_pane = panes[round_number % 2 - 1]
        new_pane = panes[round_number % 2]
        if round_number == 4:
            env.kill_coordinator()
        takeover = env.expect_success("takeover", "--confirm", env=new_pane.get_variables())
        assert takeover["owner_epoch"] == round_number + 1
        ids_before = old_pane.list_received_ids()
        sent_ids.append(env.send_command("send", to="leader", content="more")["message_id"])
        wait_for_next_message(new_pane, last_id=sent_ids[-1])
        assert old_pane.list_received_ids() == ids_before
    env.wait_until_idle()
    received_ids = panes[0].list_received_ids() + panes[1].list_received_ids()
    assert sorted(received_ids, key=sent_ids.index) == sent_ids
    for pane in panes:
        assert pane.list_received_ids() == sorted(pane.list_received_ids(), key=sent_ids.index)


def test_stale_epoch_and_unconfirmed_takeover_are_rejected(env, user_tmux):
    first_pane = user_tmux.start_unmanaged_cli()
    second_pane = user_tmux.start_unmanaged_cli()
    assert first_pane.run_cli("claim-leader", "--expect-epoch", "0")["reason"] == "vacant_acquired"
    assert first_pane.run_cli("claim-leader")["status"] == "already_bound"
    assert second_pane.run_cli("takeover")["reason"] == "confirm_required"
    stale = second_pane.run_cli("takeover", "--confirm", "--expect-epoch", "0")
    assert (stale["reason"], stale["owner_epoch"]) == ("owner_epoch_advanced", 1)


def test_attach_leader_redirects_messages_and_keeps_the_owner(env, user_tmux):
    first_pane = user_tmux.start_unmanaged_cli()
    second_pane = user_tmux.start_unmanaged_cli()
    attach_arguments = ("attach-leader", "--pane")
    operator_variables = {"TMUX": first_pane.get_variables()["TMUX"]}
    reply = env.expect_success(*attach_arguments, first_pane.id, env=operator_variables)
    owner = reply["team_owner"]
    failure = env.expect_failure(*attach_arguments, "mine:99", env=operator_variables)
    assert failure["reason"] == "caller_pane_missing"
    assert "takeover --confirm" in second_pane.run_cli("attach-leader")["action"]
    reply = env.expect_success(
        *attach_arguments, second_pane.id, "--confirm", env=operator_variables
    )
    assert (reply["team_owner"], reply["leader_receiver"]["discovery"]) == (owner, "explicit_pane")
    message_id = env.deliver_message("leader", "hello")
    assert (first_pane.list_received_ids(), second_pane.list_received_ids()) == ([], [message_id])
    assert first_pane.run_cli("send", "w", "x")["reason"] == "team_owner_mismatch"


def test_lost_leader_is_rediscovered_in_the_only_candidate_pane(env, user_tmux):
    first_pane = user_tmux.launch_leader()
    wait_for_leader(env, first_pane)
    second_pane = user_tmux.launch_leader()
    assert second_pane.run_cli("send", "w", "x")["reason"] == "team_owner_mismatch"
    first_pane.cmd("kill-pane")
    message_id = env.deliver_message("leader", "hello")
    assert wait_until(second_pane.list_received_ids) == [message_id]
    assert env.get_status()["owner_epoch"] == 1


def test_first_candidate_pane_to_confirm_replaces_a_lost_leader(env, user_tmux):
    first_pane = user_tmux.launch_leader()
    wait_for_leader(env, first_pane)
    candidates = [user_tmux.launch_leader(), user_tmux.launch_leader()]
    unmanaged_pane = user_tmux.start_unmanaged_cli()
    first_pane.cmd("kill-pane")
    message_id = env.send_message("leader", "hello")
    incident = wait_until(lambda: env.get_status()["leader_incident"])
    assert incident["candidates"] == [pane.id for pane in candidates]
    assert "claim-leader --confirm" in env.run_cli("status").stderr
    assert unmanaged_pane.run_cli("claim-leader", "--confirm")["reason"] == "caller_not_candidate"
    assert candidates[0].run_cli("claim-leader")["status"] == "dry_run"
    assert candidates[1].run_cli("claim-leader", "--confirm")["owner_epoch"] == 2
    assert candidates[0].run_cli("claim-leader", "--confirm")["reason"] == "owner_epoch_advanced"
    assert wait_until(candidates[1].list_received_ids) == [message_id]
    assert candidates[0].list_received_ids() == []
    assert len(env.list_events("leader_receiver.ambiguous_candidates")) == 1


def test_only_teamlog_pane_options_change_on_the_user_server_and_they_are_repaired(env, user_tmux):
    leader = user_tmux.start_unmanaged_cli()
    other_pane = user_tmux.start_unmanaged_cli()
    user_tmux.cmd("set-buffer", "the user's clipboard")

    def read_server_state():
        listings = ["show -g", "show -gw", "show -s", "show", "show-hooks -g", "list-buffers"]
        listings += ["showenv -g", "showenv", "list-clients", f"show -w -t {leader.id}"]
        active = user_tmux.cmd("display", "-p", "#{pane_id} #{session_last_attached}")
        return [user_tmux.cmd(*listing.split()) for listing in listings], active

    def read_pane_options():
        return dict(line.split(" ", 1) for line in leader.cmd("show", "-p"))

    state_before = read_server_state()
    leader.run_cli("claim-leader")
    env.deliver_message("leader", "one")
    assert read_server_state() == state_before
    assert all(name.startswith("@") for name in read_pane_options())
    (name,) = (name for name in read_pane_options() if name.endswith("-lease"))
    original_value = leader.expand_format(name)
    leader.cmd("set", "-p", name, json.dumps({**json.loads(original_value), "owner_uuid": "other"}))
    env.deliver_message("leader", "two")
    (repair,) = env.list_events("leader_receiver.state_divergence_repaired")
    assert [*repair["differed"]] == ["owner_uuid"]
    assert leader.expand_format(name) == original_value
    other_pane.run_cli("takeover", "--confirm")
    assert [*read_pane_options()] == ["@fence"]
    assert read_server_state() == state_before


def test_leader_on_an_unresponsive_server_is_displaced_only_with_confirm(env, user_tmux):
    user_tmux.start_unmanaged_cli().run_cli("claim-leader")
    new_pane = UserTmux(env, "another").start_unmanaged_cli()
    server_pid = int(user_tmux.cmd("display", "-p", "#{pid}")[0])
    os.kill(server_pid, signal.SIGSTOP)
    try:
        message_id = env.send_message("leader", "hello")
        env.wait_for_reason(message_id, "tmux_unreachable")
        assert new_pane.run_cli("claim-leader")["reason"] == "force_confirm_required"
        assert new_pane.run_cli("claim-leader", "--confirm")["reason"] == "previous_owner_displaced"
        assert wait_until(new_pane.list_received_ids) == [message_id]
    finally:
        os.kill(server_pid, signal.SIGCONT)


def test_rebuild_reproduces_the_ownership_state(env, user_tmux):
    panes = [user_tmux.start_unmanaged_cli() for _ in range(3)]
    panes[0].run_cli("attach-leader")
    panes[1].run_cli("takeover", "--confirm")
    panes[2].run_cli("attach-leader", "--confirm")
    env.wait_for_status("leader", "idle")
    live_status = env.get_status()
    assert env.expect_success("rebuild")["digest"] == live_status["digest"]
    assert env.get_status() == live_status
    assert live_status["team_owner"]["pane_id"] == panes[1].id
    assert live_status["leader_receiver"]["pane_id"] == panes[2].id


def claim_concurrently(user_tmux, panes, *arguments):
    """Run `claim-leader` in all `panes` with one tmux command, and return the replies."""
    tmux_arguments = []
    reply_waiters = []
    for pane in panes:
        line, wait_for_reply = pane.prepare_cli_command("claim-leader", *arguments)
        tmux_arguments += ["send-keys", "-t", pane.id, "-l", f"{line}\r", ";"]
        reply_waiters.append(wait_for_reply)
    user_tmux.cmd(*tmux_arguments)
    return [wait_for_reply() for wait_for_reply in reply_waiters]


def test_sixteen_panes_race_for_a_dead_owner_and_one_wins_each_round(env, user_tmux):
    panes = [user_tmux.start_unmanaged_cli() for _ in range(16)]
    for epoch in range(1, 51):
        replies = claim_concurrently(user_tmux, panes)
        (winner_index,) = (
            index for index, reply in enumerate(replies) if reply["status"] == "claimed"
        )
        assert {reply["owner_epoch"] for reply in replies} == {epoch}
        panes[winner_index].cmd("kill-pane")
        panes[winner_index] = user_tmux.start_unmanaged_cli()
    epochs = [event["owner_epoch"] for event in env.list_events("owner_epoch_advanced")]
    assert epochs == [*range(1, 51)]


def test_with_confirm_no_epoch_has_two_winners(env, user_tmux):
    panes = [user_tmux.start_unmanaged_cli() for _ in range(16)]
    replies = [
        reply for _ in range(8) for reply in claim_concurrently(user_tmux, panes, "--confirm")
    ]
    winners = sorted(
        (reply["owner_epoch"], reply["bound_pane_id"])
        for reply in replies
        if reply["status"] == "claimed"
    )
    logged = [
        (event["owner_epoch"], event["new_pane_id"])
        for event in env.list_events("owner_epoch_advanced")
    ]
    assert winners == logged
    assert [epoch for epoch, _ in winners] == [*range(1, len(winners) + 1)]
