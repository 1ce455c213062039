"""Commands of the merge queue, and of the worktrees that it leaves behind."""

from teamlog.domain.commands.base import Command


class MergeWork(Command, wire_name="merge"):
    """Queue the commits of each of `sources`, a route or an agent, for the branch `into`."""

    sources: list[str]
    into: str | None = None  # None: the team's target
    squash: bool = False
    wait: bool = False
    timeout_s: float = 30


class PruneWorktrees(Command, wire_name="worktrees-prune"):
    """Remove these worktrees, each with the ignored files that are listed for it."""

    ignored_paths: dict[str, list[str]]  # by worktree
    timeout_s: float = 600  # how long the client waits: each file is compared with its commit
