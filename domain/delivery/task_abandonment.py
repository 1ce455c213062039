"""Ends the tasks that are between turns when their agent gets a new prompt or conversation."""

from teamlog.domain.events.tasks import TaskPhaseChanged
from teamlog.domain.state.agents import Agent


def abandon_waiting_tasks(agent: Agent) -> list[TaskPhaseChanged]:
    """End each task that is between turns, so no later turn continues it. Routes are unchanged.

    In `tasks.phases.TRANSITIONS`, `abandoned` leads to `finished` from every phase between turns.
    """
    return [
        TaskPhaseChanged(
            agent_id=agent.id,
            message_id=turn.message_id,
            signal="abandoned",
            phase="finished",
            turn_index=turn.turn_index,
        )
        for turn in agent.turns.values()
        if not turn.is_open
    ]
