"""Replies to the commands that manage one agent."""

from typing import NotRequired, TypedDict

from teamlog.domain.replies import Reply, SummaryReply
from teamlog.projections.views.teams import AgentView


class ChangeReport(TypedDict, total=False):
    """The keys that report changes to the team's files."""

    notes: list[str]
    charter_changed: dict[str, list[str]]  # the outdated system prompt sections, by agent id


class StartAgentReply(AgentView, ChangeReport, Reply):
    """The reply to `start-agent` and `reset-agent`."""

    started: bool
    resumed: bool


class SpawnAgentReply(AgentView, Reply):
    """The reply to `add-agent` and `fork-agent`."""

    notes: list[str]
    dispatched: bool
    # Only if `dispatched` is true:
    message_id: NotRequired[str]
    route_id: NotRequired[str | None]


class ReleasedWorktree(TypedDict):
    path: str
    branch: str
    kept: str | None  # why it was not deleted


class StopAgentReply(Reply):
    """The reply to `stop-agent` and `remove-agent`."""

    agent_id: str
    status: str
    routes: list[str]
    notes: list[str]
    waiting: NotRequired[int]  # only with the status `stopped`
    worktree: NotRequired[ReleasedWorktree]  # only with the status `removed`
    logged: NotRequired[bool]  # false if the CLI stopped the agent without the log


class HandoffReply(Reply):
    agent_id: str
    handoff_id: str
    status: str
    note: NotRequired[str]  # only with the status `scheduled`
    # With any other status:
    brief: NotRequired[str | None]
    session_id: NotRequired[str | None]


class ScreenReply(Reply):
    """The reply to `peek`."""

    agent_id: str
    text: str


class AttachReply(Reply):
    command: list[str]


class InterruptReply(SummaryReply):
    agent_id: str
    route_id: str
    message_id: str  # of the correction
