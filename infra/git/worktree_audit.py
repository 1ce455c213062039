"""Proves that removing a worktree or its branch loses no data.

Each `find_` function returns a description of the first datum that has no proven copy, or None.
"""

import filecmp
import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from teamlog.infra.git import merging, submodules
from teamlog.infra.git.file_trees import list_files
from teamlog.infra.git.repository import GITLINK_MODE, SYMLINK_MODE, Git, TreeEntry

_PSEUDOREFS = ("HEAD", "ORIG_HEAD", "REBASE_HEAD")
_PRIVATE_REF_PREFIXES = ("refs/worktree", "refs/bisect", "refs/rewritten")
# Files of a private git directory that are derived, or whose content is checked through git.
_KNOWN_METADATA = re.compile(
    r"HEAD|ORIG_HEAD|REBASE_HEAD|FETCH_HEAD|AUTO_MERGE|MERGE_RR|COMMIT_EDITMSG|commondir|gitdir"
    r"|index|sharedindex\.\w+|logs/HEAD|refs/heads|reftable/.*|fsmonitor--daemon.*|teamlog-setup"
)
_HASH_BY_ID_LENGTH = {40: "sha1", 64: "sha256"}
_CHUNK_BYTES = 1 << 20
_MAX_SQUASH_TARGETS = 20  # the user's most recent branches; each costs a merge


def find_unique_data(
    worktree: Git, checkout_directory: Path, disposable_paths: Collection[str]
) -> str | None:
    """Check the files, index, submodules and private git directory of `worktree`.

    `checkout_directory` is the top of the user's checkout. `disposable_paths` are not checked.
    Raises `GitError` or `OSError`.
    """
    git_directory = worktree.get_git_directory()
    verified_directories: set[Path] = set()
    if reason := _find_unique_content(
        worktree, checkout_directory, verified_directories, disposable_paths
    ):
        return reason
    if worktree.run("for-each-ref", "--count=1", *_PRIVATE_REF_PREFIXES):
        return "it has refs of its own"
    common_directory = worktree.get_common_directory()
    for path in list_files(git_directory):
        file = git_directory / path
        if _KNOWN_METADATA.fullmatch(path) or _is_in_repository(file, verified_directories):
            continue
        # `git worktree add` copies config.worktree and info/sparse-checkout.
        if not _is_copy(file, common_directory / path, git_directory):
            return f"its git directory has {path!r}"
    return None


def find_unique_commits(checkout: Git, branch: str, worktree: Git | None) -> str | None:
    """Check the tips and reflogs of `branch` and of the HEAD of `worktree`."""
    tips = []
    former_tips = []
    merge_targets = ["--exclude=teamlog/*", "--branches", "--tags"]
    if checkout.has_branch(branch):
        ref = f"refs/heads/{branch}"
        tips.append(ref)
        for commit, subject in _read_reflog(checkout, ref):
            former_tips.append(commit)
            # A detached HEAD is no merge target, but the start point may be on no other branch.
            is_start_point = subject.startswith("branch: Created from")
            if is_start_point and not _has_commits_outside(checkout, [commit], ["HEAD"]):
                merge_targets.append(commit)
    if worktree:
        tips.append(worktree.run("rev-parse", "HEAD"))
        former_tips += [commit for commit, _ in _read_reflog(worktree, "HEAD")]
        former_tips += worktree.run(
            "rev-list", "--no-walk", "--ignore-missing", *_PSEUDOREFS, "--"
        ).split()
    merge_targets += _list_squashed_tips(checkout, [*tips, *former_tips], merge_targets)
    if _has_commits_outside(checkout, tips, merge_targets):
        return "it has commits that are not merged"
    if _has_commits_outside(checkout, former_tips, [*merge_targets, "--remotes"]):
        return "it has commits that are only in its reflog"
    return None


def _list_squashed_tips(git: Git, tips: list[str], merge_targets: list[str]) -> list[str]:
    """Return those of `tips` whose changes are on one of the user's branches as other commits."""
    if not _has_commits_outside(git, tips, merge_targets):
        return []
    branches = git.run("for-each-ref", "--sort=-committerdate", "--format=%(refname)", "refs/heads")
    user_branches = [ref for ref in branches.split() if not ref.startswith("refs/heads/teamlog/")]
    squashed_tips: list[str] = []
    for tip in dict.fromkeys(tips):
        if not _has_commits_outside(git, [tip], [*merge_targets, *squashed_tips]):
            continue
        recent_branches = user_branches[:_MAX_SQUASH_TARGETS]
        if not any(merging.is_squashed_into(git, tip, branch) for branch in recent_branches):
            break  # the worktree is kept, whatever the other tips are
        squashed_tips.append(tip)
    return squashed_tips


