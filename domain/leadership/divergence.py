"""Repairs a snapshot or pane options whose lease differs from the log, which is authoritative."""

from typing import Any

from teamlog.domain.events.base import Event
from teamlog.domain.events.leadership import DivergenceRepaired, Fields, LeaderBinding
from teamlog.domain.state.leadership import Lease

LeaseSummary = dict[str, Any]


def summarize_lease(owner: Fields | None, receiver: Fields | None) -> LeaseSummary:
    """Return the fields of a lease that are compared with the log."""
    owner = owner or {}
    receiver = receiver or {}
    return {
        "owner_pane": owner.get("pane_id"),
        "owner_uuid": owner.get("leader_session_uuid"),
        "owner_epoch": owner.get("owner_epoch"),
        "receiver_pane": receiver.get("pane_id"),
    }


def repair_divergence(
    logged_binding: LeaderBinding, actual: LeaseSummary, location: str
) -> list[Event]:
    """Return a repair event if `actual`, which was read at `location`, differs from the log."""
    expected = summarize_lease(
        owner=logged_binding.team_owner, receiver=logged_binding.leader_receiver
    )
    differences = {
        key: {"found": actual.get(key), "logged": value}
        for key, value in expected.items()
        if actual.get(key) != value
    }
    if not differences:
        return []
    return [
        DivergenceRepaired(
            team_owner=logged_binding.team_owner,
            leader_receiver=logged_binding.leader_receiver,
            seat=logged_binding.seat,
            owner_epoch=expected["owner_epoch"],
            where=location,
            differed=differences,
        )
    ]


def apply_latest_epoch(record: Fields | None, lease: Lease) -> Fields | None:
    """Return `record` with the latest epoch of `lease`. A manual advance keeps the owner."""
    if not record:
        return record
    return {**record, "owner_epoch": max(record["owner_epoch"], lease.logged_epoch)}
