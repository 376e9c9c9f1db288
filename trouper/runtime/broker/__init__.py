"""The broker to use: the configured one, else the project's own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from trouper.bus.bus import Bus
from trouper.runtime.broker.embedded import Embedded
from trouper.runtime.settings import Settings


@asynccontextmanager
async def open_bus(settings: Settings) -> AsyncIterator[Bus]:
    async with AsyncExitStack() as stack:
        url, token = settings.url, settings.token
        if not url:
            embedded = Embedded(settings.home, settings.nats_server)
            stack.callback(embedded.leave)
            url, token = (await asyncio.to_thread(embedded.join)).url, None
        yield await stack.enter_async_context(Bus(url, token=token, namespace=settings.namespace))
