"""Runs one of the operator's commands in a shell, so that nothing that it starts outlives it."""

import asyncio
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from teamlog.domain.approvals.masking import mask_secrets
from teamlog.domain.git.results import CommandResult
from teamlog.infra.processes import tree

_MAX_OUTPUT_BYTES = 100 << 20
_TAIL_CHARACTERS = 4000
# More than the tail is masked, so that the cut cannot split a secret.
_BUFFERED_BYTES = 1 << 15
_DRAIN_TIMEOUT_S = 0.5  # a daemon that the command started can keep the output pipe open
# The shell's stdin is a pipe from the coordinator. When that closes, even because the coordinator
# was killed, the background job kills the command's process group. Without `-e`, only the last
# line of a command would decide its exit code.
_WRAPPER_SCRIPT = """
exec 3<&0 <"$2"
{ read -r line <&3; kill -KILL 0; } >/dev/null 2>&1 &
exec /bin/sh -ec "$1" 3<&-
"""


class _OutputTail(asyncio.Protocol):
    """Keeps the end of a pipe's data, and counts all of it."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.data = b""
        self.closed: asyncio.Future[None] = loop.create_future()
        self.limit_exceeded: asyncio.Future[None] = loop.create_future()
        self._byte_count = 0

    def data_received(self, data: bytes) -> None:
        self.data = (self.data + data)[-_BUFFERED_BYTES:]
        self._byte_count += len(data)
        if self._byte_count > _MAX_OUTPUT_BYTES and not self.limit_exceeded.done():
            self.limit_exceeded.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def run_shell_command(
    command: str,
    directory: Path,
    environment: Mapping[str, str],
    timeout_s: float,
    input_bytes: bytes = b"",
) -> CommandResult:
    """Run `command` in `directory`, with `input_bytes` on stdin. Canceling the call kills it."""
    with TemporaryFile() as input_file:
        input_file.write(input_bytes)
        input_file.seek(0)
        return await _run_with_input(
            command, directory, environment, timeout_s, input_file.fileno()
        )


async def _run_with_input(
    command: str,
    directory: Path,
    environment: Mapping[str, str],
    timeout_s: float,
    file_descriptor: int,
) -> CommandResult:
    start_time = time.monotonic()
    output_read_descriptor, output_write_descriptor = os.pipe()
    output_pipe = os.fdopen(output_read_descriptor, "rb", buffering=0)
    # These are not asyncio's own pipes, because `process.wait` would wait for those to close.
    input_read_descriptor, input_write_descriptor = os.pipe()
    input_pipe = os.fdopen(input_write_descriptor, "wb", buffering=0)
    try:
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WRAPPER_SCRIPT, "sh", command, f"/dev/fd/{file_descriptor}"),
            pass_fds=[file_descriptor],
            stdin=input_read_descriptor,
            stdout=output_write_descriptor,
            stderr=output_write_descriptor,
            cwd=directory,
            env=environment,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        output_pipe.close()
        input_pipe.close()
        return CommandResult(command=command, exit_code=None, error=f"could not start: {error}")
    finally:
        os.close(output_write_descriptor)
        os.close(input_read_descriptor)

    transport, output = await asyncio.get_running_loop().connect_read_pipe(_OutputTail, output_pipe)
    try:
        try:
            error_text = await _wait_for_exit(process, output, timeout_s)
        finally:
            if process.returncode is None:
                tree.kill_tree(process.pid)
            input_pipe.close()
        duration_s = round(time.monotonic() - start_time, 3)
        await asyncio.wait([output.closed], timeout=_DRAIN_TIMEOUT_S)
    finally:
        transport.close()
    text = mask_secrets(output.data.decode(errors="replace"), environment)
    return CommandResult(
        command=command,
        exit_code=None if error_text else process.returncode,
        duration_s=duration_s,
        output=text.rstrip()[-_TAIL_CHARACTERS:],
        error=error_text,
    )


async def _wait_for_exit(
    process: asyncio.subprocess.Process, output: _OutputTail, timeout_s: float
) -> str | None:
    """Return None once `process` has exited by itself, or else why it has no exit code."""
    exited: asyncio.Future[Any] = asyncio.create_task(process.wait())
    await asyncio.wait(
        [exited, output.limit_exceeded], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
    )
    if output.limit_exceeded.done():
        return f"was killed after it printed over {_MAX_OUTPUT_BYTES >> 20} MiB"
    if process.returncode is None:
        return f"was killed after {timeout_s:g} s, its timeout"
    if process.returncode < 0:
        return f"was killed by a signal ({signal.strsignal(-process.returncode)})"
    return None
