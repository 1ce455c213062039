"""The package version, and the build id that tells installations apart."""

import os

VERSION = "0.4.0"


def _read_build_id() -> str:
    """Return `VERSION` with the installation time, since two git installs can share a version."""
    return f"{VERSION}+{os.stat(__file__).st_mtime_ns}"


BUILD_ID = _read_build_id()


def is_installation_replaced() -> bool:
    """Return whether the files that this process was started from were upgraded or removed."""
    try:
        return _read_build_id() != BUILD_ID
    except FileNotFoundError:
        return True
