"""Durable positions in the journal, each shared by the workers that host one subscription."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from trouper.bus.address import Address
from trouper.bus.census import consumers
from trouper.bus.pull import Puller
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects

_NO_CONSUMER = 10014


class Watch(NamedTuple):
    name: str
    behind: int  # Entries that it has yet to look at.
    done_until: int


class Watches:
    def __init__(self, streams: Streams, subjects: Subjects) -> None:
        self._streams = streams
        self._subjects = subjects
        self._stream = subjects.journal_stream

    async def create(self, name: str, lease: float, *, replay: bool) -> None:
        """One that exists keeps its place."""
        if await self._streams.api(f"CONSUMER.INFO.{self._stream}.{name}", unless={_NO_CONSUMER}):
            return
        config = {
            "durable_name": name,
            "filter_subject": self._subjects.journal(Address("*", "*")),
            "deliver_policy": "all" if replay else "new",
            "ack_policy": "explicit",
            "ack_wait": int(lease * 1e9),
            "max_ack_pending": -1,
        }
        path = f"CONSUMER.DURABLE.CREATE.{self._stream}.{name}"
        await self._streams.api(path, {"stream_name": self._stream, "config": config})

    def pull(self, name: str) -> AbstractAsyncContextManager[Puller]:
        return Puller(self._streams.connection, self._stream, name)

    async def delete(self, name: str) -> None:
        await self._streams.api(f"CONSUMER.DELETE.{self._stream}.{name}", unless={_NO_CONSUMER})

    async def all(self) -> list[Watch]:
        return [
            Watch(
                each["name"],
                each["num_pending"] + each["num_ack_pending"],
                each["ack_floor" if each["num_ack_pending"] else "delivered"]["stream_seq"],
            )
            for each in await consumers(self._streams, self._stream)
        ]
