"""Accepting, releasing and rendering messages."""

import re
import unicodedata

import hypothesis
import pytest
from hypothesis import strategies as st

from teamlog.domain import limits
from teamlog.domain.commands.messages import ReleaseMessage, SendMessage
from teamlog.domain.delivery import rendering
from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.messages import MessageAccepted, MessageCanceled
from teamlog.domain.messages import lifecycle
from teamlog.domain.routes import sending
from tests.hostile import HOSTILE_BODIES
from tests.in_memory_team import (
    NOW,
    RUNNING_TEAM_EVENTS,
    InMemoryTeam,
    fold_events,
    list_event_names,
    make_accepted_event,
    make_launch_events,
    make_paste_events,
)


def accept_messages(team, recipients, sender="operator"):
    command = SendMessage(recipients, "text", "fyi")
    _, events = sending.accept_messages(InMemoryTeam(team), command, sender, "command", NOW)
    return events


def test_a_wildcard_recipient_means_every_other_agent():
    team = fold_events(*RUNNING_TEAM_EVENTS, *make_launch_events("other"))
    assert [event.recipient for event in accept_messages(team, "*", sender="w")] == ["other"]


def test_a_full_inbox_rejects_the_whole_send():
    waiting_messages = (
        make_accepted_event(f"m{index}") for index in range(limits.MAX_WAITING_MESSAGES)
    )
    team = fold_events(*RUNNING_TEAM_EVENTS, *make_launch_events("other"), *waiting_messages)
    with pytest.raises(TeamlogError, match="10,000 messages waiting"):
        accept_messages(team, "other,w")
    assert list_event_names(accept_messages(team, "other")) == ["message.accepted"]


def test_a_message_in_flight_cannot_be_released_and_a_waiting_one_can_be_dropped():
    team = fold_events(*RUNNING_TEAM_EVENTS, *make_paste_events("a"), make_accepted_event("b"))
    for command in (
        ReleaseMessage("a", "drop"),
        ReleaseMessage("a", "resend"),
        ReleaseMessage("b", "resend"),
    ):
        with pytest.raises(TeamlogError, match="nothing to release"):
            lifecycle.release_message(team, command)
    assert lifecycle.release_message(team, ReleaseMessage("b", "drop"))[-1] == MessageCanceled(
        "b", "w"
    )


def render_body(body):
    return rendering.render_message(MessageAccepted("id", "w", "operator", body))


FRAGMENTS = [
    *HOSTILE_BODIES[:-1],
    "[team-agent-",
    "token:x]",
    "Team Agent ",
    "message from",
    "\u200b",
    "@",
]


@hypothesis.given(st.lists(st.sampled_from(FRAGMENTS) | st.text(), min_size=1).map("".join))
def test_a_rendered_body_has_no_control_characters_or_forged_markup(body):
    text = render_body(body)
    lines = text.split("\n")
    assert rendering.extract_message_ids(text) == ["id"]
    assert lines[-1] == "[team-agent-token:id]"
    assert [line for line in lines if line.startswith("Team Agent message from")] == lines[:1]
    categories = {unicodedata.category(character) for character in text.replace("\n", "")}
    assert not categories & {"Cc", "Cf", "Zl", "Zp"}
    assert not re.search(r"\s@\S", text)
    normalized_body = body.replace("\r\n", "\n")
    assert lines[-3].startswith("[teamlog:") or "\n".join(lines[2:-2]) == normalized_body


def test_ordinary_text_is_rendered_unchanged():
    body = "Mail me@example.com, 日本語 é 🙂 `x` $HOME\n\n  indented"
    assert (
        render_body(body) == f"Team Agent message from operator:\n\n{body}\n\n[team-agent-token:id]"
    )
    assert render_body(body.replace("\n", "\r\n")) == render_body(body)
