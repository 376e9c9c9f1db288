"""Durable positions in the journal, each shared by the workers that host one subscription."""

from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from trouper.bus.address import Address
from trouper.bus.pull import Puller
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects

_NO_CONSUMER = 10014
_PREFIX = "watch_"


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
        if await self._info(name):
            return
        config = {
            "durable_name": _PREFIX + name,
            "filter_subject": self._subjects.journal(Address("*", "*")),
            "deliver_policy": "all" if replay else "new",
            "ack_policy": "explicit",
            "ack_wait": int(lease * 1e9),
            "max_ack_pending": -1,
        }
        path = f"CONSUMER.DURABLE.CREATE.{self._stream}.{_PREFIX}{name}"
        await self._streams.api(path, {"stream_name": self._stream, "config": config})

    def pull(self, name: str) -> AbstractAsyncContextManager[Puller]:
        return Puller(self._streams.connection, self._stream, _PREFIX + name)

    async def delete(self, name: str) -> None:
        await self._streams.api(f"CONSUMER.DELETE.{self._stream}.{_PREFIX}{name}", unless={_NO_CONSUMER})

    async def all(self) -> list[Watch]:
        """By name, and then one by one: the broker's own list leaves out any whose leader does not answer."""
        names: list[str] = []
        while page := (await self._streams.api(f"CONSUMER.NAMES.{self._stream}", {"offset": len(names)}))["consumers"]:
            names += page
        found = [await self._info(each.removeprefix(_PREFIX)) for each in names if each.startswith(_PREFIX)]
        return [
            Watch(
                each["name"].removeprefix(_PREFIX),
                each["num_pending"] + each["num_ack_pending"],
                each["ack_floor" if each["num_ack_pending"] else "delivered"]["stream_seq"],
            )
            for each in filter(None, found)
        ]

    async def _info(self, name: str) -> dict[str, Any]:
        return await self._streams.api(f"CONSUMER.INFO.{self._stream}.{_PREFIX}{name}", unless={_NO_CONSUMER})
