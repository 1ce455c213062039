"""Observations of an agent's pane and transcript: the inputs of the delivery decisions."""

from dataclasses import replace
from datetime import datetime
from typing import Literal

from teamlog.domain.events.agents import ErrorKind, TurnEnding
from teamlog.domain.events.messages import TransportName
from teamlog.domain.records import Frozen


class TrustDialog(Frozen):
    """A startup dialog that asks whether to trust a directory."""

    directory: str  # as displayed, without the white space that line wrapping adds or hides
    selected: str  # the option that is highlighted
    key: Literal["Up", "Down", "Enter"]  # the next key to press in order to accept


class PermissionDialog(Frozen):
    """A dialog whose first option allows an operation once, and in which Esc denies it."""

    tool: str
    text: str  # all the text above the options
    detail: str = ""  # the same text, with secrets masked
    rule: str | None = None  # the narrowest rule that covers the operation, if there is one


class ApiErrorDialog(Frozen):
    """A dialog in which the CLI reports an API error or a usage limit."""

    text: str
    kind: ErrorKind
    reset_time: int | None  # Unix time
    key: str  # the key that closes the dialog without changing a setting


class Question(Frozen):
    """A question from the CLI's built-in question tool, in a dialog that blocks the turn."""

    id: str
    text: str  # includes the options


class PromptRejection(Frozen):
    """The rejection of the latest prompt by one of the user's hooks."""

    reason: str
    transcript_offset: int  # of the end of the rejection's transcript record
    message_ids: tuple[str, ...] | None = None  # None: the CLI does not record the prompt


class Screen(Frozen):
    """The parsed contents of a pane."""

    # `box`: the input field is displayed. `output`: the CLI is working, and displays none.
    kind: Literal["box", "dialog", "output", "unknown"]
    busy: bool = False
    draft: str | None = None  # the text in the input field; None if it is empty
    is_draft_clipped: bool = False  # the draft begins above the top of the screen
    trust_dialog: TrustDialog | None = None
    permission_dialog: PermissionDialog | None = None
    api_error: ApiErrorDialog | None = None


class TurnResult(Frozen):
    """How a turn ended, according to its transcript.

    `text` is the turn's final text. Text that is followed by a tool call is not final.
    """

    opening_message_ids: tuple[str, ...] = ()  # the ids of the messages that began the turn's task
    text: str = ""
    ending: TurnEnding = "final"
    turn_index: int = 0  # the number of turns between those messages and this turn
    # What started the turn. `other_task`: the CLI, for background work of other messages.
    trigger: Literal["prompt", "cli", "other_task"] = "prompt"
    error_kind: ErrorKind = "permanent"
    reset_time: int | None = None  # of a usage limit, as Unix time
    question: str = ""  # an unanswered question from a non-blocking question tool
    running_tasks: tuple[str, ...] = ()  # background tasks started since those messages
    finished_tasks: frozenset[str] = frozenset()  # background tasks, whichever message began them
    called_tools: bool = False

    def with_ending(self, ending: TurnEnding) -> "TurnResult":
        return replace(self, ending=ending)

    def with_error(self, text: str, kind: ErrorKind, reset_time: int | None) -> "TurnResult":
        return replace(self, ending="error", text=text, error_kind=kind, reset_time=reset_time)


class Evidence(Frozen):
    """The message ids and turn results that an agent has produced since the previous poll."""

    hook_ids: frozenset[str] = frozenset()
    transcript_ids: frozenset[str] = frozenset()
    screen_ids: frozenset[str] = frozenset()  # only for an agent with no better source of evidence
    joined_ids: frozenset[str] = frozenset()  # the subset of `transcript_ids` that opened no turn
    turn_results: tuple[TurnResult, ...] = ()
    compacted: bool = False


class PaneObservation(Frozen):
    """The state of an agent's pane, CLI and transcript at the time `now`."""

    now: datetime
    screen: Screen
    input_block_reason: str | None = None  # why keys do not reach the pane, such as copy mode
    is_reading_input: bool = True  # the CLI has shown that it reads its input
    has_lost_relay: bool = False  # the process that serves its tools and hooks has exited
    is_turn_open: bool = False
    structured_transport: TransportName | None = None  # one that can take a prompt now
    refused_message_ids: frozenset[str] = frozenset()  # their transport has discarded them
    # The CLI accepts a prompt in mid-turn, by keys that answer no dialog.
    accepts_mid_turn_input: bool = False
    # The input field contains exactly the message that was pasted or interrupted.
    input_matches_message: bool = False
    # The CLI reports the new session's id when it is cleared.
    reports_cleared_session_id: bool = True
    submit_pause_s: float = 0  # if nonzero, the paste had no Enter, which is due after this delay
    trusted_directories: tuple[str, ...] = ()  # its own, and the workspace that it is a worktree of
    transcript_offset: int = 0
    finished_tasks: frozenset[str] = frozenset()  # background tasks
    has_background_work: bool = False  # for any task, even one that is answered
    question: Question | None = None
    rejection: PromptRejection | None = None
    reset_time: int | None = None  # if the latest turn ended at a usage limit that states one
    context_tokens: int | None = None
    context_window: int | None = None
    # Durations come from a monotonic clock, so a clock jump or a system sleep fires no timer.
    screen_age_s: float = 0  # since `screen.kind` last changed
    waited_s: float = 0  # since teamlog last acted, or the pane was last busy or blocked input
    silent_s: float = 0  # how long it has been busy since its last output
    since_key_s: float = 0  # since teamlog last pressed a key

    @property
    def is_busy(self) -> bool:
        return self.is_turn_open or self.screen.busy

    @property
    def is_input_unused(self) -> bool:
        """Whether the input field is displayed and empty, and keys reach the pane."""
        return (
            self.screen.kind == "box" and self.screen.draft is None and not self.input_block_reason
        )
