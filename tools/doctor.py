"""`teamlog doctor`: read-only checks of everything that a team depends on."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from teamlog.domain.errors import StateError, TeamlogError
from teamlog.domain.messages.reasons import get_display_status
from teamlog.infra import client, supervisor
from teamlog.infra.config.profiles import load_profile
from teamlog.infra.config.team_files import read_team
from teamlog.infra.log import selection
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.log.store import EventLog
from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.providers.base import Provider
from teamlog.infra.queries.liveness import observe_stream
from teamlog.infra.tmux.server import require_tmux
from teamlog.infra.workspace import STORE_VARIABLE, Workspace, find_workspace
from teamlog.projections.views.teams import describe_lost_agents

if TYPE_CHECKING:
    from teamlog.projections.replies.diagnostics import CheckResult, DoctorReply

# The status of a failed check that is not required. For any other reason it is "absent".
_OPTIONAL_CHECK_STATUS_BY_REASON = {"provider_too_old": "outdated", "provider_managed": "unusable"}


class _UntestedVersionError(Exception):
    """An agent CLI has an untested version. It may work, so the check does not fail."""


class _CheckReport:
    """The results of the checks that have been run."""

    def __init__(self) -> None:
        self._checks: list[CheckResult] = []
        self._errors: list[TeamlogError] = []

    def run_check(self, name: str, check: Callable[[], str], required: bool = True) -> None:
        """Record the result of `check`, which returns a description or raises `TeamlogError`."""
        try:
            detail = check()
            status = "ok"
        except _UntestedVersionError as error:
            detail = str(error)
            status = "untested"
        except TeamlogError as error:
            detail = f"{error.message} → {error.action}"
            if required:
                status = "failed"
                self._errors.append(error)
            else:
                status = _OPTIONAL_CHECK_STATUS_BY_REASON.get(error.reason, "absent")
        self._checks.append({"name": name, "status": status, "detail": detail})

    def to_reply(self) -> DoctorReply:
        reply: DoctorReply = {"ok": not self._errors, "checks": self._checks}
        if self._errors:
            error = self._errors[0]
            return {**reply, "reason": error.reason, "error": error.message, "action": error.action}
        return reply


def run_checks(directory: str) -> DoctorReply:
    """Check the workspace `directory`. The reply's error is that of the first failed check."""
    report = _CheckReport()
    report.run_check("tmux", require_tmux)

    team_directory = Path(directory, ".team", "current")
    used_providers: set[str] = set()
    report.run_check(
        "team files",
        partial(_check_team_files, team_directory, used_providers),
        required=team_directory.exists(),
    )

    with ThreadPoolExecutor() as pool:  # a CLI can take seconds to print its version
        futures = {
            name: pool.submit(_check_agent_cli, provider)
            for name, provider in CLI_PROVIDERS.items()
        }
    for name, future in futures.items():
        report.run_check(name, future.result, required=name in used_providers)

    report.run_check("log", partial(_check_log, directory))
    report.run_check("coordinator", partial(_check_coordinator, directory))
    report.run_check("agents", partial(_check_agents, directory))
    return report.to_reply()


def _check_team_files(team_directory: Path, used_providers: set[str]) -> str:
    """Load the team's files and profiles, and add the agents' providers to `used_providers`."""
    agents = read_team(team_directory).agents
    used_providers.update(agent.provider for agent in agents)
    for agent in agents:
        if agent.profile and (not agent.host or os.path.exists(agent.profile)):
            load_profile(agent.profile, agent, dict(os.environ))
    return f"{team_directory}: {', '.join(agent.agent_id for agent in agents)}"


def _check_agent_cli(provider: Provider) -> str:
    executable = provider.locate_executable(None)
    version = provider.read_version(None)
    minimum_version = provider.minimum_version
    if version and _parse_version(version) < _parse_version(minimum_version):
        raise StateError(
            reason="provider_too_old",
            message=f"{executable} is {version}, and teamlog needs {minimum_version} or newer.",
            action=provider.install_hint,
        )
    provider.check_policy()
    if version not in provider.tested_versions:
        tested_versions = ", ".join(provider.tested_versions)
        raise _UntestedVersionError(
            f"{executable} is {version or 'of no known version'}; tested with {tested_versions}"
        )
    return f"{executable} {version}"


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in version.partition("-")[0].split(".")]


def _open_workspace(directory: str) -> Workspace | None:
    """Return the workspace of `directory`, if any, with TEAMLOG_STORE applied."""
    workspace = find_workspace(directory)
    requested_store = os.environ.get(STORE_VARIABLE)
    if workspace and requested_store:
        selection.apply_store_setting(workspace, requested_store)
    return workspace


def _check_log(directory: str) -> str:
    """Read every event, which verifies the hash chain."""
    workspace = _open_workspace(directory)
    if not workspace:
        return "none yet"
    event_log = EventLog(workspace.log_location, writable=False)
    event_count = 0
    for team_id in event_log.list_team_ids():
        event_count += sum(1 for _ in event_log.read_records(team_id))
    return f"{event_log.name}: {event_count:,} events, hash chain intact"


def _check_coordinator(directory: str) -> str:
    workspace = _open_workspace(directory)
    connection = supervisor.connect_to_coordinator(workspace) if workspace else None
    if not workspace or not connection:
        if workspace and _has_running_workers(workspace):
            raise StateError(
                reason="coordinator_unavailable",
                message=(
                    "Agents are running, but the coordinator is not. "
                    f"Its diagnostic log is {workspace.coordinator_log_path}."
                ),
                action="teamlog quick-start",
            )
        return "not running; it starts when needed"
    connection.close()
    if client.send_query(workspace, None, "status", {}) is None:
        raise StateError(
            reason="coordinator_unavailable",
            message=(
                "The coordinator does not answer, or has a different version. "
                f"Its diagnostic log is {workspace.coordinator_log_path}."
            ),
            action="Any command that writes replaces a coordinator of a different version.",
        )
    return "running"


def _has_running_workers(workspace: Workspace) -> bool:
    """Return whether any team of `workspace` has a running worker on this host."""
    for stream in TeamRepository(workspace, writable=False).streams.values():
        team = observe_stream(workspace, stream).team
        local_host = team.find_host_by_key(workspace.key)
        if any(
            agent.is_running and team.get_agent_host(agent) == local_host
            for agent in team.list_members()
        ):
            return True
    return False


def _check_agents(directory: str) -> str:
    """Return the number of agents in each status. Raise `StateError` if a team needs a restart."""
    workspace = _open_workspace(directory)
    if not workspace:
        return "none yet"
    streams = TeamRepository(workspace, writable=False).streams.values()
    status_counts: Counter[str] = Counter()
    for stream in streams:
        team = observe_stream(workspace, stream).team
        if description := describe_lost_agents(team):
            action = "teamlog restart" if len(streams) == 1 else f"teamlog restart --team {team.id}"
            raise StateError(reason="agents_dead", message=description, action=action)
        status_counts.update(get_display_status(team, agent) for agent in team.list_members())
    return ", ".join(f"{count} {status}" for status, count in status_counts.items()) or "none yet"
