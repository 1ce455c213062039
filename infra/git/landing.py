"""Moves a target branch by compare-and-swap, together with the checkout that has it, if any.

If the ref moved before the checkout's index, a commit that the user made in between would revert
the merge. If it moved after, that commit would contain the merge. So the ref stays locked, in an
`update-ref` transaction, while the index and the files are updated.
"""

import os
import subprocess
from pathlib import Path, PurePath

from teamlog.domain.git.results import format_paths
from teamlog.infra.git.repository import Git, GitError, format_path

_REFLOG_MESSAGE = "teamlog: merge queue"
# Its stdout is the stdin of `update-ref`. Once started, it needs nothing from the coordinator, so
# killing that cannot leave the files updated and the ref not.
_CHECKOUT_SCRIPT = """
ref=$1 old=$2 new=$3; shift 3
test "$("$@" symbolic-ref HEAD)" = "$ref" && "$@" read-tree -m -u "$old" "$new" && echo commit
"""


def has_landed(git: Git, target: str, commit: str) -> bool:
    """Return whether the branch `target` has `commit`."""
    target_commit = git.find_commit(f"refs/heads/{target}")
    if not target_commit or not git.find_commit(commit):  # git prunes an unreachable commit
        return False
    return target_commit == commit or git.is_ancestor(commit, target_commit)


def land_commit(git: Git, target: str, previous_commit: str, commit: str) -> bool:
    """Move `target` from `previous_commit` to `commit`, and return whether it now has `commit`.

    It is safe to repeat. Return False if the branch has moved elsewhere. Raise `GitError`, with
    the cause, if it cannot be moved now.
    """
    ref = f"refs/heads/{target}"
    if previous_commit != commit and git.find_commit(ref) == previous_commit:
        try:
            _move_ref(git, ref, previous_commit, commit)
        except GitError:
            if git.find_commit(ref) == previous_commit and git.find_commit(commit):
                raise
    return has_landed(git, target, commit)


def _move_ref(git: Git, ref: str, previous_commit: str, commit: str) -> None:
    checkout = _find_checkout(git, ref)
    if not checkout:
        _require_no_rebase(git, ref)
        git.run("update-ref", "-m", _REFLOG_MESSAGE, ref, commit, previous_commit)
        return
    _require_no_untracked_collision(checkout, previous_commit, commit)
    if _run_transaction(checkout, ref, previous_commit, commit) is None:
        return
    # `read-tree` takes a file whose timestamp alone has changed for a modified one.
    checkout.run_process("update-index", "-q", "--refresh", max_status=1)
    error = _run_transaction(checkout, ref, previous_commit, commit)
    if error is None:
        return
    merged_paths = set(_list_changed_paths(checkout, previous_commit, commit))
    modified_paths = checkout.list_records("diff-index", "--name-only", "-z", "HEAD", "--")
    if blocking_paths := [path for path in modified_paths if path in merged_paths]:
        raise _create_collision_error(checkout, "uncommitted changes", blocking_paths)
    raise GitError(f"{format_path(str(checkout.directory))} cannot be updated: {error}")


def _find_checkout(git: Git, ref: str) -> Git | None:
    """Return the worktree, of the user or of an agent, in which `ref` is checked out."""
    directory = ""
    for record in git.list_records("worktree", "list", "--porcelain", "-z"):
        if record.startswith("worktree "):
            directory = record.removeprefix("worktree ")
        elif record == f"branch {ref}" and os.path.lexists(f"{directory}/.git"):
            return git.with_directory(Path(directory))
    return None


def _require_no_rebase(git: Git, ref: str) -> None:
    """A rebase detaches HEAD, and fails at its end if the branch has moved."""
    common_directory = git.get_common_directory()
    for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name"):
        for path in common_directory.glob(pattern):
            if path.read_bytes().strip() == os.fsencode(ref):
                raise GitError(f"{ref.removeprefix('refs/heads/')} is being rebased.")


def _list_changed_paths(git: Git, old_commit: str, new_commit: str, *options: str) -> list[str]:
    arguments = ("-r", "--name-only", "-z", *options, old_commit, new_commit)
    return git.list_records("diff-tree", *arguments)


def _require_no_untracked_collision(checkout: Git, previous_commit: str, commit: str) -> None:
    """`read-tree` would overwrite an ignored file, such as `.env`, that the merge adds."""
    occupied_paths = set()
    for added_path in _list_changed_paths(checkout, previous_commit, commit, "--diff-filter=A"):
        if os.path.lexists(checkout.directory / added_path):
            occupied_paths.add(added_path)
        for parent in PurePath(added_path).parents[:-1]:
            parent_path = checkout.directory / parent
            if parent_path.is_symlink() or parent_path.is_file():
                occupied_paths.add(str(parent))
    if not occupied_paths:
        return
    arguments = ("--literal-pathspecs", "ls-files", "-z", "--others", "--", *occupied_paths)
    if untracked_paths := checkout.list_records(*arguments):
        raise _create_collision_error(checkout, "untracked files", untracked_paths)


def _create_collision_error(checkout: Git, description: str, paths: list[str]) -> GitError:
    return GitError(
        format_path(
            f"it would overwrite {description} in {checkout.directory}: {format_paths(paths)}. "
            "Commit, stash or move them."
        )
    )


def _run_transaction(checkout: Git, ref: str, previous_commit: str, commit: str) -> str | None:
    """Update `ref` and the checkout, both or neither. Return None, or git's error."""
    environment = checkout.build_environment()
    with subprocess.Popen(
        checkout.build_argv("update-ref", "-m", _REFLOG_MESSAGE, "--stdin"),
        cwd=checkout.directory,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    ) as transaction:
        assert transaction.stdin and transaction.stdout
        commands = f"start\nupdate {ref} {commit} {previous_commit}\nprepare\n"
        transaction.stdin.write(os.fsencode(commands))
        is_prepared = b"prepare: ok\n" in iter(transaction.stdout.readline, b"")
        checkout_error = b""
        if is_prepared:
            script_arguments = (ref, previous_commit, commit, *checkout.build_argv())
            checkout_error = subprocess.run(
                ["/bin/sh", "-c", _CHECKOUT_SCRIPT, "sh", *script_arguments],
                cwd=checkout.directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=transaction.stdin,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ).stderr
        output, transaction_error = transaction.communicate()  # without `commit`, this aborts
    if b"commit: ok" in output:
        return None
    return " ".join((checkout_error + transaction_error).decode(errors="replace").split())
