"""Fuzz argument quoting and reply parsing on a real tmux server, with both tmux clients."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from teamlog.infra.tmux import panes
from teamlog.infra.tmux.control_client import ControlClient, quote_argument
from teamlog.infra.tmux.server import (
    TmuxClient,
    TmuxError,
    TmuxUnreachableError,
    build_tmux_command,
    ensure_session,
    kill_server,
)
from teamlog.infra.tmux.subprocess_client import SubprocessTmuxClient
from tests.environment import wait_until
from tests.fuzz.strategies import generate_text

SYNTAX_TOKENS = [
    *"\"'\\$~#;{}%\n\r\t -",
    "#{pane_id}",
    "${HOME}",
    "%if",
    "%endif",
    "\\;",
    "\\000",
    "\x1b",
]
PROTOCOL_LINES = [
    "%begin 1 2 1",
    "%end 1 2 1",
    "%error 1 2 1",
    "%output %0 x",
    "%exit",
    "%window-close ",
]
PROTOCOL_LINES += ["teamlog-end"]
SCREEN_TOKENS = [
    "\\",
    "\\033",
    "\\n",
    "$x",
    "\n",
    "\t",
    "─" * 100,
    "日",
    "\x1b[2m",
    "\x1b[31m",
    "\x1b(0q",
]
ARGUMENTS = generate_text(SYNTAX_TOKENS).map(lambda text: text.replace("\0", "")).filter(bool)
REPLY_LINES = st.lists(st.sampled_from([*PROTOCOL_LINES, "", " ", "é"]), min_size=1, max_size=5)


class TmuxServer(NamedTuple):
    socket: str
    tmux: TmuxClient
    run_coroutine: Callable


@pytest.fixture(scope="module", params=["control", "subprocess"])
def server(request):
    with tempfile.TemporaryDirectory(prefix="tl-") as directory, asyncio.Runner() as runner:
        socket = f"{directory}/tmux.sock"
        ensure_session(socket, "s")
        control_client = ControlClient(socket, "s", lambda _: None)
        runner.run(control_client.run())
        tmux = control_client if request.param == "control" else SubprocessTmuxClient(socket)
        yield TmuxServer(socket=socket, tmux=tmux, run_coroutine=runner.run)
        kill_server(socket)
        runner.run(asyncio.wait([control_client._reader_task]))


def read_buffer(server):
    return subprocess.check_output(build_tmux_command(server.socket, "save-buffer", "-b", "b", "-"))


@given(ARGUMENTS)
@example("a\n   b\n# c")
def test_a_quoted_argument_is_passed_verbatim_and_executes_nothing(server, text):
    assert server.run_coroutine(server.tmux.run(f"set-buffer -b b -- {quote_argument(text)}")) == []
    assert read_buffer(server) == text.encode()


@given(st.lists(st.tuples(REPLY_LINES, st.booleans()), min_size=1, max_size=3))
def test_concurrent_calls_get_their_own_replies_even_if_these_contain_protocol_lines(server, calls):
    def run_call(lines, should_fail):
        commands = [f"display -p -- {quote_argument(line.replace('%', '%%'))}" for line in lines]
        if should_fail:
            commands.append("kill-pane -t %999")
        return server.tmux.run(" ; ".join(commands))

    async def run_concurrently():
        return await asyncio.gather(*(run_call(*call) for call in calls), return_exceptions=True)

    replies = server.run_coroutine(run_concurrently())
    for (lines, should_fail), reply in zip(calls, replies, strict=True):
        if should_fail:
            assert isinstance(reply, TmuxError)
        else:
            assert reply == lines


def test_a_truncated_subprocess_client_script_executes_nothing(server, monkeypatch):
    communicate = asyncio.subprocess.Process.communicate
    server.run_coroutine(server.tmux.run("set-buffer -b b before"))

    def send_truncated_script(client, script):
        return communicate(client, script[: script.index(b"CUT")])

    monkeypatch.setattr(asyncio.subprocess.Process, "communicate", send_truncated_script)
    with pytest.raises(TmuxUnreachableError):
        server.run_coroutine(
            SubprocessTmuxClient(server.socket).run("set-buffer -b b after", "display -p CUT")
        )
    assert read_buffer(server) == b"before"


def test_a_paste_to_a_closed_pane_returns_false(server):
    async def paste_to_closed_pane():
        pane = await panes.open_window(server.tmux, "s", "w", "closes", "token", ["cat", "-"])
        await panes.open_window(server.tmux, "s", "w", "stays", "token", ["cat", "-"])
        capture = await panes.capture_pane(server.tmux, pane)
        await panes.close_pane(server.tmux, pane)
        return await panes.paste_text(server.tmux, pane, capture, 1, "x")

    assert server.run_coroutine(paste_to_closed_pane()) is False


def open_pane_with_text(server, text):
    """Open a pane that prints `text` and then discards its input."""
    script = 'printf %s "$0"; stty raw -echo; exec cat >/dev/null'
    launch_id = f"b{os.urandom(6).hex()}"
    argv = ["sh", "-c", script, text]
    pane = server.run_coroutine(panes.open_window(server.tmux, "s", "w", launch_id, "token", argv))
    wait_until(lambda: psutil.Process(pane.pid).name() == "cat")
    return pane


@settings(max_examples=settings().max_examples // 5)
@given(generate_text([*SCREEN_TOKENS, *PROTOCOL_LINES], max_size=60))
def test_a_capture_equals_the_output_of_capture_pane(server, text):
    pane = open_pane_with_text(server, text.replace("\0", ""))
    argv = build_tmux_command(server.socket, "-u", "capture-pane", "-p", "-e", "-t", pane.id)
    lines = server.run_coroutine(panes.capture_pane(server.tmux, pane)).lines
    assert lines == subprocess.check_output(argv).decode(errors="replace").split("\n")[:-1]
    assert server.run_coroutine(server.tmux.run("list-buffers -F '#{buffer_name}'")) in ([], ["b"])


def test_captures_and_pastes_leak_no_tmux_memory(server):
    """The limits are below what tmux would leak with the commands that teamlog avoids.

    `if-shell` would leak 8 MB with the subprocess client and 1 MB with the control client.
    `capture-pane -p` would leak 6 MB.
    """
    tmux = server.tmux
    if isinstance(tmux, SubprocessTmuxClient):
        text = "x" * 100_000
        paste_count = 100
        max_growth_bytes = 4 << 20
    else:
        text = "x"
        paste_count = 600
        max_growth_bytes = 1 << 19
    pane = open_pane_with_text(server, "─" * 4000)
    rss_samples = []
    server.run_coroutine(tmux.run("set -s message-limit 1"))
    for position in range(paste_count):
        capture = server.run_coroutine(panes.capture_pane(tmux, pane))
        assert server.run_coroutine(panes.paste_text(tmux, pane, capture, position, text))
        rss_samples.append(psutil.Process(pane.pid).parent().memory_info().rss)
    assert rss_samples[-1] - rss_samples[paste_count // 5] < max_growth_bytes
