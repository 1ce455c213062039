"""The private files of each launch: its command, environment, system prompt and CLI settings."""

import marshal
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from teamlog.domain import hosts, notes
from teamlog.domain.approvals.added_rules import apply_added_rules
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.agents import AgentDefined, AgentEvent, LaunchRequested
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import Session
from teamlog.domain.teams.definitions import AgentStart, get_configured_host
from teamlog.domain.teams.system_prompts import build_worker_system_prompt
from teamlog.infra import login_files
from teamlog.infra.config.git_ignore import ignore_profiles
from teamlog.infra.config.profiles import Profile, load_profile
from teamlog.infra.coordinator.environments import (
    Environment,
    decode_environment,
    remove_caller_variables,
)
from teamlog.infra.log.repository import TeamRepository
from teamlog.infra.processes import launcher, tree
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.base import LaunchRequest, Provider
from teamlog.infra.providers.command import SESSION_ID_PLACEHOLDER
from teamlog.infra.relay import build_relay_command
from teamlog.infra.workspace import Workspace, parse_launcher_pid


@dataclass(frozen=True)
class LaunchPreparer:
    """Prepares launches that are decided together, with the same settings and environment."""

    workspace: Workspace
    history: TeamHistory
    settings: TeamStarted
    teammate_ids: list[str]
    environment: Environment
    is_trusted: bool
    keeps_added_rules: bool = True  # False if the same commit clears them

    def prepare_launches(self, starts: list[AgentStart]) -> list[AgentEvent]:
        """Write the files of each launch, and return the event that requests it.

        The files are written first, so that a stored request can be carried out after a crash. A
        start that has a start request yields that request, and no files. If one launch fails, the
        files of all are deleted.
        """
        launch_ids = [os.urandom(8).hex() for _ in starts]
        caller_environment = decode_environment(self.environment)
        root, _ = self.workspace.read_identity()
        ignore_profiles(Path(hosts.relocate_path(self.history.team, self.settings.team_dir, root)))
        try:
            return [
                start.start_request or self._prepare_launch(start, launch_id, caller_environment)
                for start, launch_id in zip(starts, launch_ids, strict=True)
            ]
        except Exception:
            for launch_id in launch_ids:
                delete_launch_files(self.workspace, launch_id)
            raise

    def _prepare_launch(
        self, start: AgentStart, launch_id: str, caller_environment: dict[str, str]
    ) -> LaunchRequested:
        team = self.history.team
        hosts.require_joined_host(team, self.workspace.key)  # this host may just have been removed
        definition = start.definition
        request = self._build_request(start, launch_id, caller_environment)
        provider = PROVIDERS[definition.provider]
        _check_restrictions_enforceable(definition, provider)
        spec = provider.build_launch_spec(request)
        spec.write_files(request.launch_directory)
        launcher_spec = (
            spec.argv,
            request.environment | spec.environment,
            request.working_directory,
        )
        Path(request.launch_directory, launcher.SPEC_FILE).write_bytes(marshal.dumps(launcher_spec))
        fork_of = None
        if start.forked_session:
            fork_of = {
                "id": str(start.forked_session.id),
                "transcript": str(start.forked_session.transcript),
            }
        return LaunchRequested(
            agent_id=definition.agent_id,
            birth=launch_id,
            provider=definition.provider,
            resume=request.is_resume,
            session_id=start.resumed_session.id if start.resumed_session else spec.session_id,
            transcript=start.resumed_session.transcript
            if start.resumed_session
            else spec.transcript_path,
            directory=start.directory,
            worktree=definition.worktree if _is_in_worktree(start) else None,
            fork_of=fork_of,
            host=team.find_host_by_key(self.workspace.key) or "",
        )

    def _build_request(
        self, start: AgentStart, launch_id: str, caller_environment: dict[str, str]
    ) -> LaunchRequest:
        team = self.history.team
        definition = start.definition
        agent_id = definition.agent_id
        root, _ = self.workspace.read_identity()
        working_directory = os.path.realpath(os.path.join(root, start.directory))
        if not _is_in_worktree(start) and not os.path.isdir(working_directory):
            raise StateError(
                reason="no_directory",
                message=f"{agent_id} works in {working_directory}, which is not a folder.",
                action=f"Restore it, or: teamlog reset-agent {agent_id} --discard-session",
            )
        profile = Profile(environment=remove_caller_variables(caller_environment))
        if definition.profile:
            profile_path = hosts.relocate_path(team, definition.profile, root)
            profile = load_profile(profile_path, definition, profile.environment)
        environment = {
            **profile.environment,
            **self.workspace.get_agent_variables(launch_id),
            "TEAM_AGENT_WORKSPACE": root,
            "TEAM_AGENT_ID": agent_id,
            "TEAM_AGENT_AGENT_ID": agent_id,
            "TEAM_AGENT_OWNER_TEAM_ID": team.id,
        }
        system_prompt = build_worker_system_prompt(self.settings, definition, self.teammate_ids)
        system_prompt += notes.format_notes_for_prompt(
            self.history, start.source_agent_id or agent_id
        )
        resumed_session_id = start.resumed_session.id if start.resumed_session else None
        return LaunchRequest(
            agent=apply_added_rules(team, definition) if self.keeps_added_rules else definition,
            system_prompt=system_prompt,
            working_directory=working_directory,
            is_trusted=self.is_trusted and Path(working_directory).is_relative_to(root),
            environment=environment,
            launch_directory=self.workspace.get_launch_directory(launch_id),
            relay_command=build_relay_command(self.workspace, launch_id),
            session_id=resumed_session_id or str(uuid4()),
            is_resume=start.resumed_session is not None,
            fork_source=start.forked_session,
            profile=profile.settings,
        )


