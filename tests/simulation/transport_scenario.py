"""One run on one host, in which a worker's mod can be slow, refuse prompts or be absent."""

import os
from pathlib import Path
from unittest.mock import patch

import orjson

from teamlog.infra.prompt_mailbox import PromptMailbox
from tests.simulation import agent as agent_module
from tests.simulation.agent import FakeAgent
from tests.simulation.machine import get_current_machine
from tests.simulation.scenario import Scenario

_MOD_INJECTION_RATES = {"absent mod": 0.2, "slow claim": 0.2, "refused prompt": 0.25}


class ModAgent(FakeAgent):
    """Acts as the relay's side of the real mailbox, and as the mod."""

    def __init__(self, host, pane, argv, environment):
        super().__init__(host, pane, argv, environment)
        launch_directory = Path(argv[-1]).parent
        self.mailbox_directory = f"{launch_directory}/prompts"
        self._mailbox = PromptMailbox(str(launch_directory))
        self._claimed_prompt = ""
        os.makedirs(self.mailbox_directory, exist_ok=True)

    @property
    def is_polling(self):
        is_available = self.is_alive and self.is_ready and not self._claimed_prompt
        return is_available and not self.host.should_inject("absent mod")

    def has_buffered_message(self, message_id):
        return message_id in self._claimed_prompt or super().has_buffered_message(message_id)

    def receive_signal(self, position):
        delay_s = self._rng.uniform(0, 2) if self.host.should_inject("slow claim") else 0.002
        self._schedule(delay_s, self._claim_prompt, position)

    def _claim_prompt(self, position):
        if not self._claimed_prompt and (content := self._mailbox.claim_prompt(position)):
            prompt = orjson.loads(content)["prompt"]
            self._claimed_prompt = prompt["text"]
            self.host.checker.check_submission(self, prompt["text"])
            self._schedule(0.01, self._submit_claimed_prompt, position, prompt["wait"])

    def _submit_claimed_prompt(self, position, waits_for_idle):
        if self.turn_id and waits_for_idle:
            self._schedule(0.05, self._submit_claimed_prompt, position, waits_for_idle)
            return
        prompt = self._claimed_prompt
        self._claimed_prompt = ""
        if self.host.should_inject("refused prompt"):
            self._mailbox.refuse_prompt(position)
        else:
            self._submit_prompt(prompt)
            self.redraw()


class TransportScenario(Scenario):
    def __init__(self, seed, run_directory):
        super().__init__(seed, run_directory)
        self._injection_rates |= _MOD_INJECTION_RATES

    def run(self):
        with (
            patch.object(agent_module, "FakeAgent", ModAgent),
            patch.object(PromptMailbox, "_write_signal", _write_signal),
        ):
            return super().run()


def _write_signal(mailbox, line):
    """Replaces the mailbox's FIFO."""
    host = get_current_machine()
    for agent in host.list_agents():
        is_reader = isinstance(agent, ModAgent) and agent.mailbox_directory == mailbox._directory
        if is_reader and agent.is_polling:
            if line:
                host.maybe_crash("before it signals a mod")
                agent.receive_signal(int(line))
                host.maybe_crash("after it signals a mod")
            return True
    return False
