"""A prompt is either claimed or withdrawn, and a queued one is not evidence of delivery."""

import json
import os

import pytest

from teamlog.infra.prompt_mailbox import PromptMailbox
from teamlog.infra.providers import PROVIDERS
from teamlog.infra.providers.transcript import TranscriptReader


@pytest.fixture
def mailbox(tmp_path):
    mailbox = PromptMailbox(str(tmp_path))
    assert not mailbox.has_listener()
    descriptor = mailbox.open_signal()
    assert mailbox.offer_prompt(7, b"text")
    assert os.read(descriptor, 100) == b"7\n"
    os.close(descriptor)
    assert not mailbox.has_listener()
    return mailbox


def test_a_withdrawn_prompt_cannot_be_claimed(mailbox):
    assert mailbox.withdraw_prompt(7)
    assert mailbox.claim_prompt(7) is None


def test_a_claimed_prompt_cannot_be_withdrawn_or_claimed_again(mailbox):
    assert mailbox.claim_prompt(7) == b"text"
    assert mailbox.claim_prompt(7) is None
    assert not mailbox.withdraw_prompt(7)
    assert not mailbox.is_refused(7)
    mailbox.refuse_prompt(7)
    assert mailbox.is_refused(7)


def test_a_missing_mailbox_proves_nothing(tmp_path):
    assert not PromptMailbox(str(tmp_path)).withdraw_prompt(7)


def test_a_prompt_that_claude_code_has_only_queued_is_absent_from_its_transcript(tmp_path):
    records = [
        {"type": "queue-operation", "content": "queued"},
        {"type": "user", "message": {"content": 'accepted "type":"queue-operation"'}},
    ]
    path = tmp_path / "transcript.jsonl"
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    reader = TranscriptReader(PROVIDERS["claude"], str(path), 0)
    assert reader.is_text_absent("queued", was_written=True)
    assert not reader.is_text_absent("accepted", was_written=True)
