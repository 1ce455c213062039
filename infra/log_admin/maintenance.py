"""Maintenance commands, which act on a whole log.

The coordinator runs them. If none is running, the process that holds its lock does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from teamlog.domain.commands.log import AdoptProjections, ImportEvents, PurgeTeam
from teamlog.domain.errors import StateError
from teamlog.domain.replies import Reply
from teamlog.domain.state.teams import Team
from teamlog.infra.log.repository import TeamRepository

if TYPE_CHECKING:
    from teamlog.projections.replies.log import ImportReply, PurgeReply

# Takes the repository, the command, and the team id or name that the caller specified.
MaintenanceHandler = Callable[[TeamRepository, Any, str | None], Reply]


def adopt_projections(
    repository: TeamRepository, command: AdoptProjections, requested_team: str | None
) -> Reply:
    """Replace the projections by the file at `command.path`."""
    repository.rebuild_projections(replacement_path=command.path)
    return {"ok": True}


def import_events(
    repository: TeamRepository, command: ImportEvents, requested_team: str | None
) -> ImportReply:
    """Import the export file or team-agent directory at `command.path`."""
    # Imported here to keep it out of the coordinator's start-up.
    from teamlog.infra.log_admin.transfer import import_history

    return import_history(repository, command.path, requested_team)


def require_team_stopped(team: Team) -> None:
    """Raise `StateError` if `team` is running, or one of its agents still has a pane."""
    if team.running or any(agent.pane for agent in team.agents.values()):
        raise StateError(
            reason="team_running", message=f"Team {team.id} is running.", action="teamlog shutdown"
        )


def purge_team(
    repository: TeamRepository, command: PurgeTeam, requested_team: str | None
) -> PurgeReply:
    """Delete all events of a stopped team."""
    stream = repository.select_stream(requested_team, must_be_started=False)
    team = stream.team
    require_team_stopped(team)
    repository.purge_team(stream)
    return {"ok": True, "team": team.id, "count": team.version}


# The command type and the handler for each wire name.
MAINTENANCE_COMMANDS: dict[str, tuple[type, MaintenanceHandler]] = {
    "adopt-projections": (AdoptProjections, adopt_projections),
    "import": (ImportEvents, import_events),
    "purge": (PurgeTeam, purge_team),
}
