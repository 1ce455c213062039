"""Moves a login that a CLI stored in its per-launch home to the user's home.

Gemini refreshes a login by renaming a new file over the old one, which replaces the symlink. This
module also runs as a hook, so it imports only the standard library.
"""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

MANIFEST_FILE = "logins.json"  # maps paths in the launch directory to the user's files


def restore_links(launch_directory: str) -> None:
    """Save each login file that is no longer a symlink, and link it again."""
    try:
        targets = json.loads(Path(launch_directory, MANIFEST_FILE).read_bytes())
    except (OSError, ValueError):  # most launches have no manifest
        return
    for name, target in targets.items():
        path = Path(launch_directory, name)
        with suppress(OSError):  # the file stays, and the next call tries again
            if path.is_file() and not path.is_symlink():
                _copy_if_newer(path, Path(target).resolve())
                new_link = path.with_name(f"{path.name}.{os.getpid()}")
                new_link.symlink_to(target)
                new_link.replace(path)


def _copy_if_newer(source: Path, target: Path) -> None:
    """Replace `target` with `source`, unless the user has logged in again since it was written."""
    modified_ns = source.stat().st_mtime_ns
    if target.exists() and target.stat().st_mtime_ns > modified_ns:
        return
    # The temporary file is created with mode 0600.
    with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as temporary_file:
        temporary_file.write(source.read_bytes())
    os.utime(temporary_file.name, ns=(modified_ns, modified_ns))
    os.replace(temporary_file.name, target)


def main(launch_directory: str) -> None:
    restore_links(launch_directory)
