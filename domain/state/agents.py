"""State records of agents."""

from dataclasses import field
from typing import Literal

from teamlog.domain.events.agents import AgentStartRequested, LaunchRequested
from teamlog.domain.events.handoffs import HandoffStage
from teamlog.domain.events.messages import TransportName
from teamlog.domain.events.tasks import ObstacleReported, TaskPhase
from teamlog.domain.records import mutable
from teamlog.domain.state.leadership import LeaderPane

LEADER = "leader"
OPERATOR = "operator"
COORDINATOR = "coordinator"

COMMAND_PROVIDER = "command"  # the provider that has no hooks, transcript or clear command
CRASH_REASON = "crashed"  # the `reason` of the start request that follows a crash
SILENCE_REASON = "no_output"  # the `reason` of the obstacle of an agent that is busy and silent
# The statuses in which an agent receives messages without the operator's intervention.
READY_STATUSES = ("idle", "busy", "rate_limited", "sleeping")

AgentStatus = Literal[
    "starting", "idle", "busy", "rate_limited", "blocked", "sleeping", "stopped", "dead"
]


@mutable
class Turn:
    """The turns that a routed message began, until the last has ended. See `tasks.phases`."""

    message_id: str
    served_route_id: str | None
    accepted_position: int  # the position at which that message was accepted
    transcript_offset: int
    receipt_route_ids: list[str]  # the routes whose receipts were delivered in it
    reported: bool = False
    interrupt: Literal["due", "done"] | None = None
    phase: TaskPhase = "running"
    turn_index: int = 0
    due_at: str | None = None  # when the timer of `phase` expires
    delay_s: float | None = None
    question_id: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the CLI is in one of these turns."""
        return self.phase in ("running", "asking", "dismissing")

    @property
    def holds_queue(self) -> bool:
        """Whether the task is between turns, and messages for other routes must wait for it."""
        return self.phase in ("background", "rate_limited", "retrying", "interrupted")


@mutable
class Session:
    """A conversation of an agent's CLI."""

    provider: str
    id: str | None
    transcript: str | None
    first_send_at: str | None = None  # when its transcript first contained a teamlog message
    directory: str = ""
    fork_of: dict[str, str] | None = None
    last_advice: str | None = None  # the latest advice about its context usage


@mutable
class Handoff:
    """A replacement of an agent's context that is in progress."""

    id: str
    requested_by: str
    interrupted_message_ids: list[str]  # the messages whose turns it interrupts
    session_id: str | None  # the session to be replaced
    stage: HandoffStage = "waiting"
    brief_position: int | None = None
    # Of `FinalTextWithheld`, by route id.
    withheld_positions: dict[str, int] = field(default_factory=dict)
    has_failed_step: bool = False  # the message of one of its steps was canceled, or failed


@mutable
class Pane:
    """The tmux pane of one launch of an agent."""

    id: str
    pid: int
    launch_id: str
    leader_pane: LeaderPane | None = None  # set only for the leader
    ready: bool = False
    transcript_offset: int | None = None  # the transcript's length at the latest paste
    startup_attempt: int = 1
    startup_exhausted: bool = False
    handled_options: list[str] = field(
        default_factory=list
    )  # a key was sent for these trust options
    key: str | None = None  # the latest key that was chosen
    key_position: int = 0  # the position of the event that chose `key`
    key_count: int = 0  # keys since the latest paste or end of a turn
    restored_prompt_id: str | None = None  # a message that the CLI may put back in its input field
    transport: TransportName | None = None  # that of the latest prompt
    # The messages of the latest prompt: the position that accepted each, and its note.
    prompt_parts: list[tuple[int, str | None]] = field(default_factory=list)


@mutable
class SpawnState:
    """How an agent was added to a running team. An agent with a role file has the defaults."""

    launch_id: str | None = None  # the launch id under which its name was claimed
    is_pending: bool = False  # the spawn can still be rolled back
    parent: str | None = None
    spawner: str | None = None  # the worker that spawned it, even if that is not its parent
    depth: int = 0  # the number of workers in the chain that spawned it
    reserved_by: str | None = None  # the plan or schedule for whose single task it was created


