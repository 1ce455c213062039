"""The macOS code paths, against emulated system calls."""

import ctypes
import errno
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from teamlog.infra.processes import darwin, identity, tree


class ProcBsdInfo(ctypes.Structure):
    _fields_ = (
        ("flags_to_reserved", ctypes.c_uint32 * 12),
        ("comm", ctypes.c_char * 16),
        ("name", ctypes.c_char * 32),
        *((name, ctypes.c_uint32) for name in ("nfiles", "pgid", "pjobc", "tdev", "tpgid")),
        ("nice", ctypes.c_int32),
        ("start_tvsec", ctypes.c_uint64),
        ("start_tvusec", ctypes.c_uint64),
    )


@pytest.fixture(autouse=True)
def emulate_macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")


def test_a_peer_that_has_disconnected_has_an_empty_lineage():
    connection = Mock()
    connection.getsockopt.side_effect = OSError(errno.ENOTCONN, "Socket is not connected")
    assert list(tree.iterate_lineage(tree.get_peer_pid(connection))) == []


def test_identity_and_foreground_are_read_without_a_subprocess(monkeypatch):
    info_by_pid = {
        7: ProcBsdInfo(pgid=7, tpgid=7, start_tvsec=86400),
        8: ProcBsdInfo(pgid=8, tpgid=7, start_tvsec=86400),
    }

    def proc_pidinfo(pid, flavor, argument, buffer, size):
        if pid not in info_by_pid or flavor != 3 or size < ctypes.sizeof(ProcBsdInfo):
            return 0
        buffer.raw = bytes(info_by_pid[pid])
        return ctypes.sizeof(ProcBsdInfo)

    monkeypatch.setattr(darwin, "_load_libproc", lambda: SimpleNamespace(proc_pidinfo=proc_pidinfo))
    assert identity.get_process_identity(7) == "7-FriJan20000001970"
    assert identity.is_in_foreground(identity.get_process_identity(7))
    assert not identity.is_in_foreground(identity.get_process_identity(8))
    assert identity.get_process_identity(9) is None
