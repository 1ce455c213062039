"""Events of agents: their definitions, processes, sessions and turns."""

from typing import Any, Literal

from teamlog.domain.events.base import Event

# How a turn ended. `cut`: its agent stopped or died during the turn.
TurnEnding = Literal["final", "empty", "error", "interrupted", "cut"]
ErrorKind = Literal["permanent", "transient", "rate_limit"]


class AgentEvent(Event):
    """Base class of the events that concern one agent."""

    agent_id: str


class AgentDefined(AgentEvent, wire_name="agent.defined", appendable=True):
    """An agent was defined, by a role file or by a command."""

    provider: str
    role: str
    prompt: str
    model: str | None = None
    effort: str | None = None
    skip_permissions: bool = False
    script: dict[str, Any] | None = None
    tools: list[str] | None = None  # None: all the tools of the CLI
    profile: str | None = None  # the path of the profile; its values are never stored
    terminal: dict[str, Any] | None = None  # how to run and read a `command` agent
    directory: str = ""  # its working directory, relative to the workspace
    worktree: str | None = None  # the git worktree that contains `directory`, also relative
    worktree_copy: list[str] | None = None
    spawned: bool = False  # it was defined by a command, not in the team's files
    host: str | None = None  # None: the team's first host
    worktree_prefix: str = ""  # the workspace's path within `worktree`
    auth_mode: str | None = None  # the kind of account that its profile must describe
    asks_permission: bool = False  # even if the user's CLI settings approve automatically
    check: str | None = None  # the shell command that checks a task that changed `worktree`
    retries: int | None = None
    worktree_setup: str | None = None
    base: str | None = None  # the git revision that `worktree` follows; None: the team's target
    daily_token_budget: int | None = None
    allow: list[str] | None = None  # permission rules, with those of TEAM.md
    deny: list[str] | None = None
    transport: Literal["auto", "paste"] = "auto"


class AgentRemoved(AgentEvent, wire_name="agent.removed", appendable=True):
    """An agent was removed from the team."""

    reason: Literal["removed", "evicted", "rolled_back"] = "removed"


class ResumeDecided(Event, wire_name="restart.resume_decision", appendable=True):
    """A restart decided whether to resume an agent's session."""

    worker_id: str
    decision: Literal["resume", "fresh_start"]
    has_session_id: bool
    session_id: str | None
    has_first_send_at: bool
    first_send_at: str | None
    allow_fresh: bool


class LaunchRequested(AgentEvent, wire_name="agent.launch_requested"):
    """The intent to start an agent. `birth` is the new launch id."""

    birth: str
    provider: str
    resume: bool
    session_id: str | None
    transcript: str | None
    directory: str = ""
    worktree: str | None = None
    fork_of: dict[str, str] | None = None  # the `id` and `transcript` of the source session
    host: str = ""


class AgentLaunched(AgentEvent, wire_name="agent.launched"):
    """An agent's pane was opened. For the leader: teamlog's pane options were set."""

    birth: str
    pane_id: str
    pid: int


class SessionObserved(AgentEvent, wire_name="agent.session_seen"):
    """An agent has a new session, or a new transcript file."""

    session_id: str
    transcript: str


class ContextWindowObserved(AgentEvent, wire_name="agent.context_window_seen", appendable=True):
    """An agent's hooks reported the size of its context window, in tokens."""

    tokens: int


class SessionImported(AgentEvent, wire_name="agent.session_imported"):
    """An agent's last session was imported from team-agent."""

    session_id: str
    transcript: str | None
    first_send_at: str | None


class AgentIdle(AgentEvent, wire_name="agent.idle"):
    """An agent is ready for a message."""


class AgentBusy(AgentEvent, wire_name="agent.busy"):
    """An agent is in a turn."""


class AgentBlocked(AgentEvent, wire_name="agent.blocked", appendable=True):
    """An agent cannot continue without the operator."""

    reason: str


class AgentDied(AgentEvent, wire_name="agent.died"):
    """An agent's processes exited unexpectedly, or it could not be resumed."""

    birth: str  # the launch id; empty if it had no process
    reason: str
    server_lost: bool = False  # its whole tmux server exited, as in a reboot


