"""Builds a per-launch home directory, for a CLI that reads some setting only from its home.

The overlay holds teamlog's files and a symlink to each of the user's other files, so that the
user's login and sessions are shared.
"""

import os
from collections.abc import Collection
from pathlib import Path


def build_overlay_links(
    source_directory: str, overlay_path: str, excluded_paths: Collection[str]
) -> dict[str, str]:
    """Return the symlinks that mirror `source_directory` at `overlay_path`, as targets by path.

    Paths are relative to the launch directory. `excluded_paths` get no link, and a directory that
    contains one of them is mirrored entry by entry.
    """
    links: dict[str, str] = {}
    for entry in Path(source_directory).glob("*"):
        link_path = f"{overlay_path}/{entry.name}"
        if any(path.startswith(f"{link_path}/") for path in excluded_paths):
            links |= build_overlay_links(
                source_directory=str(entry), overlay_path=link_path, excluded_paths=excluded_paths
            )
        elif link_path not in excluded_paths:
            links[link_path] = os.path.abspath(entry)
    return links
