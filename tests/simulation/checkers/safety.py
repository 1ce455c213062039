"""Invariants of workers: none escalates privileges, loops forever or undoes a shutdown."""

import re

from teamlog.domain.events.agents import AgentClaimed, AgentDefined
from teamlog.domain.events.messages import MessageAccepted, MessageReleased
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.state.agents import LEADER, OPERATOR

MAX_MESSAGE_CHAIN = 3


def parse_hop_count(text):
    """Return the N of "ping N", a message that its recipient answers with "ping N+1"."""
    match = re.search(r"\bping (\d+)", text)
    return int(match[1]) if match else None


class SafetyChecker:
    def __init__(self, require):
        self._require = require
        self._definitions = {}  # by agent id
        self._chain_start_count = 0

    def check_record(self, team, record):
        """`team` is the state before `record`."""
        event = record.event
        is_by_worker = record.actor in self._definitions
        match event:
            case AgentDefined():
                if is_by_worker:
                    self._check_privileges(child=event, parent=self._definitions[record.actor])
                self._definitions[event.agent_id] = event
            case TeamStarted() if not team.running:
                self._require(not is_by_worker, f"{record.actor} undid a shutdown")
            case MessageAccepted() if is_by_worker:
                self._check_chain_length(event)
            case MessageAccepted() if record.actor in (LEADER, OPERATOR):
                self._chain_start_count += 1
            case MessageReleased() | AgentClaimed():
                self._chain_start_count += 1

    def _check_chain_length(self, message):
        if hop_count := parse_hop_count(message.content):
            # A chain also has the message that starts it, and the one that is held.
            limit = (MAX_MESSAGE_CHAIN + 2) * self._chain_start_count
            self._require(hop_count <= limit, f"a loop was not held: {message.content}")

    def _check_privileges(self, child, parent):
        error = f"{parent.agent_id} gave {child.agent_id} more privileges than it has"
        self._require(parent.skip_permissions or not child.skip_permissions, error)
        if parent.tools is not None:
            self._require(child.tools is not None and set(child.tools) <= set(parent.tools), error)
