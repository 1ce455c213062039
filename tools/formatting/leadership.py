"""Formats the leader's lease."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from teamlog.domain.leadership.replies import LeaseReply


def print_lease(reply: LeaseReply) -> None:
    if reply["status"] == "dry_run":
        panes = ", ".join(reply["candidates"])
        click.echo(f"Panes {panes} could each lead. To lead from this one: {reply['action']}")
        return
    predicate = "already leads" if reply["status"] == "already_bound" else "leads"
    click.echo(f"Pane {reply['bound_pane_id']} {predicate}, at epoch {reply['owner_epoch']}.")
