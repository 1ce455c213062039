"""Views of a task's commits and check, and of worktrees."""

from typing import TypedDict

from teamlog.domain.events.changes import ChangesRecorded, CommandFinished
from teamlog.domain.git.results import describe_changes, describe_command
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.routes import Route


class ChangesView(TypedDict):
    branch: str | None
    base: str
    commit: str
    commit_count: int
    file_count: int
    insertions: int
    deletions: int
    uncommitted: bool
    summary: str


class CheckView(TypedDict):
    command: str
    commit: str | None
    passed: bool
    exit_code: int | None
    duration_s: float
    summary: str


class WorkView(TypedDict, total=False):
    """The keys that a verified task adds to its answer."""

    changes: ChangesView
    check: CheckView


class DivergenceView(TypedDict):
    """How an agent's worktree differs from `target`."""

    target: str
    ahead: int
    behind: int
    dirty: bool
    conflicts_with_target: bool
    conflicts: list[str]  # the agents whose commits conflict with its own


class WorktreeView(TypedDict):
    path: str
    branch: str | None  # None: a scratch worktree of teamlog's own
    status: str  # `used`, `kept`, `ignored_files` or `removable`; after `prune`, also `removed`
    detail: str
    ignored_paths: list[str]  # with the status `ignored_files`, all that would be lost


def build_changes_view(changes: ChangesRecorded) -> ChangesView:
    return {
        "branch": changes.branch,
        "base": changes.base,
        "commit": changes.commit,
        "commit_count": changes.commit_count,
        "file_count": changes.file_count,
        "insertions": changes.insertions,
        "deletions": changes.deletions,
        "uncommitted": changes.uncommitted,
        "summary": describe_changes(changes),
    }


def build_check_view(check: CommandFinished) -> CheckView:
    return {
        "command": check.command,
        "commit": check.commit,
        "passed": check.has_passed,
        "exit_code": check.exit_code,
        "duration_s": check.duration_s,
        "summary": f"The check {describe_command(check)}.",
    }


def build_work_view(history: TeamHistory, route: Route) -> WorkView:
    view: WorkView = {}
    if changes := history.find_changes(route):
        view["changes"] = build_changes_view(changes)
    if check := history.find_last_check(route):
        view["check"] = build_check_view(check)
    return view
