"""Formats the hosts of a team."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.terminal import print_table

if TYPE_CHECKING:
    from teamlog.projections.views.hosts import HostView


def print_hosts(hosts: list[HostView]) -> None:
    rows = [
        (host["name"], host["status"], host["folder"], ", ".join(host["agents"])) for host in hosts
    ]
    print_table(rows, status_column=1)
    for host in hosts:
        if host["status"] == "unreachable":
            name = host["name"]
            click.echo(f"If {name} has no coordinator, as after a reboot, run there: teamlog join")
            click.echo(f"To give it up: teamlog hosts remove {name}")
