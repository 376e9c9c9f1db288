"""The broker to use: the configured one, else the project's own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from trouper.actors.tools.isolate import UNGUARDED, importing
from trouper.bus.access import Access
from trouper.bus.bus import Bus
from trouper.errors import UsageError
from trouper.runtime.broker.embedded import Embedded
from trouper.runtime.settings import Settings


@asynccontextmanager
async def reach(settings: Settings) -> AsyncIterator[Access]:
    """The embedded broker, if that is the one, stays up while the block lasts."""
    if importing.is_set():
        raise UsageError(UNGUARDED)
    if access := settings.access:
        yield access
        return
    embedded = Embedded(settings.home, settings.nats_server)
    try:
        yield Access((await asyncio.to_thread(embedded.join)).url)
    finally:
        embedded.leave()


@asynccontextmanager
async def open_bus(settings: Settings) -> AsyncIterator[Bus]:
    async with reach(settings) as access, Bus(access, namespace=settings.namespace, replicas=settings.replicas) as bus:
        yield bus
