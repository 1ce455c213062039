"""Shortens the replies of MCP tools, because they consume the calling agent's context window."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from teamlog.domain.json_types import JsonObject

if TYPE_CHECKING:
    from teamlog.domain.jobs import NodeView
    from teamlog.projections.replies.agents import SpawnAgentReply, StartAgentReply
    from teamlog.projections.replies.jobs import JobListReply, JobReply
    from teamlog.projections.replies.messages import SendReply
    from teamlog.projections.replies.routes import RouteListReply
    from teamlog.projections.replies.teams import BriefStatusReply, StartTeamReply
    from teamlog.projections.views.routes import RouteView
    from teamlog.projections.views.teams import AgentView


def _omit_empty(fields: Mapping[str, object]) -> JsonObject:
    """Return the entries of `fields` that have a truthy value."""
    return {key: value for key, value in fields.items() if value}


def summarize_send(reply: SendReply) -> JsonObject:
    if "deliveries" in reply:
        deliveries = [summarize_send(delivery) for delivery in reply["deliveries"]]
        return _omit_empty(
            {
                "ok": reply["ok"],
                "status": reply["status"],
                "to": reply["to"],
                "deliveries": deliveries,
            }
        )
    return _omit_empty(
        {
            "ok": reply["ok"],
            "status": reply["status"],
            "message_id": reply["message_id"],
            "route_id": reply["route_id"],
            "sender": reply["sender"],
            "to": reply["to"],
            "detail": reply.get("detail"),
            "note": reply["note"],
        }
    )


def _select_agent_fields(reply: StartAgentReply | SpawnAgentReply) -> JsonObject:
    return {
        "ok": reply["ok"],
        "agent_id": reply["agent_id"],
        "status": reply["status"],
        "detail": reply["detail"],
        "action": reply["action"],
        "branch": reply["branch"],
    }


def summarize_started_agent(reply: StartAgentReply) -> JsonObject:
    return _omit_empty(
        {**_select_agent_fields(reply), "resumed": reply["resumed"], "notes": reply.get("notes")}
    )


def summarize_spawned_agent(reply: SpawnAgentReply) -> JsonObject:
    return _omit_empty(
        {
            **_select_agent_fields(reply),
            "notes": reply["notes"],
            "dispatched": reply["dispatched"],
            "route_id": reply.get("route_id"),
        }
    )


def summarize_routes(reply: RouteListReply) -> JsonObject:
    return {**reply, "routes": [_summarize_route(route) for route in reply["routes"]]}


def _summarize_route(route: RouteView) -> JsonObject:
    return _omit_empty(
        {
            "id": route["id"],
            "owner": route["owner"],
            "receiver": route["receiver"],
            "parent": route["parent"],
            "status": route["status"],
            "summary": route["summary"],
            "outcome": route["outcome"],
            "detail": route["detail"],
        }
    )


def summarize_status(reply: BriefStatusReply) -> JsonObject:
    agents = reply["agents"]
    if reply["leader"]:
        agents = {"leader": reply["leader"], **agents}
    return {
        "ok": True,
        "team": reply["team"],
        "agents": {name: _summarize_agent(agent) for name, agent in agents.items()},
        "open_routes": reply["open_routes"],
    }


def _summarize_agent(agent: AgentView) -> JsonObject:
    return _omit_empty(
        {
            "role": agent["role"],
            "status": agent["status"],
            "detail": agent["detail"],
            "note": agent["note"],
            "serves": agent["serves"],
            "owes": agent["owes"],
            "waiting": agent["waiting"],
        }
    )


def summarize_job(reply: JobReply | JobListReply) -> JsonObject:
    if "jobs" in reply:
        return {"ok": True, "jobs": [job["summary"] for job in reply["jobs"]]}
    nodes = [_summarize_node(node) for node in reply.get("nodes", ())]
    return _omit_empty(
        {
            "ok": reply["ok"],
            "id": reply["id"],
            "status": reply["status"],
            "summary": reply["summary"],
            "route_id": reply.get("route_id"),
            "members": None if nodes else reply["members"],
            "nodes": nodes,
            "result": reply.get("result"),
        }
    )


def _summarize_node(node: NodeView) -> JsonObject:
    return _omit_empty(
        {
            "id": node["id"],
            "status": node["status"],
            "agent": node["agent"],
            "route_id": node["route_id"],
            "cause": node["cause"],
            "detail": node.get("detail"),
            "action": node.get("action"),
        }
    )


def summarize_restart(reply: StartTeamReply) -> JsonObject:
    return {"ok": reply["ok"], "status": reply["status"], "summary": reply["summary"]}
