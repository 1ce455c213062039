"""In-place upgrades of an installation while its team runs. These tests need the git history."""

import subprocess
import sys
import venv
from pathlib import Path

import click
import pytest

from tests.environment import is_running, wait_until
from tests.scripts import FOREVER_MS, build_rules

REPOSITORY = Path(__file__).parents[2]
DEPENDENCY_DIRECTORY = Path(click.__file__).parents[1]  # the site-packages that the tests use
COMMIT_BY_VERSION = {"0.1.0": "3b2e97e", "0.2.0": "9b749f1", "0.3.0": "5cac2f5"}


def build_wheel(source_directory, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory]
    subprocess.run(command, cwd=source_directory, check=True, capture_output=True)
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def build_release(commit, directory):
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    return build_wheel(directory, directory / "dist")


class Installation:
    """A virtual environment that takes its dependencies from that of the tests."""

    def __init__(self, directory):
        venv.create(directory, symlinks=True)
        (site_packages,) = directory.glob("lib/*/site-packages")
        (site_packages / "dependencies.pth").write_text(str(DEPENDENCY_DIRECTORY))
        self._python = directory / "bin/python"
        self.executable = str(directory / "bin/teamlog")

    def run_pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--python", self._python, *arguments]
        subprocess.run(command, check=True, capture_output=True)

    def install(self, wheel):
        self.run_pip("install", "--upgrade", "--no-deps", "--no-index", "--no-compile", wheel)


@pytest.fixture(scope="module")
def current_wheel(tmp_path_factory):
    return build_wheel(REPOSITORY, tmp_path_factory.mktemp("dist"))


@pytest.mark.parametrize("version", COMMIT_BY_VERSION)
def test_an_upgrade_keeps_open_routes_and_queued_messages(root, make_env, current_wheel, version):
    installation = Installation(root / "venv")
    installation.install(build_release(COMMIT_BY_VERSION[version], root / "source"))
    env = make_env(teamlog=installation.executable)
    assert version in env.run_cli("--version").stdout
    env.start_team({"w": build_rules(owe={"reply": "Resumed"}, long={"turn_ms": FOREVER_MS})})
    env.deliver_message("w", "long")
    wait_until(lambda: env.list_events("message.confirmed"))
    env.send_message("w", "queued")

    installation.install(current_wheel)
    assert version not in env.run_cli("--version").stdout
    assert env.get_status()["open_routes"] == 2
    env.expect_success("restart")
    results = env.expect_success("wait", "r1", "r2", "--timeout", "40")["results"]
    assert [result["body"] for result in results] == ["Resumed", "Done: queued"]
    assert env.expect_success("verify")["version"] > 0


def test_an_uninstalled_coordinator_exits_and_the_next_installation_resumes_delivery(
    root, make_env, current_wheel
):
    installation = Installation(root / "venv")
    installation.install(current_wheel)
    env = make_env(teamlog=installation.executable)
    env.start_team({"w": {}})
    env.run_pane_command("w", "copy-mode")
    message_id = env.send_message("w", "held")
    env.wait_for_reason(message_id, "copy_mode")
    old_pid = env.get_coordinator_pid()
    pane_id = env.get_agent("w")["pane_id"]

    installation.run_pip("uninstall", "--yes", "teamlog")
    wait_until(lambda: not is_running(old_pid))
    assert not env.read_coordinator_log()
    installation.install(current_wheel)
    env.tmux.cmd("send-keys", "-t", pane_id, "-X", "cancel")
    wait_until(lambda: env.list_events("message.confirmed", message_id=message_id))
    # A successor that starts while pip is still writing fails to import, and is started again.
    Path(env.workspace.coordinator_log_path).write_text("")
