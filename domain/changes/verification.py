"""The verification of an answer: its commits are recorded, and its check is run.

submitted ─▶ the owner's turn ends ─▶ git and the check ─▶ settled
    ▲                                        │ the check fails, and retries are left
    └──────────── follow-up ◀────────────────┘

The owner receives no message while its answer is submitted, so nothing edits what is checked.
"""

from teamlog.domain import text
from teamlog.domain.changes import checks
from teamlog.domain.events.changes import (
    AnswerSubmitted,
    ChangesRecorded,
    CheckFinished,
    CommitRequested,
)
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.events.routes import OutcomeStatus
from teamlog.domain.git.results import Changes, CommandResult, describe_command_with_output
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.records import Frozen
from teamlog.domain.routes import job_rules, settlement, worktree_rules
from teamlog.domain.routes.legs import create_next_leg
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team


class Findings(Frozen):
    """What the coordinator observed for a submitted answer."""

    commit: str | None = None  # HEAD in the owner's directory
    changes: Changes | None = None  # None: the owner has no worktree, or git failed
    check: CommandResult | None = None


def is_ready_for_verification(team: Team, route: Route) -> bool:
    """Return whether the turn that answered has ended. It can still commit after its report."""
    open_turns = team.get_agent(route.owner).list_open_turns()
    return not any(turn.served_route_id == route.id for turn in open_turns)


def select_check(history: TeamHistory, route: Route, changes: Changes | None) -> str | None:
    """Return the command to run for the submitted answer of `route`, if any."""
    position = route.work.submission_position
    if not position or history.get_event(position, AnswerSubmitted).status != "done":
        return None
    if _needs_commit(history.team, route, changes):
        return None
    is_unchanged = changes is not None and not (changes.commit_count or changes.uncommitted)
    if is_unchanged and not route.check and not route.work.check_count:
        return None
    return worktree_rules.find_route_check(history, route)


def _needs_commit(team: Team, route: Route, changes: Changes | None) -> bool:
    """An executor is removed before its plan merges, so it is asked to commit now, once."""
    if not changes or not changes.uncommitted or route.work.was_commit_requested:
        return False
    job = job_rules.get_route_job(team, route)
    return bool(job and job.plan and job.plan.merge_target)


def conclude_verification(history: TeamHistory, route: Route, findings: Findings) -> Events:
    """Settle `route` with its submitted answer, return that answer, or fail the route."""
    assert route.work.submission_position
    submitted = history.get_event(route.work.submission_position, AnswerSubmitted)
    owner = history.team.get_agent(route.owner)
    can_follow_up = owner.status != "dead" or owner.process.server_lost
    needs_commit = _needs_commit(history.team, route, findings.changes)
    if submitted.status == "done" and needs_commit:
        yield CommitRequested(route_id=route.id)
        if not can_follow_up:
            reason = f"{route.owner} died with uncommitted changes."
            yield from settlement.fail_route(history, route, status="dead", reason=reason)
            return
        yield _create_follow_up(
            route,
            f"{route.id} is not done: your worktree has uncommitted changes, and only commits are "
            "merged. Commit or delete them, then give your whole answer again.",
        )
        return

    status: OutcomeStatus = submitted.status
    body = submitted.body
    envelope = submitted.envelope
    if findings.check:
        finished = _create_check_event(route, findings.check, findings.commit)
        yield finished
        if not finished.has_passed:
            failure = f"The check {describe_command_with_output(finished)}"
            retry_limit = checks.get_retry_limit(history, route)
            if can_follow_up and finished.attempt <= retry_limit:
                yield _create_follow_up(
                    route,
                    f"{route.id} is not done. {failure}\n"
                    "Fix the cause, then give your whole answer again. "
                    'If you cannot, call report_result with status "failed".',
                )
                return
            status = "failed"
            body = f"{failure}\n\n{route.owner} had answered:\n{text.strip_markers(body)}"
            if envelope:
                envelope = {**envelope, "status": "failed"}
    if findings.changes:
        yield _create_changes_event(history.team, route, findings.changes)
    yield from settlement.settle_route(history, route, status=status, body=body, envelope=envelope)


def conclude_run(history: TeamHistory, route: Route, findings: Findings) -> Events:
    """Settle the route of a plan's `run` node with the result of its command."""
    assert findings.check
    finished = _create_check_event(route, findings.check, findings.commit)
    yield finished
    status: OutcomeStatus = "done" if finished.has_passed else "failed"
    yield from settlement.settle_route(
        history, route, status=status, body=describe_command_with_output(finished)
    )


def _create_check_event(route: Route, result: CommandResult, commit: str | None) -> CheckFinished:
    return CheckFinished(
        route_id=route.id,
        owner=route.owner,
        attempt=route.work.check_count + 1,
        commit=commit,
        **result.to_dict(),
    )


def _create_changes_event(team: Team, route: Route, changes: Changes) -> ChangesRecorded:
    owner = team.agents[route.owner]
    assert owner.worktree
    return ChangesRecorded(
        route_id=route.id,
        agent_id=owner.id,
        defined_at=owner.defined_position,
        host=owner.host,
        worktree=owner.worktree,
        **changes.to_dict(),
    )


def _create_follow_up(route: Route, content: str) -> MessageAccepted:
    """Its priority puts it ahead of the owner's other tasks, which would build on this one."""
    message = MessageAccepted(
        message_id=derive_message_id(f"verification {route.id} {route.leg_count}"),
        recipient=route.owner,
        sender=route.receiver,
        content=content,
        kind="nudge",
        priority="now",
    )
    return create_next_leg(route, message)
