"""Factories for panes and leadership claims, and functions that apply lease decisions to a team."""

from dataclasses import replace

from teamlog.domain.leadership import lease
from teamlog.domain.leadership.claims import LeadershipClaim, PaneInfo
from teamlog.domain.leadership.identity import derive_identity
from teamlog.domain.state.leadership import LeaderPane
from teamlog.domain.state.teams import Team
from tests.in_memory_team import fold_events

IDENTITY = derive_identity(Team("current"), {"USER": "ann"}, "box", "/w")


def make_pane(pane_number, cli="cli", **overrides):
    """Return the pane `%PANE_NUMBER`, which is in the workspace and runs an agent CLI."""
    pane_id = f"%{pane_number}"
    pane_process = f"{pane_number}-0"
    cli_process = f"{pane_number}-{cli}"
    fields = {
        "pane_id": pane_id,
        "session_name": "mine",
        "window_index": "0",
        "window_name": "w",
        "pane_index": "0",
        "pane_tty": "/dev/pts/1",
        "pane_current_command": "claude",
        "tmux_socket": "/tmux",
    }
    leader_pane = LeaderPane(
        "box", "/tmux", pane_id, pane_process, cli_process, cli_process, "m", True
    )
    pane = PaneInfo(fields, pane_process, leader_pane, provider="claude", is_in_workspace=True)
    return replace(pane, **overrides)


def make_claim(
    pane_number,
    bound_pane_status="alive",
    is_confirmed=False,
    is_incident_open=False,
    **pane_overrides,
):
    """Return a claim by `IDENTITY` from the pane `%PANE_NUMBER`."""
    pane = make_pane(pane_number, **pane_overrides)
    return LeadershipClaim(
        identity=IDENTITY,
        now="now",
        pane_id=pane.pane_id,
        pane=pane,
        bound_pane_status=bound_pane_status,
        is_confirmed=is_confirmed,
        is_incident_open=is_incident_open,
    )


def claim_leadership(team, claim, **options):
    """Decide `claim` and apply the events to `team`. Return the events and the reply."""
    options.setdefault("expected_epoch", team.lease.epoch)
    events, reply = lease.claim_leadership(team, claim, **options)
    fold_events(*events, team=team)
    return events, reply


def attach_leader(team, claim, source="manual"):
    """Decide an attach and apply the events to `team`. Return the events and the reply."""
    events, reply = lease.attach_leader(team, claim, "current_pane", source)
    fold_events(*events, team=team)
    return events, reply


def rediscover_leader(team, *panes):
    """Search `panes` for the leader, and apply the events to `team`. Return the events."""
    events = lease.rediscover_leader(team, panes, IDENTITY, "now")
    fold_events(*events, team=team)
    return events
