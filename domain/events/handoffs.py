"""Events of a handoff, which replaces an agent's context with a brief."""

from typing import Literal

from teamlog.domain.events.agents import AgentEvent

HandoffStage = Literal["waiting", "briefing", "clearing", "carrying", "resuming"]


class HandoffEvent(AgentEvent):
    """Base class of the events of one handoff."""

    handoff_id: str


class HandoffStarted(HandoffEvent, wire_name="handoff.started"):
    """An agent's context is to be replaced with a brief."""

    requested_by: str
    cut: list[str]  # the ids of the messages whose turns it interrupts


class HandoffAdvanced(HandoffEvent, wire_name="handoff.advanced"):
    """A handoff reached a stage, in this pane, process and session."""

    stage: HandoffStage
    pane_id: str
    pid: int
    session_id: str | None


class HandoffBriefed(HandoffEvent, wire_name="handoff.briefed"):
    """A handoff's brief was stored."""

    brief: str


class FinalTextWithheld(HandoffEvent, wire_name="handoff.final_withheld"):
    """The final text of a turn that a handoff interrupted. It is used only if the handoff fails."""

    route_id: str
    text: str


class HandoffEnded(HandoffEvent, wire_name="handoff.ended"):
    """A handoff completed, or failed for the reason in `failure`."""

    failure: str | None
