"""Limits on sizes and counts. A command that exceeds one is rejected, and stores nothing."""

from teamlog.domain.errors import ValidationError

MAX_BODY_BYTES = 1 << 20
MAX_PROMPT_BYTES = 1 << 20
MAX_PROMPT_ARGUMENT_BYTES = 100 << 10
MAX_EVENT_BYTES = 8 << 20
MAX_REQUEST_BYTES = 8 << 20
MAX_JSON_DEPTH = 64
MAX_WAITING_MESSAGES = 10_000
MAX_AGENTS = 256
MAX_DELEGATION_DEPTH = 3
MAX_LIVE_CHILDREN = 8
MAX_NOTICES = 12
MAX_API_RETRIES = 5
MAX_BACKGROUND_REMINDERS = 5
MAX_RATE_LIMIT_WAIT_S = 32 * 86400  # a later reset time is treated as invalid
MIN_BRIEF_CHARACTERS = 40
MAX_PREREQUISITES = 256
MAX_FINAL_TEXT_CHARACTERS = 1_000_000  # fits in one event, at up to 6 bytes a character in JSON
MAX_NOTE_CHARACTERS = 600
MAX_NOTES = 60  # applies separately to each agent's private notes, to shared and to proposed notes
MAX_JOBS = 1000
MAX_JOB_DEPTH = 3
MAX_PLAN_NODES = 1000
MAX_ACCEPTED_FILES = 100
MAX_COMMAND_CHARACTERS = 10_000
DEFAULT_CHECK_RETRIES = 2
MAX_CHECK_RETRIES = 10
MAX_MERGES = 1000
MAX_MERGE_FIXES = 3
MAX_BATCH_SIZE = 64
MAX_RECORDED_COMMITS = 1000
MAX_SCHEDULES = 10_000
MAX_APPROVAL_DETAIL_CHARACTERS = 10_000
ID_PATTERN = r"[A-Za-z0-9_.:-]{1,128}"


def check_body_size(size_bytes: int) -> None:
    """Raise `ValidationError` if a message body of `size_bytes` exceeds `MAX_BODY_BYTES`."""
    if size_bytes > MAX_BODY_BYTES:
        raise ValidationError(
            reason="body_too_large",
            message=f"The message is over the limit of 1 MiB ({MAX_BODY_BYTES:,} bytes).",
            action="Put the text in a file and send its path.",
        )
