"""The reducer of a task's worktree, submitted answer and check."""

from teamlog.domain.events.changes import (
    AnswerSubmitted,
    ChangesRecorded,
    CheckFinished,
    CommitRequested,
    WorktreeUpdated,
)
from teamlog.domain.events.routes import RouteEvent
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team
from teamlog.projections.reducers.registry import register_reducer


@register_reducer(WorktreeUpdated, AnswerSubmitted, CommitRequested, CheckFinished, ChangesRecorded)
def _apply_change_event(team: Team, event: RouteEvent, position: int, timestamp: str) -> None:
    route = team.ledger.routes[event.route_id]
    work = route.work
    match event:
        case WorktreeUpdated():
            work.is_worktree_updated = True
            work.start_commit = event.commit
        case AnswerSubmitted():
            _submit_answer(team, route, event, position)
        case CommitRequested():
            work.was_commit_requested = True
            withdraw_submission(team, route)
        case CheckFinished():
            work.check_count = event.attempt
            work.check_position = position
            withdraw_submission(team, route)
        case ChangesRecorded():
            work.changes_position = position
            if event.commit_count:
                team.agents[event.agent_id].commit_position = position


def _submit_answer(team: Team, route: Route, event: AnswerSubmitted, position: int) -> None:
    route.work.submission_position = position
    team.ledger.unverified[route.id] = route.owner
    owner = team.get_agent(route.owner)
    if route.id in owner.unfinished_route_ids:
        owner.unfinished_route_ids.remove(route.id)
    for turn in owner.turns.values():
        if turn.served_route_id == route.id and event.envelope is not None:
            turn.reported = True  # so that the turn's final text is ignored


def withdraw_submission(team: Team, route: Route) -> None:
    """End the verification of `route`, if one is due or in progress."""
    route.work.submission_position = None
    team.ledger.unverified.pop(route.id, None)
