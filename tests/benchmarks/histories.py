"""Generates long event histories of confirmed messages."""

from collections.abc import Iterator

from teamlog.domain.events.base import Event
from teamlog.domain.events.messages import (
    MessageAccepted,
    MessageConfirmed,
    MessageDelivered,
    MessagePasted,
    MessagePasteStarted,
)
from teamlog.domain.ids import derive_message_id
from teamlog.infra.log.repository import DEFAULT_TEAM_ID, TeamRepository
from teamlog.tools.sandbox import Sandbox

MESSAGE_TEXT = "Review the parser, and say what you find. " * 3

_MESSAGES_PER_BATCH = 200
_EVENTS_PER_MESSAGE = 5


def generate_batches(event_count: int) -> Iterator[list[Event]]:
    for first_index in range(0, event_count // _EVENTS_PER_MESSAGE, _MESSAGES_PER_BATCH):
        batch: list[Event] = []
        for index in range(first_index, first_index + _MESSAGES_PER_BATCH):
            message_id = derive_message_id(str(index))
            batch += [
                MessageAccepted(message_id, "w", "operator", MESSAGE_TEXT),
                MessagePasteStarted(message_id, "w", "%1", 0),
                MessagePasted(message_id, "w", "done"),
                MessageDelivered(message_id, "w", "hook"),
                MessageConfirmed(message_id, "w"),
            ]
        yield batch


def initialize_repository(team: Sandbox) -> TeamRepository:
    """Start and stop `team` to create its log, and open the log for writing."""
    team.start()
    team.stop()
    return TeamRepository(team.workspace, writable=True)


def populate_log(team: Sandbox, event_count: int) -> None:
    """Append `event_count` events to the log of `team`, and leave the team stopped."""
    repository = initialize_repository(team)
    stream = repository.get_stream(DEFAULT_TEAM_ID)
    for batch in generate_batches(event_count):
        stream.stage_events(batch, "operator")
        stream.commit()
        stream.save_snapshot_if_due()
    repository.close()
