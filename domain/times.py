"""Parses references to a point in a log: a position, `2h`, `yesterday 14:00`, or an ISO time."""

import re
from datetime import UTC, date, datetime, time, timedelta

from teamlog.domain.errors import ValidationError

LogPoint = int | str  # a position, or a timestamp in the log's format

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DAY_OFFSETS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_UNIT_PATTERN = r"s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?"
_DURATION_PATTERN = rf"(\d+(?:\.\d+)?) ?({_UNIT_PATTERN}) ?"
_CLOCK_REGEX = re.compile(
    r"(?P<day>today|yesterday|tomorrow|\d{4}-\d\d-\d\d)?,? ?(?:at )?"
    r"(?:(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?P<half>[ap]m)?)?"
)


def format_timestamp(value: datetime) -> str:
    """Return `value` in the log's format: ISO 8601, in UTC, with microseconds."""
    return value.astimezone(UTC).isoformat(timespec="microseconds")


def parse_log_point(text: str, now: datetime, end_of_day: bool = False) -> LogPoint:
    """Parse `text` into a position or a timestamp. Raise `ValidationError` if it is neither.

    `now` is a naive local time. A day without a time means its beginning, or its end if
    `end_of_day` is set.
    """
    normalized_text = " ".join(text.lower().split())
    if re.fullmatch(r"\d{1,18}", normalized_text):
        return int(normalized_text)
    try:
        return format_timestamp(_parse_datetime(normalized_text, now, end_of_day))
    except (ValueError, OverflowError):
        raise ValidationError(
            reason="bad_time",
            message=f"{text[:64]!r} is not a position or a time.",
            action="Write it as 120, 2h, 14:05, yesterday 14:00 or 2030-01-31T14:05:00Z.",
        ) from None


def parse_duration_s(text: str) -> float | None:
    """Parse a duration such as `1h 30m` into seconds. Return None if `text` has another form."""
    if not re.fullmatch(f"(?:{_DURATION_PATTERN})+", text):
        return None
    terms = re.findall(_DURATION_PATTERN, text)
    return sum(float(count) * _SECONDS_PER_UNIT[unit[0]] for count, unit in terms)


def _parse_datetime(text: str, now: datetime, end_of_day: bool) -> datetime:
    if text == "now":
        return now
    age_s = parse_duration_s(text.removeprefix("-").removesuffix("ago"))
    if age_s is not None:
        return now.astimezone(UTC) - timedelta(seconds=age_s)
    day_and_time = parse_clock(text, today=now.date())
    if not day_and_time:
        return datetime.fromisoformat(text.upper())
    day, time_of_day = day_and_time
    if time_of_day is None:
        time_of_day = time.max if end_of_day else time.min
    result = datetime.combine(day or now.date(), time_of_day)
    if result > now and not day:  # a time without a day means its latest past occurrence
        return result - timedelta(days=1)
    return result


def parse_clock(text: str, today: date) -> tuple[date | None, time | None] | None:
    """Parse lower-case `text` such as `2pm` or `yesterday 14:00` into a day and a time of day.

    Return None if `text` has another form. Raise `ValueError` if a field is out of range.
    """
    match = _CLOCK_REGEX.fullmatch(text)
    if not match or not (match["day"] or match["hour"]):
        return None
    day = None
    if match["day"] in _DAY_OFFSETS:
        day = today + timedelta(days=_DAY_OFFSETS[match["day"]])
    elif match["day"]:
        day = date.fromisoformat(match["day"])
    if match["hour"] is None:
        return day, None
    hour = int(match["hour"])
    if match["half"] and hour <= 12:
        hour %= 12
        if match["half"] == "pm":
            hour += 12
    return day, time(hour=hour, minute=int(match["minute"] or 0), second=int(match["second"] or 0))
