"""Waiting for the replies that actors send to `reply_to`. One subscription serves them all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from nats.aio.msg import Msg
from pydantic_core import from_json

from trouper.bus.connection import Connection


class Expected:
    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.reply: dict[str, Any] | None = None
        self.changed = asyncio.Event()

    async def next(self) -> dict[str, Any] | None:
        """The reply, or None if it may have been missed or was too large to send."""
        await self.changed.wait()
        self.changed.clear()
        return self.reply


class Replies:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._subject = connection.new_inbox()
        self._expected: dict[str, Expected] = {}
        self._is_listening = False

    @asynccontextmanager
    async def expect(self, id: str) -> AsyncIterator[Expected]:
        if not self._is_listening:
            self._is_listening = True
            await self._connection.subscribe(self._subject, self._arrive, self._miss)
        self._expected[id] = Expected(self._subject)
        try:
            yield self._expected[id]
        finally:
            del self._expected[id]

    async def _arrive(self, message: Msg) -> None:
        reply = from_json(message.data)
        if expected := self._expected.get(reply["id"]):
            expected.reply = None if reply.get("oversize") else reply
            expected.changed.set()

    def _miss(self) -> None:
        for expected in self._expected.values():
            expected.changed.set()
