"""Events of teams."""

from typing import Literal

from teamlog.domain.events.base import Event


class TeamStarted(Event, wire_name="team.started"):
    """The team was started, or its settings changed."""

    name: str
    objective: str
    session_name: str
    team_dir: str
    worker_to_worker: bool
    evidence_timeout_s: float
    startup_retry_s: list[float]
    nudge_after_s: float = 600
    idle_reminder_s: float = 60
    max_panes: int | None = None
    handoff_timeout_s: float = 600
    background_wait_s: float = 120
    api_retry_s: float = 15
    max_message_chain: int = 50
    target: str | None = None  # the branch that worktrees follow, and are merged into
    check: str | None = None  # the shell command that each merge must pass
    checks: dict[str, str] | None = None  # further commands that an agent may select, by name
    check_timeout_s: float = 1800
    worktree_setup: str | None = None
    worktree_copy: list[str] | None = None
    daily_token_budget: int | None = None
    crash_retry_s: list[float] | None = None  # the delay before each resume; None: the default
    silence_report_s: float = 1200
    transport: Literal["auto", "paste"] = "auto"  # the leader's; a worker's is in its definition
    notify_command: str | None = None
    notify_url_ids: list[str] | None = None  # the URLs contain secrets, and are never stored


class TeamTrusted(Event, wire_name="team.trusted"):
    """The operator trusted this exact directory, and granted what the team's files request."""

    workspace: str
    folder_id: str
    grants: list[str]


class TeamStopped(Event, wire_name="team.stopped", appendable=True):
    """`shutdown` was requested."""


class TeamImported(Event, wire_name="team.imported"):
    """The preceding events were imported. The team is stopped, with no panes and no trust."""

    source: Literal["export", "team-agent", "salvage"]
