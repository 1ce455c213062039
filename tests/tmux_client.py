"""A tmux client on a pseudo-terminal of a given size."""

import os
import subprocess
import termios
from contextlib import contextmanager


@contextmanager
def attach_client(socket, columns, rows):
    """Attach to the server at `socket`. On exit, kill the client, as a lost connection does."""
    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (rows, columns))
    client = subprocess.Popen(
        ["tmux", "-N", "-S", socket, "attach-session", "-E"],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        env={"PATH": os.environ["PATH"], "TERM": "xterm"},
    )
    try:
        yield
    finally:
        client.kill()
        client.wait()
        os.close(terminal)
        os.close(controller)
