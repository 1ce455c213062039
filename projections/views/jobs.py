"""Views of jobs and plans, with what their routes wait for."""

from teamlog.domain.jobs import JobView, NodeView, build_job_view, format_job_summary
from teamlog.domain.routes.receipts import format_review_hint
from teamlog.domain.state.jobs import Job
from teamlog.domain.state.teams import Team
from teamlog.projections.views.routes import find_wait_cause

_TRANSIENT_REASONS = ("turn", "in_progress", "answer")


class ExplainedJobView(JobView):
    summary: str


def explain_job_view(team: Team, job: JobView) -> ExplainedJobView:
    """Add a summary to the view `job`, and to each active node what it waits for."""
    view: ExplainedJobView = {**job, "summary": format_job_summary(job)}
    if "nodes" in job:
        view["nodes"] = [_explain_node(team, job, node) for node in job["nodes"]]
    return view


def _explain_node(team: Team, job: JobView, node: NodeView) -> NodeView:
    if node["status"] == "review":
        return {**node, "action": format_review_hint(job["id"], node["id"], job["owner"])}
    route = team.ledger.routes.get(node["route_id"] or "")
    if node["status"] != "running" or not route:
        return node
    cause = find_wait_cause(team, route, job["owner"])
    if cause.reason in _TRANSIENT_REASONS:
        return node
    return {**node, "detail": cause.detail, "action": cause.action}


def build_plan_preview_view(job: Job) -> ExplainedJobView:
    """Return the view of a dry run. `job` has a plan that is valid and has not been started."""
    view = build_job_view(job)
    summary = f"{job.title}: valid, with {len(view['nodes']):,} nodes"
    return {**view, "status": "valid", "summary": summary}
