"""The reasons why a message is not delivered, each with a description and a remedy."""

from typing import NamedTuple

from teamlog.domain.state.agents import LEADER, Agent
from teamlog.domain.state.teams import Team


class Explanation(NamedTuple):
    """A description of a problem, and the command or step that resolves it."""

    cause: str
    action: str


_ATTACH_ACTION = "teamlog attach {agent}"
_STATUS_ACTION = "teamlog status {agent}"
_START_ACTION = "teamlog start-agent {agent}"
_RELEASE_ACTION = "teamlog peek {agent}, then teamlog release {message} --resend (or --drop)"

# Reason code: (the template of the cause, the template of the action).
REASONS = {
    "in_progress": ("it is on its way to {agent}", _STATUS_ACTION),
    "recipient_busy": ("{agent} is in a turn", _STATUS_ACTION),
    "background_work": ("{agent} awaits background work for another task", _STATUS_ACTION),
    "rate_limited": ("{agent} is at a usage limit until {until}", _STATUS_ACTION),
    "recipient_starting": ("{agent} is starting", _STATUS_ACTION),
    "recipient_sleeping": ("{agent} is being woken", _STATUS_ACTION),
    "verifying": ("the last answer of {agent} is being checked", _STATUS_ACTION),
    "updating_worktree": ("{agent}'s worktree is being updated", _STATUS_ACTION),
    "budget_exhausted": ("a token budget for the work of {agent} is spent", "teamlog budget"),
    "handing_off": ("{agent} is handing off its context", _STATUS_ACTION),
    "recipient_stopped": ("{agent} is stopped", _START_ACTION),
    "recipient_dead": ("{agent} has died", _START_ACTION),
    "recipient_removed": ("{agent} has left the team", "teamlog status"),
    "host_unreachable": ("{agent}'s host, {host}, cannot be reached", "teamlog hosts"),
    "host_not_joined": (
        "{agent} is to run on {host}, which has not joined",
        "on that machine: teamlog join --name {host}",
    ),
    "leader_not_attached": (
        "the team has no leader",
        "teamlog claude, or in a running CLI: !teamlog claim-leader",
    ),
    "not_in_foreground": ("{agent}'s CLI is not in the foreground of its pane", "fg, in that pane"),
    "draft": ("there is a draft in {agent}'s input box", _ATTACH_ACTION),
    "copy_mode": ("{agent}'s pane is scrolled back (copy mode)", _ATTACH_ACTION),
    "input_off": ("input to {agent}'s pane is turned off", _ATTACH_ACTION),
    "synchronized": ("{agent}'s pane has synchronize-panes on", _ATTACH_ACTION),
    "dialog": ("{agent} shows a dialog, and needs a person", _ATTACH_ACTION),
    "unrecognised_screen": (
        "{agent}'s screen is not recognised, and needs a person",
        _ATTACH_ACTION,
    ),
    "tmux_unreachable": ("tmux does not answer", "teamlog doctor"),
    "actionable_startup_prompt": ("{agent} shows a startup dialog", _ATTACH_ACTION),
    "folder_not_trusted": (
        "{agent} asks whether to trust this folder, and needs a person",
        "teamlog quick-start --yes",
    ),
    "trust_auto_answer_exhausted": (
        "{agent} stays at a startup dialog, and needs a person",
        _ATTACH_ACTION,
    ),
    "paste_failed": ("tmux could not paste into {agent}'s pane", "teamlog doctor"),
    "imported": (
        "it was unsettled when the team was imported",
        "teamlog release {message} --resend (or --drop)",
    ),
    "rejected_by_hook": ("a prompt hook of {agent} rejected it", "teamlog peek {agent}"),
    "message_chain": (
        "it ends a long chain of messages between workers, which may be a loop",
        "teamlog release {message} --continue (or --drop)",
    ),
    "expired": ("its deadline passed before {agent} could take it", _STATUS_ACTION),
    "canceled": ("it was canceled while it was being pasted", _STATUS_ACTION),
    "no_evidence": ("it was pasted, but {agent} shows no sign of having taken it", _RELEASE_ACTION),
    "not_in_transcript": (
        "{agent}'s hook saw it, but its transcript does not hold it",
        _RELEASE_ACTION,
    ),
    "transcript_unclear": ("{agent} ended or moved, and no transcript settles it", _RELEASE_ACTION),
}


def explain_reason(team: Team, reason: str, agent_id: str, message_id: str = "ID") -> Explanation:
    """Fill in the templates of `reason`, a key of `REASONS`, for a message to `agent_id`."""
    cause, action = REASONS[reason]
    if agent_id == LEADER and action == _ATTACH_ACTION:
        action = "go to the leader's pane"
    elif action == _START_ACTION and (
        not team.running or team.get_agent(agent_id).process.server_lost
    ):
        action = "teamlog restart"
    elif reason == "dialog" and any(
        approval.agent_id == agent_id for approval in team.approvals.values()
    ):
        action = "teamlog approvals"
    host = ""
    rate_limited_until = None
    if agent_id in team.inboxes:
        recipient = team.get_agent(agent_id)
        host = team.get_agent_host(recipient)
        rate_limited_until = recipient.rate_limited_until
    values = {
        "agent": agent_id,
        "message": message_id,
        "host": host,
        "until": format_reset_time(rate_limited_until),
    }
    return Explanation(cause=cause.format_map(values), action=action.format_map(values))


def format_reset_time(timestamp: str | None) -> str:
    """Format the ISO time, in UTC, at which a usage limit resets. None means it is unknown."""
    if not timestamp:
        return "its reset"
    return f"{timestamp[:19].replace('T', ' ')} UTC"


def get_unreachable_reason(team: Team, agent: Agent) -> str | None:
    """Return a reason code if `agent` should be running and its host cannot be reached."""
    should_be_running = agent.launch or agent.process.start_request or agent.status == "sleeping"
    if not should_be_running or not team.is_agent_unreachable(agent):
        return None
    return "host_unreachable" if team.get_agent_host(agent) in team.hosts else "host_not_joined"


def get_display_status(team: Team, agent: Agent) -> str:
    """Return the status of `agent`, or "unknown" if its host cannot be reached."""
    return "unknown" if get_unreachable_reason(team, agent) else agent.status