def _read_reflog(git: Git, ref: str) -> list[tuple[str, str]]:
    """Return the commit and the subject of each entry."""
    records = git.list_records(
        "log", "-g", "-z", "--no-show-signature", "--format=%H %gs", ref, "--"
    )
    entries = []
    for record in records:
        commit, _, subject = record.partition(" ")
        entries.append((commit, subject))
    return entries


def _has_commits_outside(git: Git, tips: list[str], revisions: list[str]) -> bool:
    """Return whether a commit is reachable from `tips` and not from `revisions`."""
    if not tips:
        return False
    stdin = "".join(f"{tip}\n" for tip in tips)
    return bool(git.run("rev-list", "-1", "--stdin", "--not", *revisions, "--", stdin=stdin))


def _find_unique_content(
    git: Git,
    source_directory: Path,
    verified_directories: set[Path],
    disposable_paths: Collection[str] = (),
) -> str | None:
    """Check the index and each file. Add submodules' git directories to `verified_directories`.

    `git status` alone is no proof: it trusts index flags, timestamps and lossy clean filters.
    """
    if git.run("status", "--porcelain", "--untracked-files=no", "--ignore-submodules=none"):
        return "it has uncommitted changes"
    tree = git.read_head_tree()
    excluded = {".git", *disposable_paths}
    for path, entry in tree.items():
        if entry.mode != GITLINK_MODE or not (git.directory / path / ".git").exists():
            continue
        submodule = git.with_directory(git.directory / path)
        git_directory = submodule.get_git_directory()
        if not submodules.is_unmodified(git_directory):
            return f"its submodule {path!r} may have commits or settings of its own"
        if reason := _find_unique_content(submodule, source_directory / path, verified_directories):
            return f"{reason} in its submodule {path!r}"
        verified_directories.add(git_directory)
        excluded.add(path)
    for path in list_files(git.directory, excluded):
        if path in tree and _matches_entry(git, path, tree[path]):
            continue
        if not _is_copy(git.directory / path, source_directory / path, git.directory):
            return f"it has files that are not committed, such as {path!r}"
    return None


def _is_in_repository(file: Path, git_directories: set[Path]) -> bool:
    """Return whether `file` belongs to one of `git_directories`.

    A file under `modules` belongs to a nested repository, not to the enclosing one.
    """
    return any(
        file.is_relative_to(directory) and not file.is_relative_to(directory / "modules")
        for directory in git_directories
    )


def _matches_entry(git: Git, path: str, entry: TreeEntry) -> bool:
    """Return whether checking out `entry` reproduces the bytes at `path`."""
    file = git.directory / path
    if file.is_symlink():
        if entry.mode != SYMLINK_MODE:
            return False
        return git.run_binary("cat-file", "blob", entry.object_id) == os.fsencode(os.readlink(file))
    if not file.is_file() or entry.mode == GITLINK_MODE:
        return False
    if _hash_blob(file, _HASH_BY_ID_LENGTH[len(entry.object_id)]) == entry.object_id:
        return True
    filtered = git.run_binary("cat-file", "--filters", f"--path={path}", entry.object_id)
    return filtered == file.read_bytes()


def _hash_blob(file: Path, algorithm: str) -> str:
    """Return the git object id of the unfiltered content of `file`."""
    digest = hashlib.new(algorithm, b"blob %d\0" % file.stat().st_size)
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _is_copy(file: Path, original: Path, removed_directory: Path) -> bool:
    """Return whether `original` has the content of `file`, and outlives `removed_directory`."""
    if file.is_symlink():
        return original.is_symlink() and os.readlink(file) == os.readlink(original)
    if not file.is_file() or not original.is_file():
        return False
    if original.resolve().is_relative_to(removed_directory.resolve()):
        return False
    filecmp.clear_cache()  # its cache is keyed by size and mtime
    return filecmp.cmp(file, original, shallow=False)
