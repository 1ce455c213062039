"""The coordinator's parent process, which restarts it unless it exits with status 0.

The supervisor owns the listening socket, so connections queue there during a restart.
"""

import fcntl
import os
import socket
import sys
import time
from contextlib import suppress

from teamlog.infra.processes.isolated_python import build_isolated_python_command
from teamlog.infra.workspace import Workspace

# Imports create no garbage, and garbage collection would take a tenth of their time.
_COORDINATOR_CODE = "import gc; gc.disable(); from teamlog.tools.coordinator import main; main()"
_INHERITED_VARIABLES = (
    "PATH",
    "HOME",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "PYTHONPATH",
    "PYTHONUSERBASE",
    "TZ",  # a daily token budget restarts at local midnight
)
_CHAT_VARIABLES = ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE")
# glibc would raise this threshold as it runs. asyncio's 256 KiB read buffers would then come from
# the heap and fragment it, so that the coordinator's resident size grows with every message.
_ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(200 << 10)}
_SIGTERM = 15  # importing `signal` would slow every relay and CLI call
_STABLE_UPTIME_S = 1  # a coordinator that runs longer than this resets the restart delay
_FIRST_RESTART_DELAY_S = 0.01
_MAX_DELAY_AFTER_SIGNAL_S = 0.2
_MAX_DELAY_AFTER_CRASH_S = 10
_INSTALLATION_TIMEOUT_S = 600
_INSTALLATION_POLL_INTERVAL_S = 0.2


def connect_to_coordinator(workspace: Workspace) -> socket.socket | None:
    """Return a connection to the socket of `workspace`, or None if nothing listens on it."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(workspace.socket_path)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def start_supervisor(workspace: Workspace) -> None:
    """Start a supervisor. Return once it listens, or finds that another one holds the lock."""
    argv = build_isolated_python_command(__name__, workspace.directory)
    environment = {
        name: os.environ[name]
        for name in (*_INHERITED_VARIABLES, *_CHAT_VARIABLES)
        if name in os.environ
    }
    append_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    file_actions = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, workspace.coordinator_log_path, append_flags, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    pid = os.posix_spawn(argv[0], argv, environment, file_actions=file_actions)
    os.waitpid(pid, 0)


def main(directory: str) -> None:
    """Lock workspace `directory`, bind its socket, and fork a daemon that runs the coordinator."""
    os.closerange(3, 1024)  # a pipe inherited from the caller would keep its reader waiting
    os.chdir("/")
    workspace = Workspace(directory)
    lock_descriptor = os.open(workspace.lock_path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    os.set_inheritable(lock_descriptor, True)  # the coordinator keeps it if this process is killed
    with suppress(FileNotFoundError):
        os.unlink(workspace.socket_path)
    listener = _bind_listener(workspace.socket_path)
    if os.fork():
        return
    os.setsid()
    _supervise_coordinator(workspace, listener, lock_descriptor)
    with suppress(FileNotFoundError):
        os.unlink(workspace.socket_path)


def _bind_listener(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1024)
    listener.set_inheritable(True)
    return listener


def _wait_for_installation() -> bool:
    """Wait until the interpreter and this module exist. Return False on timeout.

    An upgrade removes the old files before it writes the new ones.
    """
    deadline = time.monotonic() + _INSTALLATION_TIMEOUT_S
    while not (os.path.exists(sys.executable) and os.path.exists(__file__)):
        if time.monotonic() > deadline:
            return False
        time.sleep(_INSTALLATION_POLL_INTERVAL_S)
    return True


def _supervise_coordinator(
    workspace: Workspace, listener: socket.socket, lock_descriptor: int
) -> None:
    delay_s = _FIRST_RESTART_DELAY_S
    while os.path.isdir(workspace.directory) and _wait_for_installation():
        if not os.path.exists(workspace.socket_path):  # another program deleted it
            listener.close()
            listener = _bind_listener(workspace.socket_path)
        arguments = [workspace.directory, str(listener.fileno()), str(lock_descriptor)]
        argv = [sys.executable, "-P", "-Xutf8", "-c", _COORDINATOR_CODE, *arguments]
        start_time = time.monotonic()
        environment = {**os.environ, **_ALLOCATOR_SETTINGS}
        pid = os.posix_spawn(argv[0], argv, environment, setpgroup=0)
        _, status = os.waitpid(pid, 0)
        # A tmux client whose reader has died can hang forever, and block the panes' output.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, _SIGTERM)
        if status == 0:
            return
        max_delay_s = (
            _MAX_DELAY_AFTER_SIGNAL_S if os.WIFSIGNALED(status) else _MAX_DELAY_AFTER_CRASH_S
        )
        if time.monotonic() - start_time > _STABLE_UPTIME_S:
            delay_s = _FIRST_RESTART_DELAY_S
        else:
            delay_s = min(delay_s * 2, max_delay_s)
        time.sleep(delay_s)
