"""Spans and moments, as people write them."""

import re
import time
from datetime import datetime, timedelta
from typing import TypeAlias

from trouper.errors import UsageError

Span: TypeAlias = float | str | timedelta
Time: TypeAlias = str | datetime
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([smhdw])\s*")
# The broker's clock wraps not far beyond these.
_DAWN, _DUSK = (datetime.fromisoformat(each).timestamp() for each in ("2000-01-01T00:00Z", "2199-01-01T00:00Z"))


def _seconds_in(span: object) -> float | None:
    if isinstance(span, timedelta):
        return span.total_seconds()
    if isinstance(span, int | float):
        return span
    text = str(span).strip()
    if re.search(r"\d\s*M\b", text):
        raise UsageError(f"{text!r:.60} could be minutes or months. Write m for minutes, or d for days.")
    text = text.lower()
    if text and not _PART.sub("", text):
        return sum(float(count) * _UNITS[unit] for count, unit in _PART.findall(text))
    return 0 if text == "0" else None  # A bare "30" may well mean days.


def seconds(span: Span, what: str) -> float:
    """From seconds, a `timedelta`, or text such as `90s`, `10m` or `1h30m`."""
    found = _seconds_in(span)
    if found is None or not 0 <= found < float("inf"):
        raise UsageError(f"{what} must be a span like 90s, 10m, 2h or 30d, not {span!r:.60}.")
    return found


def moment(when: Span | Time, direction: int = 1) -> float:
    """From a span after now, or before it, or from a date. One without a zone is local."""
    if (span := _seconds_in(when)) is not None and span == span:
        return min(max(time.time() + direction * span, _DAWN), _DUSK)
    try:
        date = when if isinstance(when, datetime) else datetime.fromisoformat(str(when).strip())
        return min(max(date.timestamp(), _DAWN), _DUSK)
    except (ValueError, OverflowError):
        raise UsageError(f"{when!r:.60} is not a time. Write a span like 10m, 2h or 1d, or an ISO date.") from None


def ahead(when: Span | Time, what: str) -> float:
    """`moment`, for what is to come."""
    if isinstance(when, int | float) and when > _DAWN:
        raise UsageError(f"A number for `{what}` is seconds from now. For a timestamp, pass a datetime.")
    return moment(when)


def start_time(delay: Span | None, at: Time | None) -> float | None:
    if delay is not None and at is not None:
        raise UsageError("Give `delay` or `at`, and not both.")
    if delay is not None:
        seconds(delay, "`delay`")  # It must not be a date.
        return ahead(delay, "delay")
    return None if at is None else ahead(at, "at")
