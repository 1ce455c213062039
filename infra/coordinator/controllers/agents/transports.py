"""The ways in which a prompt reaches a CLI, once the intent to submit it is stored.

No transport's result is evidence of delivery. Only the CLI's own hooks and transcript are.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod

import orjson

from teamlog.domain.delivery.evidence import PasteMarker
from teamlog.domain.state.agents import Pane
from teamlog.domain.state.messages import Message
from teamlog.infra.coordinator.controllers.agents.pane_driver import PaneDriver
from teamlog.infra.tmux import panes

_CLAIM_TIMEOUT_S = 1
_CLAIM_POLL_INTERVAL_S = 0.005


class Transport(ABC):
    """Submits the prompt of `message`, which is the first of its batch, at most once."""

    def __init__(self, driver: PaneDriver) -> None:
        self._driver = driver

    @abstractmethod
    async def submit_prompt(self, pane: Pane, message: Message, capture: panes.Capture) -> bool:
        """Return True if the CLI was handed the prompt. If not, call `recover_submission`.

        `capture` is the screen on which the submission was decided.
        """

    @abstractmethod
    async def recover_submission(self, pane: Pane, message: Message) -> PasteMarker:
        """Keep a submission from starting later, and return how far it got. None: not started."""


class PasteTransport(Transport):
    """The guarded paste, which every CLI accepts."""

    async def submit_prompt(self, pane: Pane, message: Message, capture: panes.Capture) -> bool:
        assert message.paste_started_position
        driver = self._driver
        provider = driver.provider
        return await panes.paste_text(
            driver.get_tmux_client(pane),
            pane,
            capture,
            position=message.paste_started_position,
            text=driver.render_paste(pane),
            submit=not provider.submit_pause_s,
            keymap=provider.get_keymap(capture, driver.get_cli_or_pane_pid(pane)),
        )

    async def recover_submission(self, pane: Pane, message: Message) -> PasteMarker:
        assert message.paste_started_position
        tmux = self._driver.get_tmux_client(pane)
        return await panes.read_paste_marker(tmux, pane, message.paste_started_position)


class ModTransport(Transport):
    """Claude Code's mod, which polls the launch's relay for prompts."""

    async def submit_prompt(self, pane: Pane, message: Message, capture: panes.Capture) -> bool:
        position = message.paste_started_position
        assert position
        mailbox = self._driver.context.get_mailbox(pane)
        text = self._driver.render_paste(pane)
        prompt = {"text": text, "asUser": True, "wait": not message.joins_turn}
        try:
            content = orjson.dumps({"position": position, "prompt": prompt})
            if not mailbox.offer_prompt(position, content):
                return False
        except OSError as error:
            logging.warning("%s could not be offered to the mod: %r", message.id, error)
            return False
        deadline = time.monotonic() + _CLAIM_TIMEOUT_S
        while mailbox.is_offered(position):
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_CLAIM_POLL_INTERVAL_S)
        return True

    async def recover_submission(self, pane: Pane, message: Message) -> PasteMarker:
        assert message.paste_started_position
        mailbox = self._driver.context.get_mailbox(pane)
        return None if mailbox.withdraw_prompt(message.paste_started_position) else "done"


def create_transport(driver: PaneDriver, message: Message) -> Transport:
    """Return the transport that the intent of `message` names."""
    return ModTransport(driver) if message.transport == "mod" else PasteTransport(driver)
