"""Notifies the requester of a task that its agent is blocked, rate-limited or silent."""

from teamlog.domain.approvals import requests
from teamlog.domain.events.agents import AgentBusy, NoticePosted
from teamlog.domain.events.messages import MessageAccepted, MessageCanceled
from teamlog.domain.events.tasks import ObstacleReported
from teamlog.domain.history import TeamHistory
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages.reasons import Explanation
from teamlog.domain.observations import PaneObservation
from teamlog.domain.routes import ledger, obstacle_lookup
from teamlog.domain.routes.settlement import Events
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR, SILENCE_REASON, Agent
from teamlog.domain.state.routes import Route
from teamlog.domain.state.teams import Team

_REPORT_DELAY_S = 1  # by then, a dialog's permission request or question has been logged


def report_obstacle(history: TeamHistory, agent: Agent, observation: PaneObservation) -> Events:
    """Log each obstacle once, with a notice to the leader or operator who waits for the task."""
    team = history.team
    turn = agent.turn
    if not turn or turn.phase in ("asking", "dismissing"):
        return
    route = team.ledger.routes.get(turn.served_route_id or "")
    if not route or route.outcome:
        return
    if agent.status == "blocked" and (
        observation.screen_age_s < _REPORT_DELAY_S or observation.screen.api_error
    ):
        return
    if agent.obstacle and not requests.list_agent_approvals(team, agent.id):
        return  # a dialog remains on the screen briefly after its decision
    explanation = obstacle_lookup.explain_agent_status(team, agent)
    if not explanation or (agent.obstacle and agent.obstacle.detail == explanation.cause):
        return
    notice = _create_notice(history, agent, route, explanation)
    yield _create_report(agent, agent.reason or agent.status, explanation, notice)
    if notice:
        yield notice
        if route.receiver in team.agents:  # a worker cannot resolve it, so start no turn for it
            yield NoticePosted(
                readers=[route.receiver], text=f"{route.id} is held up: {explanation.cause}."
            )


def report_silence(history: TeamHistory, agent: Agent, observation: PaneObservation) -> Events:
    """Report a worker that is busy with no output, and withdraw the report once it has some."""
    team = history.team
    timeout_s = team.settings.silence_report_s if team.settings else 0
    if not timeout_s or observation.silent_s < timeout_s:
        if agent.is_silent:
            yield AgentBusy(agent_id=agent.id)
        return
    turn = agent.turn
    if agent is team.leader or agent.status != "busy" or agent.obstacle or not turn:
        return
    route = team.ledger.routes.get(turn.served_route_id or "")
    if not route or route.outcome or turn.phase != "running":
        return
    if any(ledger.iter_open_children(team, route)):  # it may be waiting for their answers
        return
    explanation = Explanation(
        cause=f"{agent.id} has been busy for over {timeout_s / 60:.3g} minutes with no output",
        action=f"teamlog peek {agent.id}, then teamlog interrupt {agent.id} if it hangs",
    )
    notice = _create_notice(history, agent, route, explanation)
    yield _create_report(agent, SILENCE_REASON, explanation, notice)
    if notice:
        yield notice


def _create_report(
    agent: Agent, reason: str, explanation: Explanation, notice: MessageAccepted | None
) -> ObstacleReported:
    return ObstacleReported(
        agent_id=agent.id,
        reason=reason,
        detail=explanation.cause,
        action=explanation.action,
        notice_id=notice.message_id if notice else None,
    )


def withdraw_stale_notice(team: Team, agent: Agent) -> Events:
    """Cancel the notice of an obstacle that was resolved before the leader read the notice."""
    if not agent.obstacle and agent.notice_id in team.inboxes[LEADER].waiting:
        yield MessageCanceled(message_id=str(agent.notice_id), recipient=LEADER)


def _create_notice(
    history: TeamHistory, agent: Agent, route: Route, explanation: Explanation
) -> MessageAccepted | None:
    """Return the message that reports the obstacle, or None if it would be redundant."""
    team = history.team
    receivers = (ancestor.receiver for ancestor in ledger.iter_route_and_ancestors(history, route))
    recipient = next((name for name in receivers if name in (LEADER, OPERATOR)), OPERATOR)
    if recipient == agent.id:
        return None
    if recipient == OPERATOR and requests.list_agent_approvals(team, agent.id):
        return None  # the operator sees the request itself, in `approvals` and in the chat
    content = f"{route.id} ({route.summary}) is held up: {explanation.cause}."
    if agent.status == "rate_limited":
        # Retries that reach the same limit derive the same id, so they are not reported again.
        message_id = derive_message_id(
            f"rate limit {route.id} {route.leg_count - route.progress.retry_count}"
        )
        content += " It continues by itself then."
    else:
        message_id = derive_message_id(f"obstacle {team.version}")
        content += f" Next step for a person: {explanation.action}"
    if history.find_accepted_message(message_id):
        return None
    return MessageAccepted(
        message_id=message_id,
        recipient=recipient,
        sender=COORDINATOR,
        content=content,
        kind="fyi",
        chat=route.chat if recipient == OPERATOR else None,
    )
