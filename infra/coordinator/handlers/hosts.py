"""Handlers that add, remove and query a team's hosts."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

from teamlog.domain import hosts, names
from teamlog.domain.commands.hosts import JoinHost, QueryRemoteHost, RemoveHost
from teamlog.domain.errors import StateError
from teamlog.domain.events.agents import AgentRemoved
from teamlog.domain.events.base import Event
from teamlog.domain.events.hosts import HostJoined, HostRemoved
from teamlog.domain.events.routes import RouteAnswered
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.projections.views.hosts import build_host_views

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.projections.replies.hosts import JoinHostReply, RemoveHostReply

_DEATH_DETECTION_TIMEOUT_S = 5


def _get_default_host_name() -> str:
    short_name, _, _ = socket.gethostname().partition(".")
    host_name = re.sub(r"[^a-z0-9_-]", "-", short_name.lower())[:32]
    return "host" if names.find_name_error(host_name) else host_name


async def register_local_host(context: CommandContext) -> None:
    """Record this host, if it is the team's first or its directory has changed.

    Call it before starting anything on this host. Any further host must run `teamlog join`.
    """
    workspace = context.workspace
    hosts.require_joined_host(context.team, workspace.key)
    host = context.team.hosts.get(context.writer.host_name or "")
    directory, directory_id = workspace.read_identity()
    if host:
        needs_registration = host.directory != directory or host.directory_id != directory_id
    else:
        needs_registration = context.runtime.host_controller.has_peer_channel
    if needs_registration:
        joined = HostJoined(
            name=context.writer.host_name or _get_default_host_name(),
            key=workspace.key,
            folder=directory,
            folder_id=directory_id,
            trusted=False,
        )
        await context.writer.store_events([joined])


@register_handler(JoinHost)
async def join_host(context: CommandContext, command: JoinHost) -> JoinHostReply:
    """Add this host. It is run again after a reboot, to restore the environment that tmux held."""
    await context.authorize_operator("join a host")
    workspace = context.workspace
    team_runtime = context.team_runtime
    if not (context.runtime.host_controller.has_peer_channel and context.team.hosts):
        raise StateError(
            reason="no_hosts",
            message="The team has not been started on PostgreSQL, so no other host can join it.",
            action="On its own host: teamlog move-log, then teamlog restart",
        )
    directory, directory_id = workspace.read_identity()
    joined = HostJoined(
        name=names.normalize_name(command.name or _get_default_host_name()).strip(),
        key=workspace.key,
        folder=directory,
        folder_id=directory_id,
        trusted=command.consent,
    )
    await team_runtime.wait_for_teardown()

    def decide_events() -> list[Event]:
        events = hosts.join_host(context.team, joined, is_name_explicit=bool(command.name))
        team_runtime.environments.set_for_team(command.environment)
        return events

    if context.is_retry:  # the coordinator of the first attempt may not have saved it
        team_runtime.environments.set_for_team(command.environment)
    await context.execute(decide_events)
    # Starting a new tmux server first would hide why the agents of the old one died.
    await context.writer.wait_until(team_runtime.has_recorded_all_exits, _DEATH_DETECTION_TIMEOUT_S)
    await team_runtime.save_environments()
    workspace.mark_as_root()
    return {
        "ok": True,
        "team": context.team.id,
        "host": context.writer.host_name,
        "hosts": build_host_views(context.team),
    }


@register_handler(RemoveHost)
async def remove_host(context: CommandContext, command: RemoveHost) -> RemoveHostReply:
    await context.authorize_operator("remove a host")

    def decide_events() -> Iterable[Event]:
        host_name = hosts.resolve_host_name(context.team, command.host)
        return hosts.remove_host(context.history, host_name, context.caller)

    events = await context.execute(decide_events)
    return {
        "ok": True,
        "status": "removed",
        "host": next(event.name for event in events if isinstance(event, HostRemoved)),
        "agents": [event.agent_id for event in events if isinstance(event, AgentRemoved)],
        "routes": [event.route_id for event in events if isinstance(event, RouteAnswered)],
    }


@register_handler(QueryRemoteHost)
async def query_remote_host(context: CommandContext, command: QueryRemoteHost) -> Reply:
    host_name = hosts.resolve_host_name(context.team, command.host)
    reply: Reply = await context.team_runtime.query_host(host_name, command.request)
    return reply
