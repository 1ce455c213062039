"""Formats jobs and plans."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from teamlog.tools.formatting.terminal import escape_control_characters, format_table

if TYPE_CHECKING:
    from teamlog.domain.jobs import JobView
    from teamlog.projections.replies.jobs import JobListReply, JobReply
    from teamlog.projections.views.jobs import ExplainedJobView

_MAX_DETAIL_CHARACTERS = 200


def format_node_rows(job: JobView) -> Iterator[tuple[str, ...]]:
    """Yield (graph prefix, id, status, agent, route id, detail) for each node of a plan."""
    from teamlog.projections.views import plans

    graph_lines = plans.draw_graph(job["nodes"])
    for index, node in enumerate(job["nodes"]):
        prefix = graph_lines[index] if graph_lines else plans.STATUS_SYMBOLS[node["status"]]
        agent = node["agent"] or "(an executor)"
        route_id = node["route_id"] or ""
        detail = node["cause"] or node.get("action") or node.get("detail") or ""
        if not detail and node["after"] and not graph_lines:
            detail = f"after {', '.join(node['after'])}"
        yield prefix, node["id"], node["status"], agent, route_id, detail[:_MAX_DETAIL_CHARACTERS]


def format_member_rows(job: JobView) -> Iterator[tuple[str, ...]]:
    """Yield (empty prefix, name, status, role, assigned route ids) for each member of a job."""
    for name, member in job["members"].items():
        status = "running" if member["owed"] else member["outcome"] or ""
        yield "", name, status, member["role"], " ".join(member["owed"])


def format_job(job: ExplainedJobView) -> list[str]:
    """Return a heading, followed by one line for each node or member of `job`."""
    rows = format_node_rows(job) if "nodes" in job else format_member_rows(job)
    heading = click.style(escape_control_characters(job["summary"]), bold=True)
    return [heading, *format_table(list(rows), status_column=2)]


def print_jobs(reply: JobReply | JobListReply) -> None:
    print_job_views(reply["jobs"] if "jobs" in reply else [reply])


def print_job_views(jobs: list[ExplainedJobView]) -> None:
    for job in jobs:
        click.echo("\n".join(format_job(job)))
    if not jobs:
        click.echo("No job is open.")
