"""Identifies processes despite pid reuse, and finds a terminal's foreground process group.

A process identity is the string `PID-START_TIME`.
"""

import os
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class _ProcessStatus(NamedTuple):
    """The start time and the process groups of a running process."""

    start_time: str
    group_id: int
    foreground_group_id: int  # of its controlling terminal


def _read_process_status(pid: int) -> _ProcessStatus | None:
    # psutil does not report a terminal's foreground process group, and its start times change
    # when the clock is set.
    if sys.platform == "darwin":
        return _read_from_libproc(pid)
    return _read_from_procfs(pid)


def _read_from_libproc(pid: int) -> _ProcessStatus | None:
    from teamlog.infra.processes import darwin  # imports ctypes

    process_info = darwin.read_process_info(pid)
    if not process_info:
        return None
    formatted_time = time.asctime(time.gmtime(process_info.start_time_s))
    return _ProcessStatus(
        start_time="".join(character for character in formatted_time if character.isalnum()),
        group_id=process_info.group_id,
        foreground_group_id=process_info.foreground_group_id,
    )


def _read_from_procfs(pid: int) -> _ProcessStatus | None:
    with suppress(OSError, ValueError):
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            fields = file.read().rpartition(")")[2].split()  # those after the command name
        is_zombie = fields[0].startswith("Z")
        if is_zombie:
            return None
        return _ProcessStatus(
            start_time=fields[19], group_id=int(fields[2]), foreground_group_id=int(fields[5])
        )
    return None


def get_process_identity(pid: int) -> str | None:
    """Return the identity of the process `pid`, or None if it is not running."""
    status = _read_process_status(pid)
    if not status:
        return None
    return f"{pid}-{status.start_time}"


def parse_pid(process_identity: str) -> int:
    """Return the pid in a process identity."""
    return int(process_identity.partition("-")[0])


def is_running(process_identity: str) -> bool:
    """Return whether the identified process is running. A reuse of its pid does not count."""
    return get_process_identity(parse_pid(process_identity)) == process_identity


def is_in_foreground(process_identity: str) -> bool:
    """Return whether the identified process is in its terminal's foreground process group."""
    status = _read_process_status(parse_pid(process_identity))
    return status is not None and status.group_id == status.foreground_group_id


def list_foreground_pids(pid: int) -> list[int]:
    """Return the foreground process group of the terminal of `pid`, with its leader first."""
    status = _read_process_status(pid)
    if not status:
        return []
    group_id = status.foreground_group_id
    member_pids = []
    for candidate_pid in psutil.pids():
        with suppress(OSError):
            if os.getpgid(candidate_pid) == group_id:
                member_pids.append(candidate_pid)
    return sorted(member_pids, key=lambda member_pid: member_pid != group_id)
