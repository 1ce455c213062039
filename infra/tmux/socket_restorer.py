"""Restores the socket file of a team's tmux server after it has been deleted."""

import os
import signal
import time
from contextlib import suppress

import psutil

_BIND_TIMEOUT_S = 1
_BIND_POLL_INTERVAL_S = 0.005


class SocketRestorer:
    """Makes tmux servers bind their deleted sockets again."""

    def __init__(self) -> None:
        # Cached, because a search for a server reads the whole process table.
        self._paths_without_server: set[str] = set()

    def restore_socket(self, path: str) -> None:
        """If `path` is missing and its server runs, return once the server has bound it again."""
        if os.path.exists(path):
            self._paths_without_server.discard(path)
        elif path not in self._paths_without_server and not _signal_server(path):
            self._paths_without_server.add(path)


def _signal_server(path: str) -> bool:
    """Signal the server of the socket `path`, and return whether there is one.

    A tmux server keeps the arguments that started it, and binds its socket again on SIGUSR1.
    """
    for process in psutil.process_iter(["cmdline"]):
        argv = process.info["cmdline"] or []
        with suppress(psutil.Error, OSError):
            is_daemon = os.getsid(process.pid) == process.pid  # unlike the client that started it
            if is_daemon and argv[:6] == ["tmux", "-f", os.devnull, "-S", path, "start-server"]:
                process.send_signal(signal.SIGUSR1)
                deadline = time.monotonic() + _BIND_TIMEOUT_S
                while not os.path.exists(path) and time.monotonic() < deadline:
                    time.sleep(_BIND_POLL_INTERVAL_S)
                return True
    return False
