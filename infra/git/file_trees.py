"""Lists a directory tree without following symlinks or skipping unreadable directories."""

import os
from collections.abc import Container, Iterator
from pathlib import Path


def list_files(root: Path, excluded: Container[str] = (), prefix: str = "") -> Iterator[str]:
    """Yield the path, relative to `root`, of each entry that is not a directory.

    `excluded` holds relative paths to skip with their contents. Raises `OSError`.
    """
    with os.scandir(root / prefix) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        path = prefix + entry.name
        if path in excluded:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from list_files(root, excluded, prefix=f"{path}/")
        else:
            yield path
