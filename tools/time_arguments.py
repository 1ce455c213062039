"""Parses the WHEN arguments of the CLI and the dashboard."""


def parse_log_point(text: str | None, end_of_day: bool = False) -> int | str | None:
    """Return `text` as a log position or a timestamp, or None if `text` is None.

    With `end_of_day`, a date without a time means the end of that day.
    """
    from datetime import datetime

    from teamlog.domain import times

    if text is None:
        return None
    return times.parse_log_point(text, datetime.now(), end_of_day)
