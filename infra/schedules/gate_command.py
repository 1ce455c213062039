"""Runs a schedule's gate: a shell command whose exit status decides whether a run is needed."""

import asyncio
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from teamlog.infra.processes import tree

GATE_TIMEOUT_S = 120

_MAX_OUTPUT_BYTES = 100_000
_READ_CHUNK_BYTES = 1 << 16
_KILL_TIMEOUT_S = 1


class GateClosedError(Exception):
    """The gate did not exit with status 0. The message is stored as the cause of the skip."""


async def run_gate_command(
    command: str, directory: str, environment: dict[str, str], timeout_s: float = GATE_TIMEOUT_S
) -> str:
    """Run `command` in `directory`, and return its standard output, truncated if it is long.

    Raises `GateClosedError` if it cannot start, exceeds `timeout_s`, or exits with an error.
    """
    try:
        process = await asyncio.create_subprocess_shell(
            command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, cwd=directory, env=environment
        )
    except (OSError, ValueError) as error:
        raise GateClosedError(f"its gate could not start: {error}") from None
    assert process.stdout
    output = b""
    dropped_bytes = 0
    try:
        async with asyncio.timeout(timeout_s):
            while chunk := await process.stdout.read(_READ_CHUNK_BYTES):
                remaining_bytes = _MAX_OUTPUT_BYTES - len(output)
                output += chunk[:remaining_bytes]
                dropped_bytes += len(chunk[remaining_bytes:])
            exit_status = await process.wait()
    except TimeoutError:
        raise GateClosedError(f"its gate took over {timeout_s:g} s") from None
    finally:
        if process.returncode is None:
            tree.kill_tree(process.pid)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), _KILL_TIMEOUT_S)
    if exit_status:
        raise GateClosedError(f"its gate exited with status {exit_status}")
    text = output.decode(errors="replace").strip()
    if dropped_bytes:
        text += f"\n[cut: {dropped_bytes:,} more bytes]"
    return text
