"""Workers wait for a lost broker for ever. A caller must hear of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from trouper.bus.bus import Bus
from trouper.errors import BrokerError

SECONDS = 30


@asynccontextmanager
async def patience(bus: Bus, advice: str = "") -> AsyncIterator[None]:
    """Give up once the broker has answered nothing for a while, however long the work itself takes."""
    loop, connection = asyncio.get_running_loop(), bus.connection
    timer: asyncio.TimerHandle

    def look(heard: int) -> None:
        nonlocal timer
        if heard == connection.heard or bus.streams.stalled_for > 0.9 * SECONDS:
            limit.reschedule(loop.time())
        else:
            timer = loop.call_later(SECONDS, look, connection.heard)

    timer = loop.call_later(SECONDS, look, connection.heard)
    try:
        async with asyncio.timeout(None) as limit:
            yield
    except TimeoutError:
        raise BrokerError(
            f"The broker at {connection.url} has not answered for {SECONDS} s. {advice}".strip()
        ) from None
    finally:
        timer.cancel()
