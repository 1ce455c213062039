"""Decides whether a worker whose CLI has crashed is resumed, and after what delay."""

from teamlog.domain.events.agents import AgentStartRequested
from teamlog.domain.state.agents import CRASH_REASON, Agent
from teamlog.domain.state.teams import Team

DEFAULT_CRASH_RETRY_S = (2, 15, 60)


def plan_resume(team: Team, agent: Agent) -> AgentStartRequested | None:
    """Return the request that resumes `agent` if its running CLI has crashed.

    Return None if its retries are used up, or if its CLI failed to start on a user's request: that
    user is told, and a retry would fail in the same way.
    """
    crash_count = agent.process.crash_count
    has_started = bool(agent.pane and agent.pane.ready)
    if not agent.is_running or agent.spawn.is_pending or not (has_started or crash_count):
        return None
    configured_delays_s = team.config.crash_retry_s
    delays_s = DEFAULT_CRASH_RETRY_S if configured_delays_s is None else configured_delays_s
    if crash_count >= len(delays_s):
        return None
    return AgentStartRequested(
        agent_id=agent.id, host=agent.host, reason=CRASH_REASON, delay_s=delays_s[crash_count]
    )
