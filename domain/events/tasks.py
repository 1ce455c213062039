"""Events of a task that spans several turns of its agent's CLI."""

from typing import Literal

from teamlog.domain.events.agents import AgentEvent

TaskPhase = Literal[
    "running",
    "asking",
    "dismissing",
    "background",
    "rate_limited",
    "retrying",
    "resuming",
    "interrupted",
    "paused",
    "detached",
    "finished",
]
TaskSignal = Literal[
    "concluded",
    "concluded_early",
    "background_pending",
    "rate_limit",
    "transient_error",
    "interrupt",
    "question",
    "question_answered",
    "question_dismissed",
    "cli_turn",
    "operator_turn",
    "timer",
    "background_timeout",
    "abandoned",
]


class TaskPhaseChanged(AgentEvent, wire_name="task.phase_changed"):
    """The task that a message began moved to another phase."""

    message_id: str
    signal: TaskSignal
    phase: TaskPhase
    turn_index: int  # of the latest turn, counted from the one that the message opened
    due_at: str | None = None  # when the phase's timer expires
    delay_s: float | None = None  # the same timer as a delay, for a monotonic clock
    question_id: str | None = None


class BackgroundStarted(AgentEvent, wire_name="task.background_started"):
    """A turn ended while subagents or commands that it started were running."""

    route_id: str
    task_ids: list[str]


class BackgroundFinished(AgentEvent, wire_name="task.background_finished"):
    """Subagents or commands that ran in the background have ended."""

    task_ids: list[str]


class AgentRateLimited(AgentEvent, wire_name="agent.rate_limited"):
    """An agent's account is at a usage limit. Its messages are held."""

    until: str  # the reset time, or the next attempt if the CLI names none


class ObstacleReported(AgentEvent, wire_name="agent.obstacle_reported"):
    """A dialog or a usage limit blocked an agent during a task."""

    reason: str
    detail: str
    action: str
    notice_id: str | None = None  # the id of the message that notifies the requester
