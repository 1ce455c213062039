"""The rows of planned work: each job with its members or nodes, and then the schedules."""

from collections.abc import Iterator
from itertools import chain, islice

from teamlog.domain import jobs
from teamlog.domain.routes import job_rules
from teamlog.domain.state.jobs import Job
from teamlog.domain.state.teams import Team
from teamlog.projections.views.jobs import explain_job_view
from teamlog.projections.views.schedules import build_schedule_view
from teamlog.tools.formatting.jobs import format_member_rows, format_node_rows
from teamlog.tools.formatting.schedules import format_schedule_row
from teamlog.tools.top import actions
from teamlog.tools.top.snapshot import TeamSnapshot
from teamlog.tools.top.view_model import Cell, Row, Section, create_cell

_MAX_ROWS = 100
_MAX_NODES_SHOWN_IN_FULL = 20  # a larger plan shows only its active and failed nodes
_INACTIVE_STATUSES = ("waiting", "done", "skipped")
_STATUS_STYLES = {
    "running": "green",
    "review": "yellow",
    "failed": "red",
    "done": "dim",
    "skipped": "dim",
}


def build_work_section(snapshot: TeamSnapshot) -> Section:
    team = snapshot.team
    job_rows = (row for job in team.work.jobs.values() for row in _build_job_rows(team, job))
    item_count = len(team.work.jobs) + len(team.work.schedules)
    return Section(
        rows=list(islice(chain(job_rows, _build_schedule_rows(team)), _MAX_ROWS)),
        count_label=str(item_count or ""),
        empty_text="No jobs or schedules.",
    )


def _build_job_rows(team: Team, job: Job) -> Iterator[Row]:
    """Yield the row of `job`, and then one for each of its nodes or members."""
    view = explain_job_view(team, jobs.build_job_view(job))
    job_cells = (
        Cell(job.id, "bold"),
        create_cell(job.title, "bold"),
        Cell(view["status"]),
        Cell(job_rules.format_outcome_counts(view["tally"])),
    )
    job_actions = actions.build_job_actions(job.id, view["summary"])
    yield Row(key=job.id, cells=job_cells, subject=job.id, actions=job_actions)
    is_large_plan = job.plan and len(job.plan.nodes) > _MAX_NODES_SHOWN_IN_FULL
    table_rows = format_node_rows(view) if job.plan else format_member_rows(view)
    for symbol, name, status, assignee, route_ids, *details in table_rows:
        if is_large_plan and status in _INACTIVE_STATUSES:
            continue
        cells = (
            Cell(symbol),
            create_cell(name),
            create_cell(status, _STATUS_STYLES.get(status, "")),
            create_cell(" ".join([assignee, route_ids, *details]), "dim"),
        )
        agent_id = assignee if job.plan else name
        yield Row(
            key=f"{job.id} {name}",
            cells=cells,
            agent_id=agent_id if team.has_participant(agent_id) else None,
            subject=route_ids.partition(" ")[0] or job.id,
        )


def _build_schedule_rows(team: Team) -> Iterator[Row]:
    for schedule in team.work.schedules.values():
        schedule_id, title, status, *timings = format_schedule_row(build_schedule_view(schedule))
        cells = (
            Cell(schedule_id, "bold"),
            create_cell(title),
            Cell(status),
            create_cell("; ".join(timing for timing in timings if timing), "dim"),
        )
        yield Row(key=schedule_id, cells=cells, agent_id=schedule.agent_id, subject=schedule_id)
