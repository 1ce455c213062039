"""A tmux client that starts one short-lived process for each call, for the operator's own server.

A control client would count as attached, which changes how the operator's sessions and hooks
behave.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress

import psutil

from teamlog.infra.tmux.server import TmuxError, TmuxUnreachableError, build_tmux_command

_COMMAND_TIMEOUT_S = 2
_END_MARKER = "teamlog-end"
_NO_SERVER_MESSAGE = re.compile(
    r"no server running|No such file or directory|server exited|lost server"
)


class NoTmuxServerError(TmuxUnreachableError):
    """No tmux server is listening on the socket."""


def resolve_socket_path(environment: Mapping[str, str]) -> str:
    """Return the path of the tmux socket that a process with `environment` would connect to."""
    match = re.fullmatch(r"(.+),(\d+),-?\d+", environment.get("TMUX", ""), re.DOTALL)
    if not match:
        temporary_directory = environment.get("TMUX_TMPDIR") or "/tmp"
        return os.path.realpath(f"{temporary_directory}/tmux-{os.getuid()}/default")
    socket_path, server_pid = match.groups()
    base_directory = "/"
    if not os.path.isabs(socket_path):  # tmux keeps a relative path as it was given
        with suppress(psutil.Error):
            base_directory = psutil.Process(int(server_pid)).cwd()
    return os.path.realpath(os.path.join(base_directory, socket_path))


class SubprocessTmuxClient:
    """A `TmuxClient` that never attaches to a session."""

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path

    async def run(self, *commands: str) -> list[str]:
        """See `TmuxClient.run`. Raises `NoTmuxServerError` if the server is not running."""
        # If this process dies while it writes, the truncated script lacks its %endif and does not
        # parse, so none of it runs.
        script = "\n".join(["%if 1", *commands, "%endif", f"display -p {_END_MARKER}\n"])
        argv = build_tmux_command(self._socket_path, "-u", "source-file", "-")
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            raise TmuxUnreachableError from error
        try:
            async with asyncio.timeout(_COMMAND_TIMEOUT_S):
                stdout, stderr = await process.communicate(script.encode())
        except TimeoutError:
            raise TmuxUnreachableError from None
        finally:
            with suppress(ProcessLookupError):
                if process.returncode is None:
                    process.kill()
        lines = stdout.decode(errors="replace").split("\n")[:-1]
        error_message = stderr.decode(errors="replace").strip()
        if not lines or lines[-1] != _END_MARKER:
            if _NO_SERVER_MESSAGE.search(error_message):
                raise NoTmuxServerError
            raise TmuxUnreachableError
        if process.returncode:
            raise TmuxError(error_message)
        return lines[:-1]
