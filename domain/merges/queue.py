"""The next steps of the merge queue. They are derived from the state, so deciding is idempotent.

waiting ─▶ queued ─▶ checking ─▶ landing ─▶ done
             ▲ │        │ │         └─▶ queued, if the target has moved
             │ │        │ └─▶ queued, as a suspect, if a batch of several fails
             │ ▼        ▼
             └── fixing ─▶ failed
"""

from datetime import datetime

from teamlog.domain import limits
from teamlog.domain.events.merges import (
    BatchBlocked,
    BatchChecked,
    LandingEnded,
    LandingStarted,
    MergeLanded,
)
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.git.results import (
    CommandResult,
    abbreviate_commit,
    describe_command,
    describe_command_with_output,
    format_count,
    format_paths,
)
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.merges import fixes
from teamlog.domain.merges.requests import get_local_host, queue_if_answered
from teamlog.domain.records import Frozen
from teamlog.domain.routes import settlement
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.merges import Merge
from teamlog.domain.state.teams import Team

_READY_STATUSES = ("queued", "checking")


class MergedEntry(Frozen):
    """One entry's part of a batch. `LandingStarted` stores these fields."""

    route_id: str
    agent_id: str
    merge_commit: str | None  # None: the target, or an earlier entry, has all its changes
    commits: list[str]


class Batch(Frozen):
    """The result of merging entries, in order, onto `previous_commit`. No ref has moved."""

    target: str
    previous_commit: str
    commit: str
    entries: list[MergedEntry]
    # By route id. An entry that conflicts only with an earlier entry of the batch is in neither.
    conflicts: dict[str, list[str]]
    errors: dict[str, str]

    @property
    def route_ids(self) -> list[str]:
        return [entry.route_id for entry in self.entries]


def list_local_merges(team: Team, host: str) -> list[Merge]:
    merges = team.merge_queue.merges.values()
    return [merge for merge in merges if get_local_host(team, merge.host) == host]


def find_landing(team: Team, host: str, target: str) -> LandingStarted | None:
    """Return the stored intent to move `target`, if its outcome is not stored."""
    for landing in team.merge_queue.landings:
        if landing.target == target and get_local_host(team, landing.host) == host:
            return landing
    return None


def list_ready_targets(team: Team, host: str) -> list[str]:
    """Return the targets that have a batch to merge or to land."""
    targets = [
        landing.target
        for landing in team.merge_queue.landings
        if get_local_host(team, landing.host) == host
    ]
    targets += [
        merge.target for merge in list_local_merges(team, host) if merge.status in _READY_STATUSES
    ]
    return list(dict.fromkeys(targets))


def are_all_open(team: Team, route_ids: list[str]) -> bool:
    """Return whether none of these entries has been canceled."""
    return all(route_id in team.merge_queue.merges for route_id in route_ids)


def advance_merges(history: TeamHistory, host: str, now: datetime) -> Events:
    """Queue each entry whose task is done, and return one that has uncommitted changes."""
    team = history.team
    for merge in list_local_merges(team, host):
        route = team.ledger.routes.get(merge.id)
        if not route or route.outcome:
            continue
        if route.opened_position < team.imported_position:
            yield from fixes.fail_merge(history, merge, "It was pending when the log was imported.")
        elif merge.status in ("waiting", "fixing"):
            yield from queue_if_answered(history, merge)
        if merge.id not in team.merge_queue.merges or merge.status != "queued":
            continue
        assert merge.source
        needs_commit = merge.source.uncommitted and not (merge.fix_count or route.is_internal)
        if needs_commit and fixes.is_author_available(team, merge.source):
            problem = "Its worktree has uncommitted changes, and only commits are merged."
            yield from fixes.return_merge(history, merge, "uncommitted", problem, now)


