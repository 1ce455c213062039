"""Dialogs that a CLI shows before it is ready.

Only a trust question about a directory that the operator has trusted is answered. Keys are pressed
one at a time, each chosen from the currently selected option. An attempt that leaves the dialog
open is repeated after a delay. After the last attempt the agent is blocked, and its messages stay
queued.
"""

from datetime import timedelta

from teamlog.domain.events.agents import (
    StartupRetriesExhausted,
    StartupRetryScheduled,
    TrustKeyChosen,
)
from teamlog.domain.events.base import Event
from teamlog.domain.observations import PaneObservation
from teamlog.domain.state.agents import Agent
from teamlog.domain.state.teams import Team

_DRAW_DELAY_S = 0.2  # a dialog drops the keys that arrive while it is being drawn
_ATTEMPT_TIMEOUT_S = 1.0


def _is_answerable(observation: PaneObservation) -> bool:
    """Return whether the screen shows a trust question about a trusted directory."""
    question = observation.screen.trust_dialog
    if not question or not observation.trusted_directories:
        return False
    # The question's path has no white space, because line wrapping adds and hides some.
    paths = ["".join(path.split()) for path in observation.trusted_directories]
    # Gemini shows only the base name of the directory in which it was started.
    base_name = paths[0].rpartition("/")[2]
    return question.directory in (*paths, base_name)


def find_blocking_reason(agent: Agent, observation: PaneObservation) -> str | None:
    """Return why the startup dialog needs the operator, or None if teamlog can answer it."""
    if agent.pane and agent.pane.startup_exhausted:
        return "trust_auto_answer_exhausted"
    if _is_answerable(observation):
        return None
    if observation.screen.trust_dialog and not observation.trusted_directories:
        return "folder_not_trusted"
    return "actionable_startup_prompt"


def answer_startup_dialog(team: Team, agent: Agent, observation: PaneObservation) -> list[Event]:
    """Choose the next key for a trust question, or end an attempt that left a dialog open."""
    pane = agent.pane
    question = observation.screen.trust_dialog
    if agent is team.leader:
        return []  # the operator is at that pane
    if not pane or pane.ready or pane.startup_exhausted or observation.screen.kind != "dialog":
        return []
    message = team.inboxes[agent.id].peek_next_message()
    is_answerable = _is_answerable(observation)
    if observation.input_block_reason or not (message or is_answerable):
        return []
    retry_delays_s = team.config.startup_retry_s
    attempt = pane.startup_attempt
    if attempt > 1 and not pane.handled_options:
        # The slice tolerates a list that has been shortened since the previous attempt.
        delay_s = retry_delays_s[: attempt - 1][-1]
        if observation.waited_s < delay_s:
            return []
    if question and is_answerable and question.selected not in pane.handled_options:
        if observation.screen_age_s < _DRAW_DELAY_S:
            return []
        return [TrustKeyChosen(agent_id=agent.id, key=question.key, selected=question.selected)]
    if pane.handled_options and observation.waited_s < _ATTEMPT_TIMEOUT_S:
        return []
    message_id = message.id if message else None
    if attempt > len(retry_delays_s):
        return [StartupRetriesExhausted(agent_id=agent.id, message_id=message_id, attempt=attempt)]
    retry_time = observation.now + timedelta(seconds=retry_delays_s[attempt - 1])
    return [
        StartupRetryScheduled(
            agent_id=agent.id,
            message_id=message_id,
            attempt=attempt + 1,
            due_at=retry_time.isoformat(),
        )
    ]
