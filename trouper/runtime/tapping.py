"""Reading the whole namespace's events, from a time or a cursor onwards."""

import logging
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime, timedelta
from fnmatch import translate

from trouper.actors.kernel.behavior import fact_types
from trouper.bus.address import Address, check_name, encode
from trouper.bus.bus import Bus
from trouper.bus.events import Event, events_in, resume_at
from trouper.errors import UsageError

log = logging.getLogger("trouper")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*([smhdw])\s*")
_DAWN, _DUSK = map(datetime.fromisoformat, ("2000-01-01T00:00Z", "2200-01-01T00:00Z"))  # The broker's clock wraps.
Since = str | timedelta | datetime


def moment(since: Since) -> datetime:
    """From a span such as `90s`, `10m` or `1h30m`, or an ISO 8601 time."""
    now = datetime.now().astimezone()
    if not isinstance(since, timedelta | datetime):
        text = str(since).strip()
        try:
            if text and not _SPAN.sub("", text.lower()):
                seconds = sum(float(count) * _UNITS[unit] for count, unit in _SPAN.findall(text.lower()))
                since = timedelta(seconds=min(seconds, now.timestamp()))
            else:
                since = datetime.fromisoformat(text)
        except ValueError:
            raise UsageError(f"{text!r:.60} is not a time. Write a span like 10m, 2h or 1d, or an ISO date.") from None
    return min(max(now - since if isinstance(since, timedelta) else since.astimezone(), _DAWN), _DUSK)


def pattern(name: str | None, session: str | None) -> Address:
    return Address("*" if name is None else check_name(name), "*" if session is None else encode(session, "session"))


async def tap(
    bus: Bus, glob: str, of: Address, run_id: str | None, since: Since | None, after: str | None, follow: bool
) -> AsyncGenerator[Event]:
    start: int | datetime
    if after is not None:
        start = resume_at(after)
    elif since is not None:
        start = moment(since)
    else:
        start = await bus.journal.end() if follow else 0
    matches = re.compile(translate(glob)).match
    if not any(map(matches, fact_types())):
        log.warning("No type of event matches %r. Try a glob such as 'tool.call.*' or '*.error'.", glob)
    async with aclosing(bus.journal.replay(of, start, follow=follow)) as entries:
        async for committed in entries:
            for event in events_in(committed, after or ""):
                if matches(event.type) and run_id in (None, event.run_id):
                    yield event
