"""Runs a leader's CLI as a foreground job, from a process between it and the operator's shell.

A shell executes any input that a CLI left unread when it exited or was suspended. The terminal is
therefore returned to the shell only after its input has been discarded.
"""

import os
import select
import signal
import termios
import time
import tty
from collections.abc import Callable
from contextlib import suppress

_INPUT_IDLE_TIMEOUT_S = 0.1  # tmux writes a long paste only as fast as the terminal accepts it
_FOREGROUND_POLL_INTERVAL_S = 0.1
_READ_SIZE_BYTES = 1 << 16
# Ignored in this process, and restored to their default actions in the CLI.
_IGNORED_SIGNALS = (signal.SIGTTOU, signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ)
_FORWARDED_SIGNALS = (signal.SIGHUP, signal.SIGTERM)


def run_foreground_job(
    argv: list[str], environment: dict[str, str], on_started: Callable[[], object]
) -> int:
    """Run `argv` until it exits, and return its exit status as a shell would report it.

    `on_started` is called once the CLI runs. Its exceptions are ignored.
    """
    terminal_fd = os.open("/dev/tty", os.O_RDWR)
    shell_attributes = termios.tcgetattr(terminal_fd)
    for signal_number in _IGNORED_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    cli_pid = _spawn_foreground_process(argv, environment, terminal_fd)

    def forward_signal(received_signal: int, _: object) -> None:
        _signal_process_group(cli_pid, received_signal, signal.SIGCONT)

    for signal_number in _FORWARDED_SIGNALS:
        signal.signal(signal_number, forward_signal)
    with suppress(Exception):  # no error may return control to the shell while the CLI runs
        on_started()
    while True:
        _, wait_status = os.waitpid(cli_pid, os.WUNTRACED)
        is_suspended = os.WIFSTOPPED(wait_status)
        with suppress(OSError, termios.error):  # the pane may have closed
            cli_attributes = termios.tcgetattr(terminal_fd)
            os.tcsetpgrp(terminal_fd, os.getpgrp())
            _discard_input(terminal_fd)
            termios.tcsetattr(terminal_fd, termios.TCSAFLUSH, shell_attributes)
            if is_suspended:
                _suspend_own_job(terminal_fd)
                termios.tcsetattr(terminal_fd, termios.TCSANOW, cli_attributes)
                os.tcsetpgrp(terminal_fd, cli_pid)
        if not is_suspended:
            exit_code = os.waitstatus_to_exitcode(wait_status)
            if exit_code < 0:  # the negated number of the signal that terminated it
                return 128 - exit_code
            return exit_code
        _signal_process_group(cli_pid, signal.SIGCONT)


def _spawn_foreground_process(
    argv: list[str], environment: dict[str, str], terminal_fd: int
) -> int:
    """Start `argv` in a new foreground process group, and return its pid after the exec."""
    read_fd, write_fd = os.pipe()  # the exec closes the child's `write_fd`
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            os.tcsetpgrp(terminal_fd, os.getpid())
            for signal_number in _IGNORED_SIGNALS:
                signal.signal(signal_number, signal.SIG_DFL)
            os.execve(argv[0], argv, environment)
        except OSError as error:
            os.write(2, f"teamlog could not start {argv[0]}: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)
    os.close(write_fd)
    os.read(read_fd, 1)
    os.close(read_fd)
    return pid


def _discard_input(terminal_fd: int) -> None:
    tty.setraw(terminal_fd)
    while True:
        readable_fds, _, _ = select.select([terminal_fd], [], [], _INPUT_IDLE_TIMEOUT_S)
        if not readable_fds or not os.read(terminal_fd, _READ_SIZE_BYTES):
            return


def _suspend_own_job(terminal_fd: int) -> None:
    """Return after the shell's `fg`. If there is no shell, the kernel ignores the signal."""
    os.killpg(0, signal.SIGTSTP)
    while os.tcgetpgrp(terminal_fd) != os.getpgrp():  # resumed by `bg`
        os.killpg(0, signal.SIGTTIN)
        time.sleep(_FOREGROUND_POLL_INTERVAL_S)


def _signal_process_group(group_id: int, *signal_numbers: int) -> None:
    with suppress(ProcessLookupError):
        for signal_number in signal_numbers:
            os.killpg(group_id, signal_number)
