"""Bugs to insert into teamlog's source at run time, to show that the simulator detects them."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from teamlog.domain import schedules
from teamlog.domain.agents import ephemeral, spawning
from teamlog.domain.changes import verification
from teamlog.domain.delivery import admission, evidence
from teamlog.domain.leadership import lease
from teamlog.domain.merges import queue
from teamlog.domain.messages import chains
from teamlog.domain.plans import creation, execution
from teamlog.domain.routes import envelopes, prerequisites, sending, settlement, timeouts
from teamlog.domain.state.agents import Agent
from teamlog.domain.tasks import turn_ends
from teamlog.domain.teams import consent, definitions
from teamlog.domain.usage import budgets
from teamlog.infra import storage_errors
from teamlog.infra.coordinator.callers import CallerResolver
from teamlog.infra.coordinator.controllers.agents.controller import AgentController
from teamlog.infra.coordinator.controllers.alerts import AlertController
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.handlers import messages as message_handlers
from teamlog.infra.coordinator.workspace_runtime import WorkspaceRuntime
from teamlog.infra.git import landing
from teamlog.infra.prompt_mailbox import PromptMailbox
from teamlog.infra.tmux import panes
from teamlog.projections.reducers import jobs as job_reducers
from teamlog.projections.reducers import messages as message_reducers
from tests.simulation.runs import FIRST_BUDGET_SEED, FIRST_MERGE_SEED, FIRST_TRANSPORT_SEED

_SEED_LIMIT = 2000


class Edit(NamedTuple):
    """Replaces `old_text`, which must occur exactly once in the source of `function`."""

    function: Callable
    old_text: str
    new_text: str


@dataclass(frozen=True)
class Mutation:
    name: str
    violation_pattern: str  # a regular expression that the failure report must match
    # A seed that detects it: even for one host, odd for several. It only saves time. If a change
    # to teamlog or the simulator makes it stale, the test tries the other seeds.
    first_seed: int
    edits: list[Edit]

    def list_seeds(self):
        """Return `first_seed`, and then all other seeds of the same scenario class."""
        seeds = range(self.first_seed % 2, _SEED_LIMIT, 2)
        if self.first_seed >= FIRST_MERGE_SEED:
            first_seeds = (FIRST_MERGE_SEED, FIRST_BUDGET_SEED, FIRST_TRANSPORT_SEED)
            start = max(seed for seed in first_seeds if seed <= self.first_seed)
            seeds = range(start, start + _SEED_LIMIT)
        return [self.first_seed, *(seed for seed in seeds if seed != self.first_seed)]


MUTATIONS = [
    # With a structured transport
    Mutation(
        name="offer_not_withdrawn",
        violation_pattern="received twice|with no intent",
        first_seed=FIRST_TRANSPORT_SEED + 18,
        edits=[
            Edit(
                PromptMailbox.withdraw_prompt,
                'os.unlink(self._get_path(position, "offered"))',
                "pass",
            )
        ],
    ),
    # On one host
    Mutation(
        name="no_pane_ownership_check",
        violation_pattern="unmanaged pane",
        first_seed=20,
        edits=[
            Edit(panes.capture_pane, "inspection.launch_id != pane.launch_id", "False"),
            Edit(
                panes._run_guarded_commands, 'get_option_name(pane, "birth"): pane.launch_id,', ""
            ),
            Edit(
                panes._build_ownership_condition,
                'get_option_name(pane, "birth"): pane.launch_id,',
                "",
            ),
        ],
    ),
    Mutation(
        name="rollback_ignores_launch_id",
        violation_pattern="a completed spawn was rolled back",
        first_seed=0,
        edits=[Edit(spawning.roll_back_spawn, "agent.spawn.launch_id != spawn_token", "False")],
    ),
    Mutation(
        name="is_running_ignores_launch_id",
        violation_pattern="never settle|left these running",
        first_seed=8,
        edits=[Edit(Agent.is_running.fget, "self.launch.birth == self.pane.launch_id", "True")],
    ),
    Mutation(
        name="paste_before_commit",
        violation_pattern="with no intent",
        first_seed=6,
        edits=[
            Edit(AgentController._observe_pane, "await self._writer.store_events()", "pass"),
            Edit(AgentController._get_due_effect, "self._writer.commit_staged_events()", "pass"),
        ],
    ),
    Mutation(
        name="no_epoch_check",
        violation_pattern="won epoch",
        first_seed=6,
        edits=[Edit(lease.claim_leadership, "expected_epoch != lease.epoch", "False")],
    ),
    Mutation(
        name="no_fence_before_reading_paste_marker",
        violation_pattern="received twice",
        first_seed=1150,
        edits=[
            Edit(panes.read_paste_marker, "{change_fence} ; ", ""),
            Edit(panes._run_guarded_commands, '"@fence": capture.fence,', ""),
        ],
    ),
    Mutation(
        name="guard_ignores_cursor",
        violation_pattern="reached a (draft|dialog)",
        first_seed=266,
        edits=[Edit(panes._run_guarded_commands, '"cursor_x": capture.cursor_x,', "")],
    ),
    Mutation(
        name="admission_ignores_draft",
        violation_pattern="reached a draft",
        first_seed=2,
        edits=[
            Edit(admission._find_deferral_reason, "observation.screen.draft is not None", "False")
        ],
    ),
    Mutation(
        name="resend_ignores_transcript",
        violation_pattern="received twice",
        first_seed=6,
        edits=[
            Edit(
                evidence.check_in_flight_messages,
                '_mark_uncertain(team, message, "no_evidence")',
                "[MessageRequeued(message_id=message.id, recipient=agent.id, reason='not_taken')]",
            )
        ],
    ),
    Mutation(
        name="hook_confirms_delivery",
        violation_pattern="is confirmed, but was not received|was lost",
        first_seed=0,
        edits=[Edit(evidence.evaluate_evidence, "if is_transcribed:", "if True:")],
    ),
    Mutation(
        name="retried_send_gets_new_message_id",
        violation_pattern="stored twice",
        first_seed=6,
        edits=[
            Edit(sending.accept_messages, "command, command_id", "command, now"),
            Edit(
                message_handlers._store_messages,
                "context.execute(decide_events)",
                "context.writer.store_events("
                "decide_events(), context.caller, context.request.command_id)",
            ),
        ],
    ),
    Mutation(
        name="requeue_loses_order",
        violation_pattern="after a later message",
        first_seed=0,
        edits=[
            Edit(message_reducers._get_delivery_sort_key, "accepted_position", "changed_position")
        ],
    ),
    Mutation(
        name="answer_without_receipt",
        violation_pattern="0 receipts",
        first_seed=10,
        edits=[Edit(settlement._answer_route, "if sends_receipt", "if status != 'dead'")],
    ),
    Mutation(
        name="effect_raises_exception",
        violation_pattern="raised",
        first_seed=12,
        edits=[
            Edit(evidence.record_paste_result, "if paste_marker:", "if paste_marker.isalpha():")
        ],
    ),
    Mutation(
        name="node_starts_before_prerequisite",
        violation_pattern="before its prerequisite",
        first_seed=26,
        edits=[
            Edit(execution._advance_waiting_node, '== "done"', '!= "waiting"'),
            Edit(job_reducers._record_dispatch, '!= "done"', '== "waiting"'),
            Edit(prerequisites.append_prerequisite_results, "in prerequisite_ids", "in ()"),
            Edit(execution._dispatch_node, "prerequisite_ids or None", "None"),
        ],
    ),
    Mutation(
        name="plan_retry_repeats_done_nodes",
        violation_pattern="starts twice",
        first_seed=828,
        edits=[Edit(creation.retry_plan, 'node["status"] == "done"', "False")],
    ),
    Mutation(
        name="schedule_does_not_advance",
        violation_pattern="runs twice",
        first_seed=26,
        edits=[
            Edit(
                schedules.get_tick_times,
                "schedule.next_at, next_run_time",
                "schedule.next_at, schedule.next_at",
            ),
            Edit(schedules.find_skip_cause, "not last_route.outcome", "False"),
        ],
    ),
    Mutation(
        name="ephemeral_agent_is_not_removed",
        violation_pattern="never settle.*(executor|task)-",
        first_seed=26,
        edits=[Edit(ephemeral.remove_if_finished, "not _is_needed(team, agent)", "False")],
    ),
    Mutation(
        name="turn_end_ignores_background_tasks",
        violation_pattern="has a background task",
        first_seed=0,
        edits=[Edit(turn_ends._record_background_tasks, "if not route:", "if True:")],
    ),
    Mutation(
        name="reported_failure_counts_as_done",
        violation_pattern="reported status is not success",
        first_seed=16,
        edits=[
            Edit(envelopes.get_outcome_status, '_OUTCOME_STATUSES[envelope["status"]]', '"done"')
        ],
    ),
    Mutation(
        name="consent_outlives_agent",
        violation_pattern="more privileges than it has",
        first_seed=192,
        edits=[
            Edit(
                consent.authorize_agent,
                "not in inherited_grants",
                "not in (*inherited_grants, *existing_grants)",
            )
        ],
    ),
    Mutation(
        name="child_ignores_parent_tools",
        violation_pattern="more privileges than it has",
        first_seed=16,
        edits=[Edit(consent.inherit_restrictions, "parent.tools is None", "True")],
    ),
    Mutation(
        name="no_message_chain_limit",
        violation_pattern="a loop was not held",
        first_seed=98,
        edits=[Edit(chains.hold_long_chains, "message.chain_length <= limit", "True")],
    ),
    Mutation(
        name="spawn_authorization_is_not_rechecked",
        violation_pattern="undid a shutdown",
        first_seed=1052,
        edits=[
            Edit(CallerResolver.require_current_launch, "if request.worker_id", "if False"),
            Edit(definitions.require_not_stopped_since, "if was_running", "if False"),
        ],
    ),
    Mutation(
        name="no_nudges",
        violation_pattern="never settle",
        first_seed=6,
        edits=[Edit(timeouts.nudge_idle_agent, "not route.alert", "False")],
    ),
    Mutation(
        name="no_reload_after_failed_commit",
        violation_pattern="AssertionError",
        first_seed=108,
        edits=[
            Edit(
                EventWriter._finish_commit,
                "self._repository.reload_stream(self.stream)",
                "self.stream._staged_rows.clear()",
            )
        ],
    ),
    # On several hosts
    Mutation(
        name="every_host_controls_every_agent",
        violation_pattern="stored an event of a pane|launch that it did not request",
        first_seed=1,
        edits=[
            Edit(
                EventWriter.is_local_agent,
                "self.team.get_agent_host(agent) == self.host_name",
                "True",
            )
        ],
    ),
    Mutation(
        name="version_conflict_is_acknowledged",
        violation_pattern="acknowledged, and is not stored",
        first_seed=1137,
        edits=[Edit(EventWriter._handle_version_conflict, "VersionConflictError()", "None")],
    ),
    Mutation(
        name="no_catch_up_after_partition",
        violation_pattern="different state digest",
        first_seed=789,
        edits=[Edit(WorkspaceRuntime._on_peer_channel_change, "self.catch_up()", "pass")],
    ),
    Mutation(
        name="remote_session_is_checked_locally",
        violation_pattern="accesses a file of",
        first_seed=11,
        edits=[Edit(definitions.plan_starts, "if host != local_host", "if False")],
    ),
    Mutation(
        name="unknown_commit_outcome_is_reported_as_not_stored",
        violation_pattern="maybe_stored was false",
        first_seed=731,
        edits=[
            Edit(
                storage_errors.create_storage_error,
                "outcome = _NOT_STORED",
                "outcome = _NOT_STORED; maybe_stored = False",
            )
        ],
    ),
    # In the merge queue
    Mutation(
        name="failed_batch_lands",
        violation_pattern="has not passed",
        first_seed=100_007,
        edits=[Edit(queue.conclude_check, "if checked.has_passed", "if True")],
    ),
    Mutation(
        name="target_moves_without_compare_and_swap",
        violation_pattern="the target loses the commit",
        first_seed=100_017,
        edits=[
            Edit(
                landing.land_commit,
                " and git.find_commit(ref) == previous_commit:",
                " and not has_landed(git, target, commit):",
            )
        ],
    ),
    Mutation(
        name="landing_is_assumed_to_have_succeeded",
        violation_pattern="is not on the target",
        first_seed=100_020,
        edits=[Edit(landing.land_commit, "return has_landed(git, target, commit)", "return True")],
    ),
    Mutation(
        name="failed_check_is_ignored",
        violation_pattern="is done, and broken",
        first_seed=100_000,
        edits=[Edit(verification.conclude_verification, "if not finished.has_passed", "if False")],
    ),
    # In budgets and alerts
    Mutation(
        name="budget_is_not_checked",
        violation_pattern="over the budget",
        first_seed=200_001,
        edits=[Edit(budgets.is_turn_within_budget, "budget.is_exhausted", "False")],
    ),
    Mutation(
        name="interrupted_alert_is_sent_again",
        violation_pattern="an alert is repeated",
        first_seed=200_011,
        edits=[Edit(AlertController.reconcile, '"uncertain"', '"waiting"')],
    ),
]


@contextmanager
def apply_mutation(mutation):
    """Run the block with the edited code in each function of `mutation`."""
    with ExitStack() as stack:
        for edit in mutation.edits:
            code = _compile_edited_function(edit, file_name=f"<{mutation.name}>")
            stack.enter_context(_replace_code(edit.function, code))
        yield


def _compile_edited_function(edit, file_name):
    source = textwrap.dedent(inspect.getsource(edit.function))
    match_count = source.count(edit.old_text)
    assert match_count == 1, (
        f"{edit.old_text!r} occurs {match_count} times in {edit.function.__qualname__}, not once"
    )
    module_code = compile(source.replace(edit.old_text, edit.new_text), file_name, "exec")
    return next(
        constant
        for constant in module_code.co_consts
        if isinstance(constant, CodeType) and constant.co_name == edit.function.__name__
    )


@contextmanager
def _replace_code(function, code):
    """Unlike a patch of its name, this also affects the modules that have imported `function`."""
    original_code = function.__code__
    function.__code__ = code
    try:
        yield
    finally:
        function.__code__ = original_code
