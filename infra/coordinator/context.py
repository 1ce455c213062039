"""The interface between a command handler and the coordinator.

A handler that changes state has three steps:

    await context.authorize_member()
    events = await context.execute(lambda: decide(context.history, command, context.caller))
    return build_reply(events)

It may run more than once for one command id: the dispatcher calls it again after a version
conflict, and a client sends the command again if the reply is lost. `execute` makes that safe.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime

from teamlog.domain import authorization
from teamlog.domain.events.base import Event
from teamlog.domain.state.agents import LEADER, OPERATOR
from teamlog.domain.state.teams import Team
from teamlog.infra.coordinator.callers import CallerResolver
from teamlog.infra.coordinator.environments import Environment
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.requests import CommandRequest
from teamlog.infra.coordinator.team_runtime import TeamRuntime
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.log.stream import Stream
from teamlog.infra.workspace import Workspace

_DELIVERY_EVIDENCE_TIMEOUT_S = 1


class CommandContext:
    """One attempt at a command: its team, its caller, and the means to commit and to wait."""

    def __init__(self, runtime: WorkspaceRuntime, request: CommandRequest) -> None:
        self.runtime = runtime
        self.request = request
        self._resolver = CallerResolver(runtime)
        self._team_runtime: TeamRuntime | None = None
        self._caller: str | None = None
        # The result of the latest identification, and the log's head hash at that time.
        self._role: str | None = None
        self._identified_head = ""

    def create_step(self, step_name: str) -> "CommandContext":
        """Return a context for a further commit of this command, with a command id of its own."""
        step = copy(self)
        step.request = replace(self.request, command_id=f"{self.request.command_id}:{step_name}")
        return step

    # The team

    @property
    def workspace(self) -> Workspace:
        return self.runtime.workspace

    @property
    def team_runtime(self) -> TeamRuntime:
        """The runtime of the team that the request names, or of the one given to `select_team`."""
        if self._team_runtime is None:
            team_id = self.runtime.repository.select_stream(self.request.team).id
            self._team_runtime = self.runtime.team_runtimes[team_id]
        return self._team_runtime

    def select_team(self, team_id: str) -> None:
        """Run the command on `team_id`, which need not exist or have been started."""
        self._team_runtime = self.runtime.ensure_team_runtime(team_id)

    @property
    def writer(self) -> EventWriter:
        return self.team_runtime.writer

    @property
    def history(self) -> Stream:
        return self.writer.stream

    @property
    def team(self) -> Team:
        """The current state. Do not keep it across an await: a failed commit replaces it."""
        return self.writer.team

    @property
    def now(self) -> datetime:
        return datetime.now(UTC)

    async def resolve_environment(
        self, requested: Environment | None, agent_id: str
    ) -> Environment:
        """Return `requested`, or else the environment that is stored for `agent_id`.

        A worker's `requested` environment is ignored, because it contains its profile's API keys.
        """
        if requested is None or self.request.worker_id:
            return await self.team_runtime.environments.get_for_agent(agent_id)
        return requested

    # The caller

    @property
    def caller(self) -> str:
        """The actor of the command's events. One of the methods below must have set it."""
        assert self._caller is not None, "the handler has not identified its caller"
        return self._caller

    async def identify_caller(self) -> str:
        """Set and return `caller`, with no authorization check."""
        self._caller = await self._resolve_role()
        return self._caller

    async def authorize_member(self) -> str:
        """Set and return `caller`, which must be a worker, the leader or the operator.

        If a message is being pasted to the caller, wait briefly for evidence of its delivery,
        which determines the turn that the command belongs to.
        """
        caller = await self.identify_caller()
        is_member = caller not in (authorization.FORMER_LEADER, authorization.OTHER_LEADER)
        if not is_member and not self.is_retry:  # the first attempt may predate a takeover
            authorization.require_member(self.team, caller)

        def is_turn_known() -> bool:
            pasted_message = self.team.inboxes[caller].find_pasting_message()
            return not pasted_message or pasted_message.joins_turn

        if caller in self.team.inboxes and not is_turn_known():
            await self.writer.wait_until(is_turn_known, _DELIVERY_EVIDENCE_TIMEOUT_S)
            if not self.is_retry:
                await self.recheck_authorization()
        if caller == authorization.FORMER_LEADER:
            self._caller = LEADER
        return self.caller

    async def authorize_leader_or_operator(self, operation: str) -> None:
        """Set `caller`, which must be the leader or the operator. `operation` is for the error."""
        caller = await self.identify_caller()
        authorization.require_leader_or_operator(self.team, caller, operation)

    async def authorize_operator(self, operation: str) -> None:
        """Set `caller`, which must be the operator. `operation` is for the error."""
        await self._resolver.require_operator(self.team_runtime, self.request, operation)
        self._caller = OPERATOR
        self._set_role(OPERATOR)

    def assume_leader_role(self) -> None:
        """Set `caller` to `LEADER` for a command that a pane may run before it holds the lease."""
        self._caller = LEADER
        self._role = None

    async def recheck_authorization(self) -> None:
        """Raise `AuthorizationError` if the caller has since been stopped or lost the lease.

        It does not yield to the event loop if the log is unchanged since the previous check.
        """
        if self._role is None:
            return
        self._resolver.require_current_launch(self.team, self.request)
        if self.team.lease.former_panes:
            role = self._role
            if self.history.head_hash != self._identified_head:
                role = await self._resolve_role()
            authorization.require_member(self.team, role)

    async def _resolve_role(self) -> str:
        role = await self._resolver.identify_caller(self.team_runtime, self.request)
        self._set_role(role)
        return role

    def _set_role(self, role: str) -> None:
        self._role = role
        self._identified_head = self.history.head_hash

    # Committing and waiting

    @property
    def is_retry(self) -> bool:
        """Whether the command id is already stored, so that `execute` will not call `decide`."""
        return self.history.has_command(self.request.command_id)

    async def execute(self, decide: Callable[[], Iterable[Event]]) -> list[Event]:
        """Commit the events of `decide` at most once per command id, and return the stored events.

        If the command id is already stored, `decide` is not called. Otherwise the caller's
        authorization is checked again, and `decide` runs on the state that passed the check. If it
        returns no events, the command id is not stored.
        """
        if not self.is_retry:
            await self.recheck_authorization()
        # A concurrent attempt may have stored the id during that await. There is no await between
        # this second check and staging, so the id cannot be stored twice.
        events = () if self.is_retry else decide()
        await self.writer.store_events(events, self.caller, self.request.command_id)
        return self.list_stored_events()

    def list_stored_events(self) -> list[Event]:
        """Return the events that are stored under the command id."""
        return self.history.list_command_events(self.request.command_id)

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Wait for `condition`, at most `timeout_s` from the request's first attempt.

        Raises `TeamlogError` if the client disconnects.
        """
        await self.request.client_wait.wait_until(self.writer, condition, timeout_s)