def _is_in_worktree(start: AgentStart) -> bool:
    worktree = start.definition.worktree
    return bool(worktree and Path(start.directory).is_relative_to(worktree))


def _check_restrictions_enforceable(definition: AgentDefined, provider: Provider) -> None:
    """A child inherits its parent's limits after its role is validated, so each launch checks."""
    if definition.deny and not provider.supports_rules:
        raise ValidationError(
            reason="rules_unenforceable",
            message=f"The provider of {definition.agent_id} cannot enforce `deny`.",
            action="Change its provider.",
        )
    if definition.tools is None:
        return
    if problem := provider.describe_unenforceable_tools(definition.tools, denied_tools=set()):
        raise ValidationError(
            reason="tools_unenforceable",
            message=f"The tools of {definition.agent_id} cannot be enforced: {problem}.",
            action="Change its provider or its tools.",
        )


def create_launch_preparer(
    workspace: Workspace,
    history: TeamHistory,
    environment: Environment,
    settings: TeamStarted | None = None,
    is_newly_trusted: bool = False,
) -> LaunchPreparer:
    """Return a `LaunchPreparer` for the team's current state.

    `settings` and `is_newly_trusted` override that state with what is about to be stored.
    """
    team = history.team
    root, directory_id = workspace.read_identity()
    return LaunchPreparer(
        workspace=workspace,
        history=history,
        settings=settings or team.config,
        teammate_ids=[agent.id for agent in team.list_members() if not agent.spawn.reserved_by],
        environment=environment,
        is_trusted=team.is_directory_trusted(root, directory_id) or is_newly_trusted,
    )


def is_resumable(definition: AgentDefined, session: Session) -> bool:
    """Return whether the agent `definition` can resume `session` on this host."""
    if definition.terminal:  # such a program stores its own session, under the id that it is given
        arguments = definition.terminal["command"]
        return bool(session.id) and any(
            SESSION_ID_PLACEHOLDER in argument for argument in arguments
        )
    if session.transcript is None:
        return False
    return os.path.isfile(PROVIDERS[session.provider].locate_transcript(session.transcript))


def plan_fork(history: TeamHistory, definition: AgentDefined, source_id: str) -> AgentStart:
    """Return a start that forks the session of the agent `source_id` for the agent `definition`.

    Raises `StateError` unless that session is resumable, on the same host and by the same provider.
    """
    source_agent = history.team.agents[source_id]
    session = source_agent.session
    is_same_host = source_agent.host == get_configured_host(history.team, definition)
    if not (
        is_same_host
        and session
        and session.provider == definition.provider
        and is_resumable(definition, session)
    ):
        raise StateError(
            reason="no_session",
            message=f"{source_id} has no conversation on disk to fork.",
            action="Add a blank agent instead.",
        )
    return AgentStart(definition=definition, forked_session=session, source_agent_id=source_id)


def delete_launch_files(workspace: Workspace, launch_id: str) -> None:
    """Delete the directory of `launch_id`, after restoring the login files that it links to."""
    launch_directory = workspace.get_launch_directory(launch_id)
    login_files.restore_links(launch_directory)
    shutil.rmtree(launch_directory, ignore_errors=True)


def delete_stale_launch_files(workspace: Workspace, repository: TeamRepository) -> None:
    """Delete the files of launches that have ended, or that were never stored."""
    if repository.load_error:  # the state may then contain a stop that was never stored
        return
    current_launch_ids = set()
    for stream in repository.streams.values():
        for agent in (stream.team.leader, *stream.team.agents.values()):
            if agent.launch:
                current_launch_ids.add(agent.launch.birth)
            if agent.pane:
                current_launch_ids.add(agent.pane.launch_id)
    for launch_directory in Path(workspace.get_launch_directory("")).glob("*"):
        launch_id = launch_directory.name
        launcher_pid = parse_launcher_pid(launch_id)
        has_running_launcher = launcher_pid and tree.is_alive(launcher_pid)
        if launch_id not in current_launch_ids and not has_running_launcher:
            delete_launch_files(workspace, launch_id)
