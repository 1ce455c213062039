"""The paths of worktrees, relative to the workspace, and the names of their branches."""

import re

WORKTREES_DIRECTORY = ".team/worktrees"
MERGE_WORKTREE_NAME = "merge"
_BRANCH_PREFIX = "teamlog"


def format_worktree(team_id: str, name: str) -> str:
    """Return the path of the team's worktree `name`, relative to the workspace."""
    team_segment = re.sub(r"[^\w-]", lambda match: f"%{ord(match[0]):02x}", team_id)
    return f"{WORKTREES_DIRECTORY}/{team_segment}/{name}"


def format_scratch_worktree(team_id: str, name: str) -> str:
    """Return the path of a worktree of teamlog's own. No agent's name has a dot."""
    return format_worktree(team_id, f".{name}")


def get_worktree_branch(worktree: str) -> str:
    """Return the git branch for the relative path `worktree`: `teamlog/TEAM/AGENT`."""
    return _BRANCH_PREFIX + worktree.removeprefix(WORKTREES_DIRECTORY)


def get_branch_worktree(branch: str) -> str:
    return WORKTREES_DIRECTORY + branch.removeprefix(_BRANCH_PREFIX)
