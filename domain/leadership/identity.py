"""Derives a leader's identity from the caller's environment and the stored lease."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Literal

from teamlog.domain.records import Frozen
from teamlog.domain.state.teams import Team

UUID_PREFIX_LENGTH = 12


class LeaderIdentity(Frozen):
    """Identifies a leader across the panes in which it runs."""

    uuid: str  # a label, not a credential
    source: Literal["derived", "override"]
    fingerprint: str
    os_user: str
    team_id: str
    host: str

    @property
    def uuid_prefix(self) -> str:
        return self.uuid[:UUID_PREFIX_LENGTH]


def derive_identity(
    team: Team, environment: Mapping[str, str], host: str, workspace: str
) -> LeaderIdentity:
    """Return the caller's identity.

    Its uuid is the override in `environment`, or else the stored uuid, or else a hash of the
    machine, workspace, user and team.
    """
    lease = team.lease
    fingerprint = (
        lease.get_stored_value("machine_fingerprint")
        or environment.get("TEAM_AGENT_MACHINE_FINGERPRINT")
        or host
    )
    os_user = environment.get("USER") or environment.get("USERNAME") or ""
    override_uuid = environment.get("TEAM_AGENT_LEADER_SESSION_UUID_OVERRIDE")
    seed = "\0".join((fingerprint, workspace, os_user, team.id))
    derived_uuid = sha256(seed.encode()).hexdigest()[:32]
    return LeaderIdentity(
        uuid=override_uuid or lease.get_stored_value("leader_session_uuid") or derived_uuid,
        source="override" if override_uuid else "derived",
        fingerprint=fingerprint,
        os_user=os_user,
        team_id=team.id,
        host=host,
    )


def get_caller_pane(environment: Mapping[str, str]) -> tuple[str | None, str]:
    """Return the pane id that the caller's `environment` names, and the discovery method."""
    if pane_id := environment.get("TEAM_AGENT_LEADER_PANE_ID"):
        return pane_id, "env_pane"
    return environment.get("TMUX_PANE") or None, "current_pane"