class AgentStopped(AgentEvent, wire_name="agent.stopped"):
    """An agent's pane was closed, or the leader's pane was released."""

    birth: str


class TrustKeyChosen(AgentEvent, wire_name="agent.trust_key_chosen"):
    """The intent to press one key in a trust dialog."""

    key: str
    selected: str


class StartupRetryScheduled(
    AgentEvent, wire_name="leader_panes.trust_auto_answer_retry_scheduled", appendable=True
):
    """A startup dialog remained after an attempt to answer it."""

    message_id: str | None
    attempt: int
    due_at: str


class StartupRetriesExhausted(
    AgentEvent, wire_name="leader_panes.trust_auto_answer_exhausted", appendable=True
):
    """A startup dialog remained after the last attempt to answer it."""

    message_id: str | None
    attempt: int


class AgentNoteUpdated(AgentEvent, wire_name="agent.noted", appendable=True):
    """An agent reported what it is working on."""

    note: str


class AgentCompacted(AgentEvent, wire_name="agent.compacted", appendable=True):
    """An agent's context was compacted."""


class KeyChosen(AgentEvent, wire_name="agent.key_chosen"):
    """The intent to interrupt a turn, close a dialog, or clear a prompt that the CLI restored."""

    key: Literal["Interrupt", "Dismiss", "Clear", "ClearAll"]
    message_id: str


class TurnClosed(AgentEvent, wire_name="turn.ended"):
    """A turn of a task ended."""

    message_id: str  # the message that began the task
    ending: TurnEnding
    last_words: str
    task_continues: bool = False


class TurnArmed(AgentEvent, wire_name="turn_open.armed_after_delivery", appendable=True):
    """An agent received a message from the leader, which arms the idle reminder."""

    message_id: str


class AgentClaimed(AgentEvent, wire_name="agent.claimed"):
    """A name was reserved for a new agent. `birth` identifies the spawn."""

    birth: str
    parent: str | None
    forked_from: str | None = None
    reserved_by: str | None = None  # the id of a plan or a schedule
    spawned_by: str | None = None  # the caller, even if it is not the parent


class AgentStartRequested(AgentEvent, wire_name="agent.summoned"):
    """A host was asked to start an agent, because it has the files and the environment."""

    host: str
    fresh: bool = False
    allow_fresh: bool = False
    source: str | None = None  # the agent to fork, if this starts a new fork
    # For an automatic restart: `crashed`, `launch_failed`, `relay_lost` or `rules_changed`.
    reason: str | None = None
    delay_s: float = 0  # how long the host waits before the launch


class AgentRulesChanged(AgentEvent, wire_name="agent.rules_changed"):
    """The rules that the operator has added to an agent's `allow` are now `rules`."""

    rules: list[str]
    by: str
    needs_restart: bool = False  # the running CLI does not have them


class AgentSpawnCompleted(AgentEvent, wire_name="agent.born"):
    """A new agent's CLI has started, so its spawn can no longer be rolled back."""

    birth: str


class AgentStopRequested(AgentEvent, wire_name="agent.stop_requested", appendable=True):
    """The intent to close an agent's pane. The agent remains a member of the team."""


class AgentSuspended(AgentEvent, wire_name="agent.slept", appendable=True):
    """An agent was suspended: it has no pane until a message arrives."""


class WorktreeReleased(AgentEvent, wire_name="agent.worktree_released"):
    """A removed agent's worktree was deleted, or was kept for the reason in `kept`."""

    worktree: str
    kept: str | None


class NoticePosted(Event, wire_name="notice.posted", appendable=True):
    """A line of text is to be appended to each reader's next message."""

    readers: list[str]
    text: str


class EpisodeArchived(AgentEvent, wire_name="agent.episode_archived"):
    """A handoff brief or a closed job was linked to its session, and to any new session."""

    brief_at: int
    old_session_id: str | None
    new_session_id: str | None


class ContextAdviceIssued(AgentEvent, wire_name="agent.advised", appendable=True):
    """An agent's context is filling, so it is advised to save notes or to hand off."""

    advice: Literal["notes", "handoff"]
    tokens: int
