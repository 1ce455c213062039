"""Invariants of plans and schedules, checked on a model that is independent of the reducers."""

from teamlog.domain.events.jobs import JobClosed, JobTaskDispatched, NodeEnded, PlanStarted
from teamlog.domain.events.merges import MergeReturned
from teamlog.domain.events.routes import RouteAnswered, RouteOpened
from teamlog.domain.events.schedules import ScheduleRan


class JobChecker:
    def __init__(self, require):
        self._require = require
        self._nodes = {}  # by job id, then node id
        self._route_ids = {}  # by job id, then node id
        self._done_node_ids = {}  # by job id
        self._concurrency_limits = {}  # by job id
        self._first_outcomes = {}  # by route id
        self._node_by_route_id = {}  # only for jobs that are open
        self._schedule_runs = set()
        self._kind_by_route_id = {}
        self._merge_step_ids = set()  # a plan's merges, and a merge's fixes

    def check_event(self, event):
        match event:
            case RouteOpened():
                self._record_route(event)
            case MergeReturned():
                self._merge_step_ids.add(event.fix_route_id)
            case RouteAnswered(revision=1):
                self._first_outcomes[event.route_id] = event.status
            case PlanStarted():
                self._record_plan(event)
            case NodeEnded(status="done"):
                self._done_node_ids[event.job_id].add(event.node)
            case JobTaskDispatched(node=str()):
                self._check_node_start(event.job_id, event.node, event.route_id)
            case JobClosed():
                for route_id in self._route_ids[event.job_id].values():
                    self._node_by_route_id.pop(route_id, None)
            case ScheduleRan(due_at=str()):
                run = (event.schedule_id, event.due_at)
                self._require(run not in self._schedule_runs, f"{run} runs twice")
                self._schedule_runs.add(run)

    def expects_receipt(self, report):
        """While a plan runs, a node's first answer has a receipt only if it is to be reviewed."""
        node = self._node_by_route_id.get(report.route_id)
        is_first_answer = isinstance(report, RouteAnswered) and report.revision == 1
        if node and is_first_answer:
            return node["review"] and report.status == "done"
        return not (is_first_answer and report.route_id in self._merge_step_ids)

    def _record_route(self, opened):
        self._kind_by_route_id[opened.route_id] = opened.kind
        if opened.kind == "merge" and self._kind_by_route_id.get(opened.parent) == "plan":
            self._merge_step_ids.add(opened.route_id)

    def _record_plan(self, event):
        """A retry keeps the nodes that the earlier job has done."""
        job_id = event.job_id
        done_node_ids = set(self._done_node_ids.get(event.retry_of, ()))
        self._nodes[job_id] = {node["id"]: node for node in event.nodes}
        self._concurrency_limits[job_id] = event.limit or len(event.nodes)
        self._done_node_ids[job_id] = done_node_ids
        self._route_ids[job_id] = {
            node_id: self._route_ids[event.retry_of][node_id] for node_id in done_node_ids
        }

    def _check_node_start(self, job_id, node_id, route_id):
        node = self._nodes[job_id][node_id]
        route_ids = self._route_ids[job_id]
        self._require(node_id not in route_ids, f"{node_id} of {job_id} starts twice")
        for prerequisite_id in node["after"]:
            outcome = self._first_outcomes.get(route_ids.get(prerequisite_id))
            self._require(
                outcome == "done" and prerequisite_id in self._done_node_ids[job_id],
                f"{node_id} of {job_id} starts before its prerequisite {prerequisite_id}",
            )
        running_route_ids = set(route_ids.values()) - self._first_outcomes.keys()
        self._require(
            len(running_route_ids) < self._concurrency_limits[job_id],
            f"{job_id} runs more nodes than its limit",
        )
        route_ids[node_id] = route_id
        self._node_by_route_id[route_id] = node
