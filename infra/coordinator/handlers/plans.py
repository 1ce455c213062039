"""Handlers that run plans and review their nodes."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from teamlog.domain import authorization, hosts, limits, names, text
from teamlog.domain.changes import checks
from teamlog.domain.commands.plans import AcceptNode, RejectNode, RetryPlan, RunPlan
from teamlog.domain.errors import TeamlogError, ValidationError, create_argument_error
from teamlog.domain.events.base import Event
from teamlog.domain.events.jobs import NodeEnded
from teamlog.domain.plans import creation, execution
from teamlog.domain.state.agents import LEADER
from teamlog.infra.coordinator import revisions
from teamlog.infra.coordinator.context import CommandContext
from teamlog.infra.coordinator.handler_registry import register_handler
from teamlog.infra.coordinator.handlers.jobs import build_job_reply
from teamlog.infra.coordinator.remote_queries import MAX_HASHED_FILE_BYTES
from teamlog.projections.views.jobs import build_plan_preview_view

if TYPE_CHECKING:
    from teamlog.projections.replies.hosts import FileDigestsReply
    from teamlog.projections.replies.jobs import JobReply


@register_handler(RunPlan)
async def run_plan(context: CommandContext, command: RunPlan) -> JobReply:
    """Parse and validate a plan, then start it or, with `dry_run`, return a preview."""
    caller = await context.authorize_member()
    if command.file is None and command.yaml is None:
        raise create_argument_error("give the plan's `file`, or its `yaml`")
    definition = None
    if not context.is_retry:
        definition = await _read_plan_definition(context, command)
        if command.dry_run:
            await context.recheck_authorization()
            job = creation.draft_plan_job(context.history, definition, command.job, caller)
            return {"ok": True, **build_plan_preview_view(job)}

    def decide_events() -> list[Event]:
        assert definition
        return creation.start_plan(context.history, definition, command.job, caller, context.now)

    return await _execute_plan_change(context, decide_events)


@register_handler(RetryPlan)
async def retry_plan(context: CommandContext, command: RetryPlan) -> JobReply:
    caller = await context.authorize_member()
    return await _execute_plan_change(
        context, lambda: creation.retry_plan(context.history, command.job, caller, context.now)
    )


@register_handler(AcceptNode)
async def accept_node(context: CommandContext, command: AcceptNode) -> JobReply:
    """Mark a node under review as done, with the digests of the files that were accepted."""
    caller = await context.authorize_member()
    host_name = ""
    digests: dict[str, str] = {}
    if not context.is_retry:
        _, node = execution.resolve_node_under_review(
            context.history, command.job, command.node, caller
        )
        paths = command.files
        if paths is None:
            paths = execution.list_artifact_paths(context.history, node)
        if len(paths) > limits.MAX_ACCEPTED_FILES:
            raise create_argument_error(f"name at most {limits.MAX_ACCEPTED_FILES} `files`")
        host_name, digests = await _fetch_file_digests(context, node.agent or LEADER, paths)

    def decide_events() -> list[Event]:
        job, node = execution.resolve_node_under_review(
            context.history, command.job, command.node, caller
        )
        return [
            NodeEnded(job_id=job.id, node=node.id, status="done", files=digests, host=host_name)
        ]

    return await _execute_plan_change(context, decide_events)


@register_handler(RejectNode)
async def reject_node(context: CommandContext, command: RejectNode) -> JobReply:
    caller = await context.authorize_member()

    def decide_events() -> list[Event]:
        job, node = execution.resolve_node_under_review(
            context.history, command.job, command.node, caller
        )
        cause = text.truncate_text(
            f"{caller} rejected it. {command.reason or ''}", limits.MAX_NOTE_CHARACTERS
        )
        return [NodeEnded(job_id=job.id, node=node.id, status="failed", cause=cause.strip())]

    return await _execute_plan_change(context, decide_events)


async def _execute_plan_change(
    context: CommandContext, decide_events: Callable[[], Iterable[Event]]
) -> JobReply:
    """Execute `decide_events`, and return the job's status once its ready nodes have begun."""
    events = await context.execute(decide_events)
    await asyncio.sleep(0)  # yield to `PlanController`
    await context.writer.store_events()
    return build_job_reply(context, events)


async def _read_plan_definition(
    context: CommandContext, command: RunPlan
) -> creation.PlanDefinition:
    # Imported here, so that a restarted coordinator does not load YAML before it delivers.
    from teamlog.infra.config.plan_files import parse_plan, read_plan

    is_from_operator = await revisions.is_from_operator(context)

    def resolve_command(reference: str | None) -> str | None:
        return reference and checks.resolve_check(context.history, reference, is_from_operator)

    def resolve_step(step: creation.Step) -> creation.Step:
        step = replace(step, run=resolve_command(step.run), check=resolve_command(step.check))
        if step.agent:
            step = replace(
                step, agent=names.resolve_name(context.team, step.agent, extra_names=[LEADER])
            )
        if step.like:
            step = replace(step, like=names.resolve_name(context.team, step.like))
        creation.check_step(context.history, step, context.caller, context.now)
        return step

    path = Path(command.file or "plan")
    if command.yaml is None:
        path = _get_working_directory(context, context.caller) / path
    document = await asyncio.to_thread(parse_plan, path, command.yaml)
    definition = read_plan(document, resolve_step)
    if not definition.merge:
        return definition
    authorization.require_leader_or_operator(context.team, context.caller, "merge")
    target = await revisions.resolve_target(context, requested_branch=None)
    return replace(definition, merge_target=target, merge_host=context.writer.host_name or "")


def _get_working_directory(context: CommandContext, agent_id: str) -> Path:
    """Return a worker's directory on its host. Any other id maps to the leader's workspace."""
    team = context.team
    worker = team.agents.get(agent_id)
    host = team.hosts.get(team.get_agent_host(worker or team.leader))
    root_directory = Path(host.directory if host else context.workspace.read_identity()[0])
    if worker and worker.session:
        return root_directory / worker.session.directory
    return root_directory


async def _fetch_file_digests(
    context: CommandContext, agent_id: str, relative_paths: list[str]
) -> tuple[str, dict[str, str]]:
    """Return the agent's host, and the digests of the files on that host by absolute path.

    Raises `ValidationError` if a file has no digest.
    """
    team = context.team
    directory = _get_working_directory(context, agent_id)
    host_name = team.get_agent_host(team.get_agent(agent_id))
    paths = [os.path.normpath(directory / path) for path in relative_paths]
    if not paths:
        return host_name, {}
    if host_name:  # the caller gives paths as they are on its own host
        paths = [hosts.relocate_path(team, path, team.hosts[host_name].directory) for path in paths]
    request = {"errand": "digests", "paths": paths}
    reply: FileDigestsReply = await context.team_runtime.query_host(host_name, request)
    if not reply["ok"]:
        raise TeamlogError.from_reply(reply)
    digests = {}
    for path, digest in zip(paths, reply["digests"], strict=True):
        if not digest:
            max_size_mib = MAX_HASHED_FILE_BYTES >> 20
            raise ValidationError(
                reason="bad_artifact",
                message=f"{path[:500]} is not a file of up to {max_size_mib} MiB that can be read.",
                action="Reject the node, or name its files yourself.",
            )
        digests[path] = digest
    return host_name, digests
