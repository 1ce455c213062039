"""Computes when a schedule runs: by cron in a time zone, at an interval, or once."""

import re
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta
from typing import Any

from cronsim import CronSim, CronSimError

from teamlog.domain.commands.schedules import AddSchedule
from teamlog.domain.errors import ValidationError, create_argument_error
from teamlog.domain.names import format_suggestion
from teamlog.domain.times import format_timestamp, parse_clock, parse_duration_s

Trigger = dict[str, Any]  # has the key `tz`, and one of `cron`, `every_s` and `at`

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MAX_INTERVAL_S = 10 * 366 * 86400


def parse_trigger(command: AddSchedule, caller_zone: str | None, now: datetime) -> Trigger:
    """Return the trigger that `command` specifies, or raise `ValidationError`.

    The time zone is `command.tz`, else `caller_zone`, else this host's.
    """
    specified = [value for value in (command.cron, command.every, command.at) if value is not None]
    if len(specified) != 1:
        raise create_argument_error("give one of `cron`, `every` and `at`")
    zone = _resolve_zone(command.tz or caller_zone)
    if command.cron is not None:
        return {"cron": _parse_cron(command.cron, now), "tz": zone.key}
    if command.every is not None:
        return {"every_s": _parse_interval_s(command.every), "tz": zone.key}
    run_time = _parse_future_time(str(command.at), now.astimezone(zone))
    return {"at": format_timestamp(run_time), "tz": zone.key}


def _resolve_zone(name: str | None) -> zoneinfo.ZoneInfo:
    """Also accept a name in the wrong case, or with spaces for underscores."""
    from tzlocal import get_localzone_name

    name = (name or get_localzone_name() or "UTC").strip().removeprefix(":")
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        key_by_lowercase = {key.lower(): key for key in zoneinfo.available_timezones()}
    if zone_key := key_by_lowercase.get(name.lower().replace(" ", "_")):
        return zoneinfo.ZoneInfo(zone_key)
    hint = format_suggestion(name, key_by_lowercase.values())
    raise ValidationError(
        reason="bad_time_zone",
        message=f"tz: there is no time zone {name[:64]!r}.{hint}",
        action="Name one as in Europe/Berlin.",
    )


def _parse_cron(text: str, now: datetime) -> str:
    """Return the normalized expression, after checking that it matches some future time."""
    expression = _CRON_ALIASES.get(text.strip().lower(), " ".join(text[:1000].split()))
    try:
        next(CronSim(expression, now))
    except (CronSimError, StopIteration) as error:
        problem = str(error).lower() or "that time never comes"
        raise ValidationError(
            reason="bad_cron",
            message=f"cron: {expression[:64]!r}: {problem}.",
            action="Write minute, hour, day, month, weekday: 0 2 * * 1-5",
        ) from None
    return expression


def _parse_interval_s(text: str) -> float:
    interval_s = parse_duration_s(text.strip().lower()) or 0
    if not 1 <= interval_s <= _MAX_INTERVAL_S:
        raise ValidationError(
            reason="bad_interval",
            message=f"every: {text[:64]!r} is not a time span, from a second to ten years.",
            action="Write it as 90s, 15m or 1h 30m.",
        )
    return interval_s


def _parse_future_time(text: str, now: datetime) -> datetime:
    try:
        run_time = _parse_time(" ".join(text.lower().split()), now)
        if run_time.astimezone(UTC) > now:
            return run_time
        problem = "has passed"
    except (ValueError, OverflowError):
        problem = "is not a time"
    raise ValidationError(
        reason="bad_time",
        message=f"at: {text[:64]!r} {problem}.",
        action="Write it as 14:05, 2pm, tomorrow 9am, +2h or 2030-01-31 14:05.",
    )


def _parse_time(text: str, now: datetime) -> datetime:
    """Parse a delay, a clock time or an ISO timestamp, by default in the time zone of `now`."""
    delay_s = parse_duration_s(re.sub(r"^(\+|in )", "", text))
    if delay_s is not None:
        return now.astimezone(UTC) + timedelta(seconds=delay_s)
    if not text.isdigit() and (parsed := parse_clock(text, today=now.date())):
        day, clock_time = parsed
        run_time = datetime.combine(day or now.date(), clock_time or time.min, now.tzinfo)
        if not day and run_time <= now:
            run_time += timedelta(days=1)
        return run_time
    run_time = datetime.fromisoformat(text.upper())
    return run_time.replace(tzinfo=run_time.tzinfo or now.tzinfo)


def iterate_run_times(
    trigger: Trigger, now: datetime, last_run: str | None = None
) -> Iterator[str]:
    """Yield the timestamps of the runs after both `now` and `last_run`, in order.

    `last_run` is the time that was last scheduled. An interval stays in phase with it.
    """
    lower_bound = max(format_timestamp(now), last_run or "")
    if "at" in trigger:
        if trigger["at"] > lower_bound:
            yield trigger["at"]
    elif "every_s" in trigger:
        interval = timedelta(seconds=trigger["every_s"])
        run_time = datetime.fromisoformat(last_run or format_timestamp(now))
        missed_count = max(0, (now - run_time) // interval)
        run_time += interval * missed_count
        while True:
            run_time += interval
            yield format_timestamp(run_time)
    else:
        local_now = now.astimezone(zoneinfo.ZoneInfo(trigger["tz"]))
        for run_time in CronSim(trigger["cron"], local_now):
            timestamp = format_timestamp(run_time)
            # In the hour that repeats when DST ends, CronSim returns times of the first pass again.
            if timestamp > lower_bound:
                yield timestamp
