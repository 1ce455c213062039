"""Sends messages in two phases: one with process kills, then a steady one that reveals leaks."""

import json
import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tests.soak import checker, kills, resource_usage
from tests.soak.senders import FORWARDER_NAME, Sender

_WORKER_SCRIPTS = {
    "quick": {},
    "slow": {"turn_ms": 10},
    "lagging": {"transcript_lag_ms": 20},
    "hookless": {"hooks": False},
}
_FORWARD_RECIPIENT = "quick"
_FORWARDER_SCRIPT = {
    "rules": [
        {
            "match": checker.FORWARD_REQUEST_PREFIX,
            "reply": f"{checker.FORWARDED_PREFIX} {{task}}",
            "send_to": _FORWARD_RECIPIENT,
        }
    ]
}
_SENDER_COUNT = 4
_KILL_TARGETS = ("coordinator", "sender", "agent")
_KILLS_PER_ROUND = 2
_KILLS_PER_TMUX_SERVER_KILL = 50
_STEADY_PHASE_FRACTION = 0.4
_STEADY_BATCH_SIZE = 100
_PROGRESS_TIMEOUT_S = 30  # longer than any timer that delivery waits on


class SoakResult(NamedTuple):
    sent_count: int
    kill_counts: Counter  # by target
    killed_after_store_count: int  # senders that were killed after their message was stored
    violations: dict[str, list[str]]  # by kind
    uncertain_count: int
    usage: dict[str, dict[str, resource_usage.ResourceUsage]]  # by start, warm or end, then by role


class SoakRunner:
    def __init__(self, env, seed):
        self._env = env
        self._rng = random.Random(seed)
        self._senders = [
            Sender(env, name=f"s{index}", recipients=list(_WORKER_SCRIPTS), rng=self._derive_rng())
            for index in range(_SENDER_COUNT)
        ]
        self._kill_counts = Counter()

    def run(self, message_count, kill_count):
        """Start the team, run both phases, and return a `SoakResult`."""
        self._env.start_team({**_WORKER_SCRIPTS, FORWARDER_NAME: _FORWARDER_SCRIPT})
        usage = {"start": resource_usage.measure_usage_by_role(self._env)}
        self._run_kill_phase(round(message_count * (1 - _STEADY_PHASE_FRACTION)), kill_count)
        self._run_steady_phase((message_count - self._count_sent_messages()) // 2)  # fills caches
        usage["warm"] = resource_usage.measure_usage_by_role(self._env)
        self._run_steady_phase(message_count - self._count_sent_messages())
        usage["end"] = resource_usage.measure_usage_by_role(self._env)
        return self._build_result(usage)

    def _run_kill_phase(self, message_count, kill_count):
        targets = [_KILL_TARGETS[index % len(_KILL_TARGETS)] for index in range(kill_count)]
        targets += ["tmux server"] * math.ceil(kill_count / _KILLS_PER_TMUX_SERVER_KILL)
        self._rng.shuffle(targets)
        rounds = [
            targets[start : start + _KILLS_PER_ROUND]
            for start in range(0, len(targets), _KILLS_PER_ROUND)
        ]
        for round_number, round_targets in enumerate(rounds, start=1):
            cumulative_count = message_count * round_number // len(rounds)
            self._run_round(cumulative_count - self._count_sent_messages(), round_targets)

    def _run_steady_phase(self, message_count):
        """Send `message_count` messages in batches. Stop early if any work is stuck."""
        for sent_count in range(0, max(message_count, 1), _STEADY_BATCH_SIZE):
            self._run_round(min(_STEADY_BATCH_SIZE, message_count - sent_count), kill_targets=[])
            if any(self._wait_for_pending_work().values()):
                return

    def _run_round(self, message_count, kill_targets):
        """Send and kill concurrently, with one thread for each sender and two for the kills.

        Agents and the tmux server share a thread, because each of their kills restarts panes.
        """
        sender_steps = {sender: [] for sender in self._senders}
        coordinator_steps = []
        pane_steps = []
        for target in kill_targets:
            if target == "sender":
                sender = self._senders[0]
                sender_steps[sender].append(sender.send_message_with_kill)
            elif target == "coordinator":
                coordinator_steps.append(self._create_kill_step(target))
            else:
                pane_steps.append(self._create_kill_step(target))
        remaining_count = message_count - kill_targets.count("sender")
        for sender in self._rng.choices(self._senders, k=remaining_count):
            sender_steps[sender].append(sender.send_message)
        steps_by_thread = [*sender_steps.values(), coordinator_steps, pane_steps]
        with ThreadPoolExecutor(len(steps_by_thread)) as pool:
            list(pool.map(_run_steps, steps_by_thread))  # propagates the threads' exceptions
        self._kill_counts.update(kill_targets)

    def _create_kill_step(self, target):
        return partial(kills.KILL_FUNCTION_BY_TARGET[target], self._env, self._derive_rng())

    def _derive_rng(self):
        """Return a generator for one thread. A shared one would not be reproducible by seed."""
        return random.Random(self._rng.random())

    def _count_sent_messages(self):
        return sum(len(sender.sent_messages) for sender in self._senders)

    def _wait_for_pending_work(self):
        """Wait until the team has finished or makes no progress. Return the work that is stuck."""
        version = None
        last_progress_at = time.monotonic()
        while True:
            status = self._env.send_command("status")
            routes = self._env.send_command("routes", limit=1000)["routes"]
            pending_work = checker.find_pending_work(status, routes)
            is_idle = all(agent["status"] == "idle" for agent in status["agents"].values())
            is_finished = is_idle and not any(pending_work.values())
            if status["version"] != version:
                version = status["version"]
                last_progress_at = time.monotonic()
            elif is_finished or time.monotonic() - last_progress_at > _PROGRESS_TIMEOUT_S:
                return pending_work
            time.sleep(0.1)

    def _read_uncertain_bodies(self):
        output = self._env.run_cli("events", "--json", "--type", "message.uncertain").stdout
        message_ids = [json.loads(line)["message_id"] for line in output.splitlines()]
        return {
            self._env.send_command("read_message", message_id=message_id)["content"]
            for message_id in message_ids
        }

    def _build_result(self, usage):
        stuck_work = self._wait_for_pending_work()
        transcripts = {
            name: self._env.read_transcript(name) for name in (*_WORKER_SCRIPTS, FORWARDER_NAME)
        }
        sent_messages = [message for sender in self._senders for message in sender.sent_messages]
        sent_messages += checker.list_forwarded_messages(
            FORWARDER_NAME, _FORWARD_RECIPIENT, transcripts[FORWARDER_NAME]
        )
        bodies_by_agent = {
            name: checker.list_received_bodies(records) for name, records in transcripts.items()
        }
        uncertain_bodies = self._read_uncertain_bodies()
        violations = checker.find_violations(sent_messages, bodies_by_agent, uncertain_bodies)
        return SoakResult(
            sent_count=len(sent_messages),
            kill_counts=self._kill_counts,
            killed_after_store_count=sum(
                sender.killed_after_store_count for sender in self._senders
            ),
            violations=violations | stuck_work,
            uncertain_count=len(uncertain_bodies),
            usage=usage,
        )


def _run_steps(steps):
    for run_step in steps:
        run_step()