def select_batch(team: Team, host: str, target: str) -> list[Merge]:
    """Return the entries to merge next: the first half of the suspects, or else all that wait."""
    ready_merges = [
        merge
        for merge in list_local_merges(team, host)
        if merge.target == target and merge.status in _READY_STATUSES
    ]
    suspects = [merge for merge in ready_merges if merge.is_suspect]
    if suspects:
        return suspects[: max(1, len(suspects) // 2)]
    return ready_merges[: limits.MAX_BATCH_SIZE]


def list_next_route_ids(team: Team, host: str, target: str) -> list[str]:
    """Return the entries of the next step for `target`: a landing, or else a new batch."""
    if landing := find_landing(team, host, target):
        return landing.route_ids
    return [merge.id for merge in select_batch(team, host, target)]


def list_source_worktrees(history: TeamHistory, route_ids: list[str]) -> list[str]:
    """Return the worktrees in which the commits of these entries were made, or fixed."""
    worktrees = []
    for route_id in route_ids:
        merge = history.team.merge_queue.merges.get(route_id)
        requested = history.find_merge_request(route_id)
        if not merge or not merge.source or not requested:
            continue
        worktrees.append(merge.source.worktree)
        task = history.find_route(requested.task_route_id) if merge.fix_count else None
        if task and (changes := history.find_changes(task)):
            worktrees.append(changes.worktree)
    return worktrees


def format_commit_message(history: TeamHistory, merge: Merge) -> str:
    """Return the message of the merge or squash commit of `merge`."""
    requested = history.find_merge_request(merge.id)
    assert requested
    task = history.find_route(requested.task_route_id)
    if not task:
        return f"Merge the branch of {merge.agent_id} into {merge.target}"
    if merge.squash:
        return task.summary
    return f"Merge {task.id} by {merge.agent_id}: {task.summary}"


def reject_unmergeable_entries(history: TeamHistory, batch: Batch, now: datetime) -> Events:
    """Return the entries of `batch` that conflict with the target, and fail those with an error."""
    merges = history.team.merge_queue.merges
    for route_id, paths in batch.conflicts.items():
        if merge := merges.get(route_id):
            problem = f"It conflicts with {batch.target} in: {format_paths(paths)}."
            yield from fixes.return_merge(history, merge, "conflict", problem, now)
    for route_id, error in batch.errors.items():
        yield from fixes.fail_merges(history, [route_id], error)


def conclude_check(
    history: TeamHistory, host: str, batch: Batch, result: CommandResult, now: datetime
) -> Events:
    """Start to land `batch` if it passed. Otherwise bisect it, or return its only entry."""
    if not are_all_open(history.team, batch.route_ids):
        return
    checked = BatchChecked(
        route_ids=batch.route_ids, target=batch.target, commit=batch.commit, **result.to_dict()
    )
    yield checked
    if checked.has_passed:
        yield start_landing(host, batch, checked_position=history.team.version)
    elif len(batch.entries) == 1:
        merge = history.team.merge_queue.merges[batch.route_ids[0]]
        problem = f"On the merged tree, the check {describe_command_with_output(checked)}"
        yield from fixes.return_merge(history, merge, "check_failed", problem, now)


def start_landing(host: str, batch: Batch, checked_position: int | None) -> LandingStarted:
    return LandingStarted(
        route_ids=batch.route_ids,
        target=batch.target,
        host=host,
        previous_commit=batch.previous_commit,
        commit=batch.commit,
        entries=[entry.to_dict() for entry in batch.entries],
        checked_at=checked_position,
    )


def end_landing(history: TeamHistory, landing: LandingStarted, has_moved: bool) -> Events:
    """Store the observed outcome of `landing`, and settle its entries if the target has moved.

    An entry that was canceled while the target moved gets a revised answer.
    """
    yield LandingEnded(
        route_ids=landing.route_ids, target=landing.target, host=landing.host, moved=has_moved
    )
    if not has_moved:
        return
    for fields in landing.entries:
        entry = MergedEntry(**fields)
        merge = history.team.merge_queue.merges.get(entry.route_id)
        source = merge.source if merge else None
        if merge and source and source.uncommitted and not (entry.commits or merge.fix_count):
            reason = f"It has no commit to merge, and uncommitted changes in {source.worktree}."
            if not history.team.ledger.routes[merge.id].is_internal:
                yield from fixes.fail_merge(history, merge, reason)
                continue
        landed = MergeLanded(
            route_id=entry.route_id,
            agent_id=entry.agent_id,
            target=landing.target,
            merge_commit=entry.merge_commit,
            commits=entry.commits,
            checked_at=landing.checked_at,
        )
        yield landed
        body = describe_landed_merge(history, landed)
        if source and source.uncommitted:
            body += f" The uncommitted changes in {source.worktree} are not merged."
        route = history.find_route(entry.route_id)
        assert route
        yield from settlement.settle_route(history, route, status="done", body=body)


def describe_landed_merge(history: TeamHistory, landed: MergeLanded) -> str:
    if not landed.merge_commit:
        return f"{landed.target} already has the commits of {landed.agent_id}."
    description = (
        f"Merged {format_count(len(landed.commits), 'commit')} of {landed.agent_id} into "
        f"{landed.target}, as {abbreviate_commit(landed.merge_commit)}."
    )
    if not landed.checked_at:
        return f"{description} TEAM.md has no `check`, so none was run."
    checked = history.get_event(landed.checked_at, BatchChecked)
    return f"{description} The check {describe_command(checked)}."


def block_entries(team: Team, route_ids: list[str], target: str, cause: str) -> Events:
    """Log once that these entries wait for `cause` to end, and tell those who requested them."""
    merges = [team.merge_queue.merges.get(route_id) for route_id in route_ids]
    newly_blocked_ids = [merge.id for merge in merges if merge and merge.blocked_cause != cause]
    if not newly_blocked_ids:
        return
    yield BatchBlocked(route_ids=newly_blocked_ids, target=target, detail=cause)
    receivers = [team.ledger.routes[route_id].receiver for route_id in newly_blocked_ids]
    for receiver in dict.fromkeys(receivers):
        yield MessageAccepted(
            message_id=derive_message_id(f"merge blocked {team.version}"),
            recipient=receiver,
            sender=COORDINATOR,
            content=f"The merge into {target} ({', '.join(newly_blocked_ids)}) waits: {cause}",
            kind="fyi",
        )
