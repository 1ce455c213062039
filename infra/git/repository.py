"""Runs git in one directory, with an explicit environment."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

GITLINK_MODE = "160000"
SYMLINK_MODE = "120000"

# git exports these to hooks and aliases. They would override the repository that `cwd` selects.
_REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_WORK_TREE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
)


class GitError(Exception):
    """git could not be run, or exited with a status other than 0."""


def format_path(path: str) -> str:
    """Return `path` as text that an event can store. A file name need not be UTF-8."""
    return os.fsencode(path).decode(errors="replace")


class TreeEntry(NamedTuple):
    """A file, symlink or gitlink in a git tree."""

    mode: str
    object_id: str


@dataclass(frozen=True)
class Git:
    """Runs git commands in `directory`, with `environment`. `options` precede each subcommand."""

    directory: Path
    environment: Mapping[str, str]
    options: tuple[str, ...] = ()

    def with_directory(self, directory: Path) -> "Git":
        return replace(self, directory=directory)

    def without_hooks(self) -> "Git":
        """Return a copy that runs no hook. A hook can be a file that an agent has written."""
        return replace(self, options=(*self.options, "-c", f"core.hooksPath={os.devnull}"))

    def build_argv(self, *arguments: str) -> list[str]:
        return ["git", *self.options, *arguments]

    def build_environment(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self.environment.items()
            if name not in _REPOSITORY_VARIABLES
        }

    def run_process(
        self, *arguments: str, stdin: bytes = b"", max_status: int = 0
    ) -> subprocess.CompletedProcess[bytes]:
        """Raise `GitError` with stderr unless the exit status is from 0 to `max_status`."""
        try:
            result = subprocess.run(
                self.build_argv(*arguments),
                cwd=self.directory,
                env=self.build_environment(),
                input=stdin,
                capture_output=True,
            )
        except (OSError, ValueError) as error:
            raise GitError(f"git cannot be run: {error}") from None
        if not 0 <= result.returncode <= max_status:
            stderr = result.stderr.decode(errors="replace").strip()
            raise GitError(stderr or f"git {arguments[0]} failed")
        return result

    def run_binary(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Return stdout. Raise `GitError` with stderr if the exit status is not 0."""
        return self.run_process(*arguments, stdin=stdin).stdout

    def run(self, *arguments: str, stdin: str = "") -> str:
        """Return stdout without its final newline."""
        stdout = self.run_binary(*arguments, stdin=os.fsencode(stdin))
        return os.fsdecode(stdout).removesuffix("\n")

    def list_records(self, *arguments: str) -> list[str]:
        """Return the NUL-terminated records of a command whose `arguments` include `-z`."""
        return self.run(*arguments).split("\0")[:-1]

    def get_git_directory(self) -> Path:
        return Path(self.run("rev-parse", "--absolute-git-dir"))

    def get_common_directory(self) -> Path:
        return (self.directory / self.run("rev-parse", "--git-common-dir")).resolve()

    def get_top_directory(self) -> Path:
        return Path(self.run("rev-parse", "--show-toplevel"))

    def find_commit(self, revision: str) -> str | None:
        """Return the id of the commit that `revision` names, or None if there is none."""
        arguments = ("--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        result = self.run_process("rev-parse", *arguments, max_status=1)
        return None if result.returncode else result.stdout.decode().strip()

    def find_current_branch(self) -> str | None:
        """Return the branch that is checked out, or None if HEAD is detached."""
        return self.run("branch", "--show-current") or None

    def find_merge_base(self, first_commit: str, second_commit: str) -> str | None:
        result = self.run_process("merge-base", first_commit, second_commit, max_status=1)
        return result.stdout.decode().strip() or None

    def is_ancestor(self, ancestor: str, descendant: str) -> bool:
        """Return whether `descendant` is, or has in its history, the commit `ancestor`."""
        arguments = ("merge-base", "--is-ancestor", ancestor, descendant)
        return self.run_process(*arguments, max_status=1).returncode == 0

    def list_branches(self) -> list[str]:
        return self.run("for-each-ref", "--format=%(refname:strip=2)", "refs/heads").splitlines()

    def has_branch(self, branch: str) -> bool:
        ref = f"refs/heads/{branch}"
        return ref in self.run("for-each-ref", "--format=%(refname)", ref).split("\n")

    def read_head_tree(self) -> dict[str, TreeEntry]:
        """Return the files and gitlinks of HEAD by path."""
        entries = {}
        for record in self.list_records("ls-tree", "-r", "-z", "--full-tree", "HEAD"):
            metadata, _, path = record.partition("\t")
            mode, _, object_id = metadata.split()
            entries[path] = TreeEntry(mode=mode, object_id=object_id)
        return entries
