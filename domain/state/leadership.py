"""State records of leadership."""

from dataclasses import dataclass, field
from typing import Any

from teamlog.domain.records import mutable


@dataclass(frozen=True, slots=True)
class LeaderPane:
    """The identity of a leader's pane on the operator's tmux server. A pane id is not unique.

    A process is written as `PID-START`, which distinguishes processes that reuse a pid. The fields
    are stored in `LeaderBinding.seat`.
    """

    host: str
    socket: str
    pane_id: str
    pane_process: str
    cli_process: str
    birth: str  # the launch id
    marks: str  # the prefix of the names of this team's pane options
    shielded: bool  # no shell can read the input that the CLI leaves unread

    @property
    def workspace_key(self) -> str:
        """The key of the workspace whose coordinator set the pane options."""
        return self.marks.removeprefix("teamlog-")[:-8]


@mutable
class Lease:
    """The record of which pane leads the team, and at which epoch."""

    owner: dict[str, Any] | None = None
    receiver: dict[str, Any] | None = None
    leader_pane: LeaderPane | None = None
    written_position: int = 0
    logged_epoch: int = 0  # the last epoch whose beginning was logged
    former_panes: list[LeaderPane] = field(default_factory=list)
    loss_logged: bool = False
    incident_id: str | None = None
    candidates: dict[str, str] = field(default_factory=dict)  # pane id by pane process
    losers: dict[str, str] = field(default_factory=dict)  # the candidates that lost, until notified

    def get_stored_value(self, key: str) -> Any:
        """Return the value of `key` in `owner`, or else in `receiver`, or else None."""
        return _find_first_value(key, self.owner, self.receiver)

    @property
    def epoch(self) -> int:
        return max(self.get_stored_value("owner_epoch") or 0, self.logged_epoch)

    @property
    def bound_pane_id(self) -> str | None:
        pane_id: str | None = _find_first_value("pane_id", self.receiver, self.owner)
        return pane_id


def _find_first_value(key: str, *records: dict[str, Any] | None) -> Any:
    """Return the first truthy value of `key` in `records`, or None."""
    for record in records:
        if record and record.get(key):
            return record[key]
    return None
