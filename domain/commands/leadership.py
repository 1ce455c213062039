"""Commands that start a leader and bind the leader's pane."""

from typing import Literal

from teamlog.domain.commands.base import Command


class ClaimLeader(Command, wire_name="claim-leader"):
    """Make the caller's pane the leader's pane."""

    confirm: bool = False
    takeover: bool = False
    expect_epoch: int | None = None


class AttachLeader(Command, wire_name="attach-leader"):
    """Make `pane`, by default the caller's, the leader's pane."""

    pane: str | None = None
    confirm: bool = False
    source: Literal["manual", "launch"] = "manual"


class StartLeader(Command, wire_name="start-leader"):
    """Record that a leader CLI is being launched, and return its environment variables."""

    provider: str
    mode: Literal["exec_provider", "new_tmux_session", "attach_existing"]
    session_name: str | None = None
