"""The paste guard and the paste marker, tested against a pane that records every byte.

Real tmux and the simulator's tmux must both pass.
"""

import asyncio
import random
import subprocess
from dataclasses import replace

import pytest

from teamlog.domain.delivery.rendering import render_message
from teamlog.domain.events.messages import MessageAccepted
from teamlog.infra.tmux import panes, session
from teamlog.infra.tmux.control_client import quote_argument
from teamlog.infra.tmux.keys import Keymap
from teamlog.infra.tmux.server import TmuxError, TmuxUnreachableError
from teamlog.infra.tmux.subprocess_client import NoTmuxServerError, SubprocessTmuxClient
from tests.hostile import HOSTILE_BODIES
from tests.simulation.loop import SimulatedEventLoop
from tests.simulation.machine import Machine, Process, patch_external_systems
from tests.simulation.timeline import Timeline


class RecordingProcess(Process):
    """The simulator's `cat > FILE`, or `exit 3`."""

    def receive_input(self, text):
        with open(self.cmdline()[-1].split()[-1], "a", newline="") as file:
            file.write(text)


class SimulatedMachine(Machine):
    def start_program(self, pane, argv):
        program = RecordingProcess(self, pane, argv)
        if argv[-1] == "exit 3":
            self.timeline.call_later(0.01, program.exit, 3)
        elif argv[0] == "sh":
            program.receive_input("")
        return program


async def wait_until(condition):
    for _ in range(1500):
        if await condition():
            return
        await asyncio.sleep(0.02)
    raise AssertionError("`condition` was still false after 1500 polls")


@pytest.fixture(params=["real", "simulated"])
def run_with_server(request, root):
    def run_scenario(scenario):
        """Return the result of `scenario(control, socket_path)` on a new tmux server."""
        socket_path = str(root / "tmux.sock")

        async def connect_and_run():
            # The simulator patches these two names in `session`, so they are accessed there.
            session.ensure_session(socket_path, "s")
            control = session.ControlClient(socket_path, "s", lambda _: None)
            result = await scenario(control, socket_path)
            return result, control

        async def run_in_real_tmux():
            try:
                result, control = await connect_and_run()
            finally:
                subprocess.run(["tmux", "-S", socket_path, "kill-server"], capture_output=True)
            await control._reader_task
            return result

        if request.param == "real":
            return asyncio.run(run_in_real_tmux())
        timeline = Timeline(random.Random(0))
        with (
            patch_external_systems(timeline),
            asyncio.Runner(
                loop_factory=lambda: SimulatedEventLoop(SimulatedMachine(timeline))
            ) as runner,
        ):
            return runner.run(connect_and_run())[0]

    return run_scenario


@pytest.fixture
def run_in_pane(root, run_with_server):
    def run_scenario(scenario):
        """Return the result of `scenario(control, pane, capture)`, and the pane's input bytes."""
        received_path = root / "received"

        async def has_received(suffix):
            return received_path.exists() and received_path.read_bytes().endswith(suffix)

        async def record_scenario(control, _):
            argv = ["sh", "-c", f"stty raw -echo; exec cat > {received_path}"]
            pane = await panes.open_window(control, "s", "w", "launch", "token", argv)
            assert await panes.open_window(control, "s", "w", "launch", "token", argv) == pane
            await wait_until(lambda: has_received(b""))
            result = await scenario(control, pane, await panes.capture_pane(control, pane))
            await control.run(f"copy-mode -q -t {pane.id} ; select-pane -e -t {pane.id}")
            await control.run(f"send-keys -l -t {pane.id} END")
            await wait_until(lambda: has_received(b"END"))
            assert await control.run("list-buffers") == []
            return result, received_path.read_bytes().removesuffix(b"END")

        return run_with_server(record_scenario)

    return run_scenario


@pytest.mark.parametrize("run_with_server", ["real"], indirect=True)
def test_any_text_passes_through_control_mode_unchanged(run_with_server, root):
    text = "".join(HOSTILE_BODIES).replace("\0", "")

    async def scenario(control, _):
        await control.run(f"set-buffer -b text -- {quote_argument(text)}")
        await control.run(f"save-buffer -b text {quote_argument(str(root / 'buffer'))}")

    run_with_server(scenario)
    assert (root / "buffer").read_bytes() == text.encode()


def test_a_rendered_message_is_pasted_unchanged(run_in_pane):
    """tmux 3.7 escapes control characters in a paste with vis(3). A rendered text has none."""
    messages = [MessageAccepted("m", "w", "operator", body) for body in HOSTILE_BODIES]
    text = "".join(render_message(message) for message in messages) * 100

    async def scenario(control, pane, capture):
        was_pasted = await panes.paste_text(control, pane, capture, 7, text)
        paste_marker = await panes.read_paste_marker(control, pane, 7)
        return was_pasted, paste_marker

    assert run_in_pane(scenario) == ((True, "done"), (text.replace("\n", "\r") + "\r").encode())


