"""Hands one prompt at a time from the coordinator to a launch's relay, through files.

Each file is named after the position of the prompt's intent. The relay claims `P.offered` by
renaming it, and the coordinator withdraws it by deleting it, so exactly one of them succeeds,
whichever process crashes. The relay runs this module, so it imports only the standard library.
"""

import os
from contextlib import suppress

MOD_DIRECTORY = "mod"  # in a launch directory

_SIGNAL_FILE = "signal"  # a FIFO, which has a reader only while the CLI waits for a prompt
_FIFO_CAPACITY_BYTES = 1 << 16


class PromptMailbox:
    """The directory `prompts` in a launch directory."""

    def __init__(self, launch_directory: str) -> None:
        self._launch_directory = launch_directory
        self._directory = f"{launch_directory}/prompts"
        self._signal_path = f"{self._directory}/{_SIGNAL_FILE}"

    def has_mod(self) -> bool:
        """Return whether the CLI was launched with the mod. Its settings may still disable that."""
        return os.path.isdir(f"{self._launch_directory}/{MOD_DIRECTORY}")

    def _get_path(self, position: int, state: str) -> str:
        return f"{self._directory}/{position}.{state}"

    # The coordinator's side

    def has_listener(self) -> bool:
        return self._write_signal(b"")

    def offer_prompt(self, position: int, content: bytes) -> bool:
        """Replace the files of earlier prompts. Return whether a listener was notified."""
        for name in os.listdir(self._directory):
            if name != _SIGNAL_FILE:
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._directory}/{name}")
        with open(self._get_path(position, "offered"), "wb") as file:
            file.write(content)
        return self._write_signal(b"%d\n" % position)

    def is_offered(self, position: int) -> bool:
        return os.path.exists(self._get_path(position, "offered"))

    def withdraw_prompt(self, position: int) -> bool:
        """Prevent a later claim. Return whether the prompt is known never to have been claimed."""
        with suppress(FileNotFoundError):
            os.unlink(self._get_path(position, "offered"))
        # The order matters: a claimed prompt can become a refused one in between.
        is_claimed = os.path.exists(self._get_path(position, "claimed")) or self.is_refused(
            position
        )
        return not is_claimed and os.path.isdir(self._directory)

    def is_refused(self, position: int) -> bool:
        return os.path.exists(self._get_path(position, "refused"))

    def _write_signal(self, line: bytes) -> bool:
        try:
            descriptor = os.open(self._signal_path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, line)
            finally:
                os.close(descriptor)
        except OSError:
            return False
        return True

    # The relay's side

    def open_signal(self) -> int:
        """Return a descriptor from which the position of each offered prompt is read, as a line."""
        os.makedirs(self._directory, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(self._signal_path, 0o600)
        # Unlike a read-only one, this descriptor does not reach the end when a writer closes.
        return os.open(self._signal_path, os.O_RDWR | os.O_NONBLOCK)

    def claim_prompt(self, position: int) -> bytes | None:
        """Return the content of the prompt, or None if it was withdrawn."""
        offered_path = self._get_path(position, "offered")
        try:
            with open(offered_path, "rb") as file:
                content = file.read()
            os.rename(offered_path, self._get_path(position, "claimed"))
        except OSError:
            return None
        return content

    def refuse_prompt(self, position: int) -> None:
        """Record that the CLI has discarded a claimed prompt."""
        with suppress(OSError):
            os.rename(self._get_path(position, "claimed"), self._get_path(position, "refused"))


class PromptPoll:
    """The mod's pending call for its next prompt. It does not depend on the coordinator."""

    def __init__(self, mailbox: PromptMailbox) -> None:
        self._mailbox = mailbox
        self.request_id: object = None
        self.signal_descriptor: int | None = None  # set while a call is pending

    def start_call(self, request_id: object, refused_position: int | None) -> None:
        """Begin a call, which reports the previous prompt's position if the CLI refused it."""
        if refused_position:
            self._mailbox.refuse_prompt(int(refused_position))
        self.request_id = request_id
        if self.signal_descriptor is None:
            with suppress(OSError):  # the call stays unanswered, and messages are pasted
                self.signal_descriptor = self._mailbox.open_signal()

    def end_call(self, request_id: object) -> None:
        if request_id == self.request_id and self.signal_descriptor is not None:
            os.close(self.signal_descriptor)
            self.signal_descriptor = None

    def claim_offer(self) -> bytes | None:
        """End the call and return the prompt that was signaled last, unless that was withdrawn."""
        assert self.signal_descriptor is not None
        position = int(os.read(self.signal_descriptor, _FIFO_CAPACITY_BYTES).split()[-1])
        content = self._mailbox.claim_prompt(position)
        if content:
            self.end_call(self.request_id)
        return content
