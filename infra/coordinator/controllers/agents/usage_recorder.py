"""Stores the tokens that one agent's turns have used."""

from teamlog.domain.usage import recording
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.usage_scanner import UsageScanner


class UsageRecorder:
    """Reads the transcript from the log's cursor, so a crash or a failed commit loses nothing."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._scanner: UsageScanner | None = None

    def stage_usage(self, is_final: bool) -> None:
        """Stage the usage of the agent's current conversation that the log does not have.

        Unless the conversation `is_final`, its subagents are searched only when it has grown.
        """
        writer = self._context.writer
        agent_id = self._context.agent_id
        session = self._context.agent.session
        if not session or not session.transcript:
            return
        cursor = writer.team.usage.get_cursor(agent_id, session.transcript)
        if not self._scanner or self._scanner.start_cursor != cursor:
            self._scanner = UsageScanner(PROVIDERS[session.provider], cursor)
        scanner = self._scanner
        if is_final or scanner.has_new_records():
            scanner.read_responses(writer.stream.find_accepted_message)
        if not scanner.responses:
            return
        previous_version = writer.team.version
        responses = scanner.responses.values()
        writer.stage_events(
            recording.record_usage(writer.stream, agent_id, responses, scanner.cursor)
        )
        if writer.team.version == previous_version:  # all are copies, as in a fork
            scanner.responses.clear()
        else:
            self._scanner = None
