"""Reads from macOS's libproc what psutil lacks: a terminal's foreground process group."""

import ctypes
import struct
from functools import cache
from typing import NamedTuple

_PROC_PIDTBSDINFO = 3
# pbi_pgid, e_tpgid and pbi_start_tvsec of `struct proc_bsdinfo` in <sys/proc_info.h>
_PROC_BSDINFO = struct.Struct("=100xI8xI4xQ8x")


class ProcessInfo(NamedTuple):
    """The fields of `struct proc_bsdinfo` that teamlog uses."""

    group_id: int
    foreground_group_id: int
    start_time_s: int  # unlike psutil's, it does not change when the clock is set


@cache
def _load_libproc() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libproc.dylib")


def read_process_info(pid: int) -> ProcessInfo | None:
    """Return None if `pid` has exited, is a zombie or belongs to another user."""
    buffer = ctypes.create_string_buffer(_PROC_BSDINFO.size)
    byte_count = _load_libproc().proc_pidinfo(
        pid, _PROC_PIDTBSDINFO, ctypes.c_uint64(0), buffer, _PROC_BSDINFO.size
    )
    if byte_count != _PROC_BSDINFO.size:
        return None
    group_id, foreground_group_id, start_time_s = _PROC_BSDINFO.unpack(buffer.raw)
    return ProcessInfo(
        group_id=group_id, foreground_group_id=foreground_group_id, start_time_s=start_time_s
    )
