"""One run on one host, in which turns use tokens under a budget, and alerts go to a command."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import orjson

from teamlog.domain.events.messages import MessagePasteStarted
from teamlog.domain.events.usage import BudgetRaised, UsageRecorded
from teamlog.domain.git.results import CommandResult
from teamlog.infra.processes import shell
from tests.simulation.agent import FakeAgent
from tests.simulation.scenario import Scenario

_TOKENS_PER_RESPONSE = 100
_MAX_ALERTS_WITH_CRASH = 2


class BudgetScenario(Scenario):
    def __init__(self, seed, run_directory):
        super().__init__(seed, run_directory)
        self._limit = _TOKENS_PER_RESPONSE * self._rng.randint(2, 10)
        settings = f"daily_token_budget: {self._limit}\nnotify_command: notify\n"
        self._front_matter_by_file["TEAM.md"] += settings
        # The invariants assume one day, which a clock jump would end.
        self._step_names = [name for name in self._step_names if "clock" not in name]
        self._step_names += ["do_send", "do_raise_budget"]
        self._logged_response_ids = set()
        self._alert_positions = set()
        self._remaining_failure_count = self._rng.choice([0, 0, 1])  # of `notify_command`

    def run(self):
        checker = self._environment.checker
        append_record = FakeAgent._append_record
        check_event = checker._check_event

        def append_record_with_usage(agent, record, prompt=""):
            append_record(agent, self._add_usage(record), prompt)

        def check_event_and_budget(event, position):
            check_event(event, position)
            self._check_budget(event)

        with (
            patch.object(FakeAgent, "_append_record", append_record_with_usage),
            patch.object(checker, "_check_event", check_event_and_budget),
            patch.object(shell, "run_shell_command", self._run_notify_command),
        ):
            return super().run()

    def _add_usage(self, record):
        timestamp = datetime.fromtimestamp(self._timeline.get_wall_time(), UTC).isoformat()
        if record.get("type") == "assistant":
            usage = {"input_tokens": _TOKENS_PER_RESPONSE - 1, "output_tokens": 1}
            record["message"] |= {"id": self._create_unique_text(), "usage": usage}
        return {**record, "timestamp": timestamp}

    async def _run_notify_command(self, command, directory, environment, timeout_s, input_bytes):
        if self._remaining_failure_count:
            self._remaining_failure_count -= 1
            return CommandResult(command=command, exit_code=1)
        for alert in orjson.loads(input_bytes)["alerts"]:
            is_new = alert["position"] not in self._alert_positions
            self._environment.checker.require(is_new, f"an alert is repeated: {alert['text']}")
            self._alert_positions.add(alert["position"])
        if len(self._alert_positions) <= _MAX_ALERTS_WITH_CRASH and self._rng.random() < 0.5:
            self._timeline.call_later(0, self._environment.hosts[0].kill_coordinator)
        await asyncio.sleep(self._rng.uniform(0, 2))
        return CommandResult(command=command, exit_code=0)

    # Steps

    def do_raise_budget(self):
        limit = self._limit + _TOKENS_PER_RESPONSE * self._rng.randint(1, 5)
        self._send_request("budget-raise", {"limit": limit})

    def _iterate_operator_commands(self):
        if self._count_logged_tokens() >= self._limit:
            yield "budget-raise", {"limit": 10**9}
        yield from super()._iterate_operator_commands()

    def _list_unsettled_work(self):
        posts = self._team.chat.outbox.values() if self._team.running else ()
        alert_ids = [post.id for post in posts if post.status != "uncertain"]
        return [*super()._list_unsettled_work(), *alert_ids]

    # Invariants

    def _count_logged_tokens(self):
        return len(self._logged_response_ids) * _TOKENS_PER_RESPONSE

    def _check_budget(self, event):
        require = self._environment.checker.require
        match event:
            case BudgetRaised():
                self._limit = event.limit
            case UsageRecorded():
                response_ids = event.output_by_response
                is_new = self._logged_response_ids.isdisjoint(response_ids)
                require(is_new, f"a response is counted twice: {list(response_ids)}")
                self._logged_response_ids.update(response_ids)
            case MessagePasteStarted():
                is_within_budget = self._count_logged_tokens() < self._limit
                require(is_within_budget, f"{event.message_id} starts a turn over the budget")
                if not event.joining:
                    unlogged_ids = self._read_response_ids(event) - self._logged_response_ids
                    require(not unlogged_ids, f"earlier turns are not counted: {unlogged_ids}")

    def _read_response_ids(self, paste):
        """Return the responses that the recipient's transcript had before `paste`."""
        session = self._team.get_agent(paste.recipient).session
        if not paste.transcript_offset:
            return set()
        lines = Path(session.transcript).read_bytes()[: paste.transcript_offset].splitlines()
        records = map(orjson.loads, lines)
        return {record["message"]["id"] for record in records if record.get("type") == "assistant"}
