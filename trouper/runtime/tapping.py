"""Reading the whole namespace's events, from a time or a cursor onwards."""

import logging
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from fnmatch import translate

from trouper.actors.kernel.behavior import fact_types
from trouper.bus.address import Address, check_name, encode
from trouper.bus.bus import Bus
from trouper.bus.events import Event, events_in, resume_at
from trouper.times import Span, Time, moment

log = logging.getLogger("trouper")
Since = Span | Time


def pattern(name: str | None, session: str | None) -> Address:
    return Address("*" if name is None else check_name(name), "*" if session is None else encode(session, "session"))


async def tap(
    bus: Bus, glob: str, of: Address, run_id: str | None, since: Since | None, after: str | None, follow: bool
) -> AsyncGenerator[Event]:
    start: int | datetime
    if after is not None:
        start = resume_at(after)
    elif since is not None:
        start = datetime.fromtimestamp(moment(since, -1), UTC)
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
