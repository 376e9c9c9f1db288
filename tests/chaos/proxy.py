"""The network between one worker and the broker. When it is cut, nothing passes and no connection closes."""

import asyncio
from contextlib import suppress
from functools import partial

from trouper.loops import cancel


class Proxy:
    def __init__(self, targets):
        self.ports = []
        self._targets = targets
        self._whole = asyncio.Event()
        self._servers = []
        self._relays = set()

    async def __aenter__(self):
        for target in self._targets:
            self._servers.append(await asyncio.start_server(partial(self._accept, target), "127.0.0.1", 0))
            self.ports.append(self._servers[-1].sockets[0].getsockname()[1])
        self.mend()
        return self

    async def __aexit__(self, *_):
        for server in self._servers:
            server.close()
        await cancel(self._relays)

    def cut(self):
        self._whole.clear()

    def mend(self):
        """What was sent in the meantime arrives now, as TCP would have it."""
        self._whole.set()

    def _accept(self, target, reader, writer):
        self._relays.add(relay := asyncio.create_task(self._relay(target, reader, writer)))
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, target, reader, writer):
        try:
            await self._whole.wait()
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        finally:
            writer.close()

    async def _pump(self, reader, writer):
        try:
            with suppress(OSError):
                while data := await reader.read(2**16):
                    await self._whole.wait()
                    if writer.is_closing():
                        break
                    writer.write(data)
                    await writer.drain()
            await self._whole.wait()
        finally:
            writer.close()
