"""Initializes a worktree's submodules, and records the initial state of each repository."""

import hashlib
import shutil
from pathlib import Path

from teamlog.infra.git.file_trees import list_files
from teamlog.infra.git.repository import GITLINK_MODE, Git, GitError

_DIGEST_FILE = "teamlog-initial-digest"
# `git status` rewrites the index, and each nested submodule has its own digest.
_DIGEST_EXCLUDED_PATHS = (_DIGEST_FILE, "index", "modules")
_REMOTE_REFSPEC = "+refs/remotes/origin/*:refs/remotes/origin/*"


def initialize_submodules(git: Git, source_directory: Path) -> None:
    """Check out, recursively, each empty submodule that is initialized in `source_directory`."""
    for path, name in _list_submodules(git).items():
        directory = git.directory / path
        source = source_directory / path
        if not (source / ".git").exists() or not directory.is_dir():
            continue
        if not any(directory.iterdir()):
            if not (git.get_git_directory() / "modules" / name).exists():
                _clone_submodule(git, path, source)
                continue
            _update_submodule(git, path)
        if (directory / ".git").exists():
            initialize_submodules(git.with_directory(directory), source)


def is_unmodified(git_directory: Path) -> bool:
    """Return whether a submodule's refs, objects and configuration are as they were cloned."""
    digest_file = git_directory / _DIGEST_FILE
    return digest_file.exists() and digest_file.read_text() == _compute_digest(git_directory)


def _list_submodules(git: Git) -> dict[str, str]:
    """Return the name of each submodule of HEAD by path."""
    if not (git.directory / ".gitmodules").exists():
        return {}
    tree = git.read_head_tree()
    names = {}
    for record in git.list_records("config", "--file", ".gitmodules", "--list", "-z"):
        key, _, path = record.partition("\n")
        if key.endswith(".path") and path in tree and tree[path].mode == GITLINK_MODE:
            names[path] = key.removeprefix("submodule.").removesuffix(".path")
    return names


def _clone_submodule(git: Git, path: str, source: Path) -> None:
    """Clone `source`, not the remote: it needs no network, and has the unpushed commits."""
    clone = git.with_directory(git.directory / path)
    original = git.with_directory(source)
    try:
        git.run("clone", "--no-checkout", "--origin=origin", "--", str(source), path)
        if url := original.run("config", "--default=", "--get", "remote.origin.url"):
            clone.run("fetch", "--prune", "--no-recurse-submodules", str(source), _REMOTE_REFSPEC)
            clone.run("remote", "set-url", "--", "origin", url)
        _update_submodule(git, path)
    except GitError:
        shutil.rmtree(clone.directory, ignore_errors=True)  # it was empty before the clone
        clone.directory.mkdir(exist_ok=True)
        raise
    git.run("submodule", "absorbgitdirs", "--", f":(literal){path}")
    initialize_submodules(clone, source)  # before the digest: it changes the clone's config
    git_directory = clone.get_git_directory()
    (git_directory / _DIGEST_FILE).write_text(_compute_digest(git_directory))


def _update_submodule(git: Git, path: str) -> None:
    git.run("submodule", "update", "--init", "--checkout", "--force", "--", f":(literal){path}")


def _compute_digest(git_directory: Path) -> str:
    """Hash the path, size and modification time of each file in `git_directory`."""
    digest = hashlib.sha256()
    for path in list_files(git_directory, excluded=_DIGEST_EXCLUDED_PATHS):
        file_status = (git_directory / path).lstat()
        digest.update(ascii((path, file_status.st_size, file_status.st_mtime_ns)).encode())
    return digest.hexdigest()
