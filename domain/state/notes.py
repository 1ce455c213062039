"""State records of notes."""

from typing import Literal

from teamlog.domain.records import mutable


@mutable
class Note:
    """A note that is included in agents' system prompts."""

    id: str
    agent_id: str  # the owner of a private note; the author of any other
    scope: Literal["private", "proposed", "shared"]
    written_position: int  # of its `NoteAdded`, which contains its text
