"""What git and shell commands report to the decisions, and the text that describes it."""

from teamlog.domain.events.changes import ChangesRecorded, CommandFinished
from teamlog.domain.records import Frozen

_SHORT_COMMIT_CHARACTERS = 10
_MAX_LISTED_PATHS = 20


class CommandResult(Frozen):
    """One run of a shell command. See `CommandFinished` for the fields."""

    command: str
    exit_code: int | None
    duration_s: float = 0
    output: str = ""
    error: str | None = None


class Changes(Frozen):
    """What a task did in a worktree. See `ChangesRecorded` for the fields."""

    branch: str | None
    base: str
    commit: str
    commits: list[str]
    commit_count: int
    file_count: int
    insertions: int
    deletions: int
    uncommitted: bool


def abbreviate_commit(commit: str) -> str:
    return commit[:_SHORT_COMMIT_CHARACTERS]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_paths(paths: list[str]) -> str:
    """Join the first of `paths`, and count the others."""
    listing = ", ".join(paths[:_MAX_LISTED_PATHS])
    if len(paths) > _MAX_LISTED_PATHS:
        listing += f" and {len(paths) - _MAX_LISTED_PATHS:,} more"
    return listing


def describe_changes(changes: ChangesRecorded) -> str:
    """Return one line with the branch, the commit range, the diffstat and any uncommitted work."""
    location = f"Branch {changes.branch}" if changes.branch else "Detached HEAD"
    summary = "no commits"
    if changes.commit_count:
        summary = (
            f"{format_count(changes.commit_count, 'commit')}, "
            f"{abbreviate_commit(changes.base)}..{abbreviate_commit(changes.commit)}, "
            f"{format_count(changes.file_count, 'file')}, "
            f"+{changes.insertions} -{changes.deletions}"
        )
    uncommitted = "It has uncommitted changes" if changes.uncommitted else "Nothing is uncommitted"
    return f"{location}: {summary}. {uncommitted}."


def describe_command(run: CommandFinished | CommandResult) -> str:
    """Return a clause such as "`make test` passed in 2.1 s"."""
    if run.error:
        return f"`{run.command}` {run.error}"
    if run.exit_code:
        return f"`{run.command}` failed with exit code {run.exit_code}"
    return f"`{run.command}` passed in {run.duration_s:.1f} s"


def describe_command_with_output(run: CommandFinished | CommandResult) -> str:
    """Return the clause of `describe_command` as a sentence, followed by the output."""
    if not run.output:
        return f"{describe_command(run)}, with no output."
    return f"{describe_command(run)}. The end of its output:\n```\n{run.output}\n```"
