"""A persistent control-mode tmux client. It runs a command in 0.1 ms and reports pane output."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from teamlog.infra.tmux.server import (
    DETACHED_COLUMNS,
    DETACHED_ROWS,
    TmuxError,
    TmuxUnreachableError,
    build_tmux_command,
)

_COMMAND_TIMEOUT_S = 10
_MAX_LINE_BYTES = 1 << 24
_SPECIAL_CHARACTER = re.compile(r'[\x00-\x1f\x7f"\\$~]')
_PANE_NOTIFICATIONS = (b"%output ", b"%pane-mode-changed ")
_TRAILING_CAPTURE_COMMAND = re.compile(r"capture-pane -p ([-\w% ]+)\Z")
_ESCAPE_SEQUENCE = re.compile(rb"\\([0-7]{3}|.)")
# tmux can miss the SIGCHLD of a pane. The end of another child makes it collect every exit status.
COLLECT_EXITS_COMMAND = "run-shell true"
# tmux uses the size of an `ignore-size` client only while no other client is attached. Setting it
# resizes every window at once, whereas a detach resizes only the current window.
_RESTORE_SIZE_COMMAND = f"refresh-client -C {DETACHED_COLUMNS}x{DETACHED_ROWS}\n".encode()


def quote_argument(argument: str) -> str:
    """Quote any text as one tmux argument. A command that expands formats still expands `#`."""
    escaped = _SPECIAL_CHARACTER.sub(lambda match: f"\\{ord(match[0]):03o}", argument)
    return f'"{escaped}"'


def _decode_escape_sequence(match: re.Match[bytes]) -> bytes:
    # A screen contains no control character that tmux escapes with a letter, such as `\n`.
    is_octal = len(match[1]) == 3
    if is_octal:
        return bytes([int(match[1], 8)])
    return match[1]


@dataclass
class _PendingRequest:
    """A call of `ControlClient.run` whose output is incomplete."""

    result: "asyncio.Future[list[str]]"
    lines: list[str] = field(default_factory=list)
    error: str | None = None


class ControlClient:
    """A `TmuxClient` that attaches to one session. It connects, and reconnects, on demand."""

    def __init__(
        self, socket_path: str, session_name: str, on_pane_changed: Callable[[str | None], None]
    ) -> None:
        """`on_pane_changed` receives the id of a pane that changed, or None if any may have."""
        # Attaching moves the focus, so the hooks of dead panes must run first. See `panes`.
        attach_arguments = ("attach-session", "-f", "ignore-size", "-t", f"={session_name}")
        self._argv = build_tmux_command(
            socket_path, "-u", "-C", *COLLECT_EXITS_COMMAND.split(), ";", *attach_arguments
        )
        self._on_pane_changed = on_pane_changed
        self._end_marker = "end-" + os.urandom(8).hex()
        self._pending_requests: deque[_PendingRequest] = deque()
        self._process: asyncio.subprocess.Process | None = None
        self._connect_lock = asyncio.Lock()

    async def run(self, *commands: str) -> list[str]:
        """See `TmuxClient.run`."""
        process = self._process or await self._start_process()
        assert process.stdin
        request = _PendingRequest(result=asyncio.get_running_loop().create_future())
        self._pending_requests.append(request)
        lines = [self._redirect_capture(command_list) for command_list in commands]
        # A command list replies with any number of blocks, so a marker delimits the reply.
        lines.append(f"display -p {self._end_marker}\n")
        process.stdin.write("\n".join(lines).encode())
        try:
            async with asyncio.timeout(_COMMAND_TIMEOUT_S):
                return await request.result
        except TimeoutError:
            raise TmuxUnreachableError from None

    def _redirect_capture(self, command_list: str) -> str:
        """Rewrite a trailing `capture-pane -p` to print through a buffer.

        Before 3.6, tmux never frees a capture that it prints to a control client. It does free a
        buffer.
        """
        match = _TRAILING_CAPTURE_COMMAND.search(command_list)
        if not match:
            return command_list
        buffer = f"-b {self._end_marker}"
        terminator = quote_argument(self._end_marker + "\\")
        return (
            f"{command_list[: match.start()]}capture-pane {buffer} {match[1]} ; "
            f"set-buffer -a {buffer} {terminator} ; show-buffer {buffer} ; delete-buffer {buffer}"
        )

    def _decode_block(self, block: bytes) -> list[str]:
        """Return the lines of a reply block.

        Before 3.4, tmux escapes a buffer that it prints. The backslash that terminates a capture is
        then doubled.
        """
        content, terminator, remainder = block.partition(f"{self._end_marker}\\".encode())
        if remainder == b"\\\n":
            content = _ESCAPE_SEQUENCE.sub(_decode_escape_sequence, content)
        if not content and not terminator:
            return []
        return content.removesuffix(b"\n").decode(errors="replace").split("\n")

    async def _start_process(self) -> asyncio.subprocess.Process:
        async with self._connect_lock:
            if not self._process:
                try:
                    self._process = await asyncio.create_subprocess_exec(
                        *self._argv,
                        stdin=asyncio.subprocess.PIPE,
                        stdout=asyncio.subprocess.PIPE,
                        stderr=asyncio.subprocess.DEVNULL,
                        limit=_MAX_LINE_BYTES,
                    )
                except OSError as error:
                    raise TmuxUnreachableError from error
                self._reader_task = asyncio.create_task(self._read_output(self._process))
            return self._process

    async def _read_output(self, process: asyncio.subprocess.Process) -> None:
        """Dispatch replies and notifications until `process` exits, then fail pending requests."""
        assert process.stdout and process.stdin
        was_attached = False
        try:
            while line := await process.stdout.readline():
                if line.startswith(_PANE_NOTIFICATIONS):
                    self._on_pane_changed(line.split(maxsplit=2)[1].decode())
                elif line.startswith(b"%begin "):
                    await self._read_block(process.stdout, line.removeprefix(b"%begin"))
                elif line.startswith(b"%session-changed "):
                    was_attached = True
                    process.stdin.write(_RESTORE_SIZE_COMMAND)
                elif line.startswith(b"%client-detached "):
                    process.stdin.write(_RESTORE_SIZE_COMMAND)
                elif b"window-close " in line:
                    self._on_pane_changed(None)
        finally:
            self._process = None
            process.stdin.close()
            while self._pending_requests:
                request = self._pending_requests.popleft()
                if not request.result.done():
                    request.result.set_exception(TmuxUnreachableError())
            if was_attached:
                self._on_pane_changed(None)
        await process.wait()

    async def _read_block(self, output: asyncio.StreamReader, header: bytes) -> None:
        """Read one reply block, and add it to the oldest pending request.

        `header` is the time, command number and flags, which the block's last line repeats.
        """
        terminators = (b"%end" + header, b"%error" + header, b"")
        block_lines = []
        while (line := await output.readline()) not in terminators:
            block_lines.append(line)
        is_unsolicited = header.endswith(b" 0\n")  # flags 0: this client did not send the command
        if not self._pending_requests or is_unsolicited:
            return
        request = self._pending_requests[0]
        lines = self._decode_block(b"".join(block_lines))
        if line.startswith(b"%error"):
            request.error = request.error or " ".join(lines)
        elif lines != [self._end_marker]:
            request.lines += lines
        else:
            self._complete_oldest_request()

    def _complete_oldest_request(self) -> None:
        request = self._pending_requests.popleft()
        if request.result.cancelled():
            return
        if request.error is not None:
            request.result.set_exception(TmuxError(request.error))
        else:
            request.result.set_result(request.lines)

    def close(self) -> None:
        """Terminate the client process. The server keeps running."""
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()