def test_a_paste_after_its_marker_was_read_is_rejected(run_in_pane):
    async def scenario(control, pane, capture):
        paste_marker = await panes.read_paste_marker(control, pane, 7)
        was_pasted = await panes.paste_text(control, pane, capture, 7, "x")
        return paste_marker, was_pasted

    assert run_in_pane(scenario) == ((None, False), b"")


def test_a_repeated_paste_is_applied_once(run_in_pane):
    async def scenario(control, pane, capture):
        return [await panes.paste_text(control, pane, capture, 7, "x") for _ in range(2)]

    assert run_in_pane(scenario) == ([True, False], b"x\r")


@pytest.mark.parametrize(
    "change",
    [
        "copy-mode",
        "select-pane -d",
        "setw synchronize-panes on",
        "set -p @birth x",
        "cursor",
        "pid",
    ],
)
def test_a_change_since_the_capture_rejects_pastes_and_keys(run_in_pane, change):
    async def scenario(control, pane, capture):
        if change == "cursor":
            capture = replace(capture, cursor_x=capture.cursor_x + 1)
        elif change == "pid":
            pane = replace(pane, pid=1)
        else:
            await control.run(change)
        await panes.press_key(control, pane, capture, 6, "Enter")
        was_pasted = await panes.paste_text(control, pane, capture, 7, "x")
        await control.run(f"set -p -t {pane.id} @birth {quote_argument('launch')}")
        return was_pasted

    assert run_in_pane(scenario) == (False, b"")


def test_keys_are_sent_as_the_expected_bytes(run_in_pane):
    async def scenario(control, pane, capture):
        for position, key in enumerate(["Submit", "Escape", "Clear"]):
            await panes.press_key(
                control, pane, await panes.capture_pane(control, pane), position, key
            )

    assert run_in_pane(scenario)[1] == b"\x1b[I\r\x1b" + b"\x15\x7f" * 100


def test_a_keymap_replaces_the_default_keys(run_in_pane):
    keymap = Keymap(submit="\x1b[13;5u", interrupt="\x03", before_paste="i")

    async def scenario(control, pane, capture):
        await panes.paste_text(control, pane, capture, 0, "text", keymap=keymap)
        for position, key in enumerate(["Submit", "Interrupt"], start=1):
            await panes.press_key(
                control, pane, await panes.capture_pane(control, pane), position, key, keymap
            )

    assert run_in_pane(scenario)[1] == b"itext\x1b[13;5u" + b"\x1b[I\x1b[13;5u" + b"\x03"


def test_a_pane_of_another_launch_is_not_captured_fenced_or_closed(run_in_pane):
    async def scenario(control, pane, capture):
        former_pane = replace(pane, launch_id="former")
        for operation in (
            panes.capture_pane(control, former_pane),
            panes.read_paste_marker(control, former_pane, 7),
        ):
            with pytest.raises(panes.PaneNotFoundError):
                await operation
        await panes.close_pane(control, former_pane)
        former_panes = await panes.list_launch_panes(control, "s", "former")
        is_unchanged = await panes.capture_pane(control, pane) == capture
        return former_panes, is_unchanged

    assert run_in_pane(scenario) == (([], True), b"")


def test_a_dead_pane_reports_its_exit_status_and_closing_the_last_pane_keeps_the_server(
    run_with_server,
):
    async def scenario(control, socket_path):
        pane = await panes.open_window(control, "s", "w", "b", "token", ["sh", "-c", "exit 3"])

        async def is_dead():
            return await control.run(f'display -p -t {pane.id} "#{{pane_dead}}"') == ["1"]

        await wait_until(is_dead)
        with pytest.raises(panes.PaneNotFoundError, match=r"status 3|process ended"):
            await panes.capture_pane(control, pane)
        with pytest.raises(TmuxError):
            await control.run("capture-pane -p -t %99")
        await panes.close_pane(control, pane)
        with pytest.raises((TmuxUnreachableError, TmuxError)):
            await panes.list_launch_panes(control, "s", "b")
        await SubprocessTmuxClient(socket_path).run("set -s @kept 1")
        assert await SubprocessTmuxClient(socket_path).run(
            "show -sqv @kept", "show -sqv @other"
        ) == ["1"]
        with pytest.raises(NoTmuxServerError):
            await SubprocessTmuxClient(socket_path + "2").run("show -sqv @kept")

    run_with_server(scenario)
