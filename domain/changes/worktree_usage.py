"""Whether the team still needs a worktree."""

from teamlog.domain.agents import ephemeral_worktrees
from teamlog.domain.git.worktree_names import MERGE_WORKTREE_NAME, format_scratch_worktree
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import COORDINATOR


def find_worktree_use(history: TeamHistory, worktree: str) -> str | None:
    """Return what the team is using `worktree` for, or None if nothing."""
    team = history.team
    for member in team.list_members():
        directories = [history.get_agent_definition(member.id).directory]
        if member.session:
            directories.append(member.session.directory)
        if any(f"{directory}/".startswith(f"{worktree}/") for directory in directories):
            return f"{member.id} works in it"
    if job_id := ephemeral_worktrees.find_job_with_accepted_files(team, worktree):
        return f"{job_id} needs the accepted files in it"
    has_merges = bool(team.merge_queue.merges)
    if has_merges and worktree == format_scratch_worktree(team.id, MERGE_WORKTREE_NAME):
        return "the merge queue runs its checks in it"
    for route_id in team.ledger.assigned.get(COORDINATOR, ()):
        if worktree == format_scratch_worktree(team.id, route_id):
            return f"{route_id} runs in it"
    return None
