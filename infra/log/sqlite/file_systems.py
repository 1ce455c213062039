"""Detects file systems on which SQLite's WAL is unsafe, because its index is shared memory."""

from pathlib import Path

import psutil

_FILE_SERVER_TYPES = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs"}
_CLUSTER_TYPES = {"ceph", "lustre", "gpfs", "beegfs", "gfs2", "ocfs2", "panfs", "wekafs"}
_VIRTUAL_MACHINE_SHARE_TYPES = {"9p", "drvfs", "virtiofs", "vboxsf", "prl_fs"}
_NETWORK_TYPES = _FILE_SERVER_TYPES | _CLUSTER_TYPES | _VIRTUAL_MACHINE_SHARE_TYPES


def is_on_network_file_system(path: str) -> bool:
    """FUSE mounts count too: their type does not show whether the storage is remote."""
    resolved_path = Path(path).resolve()
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if resolved_path.is_relative_to(mount.mountpoint)
    ]
    if not mounts:
        return False
    # The sort is stable, and a later mount on the same mount point hides an earlier one.
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    file_system_type = mounts[-1].fstype
    return file_system_type in _NETWORK_TYPES or "fuse" in file_system_type
