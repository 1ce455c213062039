"""Handlers that watch and maintain the log. Delivery pauses while one of them writes."""

from __future__ import annotations

import getpass
import os
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any

from teamlog.domain import authorization
from teamlog.domain.commands.base import Command
from teamlog.domain.commands.log import AppendEvents, WatchLog
from teamlog.domain.ids import check_id
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.log.repository import MAX_FOLLOWED_EVENTS, TeamRepository
from teamlog.infra.log_admin.maintenance import MAINTENANCE_COMMANDS

if TYPE_CHECKING:
    from teamlog.domain.replies import Reply
    from teamlog.projections.replies.log import AppendReply, WatchLogReply


@register_handler(WatchLog)
async def watch_log(context: CommandContext, command: WatchLog) -> WatchLogReply:
    context.select_team(
        context.runtime.repository.select_stream(context.request.team, must_be_started=False).id
    )
    await context.wait_until(lambda: context.team.version != command.after, command.timeout_s)
    return {"ok": True, "version": context.team.version}


@register_handler(AppendEvents)
async def append_events(context: CommandContext, command: AppendEvents) -> AppendReply:
    """Append a file of events.

    It bypasses `execute`, because the file is streamed into one bulk transaction. The function that
    does so also detects a retry, by comparing the file with the stored events.
    """
    from teamlog.infra.log_admin.append import (
        append_events as append,  # not needed for the coordinator's start
    )

    check_id(command.key, "key")
    repository = context.runtime.repository
    context.select_team(repository.select_or_create_stream(context.request.team).id)
    caller = await context.identify_caller()
    environment = context.request.caller_environment
    user = environment.get("USER") or environment.get("USERNAME") or getpass.getuser()
    appended_by = f"{user}@{os.uname().nodename}"
    command_id = f"append:{command.key}" if command.key else context.request.command_id
    history = context.history
    context.writer.commit_staged_events()
    previous_version = context.team.version
    reply = append(repository, history, command, command_id, caller, appended_by)
    new_records = islice(
        history.log.read_records(history.id, previous_version), MAX_FOLLOWED_EVENTS
    )
    context.writer.notify_listeners([record.event for record in new_records])
    return reply


def _register_maintenance_handler(
    command_type: type[Command], run_maintenance: Callable[[TeamRepository, Any, str | None], Reply]
) -> None:
    """Register a handler that flushes every team, calls `run_maintenance`, and reconciles."""

    @register_handler(command_type)
    async def maintain_log(context: CommandContext, command: Command) -> Reply:
        runtime = context.runtime
        if context.request.worker_id:
            authorization.require_leader_or_operator(
                context.team, context.request.worker_id, "maintain the log"
            )
        for team_runtime in runtime.team_runtimes.values():
            team_runtime.writer.commit_staged_events()
        reply = run_maintenance(runtime.repository, command, context.request.team)
        for team_id in runtime.repository.streams:
            runtime.ensure_team_runtime(team_id).writer.notify_listeners(None)
        runtime.remove_stale_launch_files()
        return reply


for _command_type, _run_maintenance in MAINTENANCE_COMMANDS.values():
    _register_maintenance_handler(_command_type, _run_maintenance)
