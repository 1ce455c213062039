"""Limits causal chains of messages between workers, so that a loop cannot run indefinitely.

A worker's message continues the chain of the last message that was delivered to the worker. A
message from the leader or the operator starts a new chain.
"""

from collections.abc import Iterator

from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import MessageAccepted, MessageHeld
from teamlog.domain.ids import derive_message_id
from teamlog.domain.messages.reasons import explain_reason
from teamlog.domain.state.agents import COORDINATOR, OPERATOR, Agent
from teamlog.domain.state.messages import HANDOFF_KINDS
from teamlog.domain.state.teams import Team


def compute_chain_length(team: Team, message: MessageAccepted) -> int:
    """Return the number of worker-to-worker messages that led to `message`, itself included."""
    if message.recipient not in team.agents:
        return 0
    if message.sender == COORDINATOR or message.kind in ("nudge", *HANDOFF_KINDS):
        return team.agents[message.recipient].chain_length
    if message.sender not in team.agents:
        return 0
    length = team.agents[message.sender].chain_length
    return length if message.kind == "receipt" else length + 1


def hold_long_chains(team: Team, agent: Agent) -> Iterator[Event]:
    """Hold each next message of `agent` whose chain is too long, and notify the operator."""
    limit = team.config.max_message_chain
    while message := team.inboxes[agent.id].peek_next_message():
        if message.chain_length <= limit:
            return
        if message.kind not in ("task", "ask", "fyi") or message.sender == COORDINATOR:
            return
        explanation = explain_reason(
            team, reason="message_chain", agent_id=agent.id, message_id=message.id
        )
        content = (
            f"Workers have passed {limit} messages in a row with none from the leader or you. The "
            f"next, from {message.sender} to {agent.id}, is held. Next step: {explanation.action}"
        )
        yield MessageHeld(message_id=message.id, recipient=agent.id, reason="message_chain")
        yield MessageAccepted(
            message_id=derive_message_id(f"held {team.version}"),
            recipient=OPERATOR,
            sender=COORDINATOR,
            content=content,
            kind="fyi",
            chat=team.chat.default_chat,
        )
