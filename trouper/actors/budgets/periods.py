"""The periods after which a budget starts afresh. They follow the clock in UTC, so that all workers agree."""

from datetime import UTC, datetime

from trouper.errors import UsageError
from trouper.times import Span, seconds

MONTH = "month"
_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_A_MONDAY = 4 * 86_400
_SHORTEST, _LONGEST = 0.01, 10**9


def named(every: Span) -> str:
    """One spelling for each period, such as `1d` or `90s`."""
    word = str(every).strip().lower()
    if word == MONTH:
        return MONTH
    length = _UNITS.get(word) or seconds(every, '`every`, if not "hour", "day", "week" or "month",')
    if not _SHORTEST <= length <= _LONGEST:
        raise UsageError(f"`every` must be from {_SHORTEST} to {_LONGEST:,} seconds.")
    unit = next((unit for unit, size in _UNITS.items() if length % size == 0), "second")
    return f"{length / _UNITS[unit]:.12g}{unit[0]}"


def end_of(every: str, now: float) -> float:
    """Of the period that `now` is in."""
    if every == MONTH:
        today = datetime.fromtimestamp(now, UTC)
        return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC).timestamp()
    length = seconds(every, "A period")
    end = _A_MONDAY + ((now - _A_MONDAY) // length + 1) * length
    return end if end > now else end + length  # Fractions round either way.
