"""The soak test's senders. Each has one message in flight at a time, so its order is known."""

import signal
import subprocess
from contextlib import suppress

from tests.soak.checker import FORWARD_REQUEST_PREFIX, SentMessage

FORWARDER_NAME = "forwarder"

_FORWARD_PROBABILITY = 0.04
_FILLER_LINE_COUNTS = (0, 0, 0, 3, 60)  # the input field collapses the longest
_KILL_DELAY_FACTOR = 1.15


class Sender:
    def __init__(self, env, name, recipients, rng):
        self._env = env
        self._name = name
        self._recipients = recipients
        self._rng = rng
        self._kill_delay_s = 0.1
        self.sent_messages = []
        self.killed_after_store_count = 0

    def send_message(self):
        message, message_id, kind = self._generate_message()
        reply = self._env.send_command(
            "send", to=message.recipient, content=message.body, message_id=message_id, kind=kind
        )
        assert reply["ok"], reply
        self.sent_messages.append(message)

    def send_message_with_kill(self):
        """Kill `teamlog send` while it runs, and then retry it with the same message id."""
        message, message_id, kind = self._generate_message()
        options = ["--message-id", message_id, "--kind", kind]
        arguments = ["send", message.recipient, message.body, *options]
        while not self._run_and_kill_cli([*arguments, "--until", "delivered"]):
            self._kill_delay_s /= _KILL_DELAY_FACTOR
        # The delay converges on the time at which the message is stored, under any machine load.
        if self._env.send_command("read_message", message_id=message_id)["ok"]:
            self._kill_delay_s /= _KILL_DELAY_FACTOR
            self.killed_after_store_count += 1
        else:
            self._kill_delay_s *= _KILL_DELAY_FACTOR
        self._env.expect_success(*arguments)
        self.sent_messages.append(message)

    def _run_and_kill_cli(self, arguments):
        """Return whether the CLI was killed, rather than exiting within `_kill_delay_s`."""
        with subprocess.Popen(
            [self._env.executable, *arguments],
            cwd=self._env.directory,
            env=self._env.variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(self._kill_delay_s)
            process.kill()
        return process.returncode == -signal.SIGKILL

    def _generate_message(self):
        """Return a random message, its id and its kind."""
        message_id = f"{self._name}-{len(self.sent_messages)}"
        if self._rng.random() < _FORWARD_PROBABILITY:
            body = f"{FORWARD_REQUEST_PREFIX} {message_id}"
            return SentMessage(self._name, FORWARDER_NAME, body), message_id, "fyi"
        body = message_id + "\nSome words to fill a line." * self._rng.choice(_FILLER_LINE_COUNTS)
        message = SentMessage(self._name, self._rng.choice(self._recipients), body)
        return message, message_id, self._rng.choice(["task", "fyi"])
