"""Events as readers see them: announced live once committed, and read from the journal when missed."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any, Self

from nats.aio.msg import Msg
from pydantic_core import from_json, to_json

from trouper.bus.address import Address
from trouper.bus.blobs import Blobs
from trouper.bus.connection import Connection
from trouper.bus.journal import Committed, Journal, Record
from trouper.bus.subjects import Subjects
from trouper.errors import UsageError
from trouper.loops import within

_CURSOR = re.compile(r"\d{12}-\d{5}(-\d{9})?")
_FEED_BYTES = 2**20
_LOOKS_A_SECOND = 100  # However many readers wait in silence, they must not swamp the broker.


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened. Cursors sort in the order that events were stored."""

    type: str
    name: str
    session: str | None
    run_id: str | None
    time: float
    cursor: str
    data: dict[str, Any]


def cursor_at(seq: int, index: int) -> str:
    return f"{seq:012}-{index:05}"


def cursor_past(seq: int) -> str:
    return cursor_at(seq, 99_999)


def split_cursor(cursor: str) -> tuple[str, int]:
    """The cursor of a stored event, and the count that a reader may have added to it."""
    if cursor and not _CURSOR.fullmatch(cursor):
        raise UsageError(f"{cursor!r:.60} is not a cursor. Pass the `cursor` of an event.")
    return cursor[:18], int(cursor[19:] or 0)


def resume_at(cursor: str) -> int:
    """The sequence after which to read in order to find every event past the cursor."""
    seq = int(split_cursor(cursor)[0][:12] or 0)
    return seq if cursor == cursor_past(seq) else max(seq - 1, 0)


def events_in(committed: Committed, after: str = "") -> Iterator[Event]:
    address, seq, entry, *_ = committed
    for index, (type, run_id, data) in enumerate(entry.records):
        if (cursor := cursor_at(seq, index)) > after:
            yield Event(type, address.name, address.session, run_id, entry.time, cursor, data)


class Feed:
    """Live announcements for one reader, inside `async with`. One that falls behind loses them, and is told so."""

    def __init__(self, connection: Connection, subject: str, open_feeds: set["Feed"]) -> None:
        self._connection = connection
        self._subject = subject
        self._open_feeds = open_feeds
        self._waiting: deque[bytes] = deque()
        self._bytes = 0
        self._changed = asyncio.Event()
        self._missed = False
        self._patience = 1.0

    async def __aenter__(self) -> Self:
        self._subscription = await self._connection.subscribe(self._subject, self._add, self.miss)
        self._open_feeds.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open_feeds.remove(self)
        await self._subscription.close()

    async def next(self) -> tuple[Event, str] | None:
        """An event and the cursor of the stored one before it, or None when the journal must be read.

        Silence counts as a reason to read, since a worker can die between committing and announcing.
        """
        if not self._waiting and not self._missed:
            self._changed.clear()
            if not await within(max(self._patience, len(self._open_feeds) / _LOOKS_A_SECOND), self._changed.wait()):
                self._patience = min(2 * self._patience, 8)
        if not self._waiting:
            self._missed = False
            return None
        self._bytes -= len(announced := self._waiting.popleft())
        try:
            fields = from_json(announced)
        except ValueError:  # Nested too deeply for JSON, but not for the journal.
            return None
        previous = fields.pop("previous")
        return None if fields["data"] is None else (Event(**fields), previous)

    async def _add(self, message: Msg) -> None:
        if self._bytes > _FEED_BYTES:
            self._missed = True
        else:
            self._waiting.append(message.data)
            self._bytes += len(message.data)
        self._changed.set()

    def miss(self) -> None:
        self._missed = True
        self._changed.set()


class Events:
    def __init__(self, connection: Connection, subjects: Subjects, journal: Journal, blobs: Blobs) -> None:
        self._connection = connection
        self._subjects = subjects
        self._journal = journal
        self._blobs = blobs
        self._feeds: set[Feed] = set()

    async def announce(self, address: Address, record: Record, time: float, cursor: str, previous: str) -> None:
        """An event that is not stored, such as a token, repeats the cursor of the last one that is."""
        fields = {
            "type": record.type,
            "name": address.name,
            "session": address.session,
            "run_id": record.run_id,
            "time": time,
            "cursor": cursor,
            "previous": previous,
            "data": record.data,
        }
        if len(data := to_json(fields, inf_nan_mode="null")) > self._blobs.threshold:
            data = to_json({**fields, "data": None})
        await self._connection.publish(self._subjects.event(address, record.type), data)

    def feed(self, address: Address, types: str = ">") -> Feed:
        return Feed(self._connection, self._subjects.event(address, types), self._feeds)

    async def stored(self, address: Address, after: str = "") -> AsyncGenerator[Event]:
        async for committed in self._journal.read(address, resume_at(after)):
            for event in events_in(committed, after):
                yield event

    async def follow(self, feed: Feed, address: Address, after: str) -> AsyncGenerator[Event | None]:
        """Each of an actor's events after a cursor, once and in order, for ever.

        Events that are not stored come through only where they belong. None says that the reader has
        caught up with the journal: first at the start, then after each silence or lost announcement.
        """
        announced: tuple[Event, str] | None = None
        while True:
            if announced is None or announced[1] > after:
                async for event in self.stored(address, after):
                    after = event.cursor
                    yield event
            if announced is None:
                yield None
            elif announced[1] == after or announced[0].cursor > after:
                after = announced[0].cursor
                yield announced[0]
            announced = await feed.next()
