"""The next effect that an agent's pane needs.

Effects are derived from the state alone, so recovery is the ordinary loop and a replay has none.
"""

from teamlog.domain.records import Frozen
from teamlog.domain.routes import worktree_rules
from teamlog.domain.state.agents import Agent, Pane
from teamlog.domain.state.messages import Message
from teamlog.domain.state.teams import Team


class LaunchAgent(Frozen):
    """Open a pane for a launch."""

    launch_id: str


class ClosePane(Frozen):
    """Close the pane and end its processes."""

    pane: Pane


class AbandonLaunch(Frozen):
    """Close any pane of a canceled launch. It may have been opened just before a crash."""

    launch_id: str


class PrepareLaunch(Frozen):
    """Prepare a launch, for a suspended agent that has a message or after a start request."""


class StayStopped(Frozen):
    """The agent does not run, and should not."""


class ObservePane(Frozen):
    """Capture the screen, read the transcript, and decide on what they show."""

    pane: Pane


class PasteMessage(Frozen):
    """Paste a message whose intent is stored."""

    pane: Pane
    message: Message


class ReadPasteMarker(Frozen):
    """Read the pane options that show whether the message was pasted."""

    pane: Pane
    message: Message


class UpdateWorktree(Frozen):
    """Update the worktree of an idle agent, for the task that is next in its queue."""

    route_id: str


class PressKey(Frozen):
    """Send a key whose intent is stored."""

    pane: Pane
    key: str


Effect = (
    LaunchAgent
    | AbandonLaunch
    | PrepareLaunch
    | ClosePane
    | StayStopped
    | ObservePane
    | PasteMessage
    | ReadPasteMarker
    | UpdateWorktree
    | PressKey
)


def get_next_effect(team: Team, agent: Agent, observed_version: int | None) -> Effect:
    """Return the next effect for `agent`.

    `observed_version` is the log's version at the last observation of the pane, if no effect has
    run since. A paste or a key is safe only on the screen that it was decided on. So an earlier
    intent, such as one left by a crash, is never executed: the pane options settle it.
    """
    current_launch_id = agent.launch.birth if agent.launch else None
    if (
        agent.process.pending_launch_ids
        and agent.process.pending_launch_ids[0] != current_launch_id
    ):
        return AbandonLaunch(agent.process.pending_launch_ids[0])
    pane = agent.pane
    if not pane:
        has_message_while_suspended = agent.status == "sleeping" and team.inboxes[agent.id].waiting
        if has_message_while_suspended or agent.process.start_request:
            return PrepareLaunch()
        return LaunchAgent(agent.launch.birth) if agent.launch else StayStopped()
    if not agent.is_running:
        # A dead pane keeps its screen.
        return StayStopped() if agent.status == "dead" else ClosePane(pane)
    message = team.inboxes[agent.id].find_pasting_message()
    if message and message.paste_started_position and not message.pasted:
        if observed_version is not None and message.paste_started_position > observed_version:
            return PasteMessage(pane, message)
        return ReadPasteMarker(pane, message)
    if pane.key and observed_version is not None and pane.key_position > observed_version:
        return PressKey(pane, pane.key)
    next_message = team.inboxes[agent.id].peek_next_message()
    if next_message and next_message.reason == "updating_worktree" and observed_version is not None:
        route = worktree_rules.find_route_to_update(team, agent, next_message)
        if route:
            return UpdateWorktree(route.id)
    return ObservePane(pane)