@mutable
class ProcessState:
    """An agent's launches that have not completed, and how its latest one ended."""

    # The launches whose pane, if any, is not stored.
    pending_launch_ids: list[str] = field(default_factory=list)
    start_request: AgentStartRequested | None = None  # a launch that another host must perform
    last_exit_reason: str | None = None  # why its latest launch ended, if that was unexpected
    server_lost: bool = False  # it died with its tmux server
    crash_count: int = 0  # its resumes since it last finished a turn, or a user started it
    has_outdated_rules: bool = False  # a rule was added that its running CLI does not have


@mutable
class ContextState:
    """An agent's context window."""

    is_lost: bool = False  # it was cleared or compacted since the agent's latest message
    window_tokens: int | None = None  # its size, if the agent's hooks report it
    handoff: Handoff | None = None


@mutable
class Agent:
    """A worker or the leader."""

    # Its definition
    id: str
    provider: str
    role: str
    model: str | None
    defined_position: int  # of its `AgentDefined`, which contains its prompt
    changed_position: int
    spawned: bool = False  # it was added by a command, and has no role file
    spawn: SpawnState = field(default_factory=SpawnState)
    host: str = ""  # the host that has its pane and its session
    worktree: str | None = None
    daily_token_budget: int | None = None
    added_rules: list[str] = field(default_factory=list)  # by `approve --always`
    commit_position: int = 0  # of the latest `ChangesRecorded` of its own that has commits

    # Its status
    status: AgentStatus = "stopped"
    reason: str | None = None  # why it is blocked or dead
    removed: bool = False
    rate_limited_until: str | None = None
    obstacle: ObstacleReported | None = None  # cleared when `status` changes
    notice_id: str | None = None  # the message that reported the latest obstacle
    note: str | None = None
    active_at: str = ""

    # Its process and its conversation
    launch: LaunchRequested | None = None  # the process that should be running
    pane: Pane | None = None  # the process that was last started, until its pane is closed
    process: ProcessState = field(default_factory=ProcessState)
    session: Session | None = None
    previous_session: Session | None = None  # the leader's latest other one with a transcript
    context: ContextState = field(default_factory=ContextState)

    # Its work
    # By message id. There is at most one, unless evidence of a delivery arrived late.
    turns: dict[str, Turn] = field(default_factory=dict)
    background_tasks: dict[str, str] = field(default_factory=dict)  # route id by the CLI's task id
    unfinished_route_ids: list[str] = field(default_factory=list)  # they had no complete turn
    notices: list[tuple[int, str]] = field(default_factory=list)  # position and text
    chain_length: int = 0  # that of the latest message that it received
    first_send_at: str | None = None  # when it first received a message from the leader

    @property
    def turn(self) -> Turn | None:
        """The task that the agent's tool calls belong to."""
        for turn in reversed(self.turns.values()):
            if turn.phase != "detached":
                return turn
        return None

    @property
    def own_worktree(self) -> str | None:
        """The worktree that was created for the agent, if its conversation works in it."""
        if not self.worktree or not self.session:
            return None
        is_inside = f"{self.session.directory}/".startswith(f"{self.worktree}/")
        return self.worktree if is_inside else None

    @property
    def is_working(self) -> bool:
        return any(turn.is_open or turn.holds_queue for turn in self.turns.values())

    @property
    def is_silent(self) -> bool:
        """Whether it was reported as busy with no output, and has had none since."""
        return bool(self.obstacle and self.obstacle.reason == SILENCE_REASON)

    def list_open_turns(self) -> list[Turn]:
        return [turn for turn in self.turns.values() if turn.is_open]

    def list_background_tasks(self, route_id: str) -> list[str]:
        """Return the ids of the background tasks that were started for `route_id`."""
        return [
            task_id
            for task_id, task_route_id in self.background_tasks.items()
            if task_route_id == route_id
        ]

    @property
    def is_running(self) -> bool:
        """Whether its pane belongs to the launch that should be running."""
        return bool(self.launch and self.pane and self.launch.birth == self.pane.launch_id)
