"""A team on one host, with its log on PostgreSQL."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.agents.conftest import RealCliEnvironment
from tests.agents.model_server import ModelServer
from tests.environment import is_running, wait_until
from tests.user_tmux import UserTmux

MAX_FAILURE_DELAY_S = 5


def expect_storage_failure(host, database, *command):
    """Assert that `command` fails promptly with an error that names `database`. Return it."""
    start_time = time.monotonic()
    reply = host.expect_failure(*command)
    assert time.monotonic() - start_time < MAX_FAILURE_DELAY_S
    assert reply["reason"] == "storage_failed" and f"/{database.name}" in reply["error"], reply
    assert database.secret not in str(reply)
    return reply


def test_every_command_on_the_log_works(make_host, database):
    host = make_host("a")
    host.start_team({"w": {}})
    del host.variables["TEAMLOG_STORE"]
    message_id = host.deliver_message("w", "hello")
    host.expect_success("append", "x.note")
    host.expect_success("rebuild")
    host.expect_success("shutdown")
    status = host.get_status()
    assert host.list_received_ids("w") == [message_id] and host.list_events("x.note")
    assert status["log"] == database.url.replace(f":p%40%2F%25{database.secret}", "")
    assert status["digest"] == host.expect_success("verify")["digest"]
    assert [team["status"] for team in host.expect_success("teams")["teams"]] == ["stopped"]
    assert f"{status['log']}: {status['version']} events" in host.run_cli("doctor").stdout
    host.expect_success("export", "team.jsonl")
    host.expect_success("purge", "--confirm")
    assert database.execute_sql("SELECT 1 FROM stored_events UNION SELECT 1 FROM keys") == []
    assert host.expect_success("import", "team.jsonl")["count"] == status["version"]
    assert not os.path.exists(host.workspace.log_path)


def test_a_real_agent_works_on_a_host(make_host):
    with ModelServer() as model:
        host = make_host("a", RealCliEnvironment, model=model)
        host.start_team({"w": {"provider": "claude"}})
        message_id = host.deliver_message("w", "hello")
        wait_until(lambda: host.list_received_ids("w") == [message_id])
        model.shutdown()


@pytest.mark.parametrize("outage", ["stop", "partition"])
def test_an_outage_is_reported_promptly_and_the_team_recovers_automatically(
    make_host, database, outage
):
    host = make_host("a")
    host.start_team({"w": {}})
    host.run_pane_command("w", "copy-mode")
    pane_id = host.get_agent("w")["pane_id"]
    queued_id = host.send_message("w", "waits")
    host.wait_for_reason(queued_id, "copy_mode")
    transcript = Path(host.get_agent("w")["transcript"])
    if outage == "stop":
        database.stop()
    else:
        host.partition()
    host.tmux.cmd("copy-mode", "-q", "-t", pane_id)
    expect_storage_failure(host, database, "send", "w", "refused")
    wait_until(lambda: "until the log is back" in host.read_coordinator_log())
    assert not expect_storage_failure(host, database, "append", "x.refused")["maybe_stored"]
    (pid,) = host.list_coordinator_pids()
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_running(pid))
    assert not expect_storage_failure(host, database, "send", "w", "refused")["maybe_stored"]
    assert not transcript.exists() or queued_id not in transcript.read_text()
    if outage == "stop":
        database.start()
    else:
        host.heal_partition()
    wait_until(lambda: transcript.exists() and queued_id in transcript.read_text())
    later_id = host.deliver_message("w", "after")
    assert host.list_received_ids("w") == [queued_id, later_id]


def test_a_restart_and_lost_acknowledgements_lose_and_repeat_nothing(make_host, database):
    host = make_host("a", url=database.proxy_url)
    host.start_team({"w": {}})
    sent_ids = []
    for marker in (b"message.accepted", b"message.delivered"):
        dropped = database.drop_ack(marker)
        sent_ids.append(host.deliver_message("w", "unacknowledged"))
        assert dropped.is_set()
    host.wait_until_idle()
    database.restart()
    sent_ids.append(host.deliver_message("w", "after a restart"))
    host.wait_until_idle()
    database.drop_ack(b"in doubt", on_drop=database.stop)
    assert expect_storage_failure(host, database, "send", "w", "in doubt")["maybe_stored"]
    database.start()
    sent_ids.append(host.list_events("message.accepted", content="in doubt")[0]["message_id"])
    wait_until(lambda: host.list_received_ids("w") == sent_ids)


def test_the_password_is_in_one_private_file_and_nowhere_else(make_host, database):
    host = make_host("a", url=database.url.replace(f":p%40%2F%25{database.secret}", ""))
    host.variables |= {"PGPASSWORD": database.password, "DATABASE_URL": database.url, "KEPT": "yes"}
    host.start_team({"w": {}})
    leader = UserTmux(host).launch_leader()
    host.deliver_message("w", "hello")
    coordinator = psutil.Process(host.get_coordinator_pid())
    processes = [leader.find_cli_process(), psutil.Process(host.get_agent("w")["pid"]), coordinator]
    assert [process.environ().get("KEPT") for process in processes] == ["yes", "yes", None]
    with host.enter_namespaces():
        network_namespace = os.readlink("/proc/thread-self/ns/net")
    assert {os.readlink(f"/proc/{process.pid}/ns/net") for process in processes} == {
        network_namespace
    }
    options = "".join(host.tmux.cmd("show", "-s").stdout)
    assert b"KEPT".hex() in options and database.secret.encode().hex() not in options
    visible_data = [(process.environ(), process.cmdline()) for process in processes]
    visible_data += [host.tmux.cmd("show-environment", "-g").stdout, host.list_events()]
    visible_data += [
        host.run_cli(command, "--json").stdout for command in ("status", "doctor", "teams")
    ]
    assert database.secret not in str(visible_data)
    matching_paths = subprocess.check_output(["grep", "-rlF", "-Dskip", database.secret, host.root])
    (store_path,) = matching_paths.decode().split()
    assert store_path == f"{host.workspace.directory}/store"
    assert os.stat(store_path).st_mode & 0o777 == 0o600


def test_only_a_working_url_is_saved_and_another_store_is_refused(make_host, database):
    host = make_host("a")
    for url, reason in [
        (database.url.replace("%40", "@"), "bad_store"),
        (f"{database.url}?nonsense=1", "storage_failed"),
        (f"{database.url}-mistyped", "storage_failed"),
    ]:
        reply = host.expect_failure("append", "x.note", env={"TEAMLOG_STORE": url})
        assert reply["reason"] == reason and database.secret not in str(reply)
    host.start_team({"w": {}})
    for url in ("sqlite", f"{database.url}?schema=other"):
        assert (
            "move-log"
            in host.expect_failure("send", "w", "x", env={"TEAMLOG_STORE": url})["action"]
        )
    second_directory = host.root / "second"
    second_directory.mkdir()
    assert host.expect_failure("append", "x.note", cwd=second_directory)["reason"] == "store_taken"
    database.change_password()
    database.restart()
    host.expect_success("send", "w", "x", env={"TEAMLOG_STORE": database.url})
    # The host's TEAMLOG_STORE still has the old password.
    assert "password" in host.expect_failure("status")["error"]
    del host.variables["TEAMLOG_STORE"]
    host.deliver_message("w", "with the new password")


def test_a_move_to_postgres_and_back_keeps_the_digest(make_host, database):
    host = make_host("a", url=None)
    host.start_team({"w": {}})
    sent_ids = [host.deliver_message("w", "on SQLite")]
    assert host.expect_failure("move-log", stdin=database.url.encode())["reason"] == "team_running"
    host.expect_success("shutdown")
    host.expect_success("append", "x.note", "--team", "other", "--key", "once")
    before = host.expect_success("verify")
    moved = host.expect_success("move-log", env={"TEAMLOG_STORE": database.url})
    assert host.expect_success("verify") == before | {"projections": "match"}
    assert len(moved["teams"]) == 2
    assert host.get_status()["log"] == moved["log"] and database.secret not in str(moved)
    sqlite_bytes = Path(host.workspace.log_path).read_bytes()
    repeated = host.expect_success("append", "x.note", "--team", "other", "--key", "once")
    assert repeated["status"] == "already_stored"
    host.expect_success("restart")
    sent_ids.append(host.deliver_message("w", "on PostgreSQL"))
    host.expect_success("shutdown")
    after = host.expect_success("verify")
    assert Path(host.workspace.log_path).read_bytes() == sqlite_bytes
    assert (
        host.expect_success("move-log", "sqlite")["count"] == after["version"] - before["version"]
    )
    database.stop()
    assert host.expect_success("verify")["digest"] == after["digest"]
    assert host.list_received_ids("w") == sent_ids


def test_a_move_is_atomic_and_refuses_a_different_history(make_host, database):
    host = make_host("a", url=None)
    other = make_host("b")
    for team in ("first", "second"):
        host.expect_success("append", "x.ours", "--team", team)
    other.expect_success("append", "x.theirs", "--team", "second")
    assert host.expect_failure("move-log", database.url)["reason"] == "other_history"
    other.expect_success("purge", "--confirm")
    database.execute_sql("ALTER TABLE stored_events ADD CHECK (originator_id <> 'second')")
    assert "Nothing was stored" in host.expect_failure("move-log", database.url)["error"]
    assert (
        database.execute_sql("SELECT 1 FROM stored_events") == [] and not host.workspace.store_url
    )


def test_a_damaged_log_is_salvaged_to_sqlite(make_host, database):
    host = make_host("a")
    host.start_team({"w": {}})
    kept_id = host.expect_success("send", "w", "kept", "--until", "answered")["message_id"]
    host.deliver_message("w", "damaged")
    host.expect_success("shutdown")
    wait_until(lambda: not os.path.exists(host.workspace.socket_path))
    corruption_sql = (
        "convert_to(replace(convert_from(state, 'UTF8'), 'damaged', 'dmaaged'), 'UTF8')"
    )
    database.execute_sql(f"UPDATE stored_events SET state = {corruption_sql}")
    position = host.expect_failure("verify")["position"]
    host.has_damaged_log = True
    assert host.expect_success("rebuild", "--salvage")["count"] == position - 1
    del host.variables["TEAMLOG_STORE"]
    assert host.expect_success("verify")
    assert [message["message_id"] for message in host.list_inbox("w")] == [kept_id]
    assert host.expect_success("restart")["agents"]["w"]["resumed"]
    assert host.deliver_message("w", "after the salvage")
