"""Builds the `PaneObservation` that the domain's decisions about an agent are based on."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from teamlog.domain.events.messages import TransportName
from teamlog.domain.observations import PaneObservation, PromptRejection, Screen
from teamlog.domain.state.agents import Pane
from teamlog.infra.coordinator.controllers.agents.context import AgentContext
from teamlog.infra.coordinator.controllers.agents.pane_driver import PaneDriver
from teamlog.infra.providers.base import Provider
from teamlog.infra.tmux.panes import Capture

_MOD_START_TIMEOUT_S = 3


def build_observation(
    driver: PaneDriver, pane: Pane, provider: Provider, capture: Capture, screen: Screen
) -> PaneObservation:
    """Combine `capture`, its parsed `screen` and the launch's monitors. Updates the monitors."""
    context = driver.context
    monitors = context.get_monitors(pane.launch_id)
    has_pasted_draft = _is_draft_pasted_text(driver, pane, provider, screen)
    if has_pasted_draft and pane.restored_prompt_id and not screen.busy:
        # The CLI has restored the interrupted prompt, and reports the turn's end in no other way.
        monitors.transcript.end_turn()
    background = monitors.transcript.turns.background_tasks
    if context.agent.list_open_turns():
        finished_tasks = background.get_finished_ids()
    else:  # between turns, the model learns of an ended task only with the next prompt
        finished_tasks = background.get_ended_ids()
    observation = monitors.screen.observe_screen(capture, screen, driver.is_listening(pane))
    transcript = monitors.transcript.transcript
    return replace(
        observation,
        is_reading_input=observation.is_reading_input
        and not _awaits_mod(context, pane, observation),
        input_matches_message=has_pasted_draft,
        finished_tasks=finished_tasks,
        has_background_work=background.has_running_tasks(),
        rejection=_find_rejection(context, pane, provider, capture),
        context_tokens=transcript.context_tokens if transcript else None,
        context_window=transcript.context_window if transcript else None,
        accepts_mid_turn_input=provider.accepts_mid_turn_prompts,
        reports_cleared_session_id=provider.reports_session_after_clear,
        submit_pause_s=provider.submit_pause_s,
        trusted_directories=_list_trusted_directories(context) if screen.trust_dialog else (),
        structured_transport=_find_structured_transport(context, pane),
        refused_message_ids=_find_refused_message_ids(context, pane),
        has_lost_relay=driver.has_lost_relay(pane),
        silent_s=_measure_silence(context, pane, provider, observation),
    )


def _awaits_mod(context: AgentContext, pane: Pane, observation: PaneObservation) -> bool:
    """A mod starts just after the CLI's input field, and the first message is to use it too."""
    if pane.ready or observation.screen_age_s > _MOD_START_TIMEOUT_S:
        return False
    mailbox = context.get_mailbox(pane)
    return mailbox.has_mod() and not mailbox.has_listener()


def _find_structured_transport(context: AgentContext, pane: Pane) -> TransportName | None:
    if context.inbox.waiting and context.get_mailbox(pane).has_listener():
        return "mod"
    return None


def _find_refused_message_ids(context: AgentContext, pane: Pane) -> frozenset[str]:
    """Return the ids of a batch that the mod has refused. Its first message identifies a batch."""
    mailbox = context.get_mailbox(pane)
    refused_ids = set()
    is_refused = False
    for message in context.inbox.in_flight.values():
        if not message.is_batched:
            position = message.paste_started_position or 0
            is_refused = message.transport == "mod" and mailbox.is_refused(position)
        if is_refused:
            refused_ids.add(message.id)
    return frozenset(refused_ids)


def _measure_silence(
    context: AgentContext, pane: Pane, provider: Provider, observation: PaneObservation
) -> float:
    """Return `silent_s`. Before it is reported, the output of subagents is counted too."""
    agent = context.agent
    settings = context.writer.team.settings
    silent_s = observation.silent_s
    is_due = settings and 0 < settings.silence_report_s <= silent_s
    if not is_due or agent.status != "busy" or not (agent.session and agent.session.transcript):
        return silent_s
    now = time.time()

    def get_age_s(path: str) -> float:
        return now - os.path.getmtime(path)

    with suppress(OSError):
        paths = provider.list_subagent_transcripts(
            agent.session.transcript, lambda path: get_age_s(path) < observation.silent_s
        )
        silent_s = min([silent_s, *map(get_age_s, paths)])
    context.get_monitors(pane.launch_id).screen.record_output(age_s=silent_s)
    return silent_s


def _is_draft_pasted_text(
    driver: PaneDriver, pane: Pane, provider: Provider, screen: Screen
) -> bool:
    """Return whether the input field holds exactly the paste in progress or a restored prompt."""
    if not screen.draft:
        return False
    text = driver.render_paste(pane)
    if not text and pane.restored_prompt_id:
        text = driver.render_messages(pane, pane.prompt_parts, pane.transport or "paste")
    return bool(text and provider.is_text_in_input_field(screen, text))


def _find_rejection(
    context: AgentContext, pane: Pane, provider: Provider, capture: Capture
) -> PromptRejection | None:
    """Return a hook's rejection of a message in flight, once its reason is known."""
    rejection = context.get_monitors(pane.launch_id).transcript.turns.rejection
    if not rejection or not context.inbox.in_flight:
        return None
    reason = rejection.reason or provider.read_rejection_reason(capture)
    if not reason:
        return None
    return replace(rejection, reason=reason)


def _list_trusted_directories(context: AgentContext) -> tuple[str, ...]:
    """Return the agent's directory and the workspace root, if the operator's trust covers them."""
    root, directory_id = context.workspace.read_identity()
    session = context.agent.session
    directory = Path(root, session.directory if session else "").resolve()
    if context.writer.team.is_directory_trusted(root, directory_id) and directory.is_relative_to(
        root
    ):
        return str(directory), root
    return ()
