"""The ordered sequence of decisions that is made for each observation of a running agent."""

from collections.abc import Iterable, Iterator

from teamlog.domain import notes
from teamlog.domain.agents import ephemeral, handoffs, spawning, stopping
from teamlog.domain.approvals import requests
from teamlog.domain.delivery import admission, evidence, startup_dialogs
from teamlog.domain.events.base import Event
from teamlog.domain.history import TeamHistory
from teamlog.domain.messages import chains
from teamlog.domain.observations import PaneObservation, TurnResult
from teamlog.domain.routes import timeouts
from teamlog.domain.state.agents import Agent
from teamlog.domain.tasks import continuations, dialogs, obstacles, turn_ends


def reconcile_agent(
    history: TeamHistory, agent: Agent, observation: PaneObservation, unfinished_turn: TurnResult
) -> Iterator[Iterable[Event]]:
    """Yield the events of each decision.

    Each decision reads the state that the previous ones produced, so the caller must fold the
    events of one decision before it requests the next.
    """
    team = history.team
    yield evidence.fail_rejected_messages(history, agent, observation)
    yield evidence.requeue_refused_messages(team, agent, observation)
    yield turn_ends.close_idle_turns(history, agent, observation, unfinished_turn)
    yield continuations.advance_tasks(history, agent, observation, unfinished_turn)
    yield dialogs.close_error_dialog(history, agent, observation, unfinished_turn)
    yield startup_dialogs.answer_startup_dialog(team, agent, observation)
    yield admission.update_agent_status(team, agent, observation)
    yield requests.deny_for_interrupt(team, agent)
    yield requests.reconcile_approvals(history, agent, observation)
    yield dialogs.track_question_dialog(history, agent, observation)
    yield obstacles.report_obstacle(history, agent, observation)
    yield obstacles.report_silence(history, agent, observation)
    yield obstacles.withdraw_stale_notice(team, agent)
    yield spawning.complete_spawn(team, agent)
    yield handoffs.advance_handoff(history, agent, observation)
    yield notes.advise_on_context_usage(agent, observation)
    yield timeouts.resume_unfinished_routes(history, agent)
    yield _skip_undeliverable_messages(history, agent, observation)
    yield admission.interrupt_turn(team, agent, observation)
    yield evidence.check_in_flight_messages(team, agent, observation)
    if not team.inboxes[agent.id].has_unconfirmed_messages():
        yield stopping.restart_if_relay_lost(agent, observation)
        yield stopping.restart_for_new_rules(team, agent, observation)
    if not agent.is_running:
        return
    yield admission.admit_next_message(history, agent, observation)
    yield ephemeral.remove_if_finished(team, agent, observation)
    yield stopping.suspend_excess_agent(team, agent, observation)


def _skip_undeliverable_messages(
    history: TeamHistory, agent: Agent, observation: PaneObservation
) -> Iterator[Event]:
    """Expire or hold messages until the next one is within its deadline and the chain limit."""
    previous_version = None
    while previous_version != history.team.version:
        previous_version = history.team.version
        yield from timeouts.expire_overdue_messages(history, agent, observation.now)
        yield from chains.hold_long_chains(history.team, agent)
