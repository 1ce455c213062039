"""Decisions on defining a team, and on how each of its agents starts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from teamlog.domain import limits, names
from teamlog.domain.errors import StateError, ValidationError
from teamlog.domain.events.agents import (
    AgentDefined,
    AgentStartRequested,
    NoticePosted,
    ResumeDecided,
    TurnClosed,
)
from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import EvidenceWithdrawn, MessageUncertain
from teamlog.domain.events.tasks import BackgroundFinished
from teamlog.domain.events.teams import TeamImported, TeamStarted
from teamlog.domain.history import TeamHistory
from teamlog.domain.records import Frozen
from teamlog.domain.state.agents import Agent, Session
from teamlog.domain.state.teams import Team
from teamlog.domain.teams import system_prompts
from teamlog.domain.usage import budgets

ResumePredicate = Callable[[AgentDefined, Session], bool]


class TeamDefinition(Frozen):
    """The settings and agents that a team's files define."""

    settings: TeamStarted
    agents: list[AgentDefined]
    warnings: list[str]  # warnings about parts of the files that have no effect


class AgentStart(Frozen):
    """One agent to launch: in a resumed session, in a fork of a session, or in a new session."""

    definition: AgentDefined
    resumed_session: Session | None = None
    forked_session: Session | None = None
    source_agent_id: str | None = None  # the agent of which this one is a new fork
    start_request: AgentStartRequested | None = None  # set if this host cannot launch the agent now

    @property
    def directory(self) -> str:
        """The working directory. A session stays in the directory in which it began."""
        session = self.resumed_session or self.forked_session
        return session.directory if session else self.definition.directory


def define_team(
    history: TeamHistory, settings: TeamStarted, definitions: list[AgentDefined]
) -> list[Event]:
    """Return the events that change the stored team to match `settings` and `definitions`."""
    team = history.team
    if team.running:  # its panes are in the current tmux session
        settings = replace(settings, session_name=team.config.session_name)
    events: list[Event] = []
    if not team.running or settings != team.settings:
        events.append(settings)
    for definition in definitions:
        if not team.has_participant(
            definition.agent_id
        ) or definition != history.get_agent_definition(definition.agent_id):
            events.append(definition)
    return events


def keep_lower_budgets(team: Team, definition: TeamDefinition) -> TeamDefinition:
    """Return `definition` with no token budget above the stored one, and a warning for each."""
    warnings = list(definition.warnings)

    def select_limit(subject: str, requested: int | None, stored: int | None) -> int | None:
        limit = budgets.select_lower_limit(requested, stored)
        if limit != requested:
            warnings.append(
                f"The daily_token_budget of {subject} stays {limit:,}: only the operator can raise "
                "it, from a terminal that is not an agent's."
            )
        return limit

    settings = definition.settings
    if team.settings:
        limit = select_limit(
            "the team", settings.daily_token_budget, team.settings.daily_token_budget
        )
        settings = replace(settings, daily_token_budget=limit)
    agents = []
    for agent in definition.agents:
        stored = team.agents.get(agent.agent_id)
        stored_limit = stored.daily_token_budget if stored else None
        limit = select_limit(agent.agent_id, agent.daily_token_budget, stored_limit)
        agents.append(replace(agent, daily_token_budget=limit))
    return TeamDefinition(settings=settings, agents=agents, warnings=warnings)


def resume_team(team: Team) -> list[Event]:
    """Return the event that restarts a stopped `team`, which runs as soon as any agent does."""
    return [] if team.running else [team.config]


def require_not_stopped_since(team: Team, was_running: bool) -> None:
    """Raise `StateError` if `team` was shut down during a command, which must not restart it."""
    if was_running and not team.running:
        raise StateError(
            reason="team_stopped",
            message="The team was shut down while this command ran.",
            action="teamlog restart",
        )


def check_agent_names(file_agent_ids: list[str], spawned_ids: list[str]) -> None:
    """Raise `ValidationError` if the two lists share a name, or together exceed the agent limit."""
    file_name_by_folded_name = {names.normalize_name(name): name for name in file_agent_ids}
    for name in spawned_ids:
        if conflicting_name := file_name_by_folded_name.get(names.normalize_name(name)):
            raise ValidationError(
                reason="name_taken",
                message=f"A role file names {conflicting_name}, and the team has {name}.",
                action=f"Spell it {name}, or: teamlog remove-agent {name}",
            )
    if len(file_agent_ids) + len(spawned_ids) > limits.MAX_AGENTS:
        raise ValidationError(
            reason="too_many_agents",
            message=(
                f"With its {len(spawned_ids)} spawned agents, the team would have over "
                f"{limits.MAX_AGENTS} agents."
            ),
            action="Remove some first.",
        )


def find_changed_prompt_sections(
    history: TeamHistory,
    settings: TeamStarted,
    definitions: list[AgentDefined],
    fresh_ids: set[str],
) -> dict[str, list[str]]:
    """Return, by agent id, the system prompt sections that `settings` and `definitions` change.

    An existing session keeps its old system prompt. Agents in `fresh_ids` get a new session, and
    are omitted.
    """
    new_definitions = {definition.agent_id: definition for definition in definitions}
    sections_by_agent_id = {}
    for agent in history.team.list_members():
        if not agent.session or agent.id in fresh_ids:
            continue
        old_definition = history.get_agent_definition(agent.id)
        new_definition = new_definitions.get(agent.id, old_definition)
        old_sections = system_prompts.build_sections(history.team.config, old_definition)
        new_sections = system_prompts.build_sections(settings, new_definition)
        changed_names = [name for name in old_sections if old_sections[name] != new_sections[name]]
        if changed_names:
            sections_by_agent_id[agent.id] = changed_names
    return sections_by_agent_id


