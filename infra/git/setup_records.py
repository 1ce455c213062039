"""Records, in a worktree's git directory, the files that `worktree_copy` and `worktree_setup` made.

Those files are no agent's uncommitted work.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

_FILE_NAME = "teamlog-setup"


@dataclass
class SetupRecord:
    """Paths are relative to the top of the worktree. That of a directory ends with a slash."""

    command: str | None = None  # the setup command, once it has succeeded
    created_paths: list[str] = field(default_factory=list)
    copied_paths: list[str] = field(default_factory=list)

    def has_path(self, path: str) -> bool:
        directories = tuple(created for created in self.created_paths if created.endswith("/"))
        is_listed = path in self.created_paths or path in self.copied_paths
        return is_listed or path.startswith(directories)


def read_git_directory(worktree_path: Path) -> Path:
    """Return the directory that the worktree's `.git` file names. Raises `OSError`."""
    link = os.fsdecode((worktree_path / ".git").read_bytes())
    return (worktree_path / link.removeprefix("gitdir: ").removesuffix("\n")).resolve()


def read_setup_record(worktree_path: Path) -> SetupRecord:
    path = read_git_directory(worktree_path) / _FILE_NAME
    if not path.exists():
        return SetupRecord()
    return SetupRecord(**json.loads(path.read_text()))


def _write_setup_record(worktree_path: Path, record: SetupRecord) -> None:
    path = read_git_directory(worktree_path) / _FILE_NAME
    temporary_path = path.with_suffix(".new")
    temporary_path.write_text(json.dumps(asdict(record)))
    temporary_path.replace(path)


def record_copied_paths(worktree_path: Path, paths: list[str]) -> None:
    record = read_setup_record(worktree_path)
    record.copied_paths = list(dict.fromkeys([*record.copied_paths, *paths]))
    _write_setup_record(worktree_path, record)


def record_setup(worktree_path: Path, command: str, created_paths: list[str]) -> None:
    record = read_setup_record(worktree_path)
    record.command = command
    record.created_paths = created_paths
    _write_setup_record(worktree_path, record)
