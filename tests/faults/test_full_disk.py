"""A real full disk: a small tmpfs in a private mount namespace.

Each test runs this module as a script inside the namespace, with the name of a scenario function.
"""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.environment import Environment, is_running, wait_until
from tests.reboot import suspend_coordinator

UNSHARE_COMMAND = ["unshare", "--mount", "--map-root-user"]
MOUNT_SCRIPT = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"'
CPU_SAMPLE_DURATION_S = 3
BACKLOG_MESSAGE_COUNT = 2000  # makes the CPU time of each failed write measurable


def fill_disk(mount_point):
    with (
        open(mount_point / "filler", "ab", buffering=0) as filler_file,
        pytest.raises(OSError) as raised,
    ):
        while True:
            filler_file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC


def send_until_rejected(env, sent_ids, expected_error="disk is full"):
    """Send until a write fails, since SQLite's existing files still have free pages."""
    while (reply := env.send_command("send", to="w", content="x" * 3000))["ok"]:
        sent_ids.append(reply["message_id"])
    assert reply["reason"] == "storage_failed" and expected_error in reply["error"], reply


def assert_low_cpu_usage(env):
    supervisor = psutil.Process(env.list_coordinator_pids()[0]).parent()

    def get_cpu_time_s():
        processes = [supervisor, *supervisor.children()]
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    initial_cpu_time_s = get_cpu_time_s()
    time.sleep(CPU_SAMPLE_DURATION_S)
    cpu_time_s = get_cpu_time_s() - initial_cpu_time_s
    assert cpu_time_s < CPU_SAMPLE_DURATION_S / 5, (
        f"the coordinator used {cpu_time_s} s of CPU time"
    )


def run_delivery_scenario(root, signal_name):
    """Fill the disk, send `signal_name` to the coordinator unless it is "none", then free space.

    The transcripts and coordinator.log are on another disk, so that excessive logging is visible.
    """
    env = Environment(root)
    mount_point = root / "state"
    try:
        env.start_team({"w": {}})
        for name in ("coordinator.log", "fake-transcripts"):
            original_path = f"{env.workspace.directory}/{name}"
            subprocess.run(["mv", original_path, root], check=True)
            os.symlink(root / name, original_path)
        with suspend_coordinator(env):
            pass  # the next supervisor opens the moved file
        sent_ids = [env.deliver_message("w", "before")]
        env.wait_until_idle()
        env.run_pane_command("w", "copy-mode")
        sent_ids.append(env.send_message("w", "waits"))
        backlog_event = {"event": "message.accepted", "recipient": "leader", "content": "x"}
        backlog_line = f"{json.dumps(backlog_event)}\n".encode()
        env.expect_success("append", stdin=backlog_line * BACKLOG_MESSAGE_COUNT)
        env.expect_success("send", "leader", "expires", "--kind", "fyi", "--deadline", "2")
        fill_disk(mount_point)
        send_until_rejected(env, sent_ids)
        env.run_pane_command("w", "copy-mode", "-q")
        if signal_name != "none":
            env.kill_coordinator(signal.Signals[signal_name])
        for _ in range(3):
            fill_disk(mount_point)
            reply = env.expect_failure("send", "w", "refused " * 10_000)
            assert reply["reason"] == "storage_failed" and "free space" in reply["action"], reply
        time.sleep(4)  # the deadline passes, and the MCP SDK has loaded
        assert_low_cpu_usage(env)
        assert len(env.read_coordinator_log().splitlines()) <= 3, env.read_coordinator_log()
        (mount_point / "filler").unlink()
        # Delivery resumes without a write command.
        wait_until(lambda: sent_ids[-1] in env.list_received_ids("w"))
        sent_ids.append(env.deliver_message("w", "after"))
        wait_until(lambda: env.list_events("message.failed"))
        wait_until(lambda: sent_ids[-1] in env.list_received_ids("w"))
        recipients = [message["recipient"] for message in env.get_status()["queued_messages"]]
        assert recipients.count("leader") == BACKLOG_MESSAGE_COUNT
        assert env.list_received_ids("w") == sent_ids
        assert len(env.list_events("message.failed")) == 1
        assert not env.list_events("message.uncertain")
        assert not env.find_verification_error()
    finally:
        (mount_point / "filler").unlink(missing_ok=True)
        env.close()


def run_stop_scenario(root, variant):
    env = Environment(root)
    mount_point = root / "state"
    try:
        env.start_team({"a": {"stubborn_child": True}, "b": {}, "w": {}})
        pids = {name: env.get_agent(name)["pid"] for name in "abw"}
        children = psutil.Process(pids["a"]).children(recursive=True)
        env.run_pane_command("w", "copy-mode")
        sent_ids = [env.send_message("w", "waits")]
        if variant == "reopened":  # closing the log deletes the files that a reader needs
            with suspend_coordinator(env):
                fill_disk(mount_point)
                assert [*env.get_status()["agents"]] == ["a", "b", "w"]
        fill_disk(mount_point)
        send_until_rejected(env, sent_ids, expected_error="disk")
        fill_disk(mount_point)
        assert env.get_status()["agents"]["a"]["status"] == "idle"
        assert env.expect_success("stop-agent", "B")["agent_id"] == "b"
        assert not is_running(pids["b"])
        assert is_running(pids["a"])
        assert env.run_cli("shutdown").returncode == 0
        assert not any(map(is_running, [*pids.values(), *(child.pid for child in children)]))
        wait_until(lambda: env.get_status()["agents"]["a"]["status"] in ("dead", "stopped"))
        (mount_point / "filler").unlink()
        wait_until(lambda: env.run_json("restart")["ok"])
        wait_until(lambda: env.list_received_ids("w") == sent_ids, 60)
        assert not env.find_verification_error()
    finally:
        (mount_point / "filler").unlink(missing_ok=True)
        env.close()


@pytest.mark.parametrize("signal_name", ["none", "SIGKILL", "SIGTERM"])
def test_a_full_disk_loses_no_message_and_delivery_resumes_when_space_is_freed(root, signal_name):
    run_on_small_disk(run_delivery_scenario, root, signal_name)


@pytest.mark.parametrize("variant", ["none", "reopened"])
def test_status_stop_agent_and_shutdown_work_on_a_full_disk(root, variant):
    run_on_small_disk(run_stop_scenario, root, variant)


def run_on_small_disk(run_scenario, root, variant):
    """Call `run_scenario(root, variant)` in a subprocess in which `root/state` is a tmpfs."""
    mount_point = root / "state"
    mount_point.mkdir()
    mount_command = [*UNSHARE_COMMAND, "sh", "-c", MOUNT_SCRIPT, mount_point]
    if sys.platform != "linux" or subprocess.run([*mount_command, "true"]).returncode:
        pytest.skip("this user may not mount a tmpfs")
    scenario_command = [sys.executable, "-m", __name__, run_scenario.__name__, root, variant]
    subprocess.run([*mount_command, *scenario_command], cwd=Path(__file__).parents[2], check=True)


if __name__ == "__main__":
    scenario_name, root_path, scenario_variant = sys.argv[1:]
    globals()[scenario_name](Path(root_path), scenario_variant)