def create_prompt_change_notice(agent_id: str, sections: list[str]) -> NoticePosted:
    """Return a notice to `agent_id` that these `sections` of its system prompt have changed."""
    text = (
        f"The charter of {agent_id} has changed ({', '.join(sections)}). Its conversation keeps "
        f"the old one until: teamlog reset-agent {agent_id} --discard-session"
    )
    return NoticePosted(readers=[agent_id], text=text)


def plan_starts(
    team: Team,
    local_host: str | None,
    definitions: Iterable[AgentDefined],
    is_resumable: ResumePredicate | None,
    allow_fresh: bool,
    action: str = "teamlog restart --allow-fresh",
) -> tuple[list[AgentStart], list[Event]]:
    """Return how each of `definitions` starts, and the events that record the resume decisions.

    If `is_resumable` is None, each agent gets a new session. For an agent on a host other than
    `local_host`, that host decides. All agents are decided before any is started: if a used session
    cannot be resumed and `allow_fresh` is false, raise `StateError` with `action`.
    """
    starts = []
    decisions: list[Event] = []
    unresumable_ids = []
    for definition in definitions:
        agent = team.agents.get(definition.agent_id)
        session = agent.session if agent else None
        host = _select_host(team, definition, resumed_agent=agent if is_resumable else None)
        has_remote_pane = (
            agent and (agent.pane or agent.process.pending_launch_ids) and agent.host != local_host
        )
        if host != local_host or has_remote_pane:
            start_request = AgentStartRequested(
                agent_id=definition.agent_id,
                host=host,
                fresh=not is_resumable,
                allow_fresh=allow_fresh,
            )
            resumed_session = session if is_resumable else None
            starts.append(
                AgentStart(definition, resumed_session=resumed_session, start_request=start_request)
            )
            continue

        start = _plan_local_start(definition, session, is_resumable)
        starts.append(start)
        if not session:
            continue
        keeps_session = bool(start.resumed_session or start.forked_session)
        if not keeps_session and _has_conversation(session) and not allow_fresh:
            unresumable_ids.append(definition.agent_id)
        decisions.append(
            ResumeDecided(
                worker_id=definition.agent_id,
                decision="resume" if keeps_session else "fresh_start",
                has_session_id=session.id is not None,
                session_id=session.id,
                has_first_send_at=session.first_send_at is not None,
                first_send_at=session.first_send_at,
                allow_fresh=allow_fresh,
            )
        )

    if unresumable_ids:
        raise StateError(
            reason="refused_resume_atomicity",
            message=(
                f"The conversation of {', '.join(unresumable_ids)} cannot be resumed: its "
                "transcript is gone, its provider changed, or its program keeps none. "
                "Nothing was started or stopped."
            ),
            action=action,
            unresumable=unresumable_ids,
        )
    return starts, decisions


def _has_conversation(session: Session) -> bool:
    """Return whether `session` has received a message, or is a fork of another session."""
    return bool(session.first_send_at or session.fork_of)


def _select_host(team: Team, definition: AgentDefined, resumed_agent: Agent | None) -> str:
    """Return the host on which an agent starts. An existing conversation stays on its host."""
    if resumed_agent and resumed_agent.session and _has_conversation(resumed_agent.session):
        return resumed_agent.host
    return get_configured_host(team, definition)


def get_configured_host(team: Team, definition: AgentDefined) -> str:
    """Return the host of `definition`. An imported team has no hosts, whatever its agents name."""
    if definition.host and team.hosts:
        return definition.host
    return team.default_host


def _plan_local_start(
    definition: AgentDefined, session: Session | None, is_resumable: ResumePredicate | None
) -> AgentStart:
    if not is_resumable or not session or session.provider != definition.provider:
        return AgentStart(definition)
    is_unused = not session.first_send_at
    is_unused_in_old_directory = is_unused and session.directory != definition.directory
    if is_resumable(definition, session) and not is_unused_in_old_directory:
        return AgentStart(definition, resumed_session=session)
    if session.fork_of and is_unused:  # a CLI saves a fork only with its first prompt
        source_session = replace(
            session, id=session.fork_of["id"], transcript=session.fork_of["transcript"]
        )
        if is_resumable(definition, source_session):
            return AgentStart(definition, forked_session=source_session)
    return AgentStart(definition)


def finalize_import(team: Team, imported_event: TeamImported) -> Iterator[Event]:
    """Yield the events that follow an imported history, ending with `imported_event`.

    The imported panes belong to another coordinator, and the outcome of each unsettled message is
    unknown. Open turns are therefore closed, and those messages become uncertain.
    """
    for agent in (team.leader, *team.agents.values()):
        inbox = team.inboxes[agent.id]
        for message in list(inbox.in_flight.values()):
            if message.status == "delivered":
                yield EvidenceWithdrawn(message_id=message.id, recipient=agent.id)
        for message_id in list(agent.turns):
            yield TurnClosed(agent_id=agent.id, message_id=message_id, ending="cut", last_words="")
        if agent.background_tasks:
            yield BackgroundFinished(agent_id=agent.id, task_ids=list(agent.background_tasks))
        for message in [*inbox.list_pasting_messages(), *inbox.waiting.values()]:
            yield MessageUncertain(message_id=message.id, recipient=agent.id, reason="imported")
    yield imported_event
